"""Flash attention in Triton, whose cost follows the documents in the batch.

Each query attends to one interval of keys. That expresses packed documents, causality and one- or two-sided windows
at once, without a mask array or a limit on the number of documents. The kernels treat a device's rows as one sequence
of tokens, read the packed layout of `kernels/qkv.py`, and skip every block outside the intervals.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pretrain.kernels.attention.reference import AttentionConfig
from pretrain.kernels.qkv import pack_qkv
from pretrain.kernels.triton_support import launch_kernel


class Tile(NamedTuple):
    BLOCK_Q: int
    BLOCK_K: int
    num_warps: int
    num_stages: int


class Tiles(NamedTuple):
    forward: Tile
    grad_q: Tile
    grad_kv: Tile


TILES = {  # by the largest head_dim
    64: Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    128: Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), Tile(64, 64, 4, 2)),
    256: Tiles(Tile(64, 32, 4, 2), Tile(64, 32, 8, 2), Tile(32, 64, 8, 2)),
}
TOKEN_MULTIPLE = 128  # every block size divides it


@triton.jit
def _locate_program(HEADS: tl.constexpr, BLOCK: tl.constexpr):
    """Return the first token, the head and the token count. Consecutive programs read adjacent memory."""
    return tl.program_id(0) // HEADS * BLOCK, tl.program_id(0) % HEADS, tl.num_programs(0) // HEADS * BLOCK


@triton.jit
def _locate_tile(ptr, first_token, slot, SLOTS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Return the pointers and the mask of `BLOCK` tokens of one head, in an array [tokens, SLOTS, HEAD_DIM]."""
    columns = tl.arange(0, max(triton.next_power_of_2(HEAD_DIM), 16))[None, :]
    ptr += (tl.cast(first_token, tl.int64) * SLOTS + slot) * HEAD_DIM
    return ptr + (tl.arange(0, BLOCK)[:, None] * (SLOTS * HEAD_DIM) + columns), columns < HEAD_DIM


@triton.jit
def _load_tile(ptr, first_token, slot, SLOTS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr):
    pointers, mask = _locate_tile(ptr, first_token, slot, SLOTS, HEAD_DIM, BLOCK)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _store_tile(ptr, first_token, slot, tile, SLOTS: tl.constexpr, HEAD_DIM: tl.constexpr):
    pointers, mask = _locate_tile(ptr, first_token, slot, SLOTS, HEAD_DIM, tile.shape[0])
    tl.store(pointers, tile, mask)


@triton.jit
def _load_intervals(start_ptr, end_ptr, first_token, BLOCK: tl.constexpr, OTHER_BLOCK: tl.constexpr):
    """Return the intervals of a block's tokens, and the range of blocks that they overlap. Both ends are sorted."""
    tokens = first_token + tl.arange(0, BLOCK)
    first_block = tl.load(start_ptr + first_token) // OTHER_BLOCK
    end_block = tl.cdiv(tl.load(end_ptr + first_token + BLOCK - 1), OTHER_BLOCK)
    return tl.load(start_ptr + tokens), tl.load(end_ptr + tokens), first_block, end_block


@triton.jit
def _mask_scores(scores, start, end, first_column):
    columns = tl.arange(0, scores.shape[1])[None, :]
    visible = (columns >= (start - first_column)[:, None]) & (columns < (end - first_column)[:, None])
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def _attention_forward(
    qkv_ptr, start_ptr, end_ptr, output_ptr, lse_ptr,
    KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    SLOTS: tl.constexpr = KV_HEADS * (GROUP_SIZE + 2)
    first_query, head, token_count = _locate_program(KV_HEADS * GROUP_SIZE, BLOCK_Q)
    key_slot = head // GROUP_SIZE * (GROUP_SIZE + 2) + GROUP_SIZE
    start, end, first_block, end_block = _load_intervals(start_ptr, end_ptr, first_query, BLOCK_Q, BLOCK_K)
    q = _load_tile(qkv_ptr, first_query, key_slot - GROUP_SIZE + head % GROUP_SIZE, SLOTS, HEAD_DIM, BLOCK_Q)
    row_max, row_sum = tl.full([BLOCK_Q], -1e30, tl.float32), tl.zeros([BLOCK_Q], tl.float32)
    output = tl.zeros(q.shape, tl.float32)
    for block in range(first_block, end_block):
        k = _load_tile(qkv_ptr, block * BLOCK_K, key_slot, SLOTS, HEAD_DIM, BLOCK_K)
        v = _load_tile(qkv_ptr, block * BLOCK_K, key_slot + 1, SLOTS, HEAD_DIM, BLOCK_K)
        scores = _mask_scores(tl.dot(q, tl.trans(k)), start, end, block * BLOCK_K)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        probs, rescale = tl.exp2(scores * SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
        row_sum, row_max = row_sum * rescale + tl.sum(probs, 1), new_max
        output = tl.dot(probs.to(v.dtype), v, output * rescale[:, None])
    _store_tile(output_ptr, first_query, head, output * (1 / row_sum)[:, None], KV_HEADS * GROUP_SIZE, HEAD_DIM)
    row_offsets = head * token_count + first_query + tl.arange(0, BLOCK_Q)
    tl.store(lse_ptr + row_offsets, row_max + tl.log2(row_sum))


@triton.jit
def _attention_grad_q(
    qkv_ptr, start_ptr, end_ptr, output_ptr, lse_ptr, d_output_ptr, d_qkv_ptr, delta_ptr,
    KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    SLOTS: tl.constexpr = KV_HEADS * (GROUP_SIZE + 2)
    first_query, head, token_count = _locate_program(KV_HEADS * GROUP_SIZE, BLOCK_Q)
    key_slot = head // GROUP_SIZE * (GROUP_SIZE + 2) + GROUP_SIZE
    query_slot = key_slot - GROUP_SIZE + head % GROUP_SIZE
    start, end, first_block, end_block = _load_intervals(start_ptr, end_ptr, first_query, BLOCK_Q, BLOCK_K)
    row_offsets = head * token_count + first_query + tl.arange(0, BLOCK_Q)
    q, lse = _load_tile(qkv_ptr, first_query, query_slot, SLOTS, HEAD_DIM, BLOCK_Q), tl.load(lse_ptr + row_offsets)
    output = _load_tile(output_ptr, first_query, head, KV_HEADS * GROUP_SIZE, HEAD_DIM, BLOCK_Q)
    d_output = _load_tile(d_output_ptr, first_query, head, KV_HEADS * GROUP_SIZE, HEAD_DIM, BLOCK_Q)
    delta = tl.sum(output.to(tl.float32) * d_output.to(tl.float32), 1)
    tl.store(delta_ptr + row_offsets, delta)
    dq = tl.zeros(q.shape, tl.float32)
    for block in range(first_block, end_block):
        k = _load_tile(qkv_ptr, block * BLOCK_K, key_slot, SLOTS, HEAD_DIM, BLOCK_K)
        v = _load_tile(qkv_ptr, block * BLOCK_K, key_slot + 1, SLOTS, HEAD_DIM, BLOCK_K)
        scores = _mask_scores(tl.dot(q, tl.trans(k)), start, end, block * BLOCK_K)
        d_scores = tl.exp2(scores * SCALE - lse[:, None]) * (tl.dot(d_output, tl.trans(v)) - delta[:, None])
        dq = tl.dot(d_scores.to(k.dtype), k, dq)
    _store_tile(d_qkv_ptr, first_query, query_slot, dq * HEAD_DIM**-0.5, SLOTS, HEAD_DIM)


@triton.jit
def _attention_grad_kv(
    qkv_ptr, start_ptr, end_ptr, lse_ptr, d_output_ptr, delta_ptr, d_qkv_ptr,
    KV_HEADS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Here the intervals are those of the queries that attend to each key, and the scores are transposed."""
    SLOTS: tl.constexpr = KV_HEADS * (GROUP_SIZE + 2)
    first_key, kv_head, token_count = _locate_program(KV_HEADS, BLOCK_K)
    key_slot = kv_head * (GROUP_SIZE + 2) + GROUP_SIZE
    start, end, first_block, end_block = _load_intervals(start_ptr, end_ptr, first_key, BLOCK_K, BLOCK_Q)
    k = _load_tile(qkv_ptr, first_key, key_slot, SLOTS, HEAD_DIM, BLOCK_K)
    v = _load_tile(qkv_ptr, first_key, key_slot + 1, SLOTS, HEAD_DIM, BLOCK_K)
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    for index in range(first_block * GROUP_SIZE, end_block * GROUP_SIZE):
        first_query, group_index = index // GROUP_SIZE * BLOCK_Q, index % GROUP_SIZE
        head = kv_head * GROUP_SIZE + group_index
        q = _load_tile(qkv_ptr, first_query, key_slot - GROUP_SIZE + group_index, SLOTS, HEAD_DIM, BLOCK_Q)
        d_output = _load_tile(d_output_ptr, first_query, head, KV_HEADS * GROUP_SIZE, HEAD_DIM, BLOCK_Q)
        row_offsets = head * token_count + first_query + tl.arange(0, BLOCK_Q)
        lse, delta = tl.load(lse_ptr + row_offsets), tl.load(delta_ptr + row_offsets)
        probs = tl.exp2(_mask_scores(tl.dot(k, tl.trans(q)), start, end, first_query) * SCALE - lse[None, :])
        dv = tl.dot(probs.to(q.dtype), d_output, dv)
        d_scores = probs * (tl.dot(v, tl.trans(d_output)) - delta[None, :])
        dk = tl.dot(d_scores.to(q.dtype), q, dk)
    _store_tile(d_qkv_ptr, first_key, key_slot, dk * HEAD_DIM**-0.5, SLOTS, HEAD_DIM)
    _store_tile(d_qkv_ptr, first_key, key_slot + 1, dv, SLOTS, HEAD_DIM)


class Intervals(NamedTuple):
    """Each int32 [tokens]; the ends are exclusive."""

    key_start: Array  # of the keys that each query attends to
    key_end: Array
    query_start: Array  # of the queries that attend to each key
    query_end: Array


def compute_intervals(segments: Array, config: AttentionConfig) -> Intervals:
    """Return the intervals of the flattened rows of `segments` [batch, seq_len], whose documents are contiguous."""
    index = jnp.arange(segments.size).reshape(segments.shape)
    is_first, is_last = jnp.diff(segments, prepend=-1) != 0, jnp.diff(segments, append=-1) != 0
    start = jax.lax.cummax(jnp.where(is_first, index, 0), axis=1)
    end = jax.lax.cummin(jnp.where(is_last, index + 1, segments.size), axis=1, reverse=True)
    if config.window:
        start, end = jnp.maximum(start, index - config.window + 1), jnp.minimum(end, index + config.window)
    bounds = (start, index + 1, index, end) if config.causal else (start, end, start, end)
    return Intervals(*map(jnp.ravel, bounds))


def compute_attention(q: Array, k: Array, v: Array, segments: Array, config: AttentionConfig) -> Array:
    """Compute `reference.compute_attention` on one device's rows and heads."""
    qkv = jax.lax.collapse(pack_qkv(q, k, v), 0, 2)
    intervals = compute_intervals(segments, config)
    if padding := -segments.size % TOKEN_MULTIPLE:  # each added token attends to itself
        index = segments.size + jnp.arange(padding)
        qkv = jnp.pad(qkv, ((0, padding), (0, 0), (0, 0)))
        intervals = jax.tree.map(jnp.append, intervals, Intervals(index, index + 1, index, index + 1))
    return _attend(qkv, intervals, q.shape[-1])[: segments.size].reshape(q.shape)


def _get_tiles(head_dim: int) -> Tiles:
    return next(tiles for max_head_dim, tiles in TILES.items() if head_dim <= max_head_dim)


def _get_launch_arguments(qkv: Array, head_dim: int, tile: Tile, start: Array, end: Array) -> dict[str, Any]:
    shape = {"KV_HEADS": qkv.shape[1], "GROUP_SIZE": qkv.shape[2] // head_dim - 2, "HEAD_DIM": head_dim}
    scale = head_dim**-0.5 * math.log2(math.e)  # the kernels use base 2
    return {"qkv_ptr": qkv, "start_ptr": start, "end_ptr": end, "SCALE": scale} | shape | tile._asdict()


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _attend(qkv: Array, intervals: Intervals, head_dim: int) -> Array:
    return _run_forward(qkv, intervals, head_dim)[0]


def _run_forward(qkv: Array, intervals: Intervals, head_dim: int) -> tuple[Array, Any]:
    token_count, num_kv_heads, packed_dim = qkv.shape
    tile = _get_tiles(head_dim).forward
    num_heads = num_kv_heads * (packed_dim // head_dim - 2)
    output_type = jax.ShapeDtypeStruct((token_count, num_heads, head_dim), qkv.dtype)
    outputs = {"output_ptr": output_type, "lse_ptr": jax.ShapeDtypeStruct((num_heads, token_count), jnp.float32)}
    arguments = _get_launch_arguments(qkv, head_dim, tile, intervals.key_start, intervals.key_end)
    output, lse = launch_kernel(_attention_forward, (token_count // tile.BLOCK_Q * num_heads,), outputs, **arguments)
    return output, (qkv, intervals, output, lse)


def _run_backward(head_dim: int, saved: Any, d_output: Array) -> tuple[Array, None]:
    qkv, intervals, output, lse = saved
    num_heads, token_count = lse.shape
    tiles = _get_tiles(head_dim)
    inputs = {"lse_ptr": lse, "d_output_ptr": d_output}

    grid = (token_count // tiles.grad_q.BLOCK_Q * num_heads,)
    arguments = inputs | _get_launch_arguments(qkv, head_dim, tiles.grad_q, intervals.key_start, intervals.key_end)
    outputs = {"d_qkv_ptr": qkv, "delta_ptr": lse}
    d_qkv, delta = launch_kernel(_attention_grad_q, grid, outputs, output_ptr=output, **arguments)

    grid = (token_count // tiles.grad_kv.BLOCK_K * qkv.shape[1],)
    arguments = inputs | _get_launch_arguments(qkv, head_dim, tiles.grad_kv, intervals.query_start, intervals.query_end)
    return launch_kernel(_attention_grad_kv, grid, {}, {"d_qkv_ptr": d_qkv}, delta_ptr=delta, **arguments)[0], None


_attend.defvjp(_run_forward, _run_backward)
