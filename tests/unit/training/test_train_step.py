import jax
import numpy as np
import pytest

from pretrain.config.run import load_config
from pretrain.evaluation.loss import LossEvaluator
from pretrain.models.block import MIXERS
from pretrain.models.factory import build_abstract_model
from pretrain.models.types import ComputeConfig
from pretrain.sharding.global_batch import BatchLayout
from pretrain.sharding.mesh import create_mesh
from pretrain.tasks.base import RowDataset
from pretrain.tasks.objectives.registry import create_objective
from pretrain.training.data_loader import add_dropout_keys
from pretrain.training.optimizers import Optimizer
from pretrain.training.train_step import TrainStep
from pretrain.utils.batch import IGNORE_INDEX
from pretrain.utils.prng import derive_key
from tests.support.runs import TINY_OVERRIDES, get_backbone_overrides


class StepHarness:
    """A tiny model with its state, its dataset and its TrainStep."""

    def __init__(self, store, preset, overrides=(), mesh_shape=(1, 1, 1), compute=ComputeConfig()):  # noqa: B008
        config, _ = load_config(preset, TINY_OVERRIDES | dict(overrides))
        self.mesh = create_mesh(mesh_shape)
        self.task = create_objective(config.objective, store.tokenizer, 32)
        model_config = config.model.resolve_sizes(self.task.tokenizer.vocab_size, 32)
        self.model = build_abstract_model(model_config, compute, next_sentence=config.objective.next_sentence)
        self.train_step = TrainStep(
            self.task, self.model, Optimizer(config.optimizer, self.model.param_specs), self.mesh
        )
        self.state = self.train_step.init_state(self.model.init_params(0, self.mesh))
        self.dataset = self.task.create_dataset(store.get_shards("train"), 0)

    def build_batch(self, accumulation=1, edit=lambda batch, rows: batch):
        build_rows = add_dropout_keys(lambda rows: edit(self.dataset.build_rows(rows), rows), derive_key(0, "dropout"))
        return BatchLayout(self.mesh, 8, accumulation).build_host_batch(build_rows, 0).to_device()

    def compute_gradients(self, batch):
        with jax.set_mesh(self.mesh):
            return jax.device_get(jax.jit(self.train_step.compute_gradients)(self.state.params, {}, batch))

    def run_step(self, batch, learning_rate):
        with jax.set_mesh(self.mesh):
            self.state, metrics = self.train_step.jitted(self.state, {}, batch, np.float32(learning_rate))
        return metrics


def unbalance_targets(batch, rows):
    """Remove all targets from the first half of the batch, and a different number from each other row."""
    positions = np.arange(batch["targets"].shape[1])
    batch["targets"][(rows < 4)[:, None] | (positions > 3 * (rows[:, None] - 4))] = IGNORE_INDEX
    if "pair_labels" in batch:
        batch["pair_labels"][rows % 3 == 0] = IGNORE_INDEX
    return batch


def assert_gradients_close(actual, expected):
    scale = max(abs(array).max() for array in expected[0].values())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6 * scale), actual, expected)


@pytest.mark.parametrize("preset", ["bert-tiny", "gpt2-tiny", "llama-tiny"])
def test_gradients_are_independent_of_accumulation_mesh_and_remat(store, preset):
    overrides = {"model.attention_dropout": 0.1}
    single = StepHarness(store, preset, overrides)
    expected = single.compute_gradients(single.build_batch(1, unbalance_targets))
    assert all(
        np.isfinite(array).all() and array.any() for name, array in expected[0].items() if "key.bias" not in name
    )
    assert_gradients_close(single.compute_gradients(single.build_batch(8, unbalance_targets)), expected)
    for mesh_shape, remat in [((2, 2, 2), True), ((1, 2, 1, 2), False)]:
        sharded = StepHarness(store, preset, overrides, mesh_shape, ComputeConfig(remat=remat))
        assert_gradients_close(sharded.compute_gradients(sharded.build_batch(2, unbalance_targets)), expected)


@pytest.mark.parametrize("name", MIXERS)
def test_encoder_decoder_gradients_of_each_backbone_are_independent_of_mesh(store, name):
    overrides = {"model.encoder_layers": 1, "model.attention_dropout": 0.1, "model.init_std": 0.1}
    overrides |= get_backbone_overrides(name) | {"model.embedding_scale": 10}
    single = StepHarness(store, "t5-tiny", overrides)
    expected = single.compute_gradients(single.build_batch(1, unbalance_targets))
    assert all(np.isfinite(array).all() and array.any() for array in expected[0].values())
    sharded = StepHarness(store, "t5-tiny", overrides, (1, 2, 2, 2), ComputeConfig(remat=True))
    assert_gradients_close(sharded.compute_gradients(sharded.build_batch(2, unbalance_targets)), expected)


def test_each_loss_term_is_divided_by_its_global_count(store):
    harness = StepHarness(store, "bert-tiny", {"model.dropout": 0})
    batch = {name: np.asarray(array[0]) for name, array in harness.build_batch(1, unbalance_targets).items()}
    counts = {"mlm_loss": (batch["targets"] >= 0).sum(), "nsp_loss": (batch["pair_labels"] >= 0).sum()}

    def compute_loss(params):
        sums = harness.task.compute_metric_sums(harness.model.bind(params), batch, None)
        return sum(sums[name] / count for name, count in counts.items()), sums

    assert counts["mlm_loss"] != counts["nsp_loss"]
    expected = jax.device_get(jax.jit(jax.grad(compute_loss, has_aux=True))(harness.state.params))
    assert_gradients_close(harness.compute_gradients(harness.build_batch(4, unbalance_targets)), expected)


def test_frozen_params_reach_the_task_as_an_argument_of_the_step(store):
    """The frozen model here replaces every target, so the loss must equal that of a batch with those targets."""
    harness = StepHarness(store, "gpt2-tiny")
    expected_batch = harness.build_batch(2, lambda batch, _: batch | {"targets": batch["targets"].clip(max=0)})
    expected = harness.compute_gradients(expected_batch)[1]["lm_loss"]
    harness.task.frozen_params = {"max_target": np.int32(0)}
    harness.task.apply_frozen_model = lambda params, batch: (
        batch | {"targets": batch["targets"].clip(max=params["max_target"])}
    )
    with jax.set_mesh(harness.mesh):
        _, metrics = harness.train_step(harness.state, harness.build_batch(2), 1e-3)
    assert metrics.sums["lm_loss"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_step_without_targets_decays_only_matrices(store, optimizer):
    overrides = {"optimizer.name": optimizer, "optimizer.weight_decay": 0.5, "model.qk_norm": True}
    harness = StepHarness(store, "bert-tiny", overrides)
    harness.state = harness.state._replace(params=jax.tree.map(lambda array: array + 1, harness.state.params))
    initial = jax.tree.map(np.array, harness.state.params)
    batch = harness.build_batch(
        1, lambda batch, _: batch | {key: np.full_like(batch[key], IGNORE_INDEX) for key in harness.task.label_keys}
    )
    assert harness.run_step(batch, 0.1).is_finite
    for name, param in harness.state.params.items():
        np.testing.assert_allclose(param, initial[name] * (0.95 if name.endswith(".weight") else 1), rtol=1e-6)


def test_bf16_step_keeps_fp32_state_and_updates_every_param(store):
    harness = StepHarness(store, "llama-tiny", {"optimizer.weight_decay": 0}, compute=ComputeConfig("bfloat16"))
    initial = jax.tree.map(np.array, harness.state.params)
    harness.run_step(harness.build_batch(2), 1e-6)
    assert {str(array.dtype) for array in jax.tree.leaves(harness.state[:3])} == {"float32"}
    assert all((initial[name] != param).mean() > 0.9 for name, param in harness.state.params.items())


@pytest.mark.parametrize("preset", ["bert-tiny", "decoder-tiny"])
def test_bf16_gradients_are_close_to_fp32(store, preset):
    overrides = {"model.residual_init": "plain", "model.attention_dropout": 0.1}
    harnesses = [
        StepHarness(store, preset, overrides, compute=ComputeConfig(dtype)) for dtype in ("float32", "bfloat16")
    ]
    expected, actual = (harness.compute_gradients(harness.build_batch(2))[0] for harness in harnesses)
    for name in [name for name in expected if "key.bias" not in name]:
        assert 0 < np.linalg.norm(actual[name] - expected[name]) < 0.05 * np.linalg.norm(expected[name]), name


def test_state_stays_sharded_and_is_donated(store):
    harness = StepHarness(store, "llama-tiny", {"optimizer.name": "muon"}, (2, 2, 2))
    initial_state = harness.state
    for _ in range(2):
        for array in jax.tree.leaves(harness.state):
            assert array.ndim < 2 or array.addressable_shards[0].data.size * 4 == array.size
        harness.run_step(harness.build_batch(), 1e-3)
    assert all(array.is_deleted() for array in jax.tree.leaves(initial_state))
    assert harness.train_step.jitted._cache_size() == 1


def test_evaluation_with_any_batch_size_counts_each_row_once(store):
    harness = StepHarness(store, "bert-tiny")
    dataset = RowDataset(13, harness.dataset.build_rows, 0)
    rows = dataset.build_rows(np.arange(13))
    sums = jax.jit(harness.task.compute_metric_sums)(harness.model.bind(harness.state.params), rows, None)
    counts = harness.task.compute_metric_counts(rows)
    expected = {name: float(sums[name] / counts[name]) for name in sums}
    for batch_size, accumulation in [(4, 2), (32, 1), (32, 1)]:
        layout = BatchLayout(harness.mesh, batch_size, accumulation)
        actual = LossEvaluator(harness.task, harness.model, dataset, layout).evaluate(harness.state.params)
        assert {name: actual[name] for name in sums} == pytest.approx(expected, rel=1e-5)
