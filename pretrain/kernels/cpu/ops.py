"""Simple operations in the forms that XLA compiles well for a CPU. Other backends get the standard form.

A CPU has bf16 instructions only for matmuls, and a loop that converts to bf16 runs at a third of the speed.
Activations therefore stay in fp32 on a CPU, and integer arithmetic rounds them to bf16 just before a matmul.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.lax import bitcast_convert_type
from jax.typing import DTypeLike

from pretrain.sharding.logical_axes import is_single_device


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def _is_single_cpu() -> bool:
    # With several devices, XLA would put collectives inside the non-inlined calls below, where they can deadlock.
    return is_cpu_backend() and is_single_device()


def get_activation_dtype(dtype: DTypeLike) -> DTypeLike:
    """Return the dtype of the activations between matmuls that run in `dtype`."""
    return jnp.float32 if is_cpu_backend() else dtype


def select_decoding_dtype(dtype: str, batch_size: int) -> str:
    """Return the compute dtype with which to decode `batch_size` sequences, given the requested `dtype`."""
    # XLA:CPU multiplies a single row in fp32, and would upcast all the weights again for each token.
    return "float32" if is_cpu_backend() and batch_size == 1 else dtype


def cast_to_dtype(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Return `x.astype(dtype)`. It is not differentiable, so use it only in kernels with a custom VJP."""
    if not (is_cpu_backend() and x.dtype == jnp.float32 and jnp.dtype(dtype) == jnp.bfloat16):
        return x.astype(dtype)
    bits = bitcast_convert_type(jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7), jnp.uint32)
    return bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)


def cast_to_float32(x: jax.Array) -> jax.Array:
    """Return `x.astype(float32)`. It is not differentiable, so use it only in kernels with a custom VJP."""
    if not (is_cpu_backend() and x.dtype == jnp.bfloat16):
        return x.astype(jnp.float32)
    return bitcast_convert_type(bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32) << 16, jnp.float32)


def call_without_fusion(function: Callable[..., jax.Array], *arrays: Any) -> jax.Array:
    """Call `function`, and keep XLA:CPU from fusing it with adjacent operations, which a barrier does not prevent."""
    return set_xla_metadata(jax.jit(function)(*arrays), inlineable="false") if _is_single_cpu() else function(*arrays)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def swap_axes(x: jax.Array, axes: tuple[int, int] = (-2, -1)) -> jax.Array:
    """Return `x.swapaxes(*axes)`, materialized on a CPU.

    A transpose that XLA:CPU fuses into a loop is many times slower, and one that it fuses into a matmul forces fp32.
    """
    if not _is_single_cpu():
        return x.swapaxes(*axes)
    to_row_major = partial(with_layout_constraint, layouts=Layout(tuple(range(x.ndim))))
    return call_without_fusion(lambda x: to_row_major(to_row_major(x).swapaxes(*axes)), x)


swap_axes.defvjp(lambda x, axes: (swap_axes(x, axes), None), lambda axes, _, gradient: (swap_axes(gradient, axes),))


def contract_rows(einsum: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    """Compute fp32 `a.mT @ b` with `einsum(equation, a, b, dtype)`."""
    if not is_cpu_backend():
        return einsum("...ni,...no->...io", a, b, jnp.float32)
    # XLA's fast CPU library accepts no transposed left operand, so the narrower operand is transposed beforehand.
    if a.shape[-1] > b.shape[-1]:
        return swap_axes(contract_rows(einsum, b, a))
    return einsum("...in,...no->...io", swap_axes(a), b, jnp.float32)


def compute_argmax(scores: jax.Array) -> jax.Array:
    """Return `scores.argmax(-1)` by two plain reductions, which a CPU runs ten times faster than a variadic one."""
    last_index = scores.shape[-1] - 1
    is_maximum = scores == scores.max(-1, keepdims=True)
    return jnp.where(is_maximum, jnp.arange(last_index + 1.0), last_index).min(-1).astype(jnp.int32)
