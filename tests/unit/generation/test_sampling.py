import jax.numpy as jnp
import numpy as np
import pytest

from pretrain.generation.sampling import TokenSampler


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1, None, 1, [1, 5, 3, 1]),
        (0.5, None, 1, [1, 25, 9, 1]),
        (1, 2, 1, [0, 5, 3, 0]),
        (1, None, 0.7, [0, 5, 3, 0]),
        (1, None, 0.1, [0, 1, 0, 0]),
    ],
)
def test_token_sampler_follows_the_filtered_distribution(temperature, top_k, top_p, expected):
    logits = jnp.log(jnp.array([[0.1, 0.5, 0.3, 0.1]] * 20_000))
    counts = np.bincount(TokenSampler(temperature, top_k, top_p)(0, 0, logits), minlength=4)
    np.testing.assert_allclose(counts / 20_000, np.array(expected) / sum(expected), atol=0.012)
