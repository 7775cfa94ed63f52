"""The portable attention kernel: it scores one block of queries at a time, against only the keys in its range."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pretrain.kernels.attention.reference import MASK_VALUE, NO_EXTRA_INPUTS, AttentionConfig, AttentionExtraInputs
from pretrain.kernels.cpu.ops import call_without_fusion, cast_to_dtype, cast_to_float32, swap_axes
from pretrain.kernels.dropout import DropoutKeys, apply_dropout
from pretrain.kernels.matmul import einsum, multiply_transposed
from pretrain.utils.integers import ceil_div

MIN_BLOCK_SIZE = 128
MAX_BLOCK_COUNT = 8  # each block is compiled separately
MAX_SAVED_SCORES_LENGTH = 1024  # for longer sequences, the backward pass recomputes the scores


def compute_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array,
    config: AttentionConfig,
    dropout_keys: DropoutKeys | None = None,
    extra_inputs: AttentionExtraInputs = NO_EXTRA_INPUTS,
) -> Array:
    """Compute `reference.compute_attention`, with dropout."""
    save_scores = max(q.shape[1], k.shape[1]) <= MAX_SAVED_SCORES_LENGTH
    q = (q * q.shape[-1] ** -0.5).reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    q, k, v = (swap_axes(x, (1, 2)) for x in (q, k, v))  # q: [batch, num_kv_heads, seq_len, group_size, head_dim]
    outputs = []
    for queries, keys in _iterate_blocks(q.shape[2], config, save_scores):
        block_q = q[:, :, queries]
        first_query = queries.start - keys.start
        mask = config.build_mask(segments[:, keys], first_query, block_q.shape[2], extra_inputs.key_segments)
        bias = 0 if extra_inputs.bias is None else _group_bias(extra_inputs.bias[:, :, queries, keys], k.shape[1])
        masked_bias = jnp.where(jnp.repeat(mask, block_q.shape[3], axis=1)[:, None], bias, MASK_VALUE)
        block_keys = dropout_keys.fold_in(0).fold_in(queries.start) if dropout_keys else None
        qkv = jax.lax.collapse(block_q, 2, 4), k[:, :, keys], v[:, :, keys]
        outputs.append(_attend(config, save_scores, qkv, masked_bias, block_keys).reshape(block_q.shape))
    return jax.lax.collapse(swap_axes(jnp.concatenate(outputs, axis=2), (1, 2)), 2, 4)


def _group_bias(bias: Array, num_kv_heads: int) -> Array:
    """Convert [batch, num_heads, queries, keys] to the scores' [batch, num_kv_heads, queries * group_size, keys]."""
    return jax.lax.collapse(bias.reshape(len(bias), num_kv_heads, -1, *bias.shape[2:]).swapaxes(2, 3), 2, 4)


def _iterate_blocks(seq_len: int, config: AttentionConfig, save_scores: bool) -> Iterator[tuple[slice, slice]]:
    """Yield each block of queries with its range of keys: only one block if more would save neither work nor memory."""
    is_single_block = save_scores and not (config.causal or config.window)
    block_size = seq_len if is_single_block else max(MIN_BLOCK_SIZE, ceil_div(seq_len, MAX_BLOCK_COUNT))
    max_distance = config.window - 1 if config.window else seq_len
    for start in range(0, seq_len, block_size):
        stop = start + block_size
        key_stop = stop if config.causal else config.window and stop + max_distance
        yield slice(start, stop), slice(max(start - max_distance, 0), key_stop)


def _compute_exponentials(q: Array, k: Array, bias: Array) -> Array:
    """Return the unnormalized softmax. Dividing the output is cheaper than dividing the weights."""
    scores = einsum("bhqd,bhkd->bhqk", q, k, jnp.float32)
    row_max = call_without_fusion(lambda scores, bias: (scores + bias).max(-1, keepdims=True), scores, bias)
    return cast_to_dtype(jnp.exp(scores + bias - row_max), q.dtype)


def _drop_weights(weights: Array, rate: float, dropout_keys: DropoutKeys | None) -> Array:
    if not (dropout_keys and rate):
        return weights
    return cast_to_dtype(apply_dropout(cast_to_float32(weights), rate, dropout_keys, site=0), weights.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(config: AttentionConfig, save_scores: bool, qkv: Any, bias: Array, dropout_keys: Any) -> Array:
    """Compute one block. Each of `qkv` is [batch, heads, tokens, head_dim], and `bias` includes the mask."""
    return _run_forward(config, save_scores, qkv, bias, dropout_keys)[0]


def _run_forward(config: AttentionConfig, save_scores: bool, qkv: Any, bias: Array, dropout_keys: Any) -> Any:
    input_dtype = qkv[0].dtype
    q, k, v = (cast_to_dtype(x, config.dtype or input_dtype) for x in qkv)
    weights = _compute_exponentials(q, k, bias)
    row_sum = weights.sum(-1, keepdims=True, dtype=jnp.float32)
    output = einsum("bhqk,bhkd->bhqd", _drop_weights(weights, config.dropout, dropout_keys), v, jnp.float32)
    output = (output / row_sum).astype(input_dtype)
    return output, (q, k, v, bias, dropout_keys, weights if save_scores else None, row_sum, output)


def _run_backward(config: AttentionConfig, save_scores: bool, saved: Any, d_output: Array) -> Any:
    q, k, v, bias, dropout_keys, weights, row_sum, output = saved
    if not save_scores:
        q, d_output = jax.lax.optimization_barrier((q, d_output))  # otherwise XLA keeps the forward pass's scores
        weights = _compute_exponentials(q, k, bias)
    d_scaled = cast_to_dtype(d_output / row_sum, v.dtype)
    d_weights = apply_dropout(einsum("bhqd,bhkd->bhqk", d_scaled, v, jnp.float32), config.dropout, dropout_keys, site=0)
    delta = call_without_fusion(lambda a, b: (a * b).sum(-1, keepdims=True), cast_to_float32(d_scaled), output)
    d_scores = cast_to_dtype(cast_to_float32(weights) * (d_weights - delta), q.dtype)

    dq = einsum("bhqk,bhkd->bhqd", d_scores, k, output.dtype)
    dk = multiply_transposed(d_scores, q).astype(output.dtype)
    dv = multiply_transposed(_drop_weights(weights, config.dropout, dropout_keys), d_scaled).astype(output.dtype)
    d_bias = cast_to_float32(d_scores)
    return (dq, dk, dv), d_bias.sum(1, keepdims=True) if bias.shape[1] == 1 else d_bias, None


_attend.defvjp(_run_forward, _run_backward)
