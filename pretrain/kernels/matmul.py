"""Matmuls in the compute dtype, with master weights and weight gradients in fp32."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pretrain.kernels.cpu.ops import cast_to_dtype, contract_rows, get_activation_dtype
from pretrain.sharding.logical_axes import get_shard_count


class CastWeight(NamedTuple):
    """A weight with a copy in the compute dtype, so that micro-batches do not each cast it."""

    master: Array  # fp32; receives the gradient, and is not read
    value: Array


Weight = Array | CastWeight
Matmul = Callable[[Array, Weight, Array | None, DTypeLike], Array]
"""The signature of `multiply_weight`. Wrap an implementation in `jax.tree_util.Partial`, which has no leaves."""


def cast_weight(weight: Weight, dtype: DTypeLike) -> CastWeight:
    if isinstance(weight, CastWeight):
        return weight
    return CastWeight(weight, cast_to_dtype(jax.lax.stop_gradient(weight), dtype))


def multiply_weight(x: Array, weight: Weight, bias: Array | None, dtype: DTypeLike) -> Array:
    """Compute `x @ weight + bias`, with the forward and backward matmuls in `dtype`.

    Args:
        x: [..., inputs].
        weight: [inputs, outputs]. Its gradient is fp32.
        bias: fp32 [outputs].
        dtype: The compute dtype.

    Returns:
        [..., outputs], in `get_activation_dtype(dtype)`.
    """
    return _multiply(x, *cast_weight(weight, dtype), bias, dtype)


DEFAULT_MATMUL: Matmul = jax.tree_util.Partial(multiply_weight)


class LinearParams(NamedTuple):
    weight: Weight  # [inputs, outputs]
    bias: Array | None = None
    adapter: Callable[[Array, DTypeLike], Array] | None = None  # LoRA
    matmul: Matmul = DEFAULT_MATMUL


def apply_linear(x: Array, params: LinearParams, dtype: DTypeLike) -> Array:
    """Apply a linear layer to `x` [..., inputs], with its matmuls in `dtype`."""
    y = params.matmul(x, params.weight, params.bias, dtype)
    return y + params.adapter(x, dtype) if params.adapter else y


def einsum(equation: str, a: Array, b: Array, dtype: DTypeLike) -> Array:
    """Compute an einsum in the full precision of its operands, and return it in `dtype`."""
    # Accelerators round fp32 operands unless the precision is HIGHEST.
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    # XLA uses a CPU's bf16 instructions only if the result is fp32.
    result_dtype = get_activation_dtype(dtype)
    return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=result_dtype).astype(dtype)


def multiply_transposed(a: Array, b: Array) -> Array:
    """Return fp32 `a.mT @ b`, which is the form of every weight gradient."""
    return contract_rows(einsum, a, b)


def compute_weight_gradient(x: Array, dy: Array) -> Array:
    """Return fp32 [inputs, outputs] from a linear layer's input and the gradient of its output."""
    x, dy = map(_flatten_tokens, (x, dy))
    return multiply_transposed(x, dy) if x.ndim == 2 else einsum("bti,bto->io", x, dy, jnp.float32)


def _flatten_tokens(x: Array) -> Array:
    # Merging the batch and sequence axes while both are sharded would move the array between devices.
    return x if x.ndim == 3 and get_shard_count("sequence") > 1 else x.reshape(-1, x.shape[-1])


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _multiply(x: Array, master: Array, weight: Array, bias: Array | None, dtype: DTypeLike) -> Array:
    return _run_forward(x, master, weight, bias, dtype)[0]


def _run_forward(x: Array, master: Array, weight: Array, bias: Array | None, dtype: DTypeLike) -> tuple[Array, Any]:
    operand = cast_to_dtype(_flatten_tokens(x), dtype)
    y = einsum("...i,io->...o", operand, weight, get_activation_dtype(dtype))
    y = y if bias is None else y + bias.astype(y.dtype)  # cuBLAS fuses a bias of the same dtype
    return y.reshape(*x.shape[:-1], -1), (operand, weight, bias, x[..., :0])


def _run_backward(dtype: DTypeLike, saved: Any, dy: Array) -> tuple[Array | None, ...]:
    x, weight, bias, empty_input = saved  # `empty_input` has the dtype and the leading axes of the input
    dy = cast_to_dtype(_flatten_tokens(dy), dtype)
    dx = einsum("...o,io->...i", dy, weight, empty_input.dtype).reshape(*empty_input.shape[:-1], -1)
    d_bias = None if bias is None else dy.sum(range(dy.ndim - 1), dtype=jnp.float32)
    return dx, compute_weight_gradient(x, dy), None, d_bias


_multiply.defvjp(_run_forward, _run_backward)
