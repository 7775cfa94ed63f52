"""The reference implementation of cross-entropy. It materializes all the logits."""

import jax.numpy as jnp
import optax
from jax import Array

from pretrain.kernels.matmul import einsum
from pretrain.utils.batch import IGNORE_INDEX


def compute_cross_entropy(hidden: Array, embedding: Array, bias: Array | None, targets: Array) -> tuple[Array, Array]:
    """Compute the cross-entropy of the logits `hidden @ embedding.T + bias`.

    Args:
        hidden: [batch, slots, width], in the compute dtype.
        embedding: The output embedding matrix, fp32 [vocab_size, width].
        bias: fp32 [vocab_size].
        targets: [batch, slots], IGNORE_INDEX where nothing is predicted.

    Returns:
        The summed loss, and the number of targets that have the highest logit.
    """
    logits = einsum("btd,vd->btv", hidden.astype(jnp.float32), embedding, jnp.float32) + (0 if bias is None else bias)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets.clip(0))
    return losses.sum(where=targets != IGNORE_INDEX), (logits.argmax(-1) == targets).sum(dtype=jnp.float32)
