"""Muon as an Optax transformation, with a Newton-Schulz iteration that is distributed over the mesh."""

import math
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from pretrain.kernels.cpu.ops import cast_to_dtype, cast_to_float32, get_activation_dtype, swap_axes
from pretrain.kernels.matmul import einsum
from pretrain.models.params import Params
from pretrain.sharding.logical_axes import (
    LOGICAL_AXIS_RULES,
    LogicalAxes,
    apply_shard_map,
    get_partition_spec,
    get_shard_count,
)

ITERATION_COUNT = 5
LINEAR, CUBIC, QUINTIC = 3.4445, -4.7750, 2.0315  # Keller Jordan's coefficients, which maximize the slope at zero
ADAM_UPDATE_RMS = 0.2  # updates are scaled to AdamW's typical RMS, so that both optimizers share one learning rate


class MuonState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: Params


def scale_by_muon(beta: float | jax.Array, axes: dict[str, LogicalAxes], dtype: str) -> optax.GradientTransformation:
    """Orthogonalize the Nesterov momentum of each matrix. `optax.contrib.scale_by_muon` does so on every device.

    Args:
        beta: Decay rate of the momentum.
        axes: Logical axes of each matrix, by parameter path.
        dtype: Matmul dtype of the Newton-Schulz iteration.
    """

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Params, MuonState]:
        count, mu = state.count + 1, optax.tree.update_moment(gradients, state.mu, beta, 1)
        mu_scale, gradient_scale = beta / (1 - beta ** (count + 1)), (1 - beta) / (1 - beta**count)  # bias-corrected
        nesterov = {name: mu_scale * mu[name] + gradient_scale * gradients[name] for name in axes}
        updates = {
            name: cast_to_float32(matrix) * ADAM_UPDATE_RMS * max(matrix.shape) ** 0.5
            for name, matrix in orthogonalize_matrices(nesterov, axes, dtype).items()
        }
        return gradients | updates, MuonState(count, mu)

    return optax.GradientTransformation(lambda params: MuonState(jnp.int32(0), optax.tree.zeros_like(params)), update)


def orthogonalize_matrices(matrices: Params, axes: dict[str, LogicalAxes], dtype: str) -> Params:
    """Orthogonalize each matrix by Newton-Schulz iteration in `dtype`, preserving its sharding.

    Matrices of equal shape are stacked and redistributed by all-to-all, so that each device processes a subset of
    whole matrices.
    """
    groups: dict[tuple[LogicalAxes, tuple[int, ...]], list[str]] = defaultdict(list)
    for name, matrix in matrices.items():
        groups[axes[name], matrix.shape].append(name)
    results: Params = {}
    for (group_axes, _), names in groups.items():
        stack = jnp.stack([matrices[name] / (jnp.linalg.norm(matrices[name]) + 1e-8) for name in names])
        spec = get_partition_spec(None, *group_axes)
        stack = apply_shard_map(partial(_orthogonalize_sharded, group_axes), (spec,), spec)(cast_to_dtype(stack, dtype))
        results |= zip(names, stack, strict=False)  # drops the padding
    return results


def _orthogonalize_sharded(axes: LogicalAxes, stack: jax.Array) -> jax.Array:
    """Orthogonalize this device's shard of [matrices, rows, columns]. The first axis of the result may be padded."""
    sharded_axes = [(index, axis) for index, axis in enumerate(axes, 1) if axis and get_shard_count(axis) > 1]
    device_count = math.prod(get_shard_count(axis) for _, axis in sharded_axes)
    stack = jnp.pad(stack, ((0, -len(stack) % device_count), (0, 0), (0, 0)))
    for index, axis in sharded_axes:
        stack = jax.lax.all_to_all(stack, LOGICAL_AXIS_RULES[axis], 0, index, tiled=True)
    is_wide = stack.shape[1] <= stack.shape[2]
    stack = _run_newton_schulz(stack) if is_wide else swap_axes(_run_newton_schulz(swap_axes(stack)))
    for index, axis in reversed(sharded_axes):
        stack = jax.lax.all_to_all(stack, LOGICAL_AXIS_RULES[axis], index, 0, tiled=True)
    return stack


def _run_newton_schulz(stack: jax.Array) -> jax.Array:
    """Move all singular values of [matrices, rows, columns] close to 1. Rows <= columns keeps the Gram matrix small."""

    def apply_polynomial(_: int, x: jax.Array) -> jax.Array:
        gram = einsum("nik,njk->nij", x, x, jnp.float32)
        operand = cast_to_dtype(gram, x.dtype)
        factor = CUBIC * gram + QUINTIC * einsum("nik,nkj->nij", operand, operand, jnp.float32)
        factor = cast_to_dtype(factor + LINEAR * jnp.eye(x.shape[1]), x.dtype)
        return cast_to_dtype(einsum("nik,nkj->nij", factor, x, get_activation_dtype(x.dtype)), x.dtype)

    return jax.lax.fori_loop(0, ITERATION_COUNT, apply_polynomial, stack)
