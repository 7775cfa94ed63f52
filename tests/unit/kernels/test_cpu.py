"""The XLA:CPU workarounds against the standard operations."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pretrain.kernels.cpu.ops import cast_to_dtype, cast_to_float32, compute_argmax, select_decoding_dtype
from tests.support.kernels import draw_normal


def test_cast_by_integer_arithmetic_matches_astype():
    edge_cases = [0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, np.inf, -np.inf, np.nan]
    random_values = draw_normal((10_000,))[0] * 10.0 ** np.linspace(-30, 30, 10_000)
    values = np.concatenate([random_values, edge_cases], dtype=np.float32)
    expected = values.astype(jnp.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(lambda x: cast_to_float32(cast_to_dtype(x, "bfloat16")))(values), expected)


def test_argmax_with_ties_returns_the_first_index():
    assert compute_argmax(jnp.array([[0.0, 3, 3], [-np.inf, -2, -1], [1, 1, 1]])).tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("platform", "batch_size", "expected"), [("cpu", 1, "float32"), ("cpu", 2, "bfloat16"), ("gpu", 1, "bfloat16")]
)
def test_decoding_dtype_is_float32_only_for_one_row_on_a_cpu(platform, batch_size, expected):
    with mock.patch("jax.default_backend", return_value=platform):
        assert select_decoding_dtype("bfloat16", batch_size) == expected
