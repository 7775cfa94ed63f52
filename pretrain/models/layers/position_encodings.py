"""Position encodings that have no parameters: RoPE angles, sinusoids and T5's relative position buckets."""

import jax
import jax.numpy as jnp
import numpy as np

from pretrain.kernels.rope.reference import RopeCosSin


def compute_rope(positions: jax.Array, head_dim: int, theta: float) -> RopeCosSin:
    """Return the cosines and sines [batch, seq_len, 1, head_dim / 2] for `positions` [batch, seq_len]."""
    # Angles are 32-bit fixed-point fractions of a revolution. Integer overflow then removes whole revolutions, and
    # large positions stay precise, whereas an fp32 product loses one digit for each factor of ten.
    frequencies = theta ** (-np.arange(0, head_dim, 2) / head_dim) / (2 * np.pi)
    integer_part, fractional_part = np.divmod(frequencies * 2**32, 1)
    positions = positions[:, :, None, None]
    phases = positions * integer_part.astype(np.int32) + positions * fractional_part.astype(np.float32)
    angles = phases * (2 * np.pi / 2**32)
    return jnp.cos(angles), jnp.sin(angles)


def compute_sinusoidal_embeddings(positions: jax.Array, width: int) -> jax.Array:
    """Return the embeddings [batch, seq_len, width]: all sines, followed by all cosines."""
    cos, sin = compute_rope(positions, width, 10_000)
    return jnp.concatenate([sin, cos], axis=-1)[:, :, 0]


def compute_relative_buckets(offsets: jax.Array, bucket_count: int, max_distance: int, causal: bool) -> jax.Array:
    """Map `offsets` (key index minus query index) to T5's relative position buckets.

    Each small distance has one bucket. Bucket sizes then grow logarithmically up to `max_distance`.
    """
    buckets_per_direction = bucket_count if causal else bucket_count // 2
    exact_count = buckets_per_direction // 2
    log_count = buckets_per_direction - exact_count
    distances = np.arange(max_distance + 1, dtype=np.float32)
    fractions = np.log(np.maximum(distances / exact_count, 1)) / np.float32(np.log(max_distance / exact_count))
    lookup_table = np.minimum(distances, exact_count) + np.minimum((fractions * log_count).astype(int), log_count - 1)
    buckets = jnp.asarray(lookup_table, jnp.int32)[jnp.minimum(abs(offsets), max_distance)]
    return buckets if causal else buckets + buckets_per_direction * (offsets > 0)
