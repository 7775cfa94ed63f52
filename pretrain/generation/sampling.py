"""Samples the next token from logits."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from pretrain.kernels.cpu.ops import compute_argmax


@dataclass(frozen=True)
class TokenSampler:
    """Samples with a temperature, top-k and top-p filtering. A `temperature` of 0 is greedy decoding."""

    temperature: float
    top_k: int | None
    top_p: float

    def __call__(self, seed: jax.Array, step: jax.Array, logits: jax.Array) -> jax.Array:
        """Return one token id for each row of `logits` [batch, vocab_size]."""
        if self.temperature == 0:
            return compute_argmax(logits)
        logits /= self.temperature
        if self.top_k and self.top_k < logits.shape[-1]:
            logits = jnp.where(logits >= jax.lax.top_k(logits, self.top_k)[0].min(-1, keepdims=True), logits, -jnp.inf)
        if self.top_p < 1:
            logits = jnp.where(_compute_nucleus_mask(jax.nn.softmax(logits), self.top_p), logits, -jnp.inf)
        return compute_argmax(logits + jax.random.gumbel(jax.random.fold_in(jax.random.key(seed), step), logits.shape))


def _compute_nucleus_mask(probabilities: jax.Array, top_p: float) -> jax.Array:
    """Return the mask of the smallest set of tokens whose probabilities sum to at least `top_p`."""
    # Positive floats have the same order as their bit patterns, so the cutoff is found bit by bit, without a sort.
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def refine_cutoff(index: int, cutoff: jax.Array) -> jax.Array:
        candidate = cutoff | (1 << (29 - index))
        return jnp.where(probabilities.sum(-1, keepdims=True, where=bits >= candidate) >= top_p, candidate, cutoff)

    return bits >= jax.lax.fori_loop(0, 30, refine_cutoff, jnp.zeros_like(bits[:, :1]))
