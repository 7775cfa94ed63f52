"""Cross-entropy and its gradient in one Triton kernel, which overwrites logits of the compute dtype."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pretrain.kernels.cross_entropy import chunked
from pretrain.kernels.matmul import einsum
from pretrain.kernels.triton_support import launch_kernel

LOG2_E = tl.constexpr(1.4426950409)
MAX_BLOCK = 8192
ELEMENTS_PER_WARP = 512


@triton.jit
def _load_logits(
    logits_ptr, bias_ptr, columns, VOCAB_SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, EVICTION: tl.constexpr
):
    # Masking the load by the aligned PADDED_SIZE keeps it vectorized.
    logits = tl.load(logits_ptr + columns, columns < PADDED_SIZE, 0.0, eviction_policy=EVICTION).to(tl.float32)
    if bias_ptr is not None:
        logits += tl.load(bias_ptr + columns, columns < PADDED_SIZE, 0.0)
    return tl.where(columns < VOCAB_SIZE, logits, -1e30)


@triton.jit
def _cross_entropy(
    logits_ptr, bias_ptr, target_ptr, loss_ptr, correct_ptr,
    VOCAB_SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    logits_ptr += row.to(tl.int64) * PADDED_SIZE
    target = tl.load(target_ptr + row)
    target_logit = _load_logits(logits_ptr, bias_ptr, tl.maximum(target, 0), VOCAB_SIZE, PADDED_SIZE, "")
    row_max, row_sum = -1e30, 0.0
    for start in range(0, PADDED_SIZE, BLOCK):
        logits = _load_logits(logits_ptr, bias_ptr, start + tl.arange(0, BLOCK), VOCAB_SIZE, PADDED_SIZE, "evict_last")
        new_max = tl.maximum(row_max, tl.max(logits))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp2(logits * LOG2_E - new_max * LOG2_E))
        row_max = new_max
    log_sum = row_max + tl.log(row_sum)
    tl.store(loss_ptr + row, tl.where(target >= 0, log_sum - target_logit, 0.0))
    log_sum = tl.where(target >= 0, log_sum, float("inf"))  # an ignored row gets a zero gradient
    tl.debug_barrier()  # every thread reads target_logit before it is overwritten
    tie_counts = tl.zeros([BLOCK], tl.int32)
    for start in range(0, PADDED_SIZE, BLOCK):  # this second read hits the L2 cache
        columns = start + tl.arange(0, BLOCK)
        logits = _load_logits(logits_ptr, bias_ptr, columns, VOCAB_SIZE, PADDED_SIZE, "evict_first")
        d_logits = tl.exp2(logits * LOG2_E - log_sum * LOG2_E) - (columns == target)
        tl.store(logits_ptr + columns, d_logits, columns < PADDED_SIZE)
        tie_counts += logits == row_max
    # bf16 logits often tie for the maximum. Counting each tie as correct would inflate the accuracy.
    tl.store(correct_ptr + row, tl.where((target >= 0) & (target_logit == row_max), 1 / tl.sum(tie_counts), 0.0))


def compute_cross_entropy(hidden: Array, embedding: Array, bias: Array | None, targets: Array) -> chunked.LossSums:
    """Compute `reference.compute_cross_entropy`."""
    # Centering shifts all the logits of a token equally. That changes no probability, and keeps them precise in bf16.
    centered_embedding = embedding - jax.lax.stop_gradient(embedding.mean(0))
    return chunked.compute_cross_entropy(hidden, centered_embedding, bias, targets, _compute_chunk)


def _compute_chunk(x: Array, embedding: Array, bias: Array | None, targets: Array, vocab_size: int) -> tuple:
    row_values = jax.ShapeDtypeStruct(targets.shape, jnp.float32)
    block = min(triton.next_power_of_2(len(embedding)), MAX_BLOCK)
    outputs = {"loss_ptr": row_values, "correct_ptr": row_values}
    in_place = {"logits_ptr": einsum("nd,vd->nv", x, embedding, x.dtype)}
    arguments: dict = {"bias_ptr": bias, "target_ptr": targets, "VOCAB_SIZE": vocab_size, "PADDED_SIZE": len(embedding)}
    arguments |= {"BLOCK": block, "num_warps": max(block // ELEMENTS_PER_WARP, 1), "num_stages": 1}
    losses, correct, d_logits = launch_kernel(_cross_entropy, targets.shape, outputs, in_place, **arguments)
    return losses, correct.sum(), d_logits
