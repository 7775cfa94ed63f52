"""The packed layout of Q, K and V, which one matmul writes and the Triton kernels read.

A packed array is [..., num_kv_heads, (group_size + 2) * head_dim]: for each KV head, its `group_size` query heads, its
key and its value. Sharding the KV heads therefore shards all three. XLA cancels `pack_qkv` of `unpack_qkv`, so kernels
keep the signature (q, k, v) of their references, and nothing is copied between two that use this layout.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pretrain.kernels.matmul import LinearParams, apply_linear
from pretrain.sharding.logical_axes import constrain_sharding

QKV = tuple[jax.Array, jax.Array, jax.Array]
"""Each [..., heads, head_dim]. K and V may have fewer heads than Q."""


@jax.named_scope("pack_qkv")
def pack_qkv(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.concatenate([q.reshape(*k.shape[:-1], -1), k, v], axis=-1)


@jax.named_scope("unpack_qkv")
def unpack_qkv(qkv: jax.Array, head_dim: int) -> QKV:
    q, k, v = jnp.split(qkv, [qkv.shape[-1] - 2 * head_dim, qkv.shape[-1] - head_dim], axis=-1)
    return q.reshape(*q.shape[:-2], -1, head_dim), k, v


def project_qkv(x: jax.Array, projections: list[LinearParams], head_dim: int, dtype: DTypeLike) -> QKV:
    """Apply the Q, K and V `projections`, which have no adapters, to `x` [batch, seq_len, width] as one matmul."""

    def pack_columns(*arrays: jax.Array) -> jax.Array:
        return jax.lax.collapse(pack_qkv(*(array.reshape(*array.shape[:-1], -1, head_dim) for array in arrays)), -2)

    qkv = apply_linear(x, jax.tree.map(pack_columns, *projections), dtype)
    qkv = constrain_sharding(qkv, "batch", "sequence", "heads")
    num_kv_heads = jax.tree.leaves(projections[1].weight)[0].shape[1] // head_dim
    return unpack_qkv(qkv.reshape(*x.shape[:2], num_kv_heads, -1), head_dim)
