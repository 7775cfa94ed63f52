import jax.numpy as jnp
import numpy as np

from pretrain.models.layers.position_encodings import compute_rope, compute_sinusoidal_embeddings


def test_compute_rope_at_a_million_positions_is_exact():
    positions = np.array([[0, 1, 8191, 2**20 - 1, 2**20]])
    angles = positions[..., None, None] * 500_000.0 ** (-np.arange(0, 128, 2) / 128)
    cos, sin = compute_rope(jnp.asarray(positions), 128, 500_000.0)
    np.testing.assert_allclose([cos, sin], [np.cos(angles), np.sin(angles)], atol=2e-6)


def test_sinusoidal_embeddings_match_the_transformer_paper():
    angles = np.arange(20)[:, None] / 10_000 ** (np.arange(0, 16, 2) / 16)
    actual = compute_sinusoidal_embeddings(jnp.arange(20)[None], 16)[0]
    np.testing.assert_allclose(actual, np.hstack([np.sin(angles), np.cos(angles)]), atol=1e-6)
