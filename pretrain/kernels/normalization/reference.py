"""The portable implementation of the norms, which is also their reference."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pretrain.kernels.dropout import DropoutKeys, apply_dropout
from pretrain.sharding.logical_axes import constrain_sharding


@jax.tree_util.register_static
@dataclass(frozen=True)
class NormConfig:
    center: bool  # LayerNorm if true, otherwise RMSNorm
    eps: float


class NormParams(NamedTuple):
    scale: jax.Array  # fp32 [width]
    bias: jax.Array | None
    config: NormConfig


@jax.tree_util.register_static
@dataclass(frozen=True)
class DropoutRate:
    value: float


class Branch(NamedTuple):
    """The output of a residual branch, before its dropout."""

    output: jax.Array  # [batch, seq_len, width]
    dropout_keys: DropoutKeys | None  # the keys of this dropout site; None disables dropout
    dropout_rate: DropoutRate


def normalize(x: jax.Array, params: NormParams) -> jax.Array:
    """Normalize the last axis of `x`. The computation and the result are fp32."""
    x = x.astype(jnp.float32)
    if params.config.center:
        x -= x.mean(-1, keepdims=True)
    x *= jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + params.config.eps)
    return x * params.scale if params.bias is None else x * params.scale + params.bias


def add_branch(residual: jax.Array, branch: Branch) -> jax.Array:
    total = residual + apply_dropout(branch.output, branch.dropout_rate.value, branch.dropout_keys)
    return constrain_sharding(total.astype(residual.dtype), "batch", "sequence", None)


def add_and_normalize(
    residual: jax.Array, branch: Branch, params: NormParams, dtype: DTypeLike, return_sum: bool
) -> tuple[jax.Array | None, jax.Array]:
    """Add a branch to the residual stream, and normalize the sum.

    Args:
        residual: [batch, seq_len, width].
        branch: The branch to add, after its dropout.
        params: The norm's parameters.
        dtype: The dtype of the normalized sum.
        return_sum: False for a post-norm block, which uses only the normalized sum.

    Returns:
        The sum in the dtype of `residual`, or None, and the normalized sum.
    """
    total = add_branch(residual, branch)
    return total if return_sum else None, normalize(total, params).astype(dtype)
