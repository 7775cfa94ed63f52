"""The forward pass of every backbone, and cached decoding against it. The tests share their compiled models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pretrain.config.generation import GenerationConfig
from pretrain.config.model import LoraConfig
from pretrain.generation.generate import collect_sequences, generate_ids
from pretrain.kernels.dropout import DropoutKeys
from pretrain.kernels.matmul import multiply_weight
from pretrain.models.backbone import Backbone
from pretrain.models.block import MIXERS, MLP_TYPES
from pretrain.models.factory import build_abstract_model
from pretrain.models.layers.mlp import Mlp
from pretrain.models.params import get_named_params
from pretrain.models.task_model import Readout, TaskModel
from pretrain.models.types import ComputeConfig, ModelInputs
from tests.support.models import (
    GENERATIVE_MODELS,
    MODELS,
    SOURCE,
    TOKENS,
    build_model,
    compute_logits,
    get_model,
    load_model_config,
    pack_row,
)


@pytest.mark.parametrize("name", MODELS)
def test_backbone_with_packed_documents_isolates_each_document(name):
    model = get_model(name)
    documents = np.split(TOKENS[0, :18], [7])
    sources = np.split(SOURCE[0, :17], [12])
    logits = compute_logits(model, pack_row(*documents, source=sources))[0]
    for actual, document, source in zip(np.split(logits[:18], [7]), documents, sources, strict=True):
        expected = compute_logits(model, pack_row(document, source=[source]))[0, : len(actual)]
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    edited = compute_logits(model, pack_row(documents[0] * 0, documents[1], source=[sources[0] * 0, sources[1]]))
    np.testing.assert_array_equal(edited[0, 7:18], logits[7:18])


@pytest.mark.parametrize("name", MODELS)
def test_backbone_attends_to_later_tokens_only_in_an_encoder(name):
    model = get_model(name)
    change = np.arange(20) == 12
    before = compute_logits(model, pack_row(*TOKENS, source=[*SOURCE]))
    after = compute_logits(model, pack_row(*(TOKENS + change) % 50, source=[*SOURCE]))
    assert (before[0, :12] == after[0, :12]).all() == (name in GENERATIVE_MODELS)
    assert (before[0, 13] != after[0, 13]).any()
    if model.backbone.encoder:
        changed_source = (SOURCE + change) % 50
        encode = jax.jit(lambda model, source: model.backbone.encode(source)[0].hidden)
        assert (encode(model, pack_row(*SOURCE)) != encode(model, pack_row(*changed_source)))[0, 11].any()
        assert (before != compute_logits(model, pack_row(*TOKENS, source=[*changed_source])))[0, 0].any()


@pytest.mark.parametrize("name", [f"{name} t5-tiny" for name in MIXERS])
def test_backbone_traces_with_the_symbolic_batch_size_of_a_stablehlo_export(name):
    tokens = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 20"), "int32")
    model = get_model(name)
    logits = jax.eval_shape(lambda ids: compute_logits(model, ModelInputs.from_tokens(ids, ids)), tokens)
    assert logits.shape == (*tokens.shape, 50)


def test_backbone_in_bfloat16_is_close_to_float32():
    models = (
        build_model("llama-tiny", {"model.init_std": 0.05}, ComputeConfig(dtype)) for dtype in ("float32", "bfloat16")
    )
    expected, actual = (compute_logits(model, ModelInputs.from_tokens(TOKENS)) for model in models)
    assert actual.dtype == jnp.float32
    assert 0 < abs(actual - expected).max() < 0.03 * abs(expected).max()


def test_dropout_depends_on_the_row_keys_and_not_on_the_batch_index():
    model = build_model("gpt2-tiny", {"model.dropout": 0.2, "model.attention_dropout": 0.2})
    keys = np.array([[1, 2], [3, 4], [1, 2]], np.uint32)
    logits = compute_logits(model, ModelInputs.from_tokens(TOKENS.repeat(3, 0)), DropoutKeys(keys))
    np.testing.assert_allclose(logits[0], logits[2], atol=1e-5)
    assert not np.allclose(logits[0], logits[1], atol=0.1)


@pytest.mark.parametrize("name", GENERATIVE_MODELS)
def test_cached_decoding_in_a_batch_equals_the_uncached_forward_pass(name):
    model = get_model(name)
    prompts = [[3], TOKENS[0, :11].tolist()]
    steps = generate_ids(model, prompts, GenerationConfig(temperature=0, max_tokens=9), stop_token_ids=[])
    for prompt, generated in zip(prompts, collect_sequences(steps, 2), strict=True):
        prefix = [0] if model.backbone.encoder else prompt
        logits = compute_logits(model, pack_row([*prefix, *generated], source=[prompt]))[0, len(prefix) - 1 :]
        assert logits.argmax(-1)[:9].tolist() == generated


@pytest.mark.parametrize("name", [f"{name} t5-tiny" for name in MIXERS])
def test_beam_search_with_a_beam_per_token_finds_the_most_probable_sequence(name):
    model = get_model(name)
    source = SOURCE[0, :5].tolist()
    scores = []
    for first_token in range(50):
        log_probs = jax.nn.log_softmax(compute_logits(model, pack_row([0, first_token], source=[source]))[0, :2])
        scores.append(log_probs[0, first_token] + log_probs[1])
    steps = generate_ids(model, [source], GenerationConfig(beams=50, max_tokens=2), [])
    assert collect_sequences(steps, 1) == [[*divmod(np.array(scores).argmax(), 50)]]


def test_backbone_with_output_positions_returns_only_those_positions():
    backbone = get_model("bert").backbone
    inputs = ModelInputs.from_tokens(TOKENS)
    output_positions = np.array([[19, 0, 7]])
    forward = jax.jit(Backbone.__call__)
    expected = forward(backbone, inputs).hidden[:, output_positions[0]]
    np.testing.assert_allclose(forward(backbone, inputs, None, output_positions).hidden, expected, atol=1e-5)


def test_apply_layer_with_one_block_bound_at_a_time_equals_the_forward_pass():
    model = get_model("local llama")
    abstract_model = build_abstract_model(model.backbone.config)
    params = {name: param[...] for name, param in get_named_params(model).items()}
    inputs = pack_row(*TOKENS)
    stream = model.backbone.embed(model.backbone.embed_tokens(inputs), inputs)
    layer_inputs = model.backbone.build_layer_inputs(inputs)
    for index in range(model.backbone.config.layers):
        block_params = {name: value for name, value in params.items() if f".blocks.{index}." in name}
        stream, _, _ = abstract_model.bind(block_params).backbone.apply_layer(index, stream, layer_inputs)
    actual = model.compute_logits(model.backbone.apply_final_norm(stream))
    np.testing.assert_allclose(actual, compute_logits(model, inputs), atol=1e-4)


class MlpWithAuxLoss(Mlp):
    def __call__(self, x):
        return super().__call__(x)[0], {"aux_loss": (self.up.weight[...] ** 2).sum(), "layer_count": jnp.float32(1)}


@pytest.mark.parametrize("remat", [False, True])
def test_aux_metrics_are_summed_over_both_stacks_and_are_differentiable(remat, monkeypatch):
    monkeypatch.setitem(MLP_TYPES, "dense", MlpWithAuxLoss)
    model = build_model("t5-tiny", {"model.layers": 2, "model.encoder_layers": 1}, ComputeConfig(remat=remat))

    def compute_aux_loss(model):
        aux_metrics = model.backbone(ModelInputs.from_tokens(TOKENS, SOURCE)).aux_metrics
        return aux_metrics["aux_loss"], aux_metrics

    gradients, aux_metrics = jax.jit(jax.grad(compute_aux_loss, has_aux=True))(model)
    weights = {name: np.asarray(param[...]) for name, param in get_named_params(model).items() if "up.weight" in name}
    assert aux_metrics["layer_count"] == len(weights) == 3
    assert aux_metrics["aux_loss"] == pytest.approx(sum((weight**2).sum() for weight in weights.values()), rel=1e-5)
    for name, weight in weights.items():
        np.testing.assert_allclose(get_named_params(gradients)[name][...], 2 * weight, rtol=1e-6)


@pytest.mark.parametrize("pooling", ["first", "mean"])
def test_task_model_returns_the_aux_metrics_of_its_backbone(pooling, monkeypatch):
    monkeypatch.setitem(MLP_TYPES, "dense", MlpWithAuxLoss)
    config = load_model_config("bert-tiny", {"model.layers": 2})
    model = TaskModel(config, Readout(kind="embedding", pooling=pooling), ComputeConfig(), nnx.Rngs(0))
    _, aux_metrics = jax.jit(lambda model: model(ModelInputs.from_tokens(TOKENS), 1, None))(model)
    assert aux_metrics["layer_count"] == 2


@pytest.mark.parametrize("rank", [None, 2])
def test_compute_matmul_is_used_by_every_linear_layer_and_adapter(rank):
    weight_shapes = []

    def record_matmul(x, weight, bias, dtype):
        weight_shapes.append(weight.shape)
        return multiply_weight(x, weight, bias, dtype)

    config = load_model_config("gpt2-tiny", {"model.layers": 1})
    model = build_abstract_model(config, ComputeConfig(matmul=record_matmul), lora=LoraConfig(rank=rank)).module
    jax.eval_shape(compute_logits, model, ModelInputs.from_tokens(TOKENS))
    expected = []
    for input_dim, output_dim in [(32, 32)] * 4 + [(32, 128), (128, 32)]:
        expected.append((input_dim, output_dim))
        if rank:
            expected += [(input_dim, rank), (rank, output_dim)]
    assert weight_shapes == expected


def test_remat_policy_selects_the_saved_activations():
    def count_saved_values(policy):
        model = build_model("gpt2-tiny", {"model.layers": 1}, ComputeConfig(remat=True, remat_policy=policy))
        inputs = ModelInputs.from_tokens(TOKENS)
        residuals = jax.eval_shape(lambda model: jax.vjp(lambda model: model.backbone(inputs).hidden, model)[1], model)
        return sum(residual.size for residual in jax.tree.leaves(residuals))

    mlp_hidden_size = 20 * 128
    assert count_saved_values(jax.checkpoint_policies.everything_saveable) > count_saved_values(None) + mlp_hidden_size
