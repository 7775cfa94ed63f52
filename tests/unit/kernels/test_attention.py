"""The reference, portable, splash and cuDNN attention kernels."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pretrain.kernels.attention import blockwise, reference
from pretrain.kernels.attention.cudnn import CudnnAttention, compute_document_spans
from pretrain.kernels.attention.reference import NO_EXTRA_INPUTS, AttentionConfig, AttentionExtraInputs
from pretrain.kernels.attention.sharded import ShardedAttention
from pretrain.kernels.attention.splash import SplashAttention
from pretrain.kernels.dropout import DropoutKeys
from pretrain.kernels.types import AttentionSpec
from pretrain.kernels.verification import verify_kernel
from pretrain.sharding.mesh import MeshShape, create_mesh
from tests.support.kernels import assert_trees_close, draw_normal, evaluate_with_gradients

CONFIGS = [AttentionConfig(causal, window) for window in (None, 5) for causal in (True, False)]
DROPOUT_KEYS = DropoutKeys(jnp.array([[1, 2], [3, 4]], jnp.uint32))


def build_inputs(seq_len, head_dim=8):
    q, k, v = draw_normal((2, seq_len, 4, head_dim), (2, seq_len, 2, head_dim), (2, seq_len, 2, head_dim))
    return q, k, v, jnp.array([[1] * 7 + [2] * (seq_len - 10) + [0] * 3, [1] * seq_len])


@pytest.fixture(params=[1024, 8], ids=["saved_scores", "recomputed_scores"])
def small_blocks(request, monkeypatch):
    monkeypatch.setattr(blockwise, "MIN_BLOCK_SIZE", 8)
    monkeypatch.setattr(blockwise, "MAX_SAVED_SCORES_LENGTH", request.param)


@pytest.mark.parametrize("config", CONFIGS)
def test_reference_on_packed_rows_matches_jax(config):
    q, k, v, segments = build_inputs(20)
    expected = jax.nn.dot_product_attention(
        *(q, k, v),
        mask=segments[:, None, :, None] == segments[:, None, None, :],
        is_causal=config.causal,
        local_window_size=config.window and config.window - 1,
    )
    assert_trees_close(reference.compute_attention(q, k, v, segments, config), expected)


def test_attend_to_cache_from_an_offset_matches_jax():
    q, k, v, _ = build_inputs(20)
    cache = k.swapaxes(1, 2), v.swapaxes(1, 2)
    segments = jnp.ones((2, 20), int)
    actual = reference.attend_to_cache(AttentionConfig(True), q[:, 12:15], *cache, segments, 12, NO_EXTRA_INPUTS)
    assert_trees_close(actual, jax.nn.dot_product_attention(q, k, v, is_causal=True)[:, 12:15])


@pytest.mark.parametrize("config", CONFIGS)
def test_blockwise_with_several_blocks_matches_reference(config, small_blocks):
    *qkv, segments = build_inputs(21)
    actual = evaluate_with_gradients(lambda *xs: blockwise.compute_attention(*xs, segments, config), *qkv)
    expected = evaluate_with_gradients(lambda *xs: reference.compute_attention(*xs, segments, config), *qkv)
    assert_trees_close(actual, expected)


def test_blockwise_with_dropout_has_the_gradient_of_its_forward_pass(monkeypatch):
    *qkv, segments = build_inputs(16)

    def attend(*xs):
        return blockwise.compute_attention(*xs, segments, AttentionConfig(True, dropout=0.3), DROPOUT_KEYS)

    actual = evaluate_with_gradients(attend, *qkv)
    assert not np.allclose(actual[0], reference.compute_attention(*qkv, segments, AttentionConfig(True)), atol=0.1)
    monkeypatch.setattr(blockwise, "_attend", blockwise._attend.fun)  # replaces the custom VJP with autodiff
    assert_trees_close(actual, evaluate_with_gradients(attend, *qkv))


@pytest.mark.parametrize("is_cross_attention", [False, True])
def test_attention_with_extra_inputs_matches_jax(is_cross_attention, small_blocks):
    q, *_, segments = build_inputs(21)
    _, k, v, key_segments = build_inputs(33 if is_cross_attention else 21)
    config = AttentionConfig(causal=not is_cross_attention)
    mask = segments[:, None, :, None] == key_segments[:, None, None, :]

    def attend(module, q, k, v, bias):
        extra_inputs = AttentionExtraInputs(key_segments if is_cross_attention else None, bias)
        return module.compute_attention(q, k, v, segments, config, None, extra_inputs)

    arrays = q, k, v, *draw_normal((1, 4, 21, k.shape[1]))
    attend_in_jax = partial(jax.nn.dot_product_attention, mask=mask, is_causal=config.causal)
    expected = evaluate_with_gradients(attend_in_jax, *arrays)
    for module in (blockwise, reference):
        assert_trees_close(evaluate_with_gradients(partial(attend, module), *arrays), expected)


@pytest.mark.parametrize("config", [AttentionConfig(True), AttentionConfig(False, window=9)])
def test_splash_in_interpret_mode_passes_verification(config):
    spec = AttentionSpec((config,), seq_len=128, num_heads=4, num_kv_heads=2, head_dim=16, documents_per_row=4)
    assert verify_kernel(ShardedAttention(SplashAttention(interpret=True)), spec, "bfloat16") is None


def lower_gradient(local_kernel, platform):
    *qkv, segments = build_inputs(256, head_dim=64)
    qkv = [x.astype(jnp.bfloat16) for x in qkv]
    kernel = ShardedAttention(local_kernel)
    gradient = jax.grad(lambda xs: kernel(*xs, segments, AttentionConfig(True)).astype(jnp.float32).sum())
    with jax.set_mesh(create_mesh(MeshShape(fsdp=2, tensor=2))):
        return jax.jit(gradient).trace(qkv).lower(lowering_platforms=(platform,)).as_text()


def test_splash_on_a_mesh_lowers_for_tpu():
    assert lower_gradient(SplashAttention(), "tpu").count("tpu_custom_call") == 3


def test_cudnn_on_a_mesh_lowers_for_gpu():
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    version_checks = {"check_cudnn_version": lambda: 91300, "check_compute_capability": lambda _: True}
    with mock.patch.multiple(cudnn, **version_checks, is_cuda_compute_capability_equal=lambda _: True):
        text = lower_gradient(CudnnAttention(4), "cuda")
    assert "CustomSPMDPartitioning" in text or "cudnn$fmha" in text


def test_document_spans_of_packed_rows_are_padded_with_minus_one():
    lengths, offsets = compute_document_spans(jnp.array([[1, 1, 2, 3, 3, 0], [1, 1, 1, 1, 1, 1]]), 4)
    assert lengths.tolist() == [[2, 1, 2, 1], [6, -1, -1, -1]]
    assert offsets.tolist() == [[0, 2, 3, 5, -1], [0, -1, -1, -1, -1]]
