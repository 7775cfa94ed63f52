"""The Triton kernels against their references, in Triton's interpreter."""

import logging
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pretrain
from pretrain.kernels import registry
from pretrain.kernels.attention.reference import AttentionConfig, compute_attention
from pretrain.kernels.cross_entropy import chunked
from pretrain.kernels.normalization.reference import NormConfig
from pretrain.kernels.types import AttentionSpec, CrossEntropySpec, MlpSpec, NormSpec, RopeSpec
from pretrain.kernels.verification import measure_error
from tests.support.runs import get_metric_values, train_tiny

pytestmark = pytest.mark.torch  # the interpreter takes PyTorch tensors

TOLERANCE = 1e-5
list_candidates = registry.list_candidates
HEAD_COUNTS = [(1, 1), (2, 2), (3, 1), (4, 2)]  # query heads, KV heads
HEAD_DIMS = [8, 24, 64, 128]


def list_gpu_candidates(operation, spec, *_):
    return list_candidates(operation, spec, "gpu")


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    from tests.support.triton_interpreter import interpret_call

    with (
        mock.patch("jax_triton.triton_call", interpret_call),
        mock.patch.object(registry, "rank_kernels", lambda _, kernels, *rest: list(kernels)),  # Triton's comes first
    ):
        yield


def assert_matches_reference(operation, spec):
    assert measure_error(list_gpu_candidates(operation, spec)["triton"], spec, "float32") < TOLERANCE


def generate_segments(random, seq_len, max_document_length):
    """Return [2, seq_len] ids of documents of random lengths. The second row ends in padding."""
    lengths = random.integers(1, max_document_length + 1, (2, seq_len))
    segments = np.stack([np.repeat(1 + np.arange(seq_len), row)[:seq_len] for row in lengths])
    segments[1, random.integers(seq_len) :] = 0
    return jnp.asarray(segments)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("seed", "max_document_length", "window"), [(0, 2, None), (1, 40, 7), (2, 150, None), (3, 400, 65)]
)
def test_attention_on_generated_packings_matches_reference(causal, seed, max_document_length, window):
    config = AttentionConfig(causal, window)
    random = np.random.default_rng([seed, causal])
    segments = generate_segments(random, random.choice([128, 165, 192]), max_document_length)
    head_counts = HEAD_COUNTS[(seed + causal) % 4]
    head_dim = int(random.choice(HEAD_DIMS))
    kernel = list_gpu_candidates("attention", AttentionSpec((config,), 0, *head_counts, head_dim, 0))["triton"]
    cotangent, *qkv = (
        random.standard_normal((*segments.shape, head_counts[index], head_dim), np.float32) for index in (0, 0, 1, 1)
    )

    def evaluate(attend):
        output, backward = jax.vjp(lambda *qkv: attend(*qkv, segments, config, None), *qkv)
        return output, *backward(cotangent)

    for actual, expected in zip(*jax.jit(lambda: (evaluate(kernel), evaluate(compute_attention)))(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=2e-5)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_attention_skips_blocks_of_other_documents():
    """A block that was loaded and then masked would spread its NaN values, as 0 * NaN is NaN."""
    segments = jnp.repeat(jnp.array([[1, 2, 3]]), 128, axis=1)
    config = AttentionConfig(False)
    kernel = list_gpu_candidates("attention", AttentionSpec((config,), 384, 1, 1, 16, 3))["triton"]
    x = jnp.where(segments == 2, 1.0, jnp.nan)[..., None, None] * jnp.ones(16)
    output, backward = jax.vjp(lambda *qkv: kernel(*qkv, segments, config, None), x, x, x)
    assert all(np.isfinite(array[segments == 2]).all() for array in (output, *backward(x)))


@settings(max_examples=6)
@given(
    st.sampled_from(HEAD_COUNTS),
    st.sampled_from(HEAD_DIMS),
    st.sampled_from([None, NormConfig(False, 1e-6), NormConfig(False, 0.5)]),
)
def test_rope_on_generated_shapes_matches_reference(head_counts, head_dim, qk_norm):
    assert_matches_reference("rope", RopeSpec(*head_counts, head_dim, qk_norm))


@settings(max_examples=8)
@given(st.integers(8, 600), st.booleans(), st.booleans(), st.booleans(), st.sampled_from([0.0, 0.1, 0.6]))
def test_norm_on_generated_shapes_matches_reference(width, center, has_bias, pre_norm, dropout_rate):
    with mock.patch("pretrain.kernels.normalization.triton.MAX_BACKWARD_PROGRAMS", 2):  # so that each one loops
        assert_matches_reference("norm", NormSpec(width, NormConfig(center, 0.1), has_bias, pre_norm, dropout_rate))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "relu"])
@settings(max_examples=4)
@given(st.sampled_from([64, 192]), st.integers(1, 40), st.booleans(), st.booleans())
def test_mlp_on_generated_shapes_matches_reference(activation, width, eighth_of_mlp_dim, gated, has_bias):
    assert_matches_reference("mlp", MlpSpec(width, 8 * eighth_of_mlp_dim, activation, gated, has_bias))


@settings(max_examples=4)
@given(st.integers(130, 700), st.booleans())
def test_cross_entropy_on_generated_shapes_matches_reference(vocab_size, has_bias):
    with (
        mock.patch("pretrain.kernels.cross_entropy.triton.MAX_BLOCK", 256),
        mock.patch.multiple(chunked, FUSED_LOGITS_PER_CHUNK=2**15, is_cpu_backend=lambda: False),  # pads the vocabulary
    ):
        assert_matches_reference("cross_entropy", CrossEntropySpec(vocab_size, has_bias))


def test_cross_entropy_accuracy_splits_ties_and_ignores_padding():
    kernel = list_gpu_candidates("cross_entropy", CrossEntropySpec(4, False))["triton"]
    logits = jnp.array([[[0.0, 5, 1, 1], [0, 5, 1, 1], [3, 3, 0, 0], [9, 0, 0, 0]]])
    assert kernel(logits, jnp.eye(4), None, jnp.array([[1, 2, 0, -1]]))[1] == 1 + 0 + 0.5


@pytest.mark.parametrize(
    ("operation", "spec"),
    [
        ("attention", AttentionSpec((AttentionConfig(True), AttentionConfig(False, 1)), 8, 2, 1, 16, 4)),
        ("rope", RopeSpec(2, 1, 16, NormConfig(False, 1e-6))),
        ("norm", NormSpec(832, NormConfig(True, 1e-5), has_bias=True, pre_norm=True, dropout_rate=0.1)),
        ("mlp", MlpSpec(256, 128, "relu", gated=False, has_bias=True)),
        ("cross_entropy", CrossEntropySpec(130, has_bias=True)),
    ],
)
def test_start_up_check_in_bf16_has_a_margin(operation, spec):
    assert 0 < measure_error(list_gpu_candidates(operation, spec)["triton"], spec, "bfloat16") < 0.01


SHORT_RUN_OVERRIDES = {
    "steps": 3,
    "seq_len": 24,
    "batch_size": 4,
    "eval_tokens": 1,
    "model.width": 64,
    "model.layers": 2,
}
SHORT_RUN_OVERRIDES |= {"model.residual_init": "plain", "optimizer.warmup": 0, "model.mlp_width": 96}


@pytest.mark.parametrize(
    ("preset", "overrides", "mesh"),
    [
        ("bert-tiny", {}, {}),
        ("gpt2-tiny", {"accumulation": 2}, {}),
        ("encoder-tiny", {"model.window": 5, "model.heads": 2}, {"mesh.data": 2, "mesh.context": 2}),
        ("decoder-tiny", {"model.heads": 4, "model.kv_heads": 2, "remat": True}, {"mesh.fsdp": 2, "mesh.tensor": 2}),
        ("gpt2-tiny", {"model.layers": 1}, {"mesh.tensor": 2, "mesh.context": 2}),
    ],
)
def test_training_through_triton_kernels_matches_portable_run(store, tmp_path, caplog, preset, overrides, mesh):
    overrides = SHORT_RUN_OVERRIDES | overrides
    train_tiny(preset, store, tmp_path / "portable", overrides)
    with mock.patch.object(registry, "list_candidates", list_gpu_candidates), caplog.at_level(logging.INFO, "pretrain"):
        train_tiny(preset, store, tmp_path / "fused", overrides | mesh, device_count=4 if mesh else 1)
    assert "triton attention" in caplog.text and "triton norm, triton mlp, triton cross_entropy" in caplog.text
    assert "is not used" not in caplog.text
    for metric in ("loss", "gradient_norm", "eval_loss"):
        np.testing.assert_allclose(
            get_metric_values(tmp_path / "fused", metric), get_metric_values(tmp_path / "portable", metric), rtol=2e-5
        )


@pytest.mark.parametrize("overrides", [{}, {"lora.rank": 2}])
def test_finetuning_through_triton_kernels_matches_portable_run(store, tmp_path, overrides):
    train_tiny("decoder-tiny", store, tmp_path / "base", SHORT_RUN_OVERRIDES | {"steps": 1})
    rows = [f"{'river stone ' * (1 + index % 5)}{index},{index % 2}\n" for index in range(20)]
    (tmp_path / "train.csv").write_text("text,label\n" + "".join(rows))
    overrides = overrides | {"steps": 3, "batch_size": 4, "log_every": 1, "dtype": "float32"}
    with mock.patch("pretrain.sharding.hardware.get_device_counts", return_value=(1, 1)):
        pretrain.finetune("classification", tmp_path / "base", tmp_path / "train.csv", tmp_path / "portable", overrides)
        with mock.patch.object(registry, "list_candidates", list_gpu_candidates):
            pretrain.finetune(
                "classification", tmp_path / "base", tmp_path / "train.csv", tmp_path / "fused", overrides
            )
    for metric in ("loss", "gradient_norm", "eval_loss"):
        np.testing.assert_allclose(
            get_metric_values(tmp_path / "fused", metric), get_metric_values(tmp_path / "portable", metric), rtol=1e-4
        )
