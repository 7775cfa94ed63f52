"""RMS QK-norm and RoPE in one Triton kernel each way, on the packed layout of `kernels/qkv.py`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pretrain.kernels.qkv import QKV, pack_qkv, unpack_qkv
from pretrain.kernels.rope.reference import QKNorms, RopeCosSin
from pretrain.kernels.triton_support import get_token_spec, launch_kernel
from pretrain.sharding.logical_axes import apply_shard_map, get_partition_spec

TILE_SIZE = 1024  # elements of one half of a head, over a program's tokens


@triton.jit
def _load_halves(ptr, mask, HALF: tl.constexpr):
    return tl.load(ptr, mask, 0.0).to(tl.float32), tl.load(ptr + HALF, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(ptr, first, second, mask, HALF: tl.constexpr):
    tl.store(ptr, first, mask)
    tl.store(ptr + HALF, second, mask)


@triton.jit
def _standardize(first, second, HALF: tl.constexpr, EPS: tl.constexpr):
    inv_rms = tl.rsqrt(tl.sum(first * first + second * second, 1) * (0.5 / HALF) + EPS)[:, None]
    return first * inv_rms, second * inv_rms, inv_rms


@triton.jit
def _load_rotation(
    cos_ptr, sin_ptr, token_count, HALF: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_HALF: tl.constexpr
):
    tokens = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)[:, None]
    columns = tl.arange(0, BLOCK_HALF)[None, :]
    mask, offsets = (tokens < token_count) & (columns < HALF), tokens * HALF + columns
    return tl.load(cos_ptr + offsets, mask, 0.0), tl.load(sin_ptr + offsets, mask, 0.0), tokens, columns, mask


@triton.jit
def _rope_forward(
    qkv_ptr, cos_ptr, sin_ptr, scale_ptr, output_ptr, token_count,
    KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HALF: tl.constexpr, EPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    """Without `output_ptr`, overwrite `qkv_ptr`. `scale_ptr` is [2, head_dim]: the scales of Q and of K."""
    cos, sin, tokens, columns, mask = _load_rotation(cos_ptr, sin_ptr, token_count, HALF, BLOCK_TOKENS, BLOCK_HALF)
    for kv_head in range(KV_HEADS):
        offsets = (tokens * KV_HEADS + kv_head) * ((GROUP_SIZE + 2) * 2 * HALF) + columns
        for slot in range(GROUP_SIZE + 1):
            first, second = _load_halves(qkv_ptr + offsets + slot * 2 * HALF, mask, HALF)
            if scale_ptr is not None:
                scales = _load_halves(scale_ptr + slot // GROUP_SIZE * 2 * HALF + columns, columns < HALF, HALF)
                first, second, _ = _standardize(first, second, HALF, EPS)
                first, second = first * scales[0], second * scales[1]
            target_ptr = (qkv_ptr if output_ptr is None else output_ptr) + offsets + slot * 2 * HALF
            _store_halves(target_ptr, first * cos - second * sin, second * cos + first * sin, mask, HALF)
        if output_ptr is not None:
            offsets += (GROUP_SIZE + 1) * 2 * HALF
            first, second = _load_halves(qkv_ptr + offsets, mask, HALF)
            _store_halves(output_ptr + offsets, first, second, mask, HALF)


@triton.jit
def _rope_backward(
    d_qkv_ptr, qkv_ptr, cos_ptr, sin_ptr, scale_ptr, d_scale_ptr, token_count,
    KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HALF: tl.constexpr, EPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    """Overwrite the gradient of the output with that of the input. `d_scale_ptr` is [programs, 2, head_dim]."""
    cos, sin, tokens, columns, mask = _load_rotation(cos_ptr, sin_ptr, token_count, HALF, BLOCK_TOKENS, BLOCK_HALF)
    for is_key in tl.static_range(2):
        slot_count = 1 if is_key else GROUP_SIZE
        d_first_scale, d_second_scale = tl.zeros_like(cos), tl.zeros_like(cos)
        for head in range(KV_HEADS * slot_count):
            slot = head // slot_count * (GROUP_SIZE + 2) + head % slot_count + is_key * GROUP_SIZE
            offsets = (tokens * (KV_HEADS * (GROUP_SIZE + 2)) + slot) * (2 * HALF) + columns
            d_first, d_second = _load_halves(d_qkv_ptr + offsets, mask, HALF)
            d_first, d_second = d_first * cos + d_second * sin, d_second * cos - d_first * sin
            if scale_ptr is not None:
                first, second = _load_halves(qkv_ptr + offsets, mask, HALF)
                scales = _load_halves(scale_ptr + is_key * 2 * HALF + columns, columns < HALF, HALF)
                first, second, inv_rms = _standardize(first, second, HALF, EPS)
                d_first_scale += d_first * first
                d_second_scale += d_second * second
                d_first, d_second = d_first * scales[0], d_second * scales[1]
                projection = tl.sum(d_first * first + d_second * second, 1)[:, None] * (0.5 / HALF)
                d_first, d_second = (d_first - first * projection) * inv_rms, (d_second - second * projection) * inv_rms
            _store_halves(d_qkv_ptr + offsets, d_first, d_second, mask, HALF)
        if scale_ptr is not None:
            target_ptr = d_scale_ptr + (2 * tl.program_id(0) + is_key) * 2 * HALF + columns
            sums = tl.sum(d_first_scale, 0, keep_dims=True), tl.sum(d_second_scale, 0, keep_dims=True)
            _store_halves(target_ptr, sums[0], sums[1], columns < HALF, HALF)


def apply_rope(qkv: QKV, rope: RopeCosSin, norms: QKNorms | None) -> QKV:
    """Compute `reference.apply_rope`. The `norms` must be RMSNorms."""
    scales = jnp.stack([norm.scale for norm in norms]) if norms else None
    eps = norms[0].config.eps if norms else 0.0
    return unpack_qkv(_apply_packed(pack_qkv(*qkv), rope, scales, eps), qkv[0].shape[-1])


def _get_launch_arguments(qkv: Array, rope: RopeCosSin, scales: Array | None, eps: float) -> tuple[int, Any]:
    """Return the number of programs, and the arguments that both kernels take."""
    batch, seq_len, num_kv_heads, packed_dim = qkv.shape
    half = rope[0].shape[-1]
    block_half = triton.next_power_of_2(half)
    inputs = {"cos_ptr": rope[0], "sin_ptr": rope[1], "scale_ptr": scales, "token_count": batch * seq_len}
    constants = {"KV_HEADS": num_kv_heads, "GROUP_SIZE": packed_dim // (2 * half) - 2, "HALF": half, "EPS": eps}
    tile = {"BLOCK_TOKENS": TILE_SIZE // block_half, "BLOCK_HALF": block_half, "num_stages": 1}
    return triton.cdiv(batch * seq_len, tile["BLOCK_TOKENS"]), inputs | constants | tile


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _apply_packed(qkv: Array, rope: RopeCosSin, scales: Array | None, eps: float) -> Array:
    return _run_forward(qkv, rope, scales, eps)[0]


def _run_forward(qkv: Array, rope: RopeCosSin, scales: Array | None, eps: float) -> tuple[Array, Any]:
    def run_on_device(qkv: Array, rope: RopeCosSin, scales: Array | None) -> Array:
        program_count, arguments = _get_launch_arguments(qkv, rope, scales, eps)
        if scales is not None:  # the backward pass of a norm needs its input
            return launch_kernel(_rope_forward, (program_count,), {"output_ptr": qkv}, qkv_ptr=qkv, **arguments)[0]
        return launch_kernel(_rope_forward, (program_count,), {"output_ptr": None}, {"qkv_ptr": qkv}, **arguments)[1]

    head_spec = get_token_spec(qkv, "heads")
    run = apply_shard_map(run_on_device, (head_spec, get_token_spec(qkv), get_partition_spec()), head_spec)
    return run(qkv, rope, scales), (None if scales is None else qkv, rope, scales)


def _run_backward(eps: float, saved: Any, d_output: Array) -> tuple[Array, None, Array | None]:
    def run_on_device(d_output: Array, qkv: Array | None, rope: RopeCosSin, scales: Array | None) -> list[Array]:
        program_count, arguments = _get_launch_arguments(d_output, rope, scales, eps)
        sums = None if scales is None else jax.ShapeDtypeStruct((1, 1, program_count, *scales.shape), jnp.float32)
        outputs, in_place = {"d_scale_ptr": sums}, {"d_qkv_ptr": d_output}
        return launch_kernel(_rope_backward, (program_count,), outputs, in_place, qkv_ptr=qkv, **arguments)

    head_spec = get_token_spec(d_output, "heads")
    in_specs = (head_spec, head_spec, get_token_spec(d_output), get_partition_spec())
    d_scales, d_qkv = apply_shard_map(run_on_device, in_specs, head_spec)(d_output, *saved)
    return d_qkv, None, None if d_scales is None else d_scales.sum((0, 1, 2))


_apply_packed.defvjp(_run_forward, _run_backward)
