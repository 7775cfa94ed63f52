"""Dropout, residual addition and the norm in one Triton kernel, with one more for the backward pass.

XLA reads the activations once for each row or column reduction; these kernels read them once.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array
from jax.typing import DTypeLike

from pretrain.kernels.normalization.reference import Branch, NormParams
from pretrain.kernels.triton_support import get_token_spec, launch_kernel
from pretrain.sharding.logical_axes import apply_shard_map, get_partition_spec

TILE_SIZE = 2048  # elements that a program holds at once, or one row if that is more
ELEMENTS_PER_WARP = 512
MAX_BACKWARD_PROGRAMS = 1056  # each sums the parameter gradients of its own rows


@triton.jit
def _standardize(x, mask, WIDTH: tl.constexpr, EPS: tl.constexpr, CENTER: tl.constexpr):
    if CENTER:
        x = tl.where(mask, x - tl.sum(x, 1)[:, None] * (1 / WIDTH), 0.0)
    inv_std = tl.rsqrt(tl.sum(x * x, 1) * (1 / WIDTH) + EPS)[:, None]
    return x * inv_std, inv_std


@triton.jit
def _apply_dropout(x, key_ptr, rows, columns, row_count, RATE: tl.constexpr):
    """Generate the bits of `kernels/dropout.py`. Each row has two keys and the index of its first element."""
    key_ptr += 3 * tl.minimum(rows, row_count - 1)[:, None]
    index = tl.load(key_ptr + 2) + columns[None, :].to(tl.uint32)
    bits = (index ^ tl.load(key_ptr)) * 0x9E3779B1 + tl.load(key_ptr + 1)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return tl.where(bits ^ (bits >> 16) >= int(RATE * 2**32), x * (1 / (1 - RATE)), 0.0)


@triton.jit
def _norm_forward(
    residual_ptr, branch_ptr, key_ptr, scale_ptr, bias_ptr, sum_ptr, output_ptr, row_count,
    WIDTH: tl.constexpr, EPS: tl.constexpr, CENTER: tl.constexpr, RATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_WIDTH)
    offsets = rows[:, None].to(tl.int64) * WIDTH + columns[None, :]
    mask = (rows[:, None] < row_count) & (columns[None, :] < WIDTH)
    residual = tl.load(residual_ptr + offsets, mask, 0.0)
    branch = tl.load(branch_ptr + offsets, mask, 0.0).to(tl.float32)
    if key_ptr is not None:
        branch = _apply_dropout(branch, key_ptr, rows, columns, row_count, RATE)
    total = (residual.to(tl.float32) + branch).to(residual.dtype)  # rounded, as the backward pass will read it
    tl.store(sum_ptr + offsets, total, mask)
    output, _ = _standardize(total.to(tl.float32), mask, WIDTH, EPS, CENTER)
    output *= tl.load(scale_ptr + columns, columns < WIDTH)[None, :]
    if bias_ptr is not None:
        output += tl.load(bias_ptr + columns, columns < WIDTH)[None, :]
    tl.store(output_ptr + offsets, output, mask)


@triton.jit
def _norm_backward(
    sum_ptr, key_ptr, scale_ptr, d_sum_ptr, d_output_ptr,
    d_residual_ptr, d_branch_ptr, d_scale_ptr, d_bias_ptr, row_count,
    WIDTH: tl.constexpr, EPS: tl.constexpr, CENTER: tl.constexpr, RATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
):  # fmt: skip
    program, columns = tl.program_id(0), tl.arange(0, BLOCK_WIDTH)
    scale = tl.load(scale_ptr + columns, columns < WIDTH, 0.0)[None, :]
    d_scale, d_bias = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32), tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    for first_row in range(program * BLOCK_ROWS, row_count, tl.num_programs(0) * BLOCK_ROWS):
        rows = first_row + tl.arange(0, BLOCK_ROWS)
        offsets = rows[:, None].to(tl.int64) * WIDTH + columns[None, :]
        mask = (rows[:, None] < row_count) & (columns[None, :] < WIDTH)
        total = tl.load(sum_ptr + offsets, mask, 0.0).to(tl.float32)
        d_output = tl.load(d_output_ptr + offsets, mask, 0.0).to(tl.float32)
        d_sum = tl.load(d_sum_ptr + offsets, mask, 0.0).to(tl.float32) if d_sum_ptr is not None else 0.0
        standardized, inv_std = _standardize(total, mask, WIDTH, EPS, CENTER)
        d_scale += d_output * standardized
        d_bias += d_output
        d_standardized = d_output * scale
        d_total = d_standardized - standardized * tl.sum(d_standardized * standardized, 1)[:, None] * (1 / WIDTH)
        if CENTER:
            d_total -= tl.sum(d_standardized, 1)[:, None] * (1 / WIDTH)
        d_total = d_total * inv_std + d_sum
        tl.store(d_residual_ptr + offsets, d_total, mask)
        if key_ptr is not None:
            d_total = _apply_dropout(d_total, key_ptr, rows, columns, row_count, RATE)
        if d_branch_ptr is not None:
            tl.store(d_branch_ptr + offsets, d_total, mask)
    tl.store(d_scale_ptr + program * WIDTH + columns, tl.sum(d_scale, 0), columns < WIDTH)
    if d_bias_ptr is not None:
        tl.store(d_bias_ptr + program * WIDTH + columns, tl.sum(d_bias, 0), columns < WIDTH)


def _get_launch_arguments(x: Array, params: NormParams, rate: float) -> tuple[int, dict[str, Any]]:
    """Return the number of row blocks in `x`, and the arguments that both kernels take."""
    row_count, width = x.size // x.shape[-1], x.shape[-1]
    block_width = triton.next_power_of_2(width)
    block_rows = max(TILE_SIZE // block_width, 1)
    warp_count = min(block_rows * block_width // ELEMENTS_PER_WARP, 32)
    constants = {"WIDTH": width, "EPS": params.config.eps, "CENTER": params.config.center, "RATE": rate}
    tile = {"BLOCK_ROWS": block_rows, "BLOCK_WIDTH": block_width, "num_warps": warp_count, "num_stages": 1}
    arguments = {"scale_ptr": params.scale, "row_count": row_count, **constants, **tile}
    return triton.cdiv(row_count, block_rows), arguments


def _build_token_keys(branch: Branch) -> Array | None:
    """Return uint32 [batch, seq_len, 3]: the dropout keys by token, so that any shard generates the same bits."""
    if branch.dropout_keys is None:
        return None
    _, seq_len, width = branch.output.shape
    first_index = jnp.arange(seq_len, dtype=jnp.uint32) * width
    return jnp.stack(jnp.broadcast_arrays(*jnp.split(branch.dropout_keys.keys, 2, axis=1), first_index), axis=-1)


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def add_and_normalize(
    residual: Array, branch: Branch, params: NormParams, dtype: DTypeLike, return_sum: bool
) -> tuple[Array | None, Array]:
    """Compute `reference.add_and_normalize`."""
    return _run_forward(residual, branch, params, dtype, return_sum)[0]


def _run_forward(residual: Array, branch: Branch, params: NormParams, dtype: DTypeLike, return_sum: bool) -> Any:
    def run_on_device(residual: Array, output: Array, keys: Array | None, params: NormParams) -> list[Array]:
        block_count, arguments = _get_launch_arguments(residual, params, branch.dropout_rate.value)
        outputs = {"sum_ptr": residual, "output_ptr": jax.ShapeDtypeStruct(residual.shape, dtype)}
        arguments |= {"residual_ptr": residual, "branch_ptr": output, "key_ptr": keys, "bias_ptr": params.bias}
        return launch_kernel(_norm_forward, (block_count,), outputs, **arguments)

    token_spec = get_token_spec(residual)
    run = apply_shard_map(run_on_device, (token_spec, token_spec, token_spec, get_partition_spec()), token_spec)
    total, normalized = run(residual, branch.output, _build_token_keys(branch), params)
    empty_branch = branch._replace(output=branch.output[:0])  # keeps the shape and dtype, but not the array
    return (total if return_sum else None, normalized), (total, empty_branch, params)


def _run_backward(dtype: DTypeLike, return_sum: bool, saved: Any, cotangents: Any) -> Any:
    total, branch, params = saved

    def run_on_device(total: Array, keys: Array | None, d_sum: Any, d_output: Array, params: NormParams) -> Any:
        block_count, arguments = _get_launch_arguments(total, params, branch.dropout_rate.value)
        program_count = min(block_count, MAX_BACKWARD_PROGRAMS)
        partial_sums = jax.ShapeDtypeStruct((1, program_count, total.shape[-1]), jnp.float32)
        gradients_equal = keys is None and branch.output.dtype == total.dtype
        outputs = {
            "d_residual_ptr": total,
            "d_branch_ptr": None if gradients_equal else jax.ShapeDtypeStruct(total.shape, branch.output.dtype),
            "d_scale_ptr": partial_sums,
            "d_bias_ptr": None if params.bias is None else partial_sums,
        }
        arguments |= {"sum_ptr": total, "key_ptr": keys, "d_sum_ptr": d_sum, "d_output_ptr": d_output}
        return launch_kernel(_norm_backward, (program_count,), outputs, **arguments)

    token_spec = get_token_spec(total)
    run = apply_shard_map(run_on_device, (*[token_spec] * 4, get_partition_spec()), token_spec)
    d_residual, d_branch, *partial_sums = run(total, _build_token_keys(branch), *cotangents, params)
    d_scale, d_bias = jax.tree.map(lambda sums: sums.sum((0, 1)), partial_sums)
    d_branch = Branch(d_residual if d_branch is None else d_branch, None, branch.dropout_rate)
    return d_residual, d_branch, NormParams(d_scale, d_bias, params.config)


add_and_normalize.defvjp(_run_forward, _run_backward)
