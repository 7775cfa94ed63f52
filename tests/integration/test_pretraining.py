"""Whole pretraining runs, through the Python API."""

import json
import shutil
from contextlib import contextmanager
from unittest import mock

import jax
import numpy as np
import pytest

import pretrain
from pretrain import PretrainError, UserError
from pretrain.distributed.directory_lock import lock_directory
from pretrain.models.block import MIXERS
from pretrain.training.train_step import TrainStep
from pretrain.training.trainer import Trainer
from tests.support.corpus import generate_document, write_corpus
from tests.support.runs import (
    TINY_OVERRIDES,
    assert_same_params,
    get_backbone_overrides,
    get_metric_values,
    list_checkpoint_steps,
    read_directory,
    train_tiny,
)

TIMING_KEYS = ("seconds", "tokens_per_second", "mfu")


def read_untimed_metrics(run):
    return [{key: value for key, value in row.items() if key not in TIMING_KEYS} for row in pretrain.Run(run).metrics()]


def create_interrupting_callback(step):
    def raise_after_step(update):
        if update.metrics.get("step", 0) > step:
            raise KeyboardInterrupt

    return raise_after_step


@pytest.fixture(scope="module")
def finished_run(corpus, tmp_path_factory):
    return train_tiny("gpt2-tiny", corpus, tmp_path_factory.mktemp("finished_run")).path


@pytest.fixture
def run(finished_run, tmp_path):
    """A copy of the finished run at another path."""
    return shutil.copytree(finished_run, tmp_path / "run")


def test_finished_run_has_documented_files_and_is_not_modified(run, corpus):
    assert get_metric_values(run, "step") == [1, 2, 3, 4, 5, 6] and len(get_metric_values(run, "eval_loss")) == 2
    assert get_metric_values(run, "tokens")[0] == 8 * 32 and min(get_metric_values(run, "tokens_per_second")) > 0
    assert get_metric_values(run, "loss")[0] == pytest.approx(np.log(401), abs=0.1)
    assert list_checkpoint_steps(run) == [4, 6]
    expected_files = read_directory(run)
    assert pretrain.load(run, step=4).config.vocab_size == 401
    train_tiny(run / "config.yaml", corpus, run)
    assert read_directory(run) == expected_files


def test_resume_after_every_step_matches_uninterrupted_run(tmp_path, store):
    (tmp_path / "a.txt").write_text("\n".join(generate_document(seed, 4) for seed in range(0, 14, 2)))
    overrides = {"epochs": 3, "checkpoint.every": 1, "data.document": "line", "tokenizer.path": store.path}
    uninterrupted = train_tiny("bert-tiny", tmp_path / "a.txt", tmp_path / "uninterrupted", overrides)
    steps = get_metric_values(uninterrupted, "step")[-1]
    assert 4 <= steps <= 9
    for step in range(1, steps):
        with pytest.raises(KeyboardInterrupt):
            train_tiny(
                "bert-tiny",
                tmp_path / "a.txt",
                tmp_path / "run",
                overrides,
                progress=create_interrupting_callback(step),
            )
        assert list_checkpoint_steps(tmp_path / "run")[-1] == step
    resumed = train_tiny("bert-tiny", tmp_path / "a.txt", tmp_path / "run", overrides)
    assert read_untimed_metrics(resumed) == read_untimed_metrics(uninterrupted)
    assert_same_params(uninterrupted, resumed)


@pytest.mark.parametrize("name", MIXERS)
def test_resume_with_each_backbone_is_bit_identical(name, store, tmp_path):
    overrides = get_backbone_overrides(name) | {"model.encoder_layers": 1, "steps": 4, "eval_every": 4}
    uninterrupted = train_tiny("t5-tiny", store, tmp_path / "uninterrupted", overrides)
    with pytest.raises(KeyboardInterrupt):
        train_tiny("t5-tiny", store, tmp_path / "run", overrides, progress=create_interrupting_callback(2))
    assert read_untimed_metrics(train_tiny("t5-tiny", store, tmp_path / "run", overrides)) == read_untimed_metrics(
        uninterrupted
    )
    assert_same_params(uninterrupted, tmp_path / "run")


def test_resume_with_corrupt_checkpoint_uses_previous_step(run, finished_run, corpus, caplog):
    shutil.rmtree(run / "checkpoints" / "step-00000006" / "arrays" / "state" / "ocdbt.process_0")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    with pytest.raises(UserError, match="is corrupt"):
        pretrain.load(run)
    train_tiny("gpt2-tiny", corpus, run)
    assert "step 4 is used instead" in caplog.text and read_untimed_metrics(run) == read_untimed_metrics(finished_run)
    assert_same_params(run, finished_run)


def test_resume_with_more_steps_and_other_mesh_extends_run(run, finished_run, corpus):
    train_tiny("gpt2-tiny", corpus, run, {"steps": 46, "accumulation": 2}, device_count=2)
    assert read_untimed_metrics(run)[:6] == read_untimed_metrics(finished_run)
    assert get_metric_values(run, "step") == list(range(1, 47))
    assert get_metric_values(run, "learning_rate")[5:8] == pytest.approx([1.5e-3, 2.25e-3, 3e-3])
    assert get_metric_values(run, "eval_loss")[-1] < get_metric_values(run, "eval_loss")[1] - 1


def test_logged_learning_rate_equals_applied_rate(store, tmp_path):
    # The magnitude of Adam's first update equals the learning rate.
    run = train_tiny("gpt2-tiny", store, tmp_path, {"steps": 2, "optimizer.warmup": 2, "checkpoint.every": 1})
    scales = pretrain.load(run, step=1).weights["backbone.final_norm.scale"]
    assert np.median(abs(scales - 1)) == pytest.approx(get_metric_values(run, "learning_rate")[0], rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"batch_size": 4}, "batch_size was 8"),
        ({"seq_len": 16}, "seq_len was 32"),
        ({"model.layers": 2}, "model.layers was 1"),
        ({"optimizer.learning_rate": 0.1}, "optimizer.learning_rate was"),
        ({"tokenizer.vocab_size": 400}, "tokenizer.vocab_size was 401"),
        ({"data.holdout": 0.2}, "data.holdout was 0.1"),
        ({"data.weights": [2]}, "data.weights was None"),
        ({"steps": 3}, "has completed 6 steps"),
    ],
)
def test_resume_with_changed_fixed_key_raises(run, corpus, overrides, message):
    expected_files = read_directory(run)
    with pytest.raises(UserError, match=f"Cannot resume.*{message}"):
        train_tiny("gpt2-tiny", corpus, run, {"steps": 8} | overrides)
    assert read_directory(run) == expected_files


def test_resume_rejects_changed_data_and_accepts_equivalent_store(run, store, tmp_path):
    other, expected_files = write_corpus(tmp_path / "other", 59), read_directory(run)
    with pytest.raises(UserError, match=r"Cannot resume.*059\.txt was removed"):
        train_tiny("gpt2-tiny", other, run)
    for overrides, message in [({"tokenizer.path": store.path}, "the data is not"), ({}, "the tokenizer is not")]:
        with pytest.raises(UserError, match=message):
            train_tiny(
                "gpt2-tiny", pretrain.prepare("gpt2-tiny", other, tmp_path / message, TINY_OVERRIDES | overrides), run
            )
    assert read_directory(run) == expected_files
    assert get_metric_values(train_tiny("gpt2-tiny", store, run, {"steps": 7}), "step")[-1] == 7


@pytest.mark.parametrize(
    ("overrides", "device_count", "message"),
    [
        ({"batch_size": 6}, 4, "batch_size=6 must be divisible by the 4 devices"),
        ({"accumulation": 3}, 1, "accumulation=3 must divide"),
        ({"mesh.fsdp": 3}, 4, "does not match the 4 device"),
        ({"mesh.tensor": 8}, 8, "model.heads=4 must be divisible by mesh.tensor"),
        ({"objective.name": "masked"}, 1, "needs model.causal=false"),
        ({"objective.name": "casual"}, 1, "Did you mean 'causal'"),
        ({"objective.next_sentence": True}, 1, "no effect"),
        ({"data.weights": [1, 2]}, 1, "2 value.s. for 1 source"),
        ({"data.format": "jsonl"}, 1, "not valid JSON Lines"),
    ],
)
def test_train_with_invalid_config_raises_before_writing(corpus, tmp_path, overrides, device_count, message):
    with pytest.raises(UserError, match=message):
        train_tiny("gpt2-tiny", corpus, tmp_path / "run", overrides, device_count)
    assert not any(read_directory(tmp_path).values())


def test_train_with_contradicting_vocab_size_raises(store, tmp_path):
    with pytest.raises(UserError, match=r"model\.vocab_size=300 contradicts the tokenizer's 401"):
        train_tiny("gpt2-tiny", store, tmp_path, {"model.vocab_size": 300})
    with pytest.raises(UserError, match=r"prepared with tokenizer\.vocab_size=401, not 300"):
        train_tiny("gpt2-tiny", store, tmp_path, {"tokenizer.vocab_size": 300})


def test_unstarted_run_accepts_changed_config(corpus, tmp_path):
    with pytest.raises(UserError, match="contradicts"):
        train_tiny("gpt2-tiny", corpus, tmp_path, {"model.vocab_size": 401, "tokenizer.vocab_size": 400})
    assert list_checkpoint_steps(train_tiny("gpt2-tiny", corpus, tmp_path, {"model.vocab_size": 401})) == [4, 6]


def test_train_in_locked_or_foreign_directory_raises(run, corpus):
    with lock_directory(run, "run.json", ""), pytest.raises(UserError, match="Another job is writing"):
        train_tiny("gpt2-tiny", corpus, run)
    with pytest.raises(UserError, match="already contains other files"):
        train_tiny("gpt2-tiny", corpus, run.parent)


def test_load_of_missing_run_or_step_raises(run, tmp_path):
    with pytest.raises(UserError, match="not a run or a Hugging Face directory"):
        pretrain.load(tmp_path)
    with pytest.raises(UserError, match=r"only of \[4, 6\]"):
        pretrain.load(run, step=5)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="has no checkpoint"):
        pretrain.load(run)


@contextmanager
def inject_infinity(target, first_update):
    """Add infinity to the loss, the gradient or the optimizer state, from update number `first_update` on."""
    train_step, compute_gradients = TrainStep._train_step, TrainStep.compute_gradients

    def run_faulty_step(self, state, *arguments):
        offset = jax.numpy.where(state.update_count + 1 >= first_update, np.inf, 0)

        def add_offset(tree, name):
            return jax.tree.map(lambda array: array + offset, tree) if name == target else tree

        def compute_faulty_gradients(*arguments):
            gradients, sums = compute_gradients(*arguments)
            return add_offset(gradients, "gradient"), add_offset(sums, "loss")

        with mock.patch.object(TrainStep, "compute_gradients", compute_faulty_gradients):
            return train_step(self, state._replace(variance=add_offset(state.variance, "state")), *arguments)

    with mock.patch.object(TrainStep, "_train_step", run_faulty_step):
        yield


@pytest.mark.parametrize(
    ("target", "update", "steps"), [("loss", 3, 50), ("gradient", 4, 50), ("gradient", 4, 4), ("state", 3, 50)]
)
def test_non_finite_step_is_never_saved(store, tmp_path, target, update, steps):
    with inject_infinity(target, update), pytest.raises(PretrainError, match="finite") as error:
        train_tiny("gpt2-tiny", store, tmp_path, {"steps": steps, "checkpoint.every": 1})
    assert error.value.exit_status == 1 and get_metric_values(tmp_path, "step")[-1] < 10
    assert list_checkpoint_steps(tmp_path) == [update - 2, update - 1]
    assert all(np.isfinite(weight).all() for weight in pretrain.load(tmp_path).weights.values())
    assert "Infinity" not in (tmp_path / "metrics.jsonl").read_text()


def test_loss_on_random_text_converges_to_entropy(store, tmp_path):
    """If targets leaked into the inputs, the loss would fall far below the entropy."""
    letters = np.random.default_rng(0).choice(list("BDFJQXYZ"), 60_000)
    (tmp_path / "a.txt").write_text("".join(letters))
    overrides = {"tokenizer.path": store.path, "steps": 150, "checkpoint.every": 999, "optimizer.learning_rate": 0.01}
    losses = get_metric_values(train_tiny("gpt2-tiny", tmp_path / "a.txt", tmp_path / "run", overrides), "loss")
    assert np.mean(losses[-20:]) == pytest.approx(np.log(8), abs=0.03)


def test_token_counter_above_32_bits_does_not_overflow(store, tmp_path):
    run_trainer = Trainer.train

    def train_from_large_count(trainer, state, progress, *arguments):
        progress.counters.tokens = 2**32 - 1
        run_trainer(trainer, state, progress, *arguments)

    with mock.patch.object(Trainer, "train", train_from_large_count):
        train_tiny("gpt2-tiny", store, tmp_path, {"steps": 1})
    assert get_metric_values(train_tiny("gpt2-tiny", store, tmp_path, {"steps": 2}), "tokens") == [
        2**32 + 255,
        2**32 + 511,
    ]


def test_mixture_weights_determine_generated_language(store, tmp_path):
    for name, seeds in {"latin": range(0, 40, 2), "cyrillic": range(1, 40, 2)}.items():
        (tmp_path / f"{name}.jsonl").write_text(
            "".join(json.dumps({"text": generate_document(seed)}) + "\n" for seed in seeds)
        )
    sources = [tmp_path / "latin.jsonl", tmp_path / "cyrillic.jsonl"]
    overrides = {
        "tokenizer.path": store.path,
        "steps": 60,
        "checkpoint.every": 999,
        "eval_every": 999,
        "optimizer.learning_rate": 0.01,
    }
    for weights, is_latin in [("999,1", True), ("1,999", False)]:
        run = train_tiny("gpt2-tiny", sources, tmp_path / weights, overrides | {"data.weights": weights})
        assert pretrain.load(run).generate("", top_k=5, max_tokens=20).isascii() == is_latin


def test_tensorboard_after_resume_has_each_step_once(run, corpus):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    shutil.rmtree(run / "checkpoints" / "step-00000006")
    train_tiny("gpt2-tiny", corpus, run)
    points = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [point.step for point in points] == get_metric_values(run, "step")
    assert [point.value for point in points] == pytest.approx(get_metric_values(run, "loss"))


def test_wandb_receives_metrics(store, tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    run = train_tiny("gpt2-tiny", store, tmp_path / "run", {"tracking.wandb": "tests"})
    wandb.teardown()
    log = next(run.path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert str(get_metric_values(run, "eval_loss")[-1]).encode() in log


@pytest.mark.parametrize(("profile_steps", "count"), [("3-4", 2), (6, 1)])
def test_profiler_traces_selected_steps_without_changing_params(finished_run, corpus, tmp_path, profile_steps, count):
    run = train_tiny("gpt2-tiny", corpus, tmp_path, {"profile_steps": profile_steps})
    [trace] = run.profile_directory.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    names = [event.name for plane in planes for line in plane.lines for event in line.events]
    assert names.count("PjitFunction(jit(_train_step))") == 2 * count  # JAX records each call twice
    assert_same_params(run, finished_run)


def test_validation_loss_is_independent_of_training_mask_rate(store, tmp_path):
    frozen_overrides = {"steps": 1, "optimizer.learning_rate": 1e-12}
    runs = [
        train_tiny("encoder-tiny", store, tmp_path / rate, frozen_overrides | {"objective.mask_rate": rate})
        for rate in ("0.1", "0.5")
    ]
    assert get_metric_values(runs[0], "eval_loss") == pytest.approx(get_metric_values(runs[1], "eval_loss"), rel=1e-6)


@pytest.mark.parametrize("steps", [6, 7])
def test_resume_with_changed_family_stores_it(run, corpus, steps):
    train_tiny("gpt2-tiny", corpus, run, {"steps": steps, "model.family": "GPT2"})
    assert list_checkpoint_steps(run)[-1] == steps
    assert pretrain.load(run).config.family == "gpt2"


def test_run_with_unknown_stored_family_loads_and_resumes(run, corpus):
    """Release 0.1 stored `model.family` without validating it."""
    metadata = json.loads((run / "run.json").read_text())
    metadata["config"]["model"]["family"] = "gpt-2"
    (run / "run.json").write_text(json.dumps(metadata))
    assert pretrain.load(run).config.family is None
    assert list_checkpoint_steps(train_tiny("gpt2-tiny", corpus, run, {"steps": 7})) == [6, 7]


def test_named_evaluator_logs_metrics_with_its_name_as_suffix(store, tmp_path):
    run_trainer = Trainer.train

    def train_with_probe(trainer, *arguments):
        trainer.evaluators["probe"] = lambda params, _: {"param_count": len(params)}
        run_trainer(trainer, *arguments)

    with mock.patch.object(Trainer, "train", train_with_probe):
        run = train_tiny("gpt2-tiny", store, tmp_path)
    assert get_metric_values(run, "eval_param_count/probe") == [len(pretrain.load(run).weights)] * 2
    assert len(get_metric_values(run, "eval_loss")) == 2
