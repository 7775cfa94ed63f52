"""Cross-entropy and per-token log-probabilities that materialize the logits of only one chunk of targets at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pretrain.kernels.cpu.ops import cast_to_dtype, cast_to_float32, is_cpu_backend, swap_axes
from pretrain.kernels.matmul import einsum, multiply_transposed
from pretrain.sharding.logical_axes import apply_shard_map, get_partition_spec, get_shard_count
from pretrain.utils.batch import IGNORE_INDEX
from pretrain.utils.integers import ceil_div, round_up_to_power_of_two

LOGITS_PER_CHUNK = {"cpu": 2**26, "gpu": 2**28, "tpu": 2**28}
FUSED_LOGITS_PER_CHUNK = 2**30  # a fused kernel needs 2 bytes for each logit, where the portable one needs 6
VOCAB_MULTIPLE = 128  # matrix units run at full speed only on aligned shapes

LossSums = tuple[Array, Array]
ChunkKernel = Callable[..., tuple[Array, ...]]
"""(hidden [slots, width], padded embedding, padded bias, targets, vocab_size) -> (losses, correct count, d_logits)."""


def compute_cross_entropy(
    hidden: Array, embedding: Array, bias: Array | None, targets: Array, fused_kernel: ChunkKernel | None = None
) -> LossSums:
    """Compute `reference.compute_cross_entropy`, with `fused_kernel` or portable operations for each chunk."""
    loss, correct_count = _apply_to_chunks(_sum_losses, fused_kernel, (hidden, embedding, bias, targets))
    return loss.sum(), correct_count.sum()


def compute_token_log_probs(hidden: Array, embedding: Array, bias: Array | None, targets: Array) -> Array:
    """Compute the log-probability of each target under the logits `hidden @ embedding.T + bias`.

    The result is differentiable. Its backward pass recomputes the logits, so prefer `compute_cross_entropy` for a sum.

    Args:
        hidden: [batch, slots, width], in the compute dtype.
        embedding: The output embedding matrix, fp32 [vocab_size, width].
        bias: fp32 [vocab_size].
        targets: [batch, slots], IGNORE_INDEX where nothing is predicted.

    Returns:
        fp32 [batch, slots], 0 where the target is IGNORE_INDEX.
    """
    return -_apply_to_chunks(_compute_losses, None, (hidden, embedding, bias, targets))[:, : targets.shape[1]]


def _apply_to_chunks(function: Callable[..., Any], fused_kernel: ChunkKernel | None, inputs: Any) -> Any:
    """Call `function(kernel, inputs)` on each device's targets, split into [chunks, slots, ...].

    A per-target result becomes [batch, padded slots], and a scalar becomes an array with one element for each device.
    """
    hidden, embedding, bias, targets = inputs
    logits_per_chunk = FUSED_LOGITS_PER_CHUNK if fused_kernel else LOGITS_PER_CHUNK[jax.default_backend()]
    kernel = partial(fused_kernel or _compute_chunk, vocab_size=len(embedding))
    if not is_cpu_backend() and (padding := -len(embedding) % VOCAB_MULTIPLE):
        embedding = jnp.pad(embedding, ((0, padding), (0, 0)))
        bias = None if bias is None else jnp.pad(bias, (0, padding))
    hidden, targets = _pad_targets(hidden, targets, get_shard_count("targets"))

    # Each device scores its targets against the whole vocabulary, so the chunks need no communication.
    def run_on_device(hidden: Array, embedding: Array, bias: Array | None, targets: Array) -> Any:
        # A power of two divides a typical batch evenly, into aligned chunks.
        chunk_count = round_up_to_power_of_two(ceil_div(targets.size * len(embedding), logits_per_chunk))
        padded = _pad_targets(hidden.reshape(1, targets.size, -1), targets.reshape(1, -1), chunk_count)
        hidden, chunked_targets = (array.reshape(chunk_count, -1, *array.shape[2:]) for array in padded)
        results = function(kernel, (hidden, embedding, bias, chunked_targets))
        return jax.tree.map(
            lambda x: x.ravel()[: targets.size].reshape(targets.shape) if x.ndim else x[None, None], results
        )

    target_spec = get_partition_spec("batch", "targets")
    in_specs = (target_spec, get_partition_spec(), get_partition_spec(), target_spec)
    return apply_shard_map(run_on_device, in_specs, target_spec)(hidden, embedding, bias, targets)


def _pad_targets(hidden: Array, targets: Array, multiple: int) -> tuple[Array, Array]:
    padding = ((0, 0), (0, -targets.shape[1] % multiple))
    return jnp.pad(hidden, (*padding, (0, 0))), jnp.pad(targets, padding, constant_values=IGNORE_INDEX)


def _compute_chunk(x: Array, embedding: Array, bias: Array | None, targets: Array, vocab_size: int) -> Any:
    is_valid = targets != IGNORE_INDEX
    if vocab_size < len(embedding):
        bias = jnp.where(jnp.arange(len(embedding)) < vocab_size, 0 if bias is None else bias, -1e30)
    logits = einsum("nd,vd->nv", x, embedding, jnp.float32)
    logits = logits if bias is None else logits + bias
    target_logits = jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
    row_max = logits.max(axis=1)
    # The cast keeps XLA from fusing the exponential into the sum, where a CPU computes it several times more slowly.
    row_sum = cast_to_dtype(jnp.exp(logits - row_max[:, None]), x.dtype).sum(axis=1, dtype=jnp.float32)
    log_sum = row_max + jnp.log(row_sum)
    is_target = targets[:, None] == jnp.arange(logits.shape[1])
    d_logits = cast_to_dtype(jnp.exp(logits - jnp.where(is_valid, log_sum, jnp.inf)[:, None]) - is_target, x.dtype)
    correct_count = jnp.sum(target_logits >= row_max, where=is_valid, dtype=jnp.float32)
    return jnp.where(is_valid, log_sum - target_logits, 0), correct_count, d_logits


def _scan_chunks(kernel: ChunkKernel, inputs: Any, d_losses: Array | None = None) -> tuple[LossSums, Array, Any]:
    """Return the sums, each target's loss, and the gradients of `inputs`. XLA removes the results that are not used.

    The gradients are those of the sum of the losses, weighted by `d_losses` [chunks, slots] if it is given.
    """
    hidden, embedding, bias, targets = inputs
    embedding = cast_to_dtype(embedding, hidden.dtype)

    def add_chunk(totals: Any, chunk: Any) -> Any:
        x, chunk_targets, loss_weights = chunk  # [slots, width], [slots], [slots]
        losses, correct_count, d_logits = kernel(x, embedding, bias, chunk_targets)
        if loss_weights is not None:
            d_logits = cast_to_dtype(cast_to_float32(d_logits) * loss_weights[:, None], x.dtype)
        d_bias = None if bias is None else d_logits.sum(0, dtype=jnp.float32)
        terms = (losses.sum(), correct_count), multiply_transposed(x, d_logits), d_bias
        return jax.tree.map(jnp.add, totals, terms), (losses, einsum("nv,vd->nd", d_logits, embedding, x.dtype))

    zeros = (jnp.zeros(()), jnp.zeros(())), jnp.zeros(embedding.shape[::-1]), jax.tree.map(jnp.zeros_like, bias)
    (sums, d_embedding, d_bias), (losses, d_hidden) = jax.lax.scan(add_chunk, zeros, (hidden, targets, d_losses))
    return sums, losses, (d_hidden, swap_axes(d_embedding), d_bias, None)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_losses(kernel: ChunkKernel, inputs: Any) -> LossSums:
    return _scan_chunks(kernel, inputs)[0]


def _sum_losses_forward(kernel: ChunkKernel, inputs: Any) -> tuple[LossSums, Any]:
    """Save the gradients themselves. The cotangent is a scalar, so the backward pass does not need the logits."""
    sums, _, gradients = _scan_chunks(kernel, inputs)
    return sums, gradients


def _sum_losses_backward(kernel: ChunkKernel, gradients: Any, cotangents: LossSums) -> tuple[Any]:
    return (jax.tree.map(lambda gradient: (gradient * cotangents[0]).astype(gradient.dtype), gradients),)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_losses(kernel: ChunkKernel, inputs: Any) -> Array:
    return _scan_chunks(kernel, inputs)[1]


_sum_losses.defvjp(_sum_losses_forward, _sum_losses_backward)
_compute_losses.defvjp(
    lambda kernel, inputs: (_compute_losses(kernel, inputs), inputs),
    lambda kernel, inputs, d_losses: (_scan_chunks(kernel, inputs, d_losses)[2],),
)
