"""The portable implementation of QK-norm and RoPE, which is also their reference."""

import jax
import jax.numpy as jnp

from pretrain.kernels.cpu.ops import call_without_fusion
from pretrain.kernels.normalization.reference import NormParams, normalize
from pretrain.kernels.qkv import QKV

RopeCosSin = tuple[jax.Array, jax.Array]
"""Cosines and sines, each fp32 [batch, seq_len, 1, head_dim / 2]."""

QKNorms = tuple[NormParams, NormParams]
"""The norms of each query head and of each key head."""


def apply_rope(qkv: QKV, rope: RopeCosSin | None, norms: QKNorms | None) -> QKV:
    """Normalize and then rotate the queries and keys, each [batch, seq_len, heads, head_dim].

    The values pass through, so that a fused kernel can keep the packed layout of `kernels/qkv.py`.
    """
    q, k, v = qkv
    if norms:
        q, k = map(normalize, (q, k), norms)
    if rope:
        q, k = (rotate_features(x, rope) for x in (q, k))
    return q.astype(v.dtype), k.astype(v.dtype), v


@jax.custom_vjp
def rotate_features(x: jax.Array, rope: RopeCosSin) -> jax.Array:
    """Rotate `x` [batch, seq_len, heads, head_dim], pairing feature `i` with feature `i + head_dim / 2`."""

    def rotate_halves(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)

    return call_without_fusion(rotate_halves, x, *rope)


# The backward pass applies the inverse rotation.
rotate_features.defvjp(
    lambda x, rope: (rotate_features(x, rope), rope),
    lambda rope, gradient: (rotate_features(gradient, (rope[0], -rope[1])), None),
)
