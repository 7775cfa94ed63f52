"""The configuration and the reference implementation of attention over packed rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pretrain.kernels.cpu.ops import call_without_fusion
from pretrain.kernels.dropout import DropoutKeys
from pretrain.kernels.matmul import einsum

MASK_VALUE = -1e30


@dataclass(frozen=True)
class AttentionConfig:
    causal: bool
    window: int | None = None
    """A token attends only to tokens that are fewer than this many positions away."""
    dropout: float = 0.0
    dtype: str | None = None
    """The dtype of the portable kernel's matmuls. Default: that of its inputs."""

    def build_mask(
        self, segments: Array, first_query: ArrayLike, query_count: int, key_segments: Array | None = None
    ) -> Array:
        """Return bool [batch, query_count, keys]: the keys to which each query from `first_query` on attends."""
        query_segments = jax.lax.dynamic_slice_in_dim(segments, first_query, query_count, axis=1)
        key_segments = segments if key_segments is None else key_segments
        distance = (first_query + jnp.arange(query_count))[:, None] - jnp.arange(key_segments.shape[1])
        mask = query_segments[:, :, None] == key_segments[:, None, :]
        if self.causal:
            mask &= distance >= 0
        if self.window:
            mask &= abs(distance) < self.window
        return mask


class AttentionExtraInputs(NamedTuple):
    """The inputs that no fused kernel supports."""

    key_segments: Array | None = None  # [batch, keys], for cross-attention
    bias: Array | None = None  # fp32 [batch or 1, heads, queries, keys], added to the scores


NO_EXTRA_INPUTS = AttentionExtraInputs()


def compute_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array,
    config: AttentionConfig,
    dropout_keys: DropoutKeys | None = None,
    extra_inputs: AttentionExtraInputs = NO_EXTRA_INPUTS,
) -> Array:
    """Compute scaled dot-product attention within each document of packed rows.

    Args:
        q: [batch, seq_len, num_heads, head_dim].
        k: [batch, keys, num_kv_heads, head_dim], where `num_kv_heads` divides `num_heads`.
        v: The same shape as `k`.
        segments: [batch, seq_len]. Documents are numbered from 1. Padding is 0, and attends only to padding.
        config: The mask and the dropout rate.
        dropout_keys: None disables dropout. The reference applies no dropout in any case.
        extra_inputs: A bias, and the segments of keys that come from another sequence.

    Returns:
        An array with the shape and dtype of `q`.
    """
    return _attend(config, q, k.swapaxes(1, 2), v.swapaxes(1, 2), segments, 0, extra_inputs)


def attend_to_cache(
    config: AttentionConfig,
    q: Array,
    k: Array,
    v: Array,
    segments: Array,
    first_query: ArrayLike,
    extra_inputs: AttentionExtraInputs,
) -> Array:
    """Compute attention over a KV cache, for decoding.

    The arguments are those of `compute_attention`, except that `k` and `v` are
    [batch, num_kv_heads, cache length, head_dim], and that `q` starts at the index `first_query` of `segments`.
    """
    return call_without_fusion(partial(_attend, config), q, k, v, segments, first_query, extra_inputs)


def _attend(config: AttentionConfig, q: Array, k: Array, v: Array, *mask_inputs: Any) -> Array:
    weights = compute_attention_weights(config, q, k, *mask_inputs)
    return einsum("bhgqk,bhkd->bqhgd", weights.astype(v.dtype), v, q.dtype).reshape(q.shape)


def compute_attention_weights(
    config: AttentionConfig, q: Array, k: Array, segments: Array, first_query: ArrayLike, extras: AttentionExtraInputs
) -> Array:
    """Return fp32 [batch, num_kv_heads, group_size, queries, keys], for the inputs of `attend_to_cache`."""
    batch_size, query_count, _, head_dim = q.shape
    grouped_q = q.reshape(batch_size, query_count, k.shape[1], -1, head_dim)
    scores = einsum("bqhgd,bhkd->bhgqk", grouped_q, k, jnp.float32) * head_dim**-0.5
    if extras.bias is not None:
        scores += extras.bias.reshape(-1, *scores.shape[1:])
    mask = config.build_mask(segments, first_query, query_count, extras.key_segments)[:, None, None]
    return jax.nn.softmax(jnp.where(mask, scores, MASK_VALUE))
