"""A linear-chain conditional random field (CRF) over packed rows.

The functions share these arguments:
    emissions: [batch, seq_len, tag_count].
    transitions: [tag_count + 1, tag_count + 1]. The last index stands for the start or the end of a sequence.
    flags: [batch, seq_len]; 0 on the tokens that the chain skips, and a sum of the constants below on the others.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

IN_SEQUENCE = 1
SEQUENCE_START = 2
SEQUENCE_END = 4


def compute_negative_log_likelihood(emissions: Array, transitions: Array, flags: Array, tags: Array) -> Array:
    """Return the negative log-likelihood of the gold `tags` [batch, seq_len], summed over all sequences."""
    gold_emissions = jnp.where(tags[..., None] == jnp.arange(emissions.shape[-1]), emissions, -1e9)
    log_partition = _reduce_paths(emissions, transitions, flags, jax.nn.logsumexp)
    return log_partition - _reduce_paths(gold_emissions, transitions, flags, jnp.max)


def decode_viterbi(emissions: Array, transitions: Array, flags: Array) -> Array:
    """Return [batch, seq_len, tag_count]: the marginal probability of each tag on the Viterbi path, and 0 elsewhere."""
    # The gradient of the best score is the one-hot path, and that of the log-partition function is the marginals.
    path = jax.grad(_reduce_paths)(emissions, transitions, flags, jnp.max)
    return path * jax.grad(_reduce_paths)(emissions, transitions, flags, jax.nn.logsumexp)


def _reduce_paths(emissions: Array, transitions: Array, flags: Array, reduce: Callable[..., Array]) -> Array:
    """Reduce the scores of all paths within each sequence, and sum the results over the sequences."""

    def scan_token(scores: Array, token: tuple[Array, Array]) -> tuple[Array, Array]:
        emission, flag = token  # [batch, tag_count], [batch]
        incoming = reduce(scores[:, :, None] + transitions[:-1, :-1], axis=1)
        incoming = jnp.where(flag[:, None] & SEQUENCE_START, transitions[-1, :-1], incoming)
        scores = jnp.where(flag[:, None] > 0, incoming + emission, scores)
        return scores, jnp.where(flag & SEQUENCE_END, reduce(scores + transitions[:-1, -1], axis=1), 0)

    return jax.lax.scan(scan_token, jnp.zeros_like(emissions[:, 0]), (emissions.swapaxes(0, 1), flags.T))[1].sum()
