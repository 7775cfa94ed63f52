"""The MLP with its activation fused into the adjacent matmuls, so that no pass over the hidden activations remains.

The forward kernel computes the up and gate projections, and stores the activation with its derivatives. The backward
kernel computes the gradient through the down projection, multiplies it by those derivatives, and sums the bias
gradients. cuBLAS does the other matmuls.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from jax.typing import DTypeLike

from pretrain.kernels.matmul import CastWeight, LinearParams, apply_linear, cast_weight, compute_weight_gradient, einsum
from pretrain.kernels.mlp.reference import MlpParams
from pretrain.kernels.triton_support import get_token_spec, launch_kernel
from pretrain.sharding.logical_axes import apply_shard_map, get_partition_spec


class Tile(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int
    max_registers: int = 128  # so that two programs share an SM, and one's epilogue overlaps the other's matmul


FORWARD_TILE = BACKWARD_TILE = Tile(128, 128, 64, 8, 3)
GATED_FORWARD_TILE = Tile(128, 64, 64, 8, 3)  # it has two accumulators


@triton.jit
def _compute_reciprocal(x):
    """For `x` >= 1. It takes two instructions, where a division also rescales its operands."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def _compute_sigmoid(x):
    return _compute_reciprocal(1 + tl.exp2(-1.4426950409 * x))


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    """Return the activation of `x`, which is `x * factor`, and its derivative."""
    if ACTIVATION == "relu":
        factor, d_factor = tl.where(x > 0, 1.0, 0.0), 0.0
    elif ACTIVATION == "silu":
        factor = _compute_sigmoid(x)
        d_factor = factor - factor * factor
    elif ACTIVATION == "gelu_tanh":
        factor = _compute_sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))
        d_factor = (factor - factor * factor) * (1.5957691216 + 0.2140644488 * x * x)
    else:
        # The normal CDF by Abramowitz and Stegun 26.2.17 (error under 1e-7), which shares the PDF's exponential.
        d_factor, t = 0.3989422804 * tl.exp2(-0.7213475204 * x * x), _compute_reciprocal(1 + 0.2316419 * tl.abs(x))
        polynomial = 0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
        tail = d_factor * t * polynomial
        factor = tl.where(x > 0, 1 - tail, tail)
    return x * factor, factor + x * d_factor


@triton.jit
def _locate_tile(row_count, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Order the programs in groups of 8 row blocks, whose operands stay in the L2 cache."""
    column_blocks: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    program, row_blocks = tl.program_id(0), tl.cdiv(row_count, BLOCK_M)
    return tl.swizzle2d(program // column_blocks, program % column_blocks, row_blocks, column_blocks, 8)


@triton.jit
def _mlp_forward(
    x_ptr, weight_ptrs, bias_ptrs, hidden_ptr, first_derivative_ptr, second_derivative_ptr, row_count,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """x: [row_count, K]. Weights: [K, N]; the activation takes the first projection, and a second multiplies it."""
    row_block, column_block = _locate_tile(row_count, N, BLOCK_M, BLOCK_N)
    rows, columns = row_block * BLOCK_M + tl.arange(0, BLOCK_M), column_block * BLOCK_N + tl.arange(0, BLOCK_N)
    inner = tl.arange(0, BLOCK_K)
    x_ptr += tl.minimum(rows, row_count - 1).to(tl.int64)[:, None] * K + inner[None, :]
    weight_offsets, column_mask = inner[:, None] * N + columns[None, :], columns[None, :] < N
    first, second = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        x = tl.load(x_ptr + start)
        first = tl.dot(x, tl.load(weight_ptrs[0] + start * N + weight_offsets, column_mask, 0.0), first)
        if len(weight_ptrs) == 2:
            second = tl.dot(x, tl.load(weight_ptrs[1] + start * N + weight_offsets, column_mask, 0.0), second)
    if len(bias_ptrs) > 0:
        first += tl.load(bias_ptrs[0] + columns[None, :], column_mask)
    if len(bias_ptrs) == 2:
        second += tl.load(bias_ptrs[1] + columns[None, :], column_mask)
    offsets, mask = rows.to(tl.int64)[:, None] * N + columns[None, :], (rows[:, None] < row_count) & column_mask
    hidden, derivative = _activate(first, ACTIVATION)
    if len(weight_ptrs) == 2:
        tl.store(second_derivative_ptr + offsets, hidden, mask)
        hidden, derivative = hidden * second, derivative * second
    tl.store(hidden_ptr + offsets, hidden, mask)
    tl.store(first_derivative_ptr + offsets, derivative, mask)


@triton.jit
def _mlp_backward(
    dy_ptr, weight_ptr, derivative_ptrs, d_first_ptr, d_second_ptr, d_bias_ptr, row_count,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """dy: [row_count, K]. weight: [N, K]. d_bias: [row blocks, projections, N]."""
    row_block, column_block = _locate_tile(row_count, N, BLOCK_M, BLOCK_N)
    rows, columns = row_block * BLOCK_M + tl.arange(0, BLOCK_M), column_block * BLOCK_N + tl.arange(0, BLOCK_N)
    inner = tl.arange(0, BLOCK_K)
    dy_ptr += tl.minimum(rows, row_count - 1).to(tl.int64)[:, None] * K + inner[None, :]
    weight_ptr += tl.minimum(columns, N - 1)[None, :] * K + inner[:, None]
    d_hidden = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        d_hidden = tl.dot(tl.load(dy_ptr + start), tl.load(weight_ptr + start), d_hidden)
    offsets = rows.to(tl.int64)[:, None] * N + columns[None, :]
    mask = (rows[:, None] < row_count) & (columns[None, :] < N)
    for index in tl.static_range(len(derivative_ptrs)):
        gradient = d_hidden * tl.load(derivative_ptrs[index] + offsets, mask, 0.0)
        tl.store((d_second_ptr if index else d_first_ptr) + offsets, gradient, mask)
        if d_bias_ptr is not None:
            bias_row = row_block * len(derivative_ptrs) + index
            tl.store(d_bias_ptr + bias_row * N + columns, tl.sum(gradient, 0), columns < N)


def apply_mlp(x: Array, params: MlpParams, activation: str, dtype: DTypeLike) -> Array:
    """Compute `reference.apply_mlp`, for layers without adapters and a width that is a multiple of 64."""
    layers = filter(None, (params.gate, params.up, params.down))
    *input_layers, down = (LinearParams(cast_weight(layer.weight, dtype), layer.bias) for layer in layers)
    return _apply_fused(x.astype(dtype), input_layers, down, activation)


def _launch_matmul(kernel: Any, tile: Tile, x: Array, mlp_dim: int, weight_count: int, **arguments: Any) -> list[Any]:
    row_count = x.shape[0] * x.shape[1]
    grid = (triton.cdiv(row_count, tile.BLOCK_M) * triton.cdiv(mlp_dim, tile.BLOCK_N),)
    cost = {"flops": 2 * x.size * mlp_dim * weight_count}
    arguments |= {"row_count": row_count, "N": mlp_dim, "K": x.shape[2]} | tile._asdict()
    return launch_kernel(kernel, grid, cost_estimate=cost, **arguments)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _apply_fused(x: Array, input_layers: list[Any], down: Any, activation: str) -> Array:
    return _run_forward(x, input_layers, down, activation)[0]


def _run_forward(x: Array, input_layers: list[Any], down: Any, activation: str) -> tuple[Array, Any]:
    def run_on_device(x: Array, weights: tuple[Array, ...], biases: tuple[Array, ...]) -> list[Array]:
        mlp_dim, is_gated = weights[0].shape[1], len(weights) == 2
        hidden = jax.ShapeDtypeStruct((*x.shape[:2], mlp_dim), x.dtype)
        second_derivative = hidden if is_gated else None
        outputs = {"hidden_ptr": hidden, "first_derivative_ptr": hidden, "second_derivative_ptr": second_derivative}
        arguments = {"x_ptr": x, "weight_ptrs": weights, "bias_ptrs": biases, "ACTIVATION": activation}
        tile = GATED_FORWARD_TILE if is_gated else FORWARD_TILE
        return _launch_matmul(_mlp_forward, tile, x, mlp_dim, len(weights), outputs=outputs, **arguments)

    weights = tuple(layer.weight.value for layer in input_layers)
    biases = tuple(layer.bias for layer in input_layers if layer.bias is not None)
    in_specs = (get_token_spec(x), get_partition_spec(None, "mlp"), get_partition_spec("mlp"))
    hidden, *derivatives = apply_shard_map(run_on_device, in_specs, get_token_spec(x, "mlp"))(x, weights, biases)
    y = apply_linear(hidden, down, x.dtype).astype(x.dtype)
    return y, (x, hidden, tuple(derivatives[: len(input_layers)]), weights, down.weight.value, down.bias)


def _run_backward(activation: str, saved: Any, dy: Array) -> Any:
    x, hidden, derivatives, weights, down_weight, down_bias = saved
    has_bias = down_bias is not None

    def run_on_device(dy: Array, weight: Array, derivatives: tuple[Array, ...]) -> list[Any]:
        mlp_dim = len(weight)
        row_blocks = triton.cdiv(dy.shape[0] * dy.shape[1], BACKWARD_TILE.BLOCK_M)
        bias_sums = jax.ShapeDtypeStruct((row_blocks, len(derivatives), mlp_dim), jnp.float32) if has_bias else None
        d_second = derivatives[1] if len(derivatives) == 2 else None
        outputs = {"d_first_ptr": derivatives[0], "d_second_ptr": d_second, "d_bias_ptr": bias_sums}
        arguments = {"dy_ptr": dy, "weight_ptr": weight, "derivative_ptrs": derivatives}
        *gradients, sums = _launch_matmul(_mlp_backward, BACKWARD_TILE, dy, mlp_dim, 1, outputs=outputs, **arguments)
        # The bias gradients become [1, 1, mlp_dim, projections], which is sharded like the other gradients.
        return [*gradients, None if sums is None else sums.sum(0).T[None, None]]

    hidden_spec = get_token_spec(x, "mlp")
    run = apply_shard_map(run_on_device, (get_token_spec(x), get_partition_spec("mlp"), hidden_spec), hidden_spec)
    *gradients, d_biases = run(dy, down_weight, derivatives)
    dx, d_inputs = jnp.zeros_like(x), []
    for index, (weight, gradient) in enumerate(zip(weights, gradients, strict=False)):
        dx += einsum("bto,io->bti", gradient, weight, x.dtype)
        d_inputs.append(_pack_gradients(x, gradient, d_biases[..., index].sum((0, 1)) if has_bias else None))
    return dx, d_inputs, _pack_gradients(hidden, dy, dy.sum((0, 1), dtype=jnp.float32) if has_bias else None)


def _pack_gradients(x: Array, dy: Array, d_bias: Array | None) -> LinearParams:
    return LinearParams(CastWeight(compute_weight_gradient(x, dy), None), d_bias)  # type: ignore[arg-type]


_apply_fused.defvjp(_run_forward, _run_backward)
