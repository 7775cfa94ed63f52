"""The matmul entry point."""

from unittest import mock

import jax
import numpy as np
import pytest

from pretrain.kernels.matmul import LinearParams, apply_linear, multiply_transposed
from pretrain.kernels.qkv import project_qkv
from tests.support.kernels import assert_trees_close, draw_normal


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("widths", [(3, 5), (5, 3)])
def test_multiply_transposed_on_each_backend_matches_numpy(platform, widths):
    a, b = draw_normal(*[(2, 7, width) for width in widths])
    with mock.patch("jax.default_backend", return_value=platform):
        assert_trees_close(multiply_transposed(a, b), np.asarray(a).mT @ np.asarray(b))


def test_linear_params_with_a_custom_matmul_use_it():
    x, weight = draw_normal((2, 3, 4), (4, 4))
    params = LinearParams(weight, matmul=jax.tree_util.Partial(lambda x, weight, bias, dtype: 2 * x @ weight))
    expected = 2 * np.asarray(x) @ np.asarray(weight)
    assert_trees_close(apply_linear(x, params, "float32"), expected)
    for projection in project_qkv(x, [params] * 3, 2, "float32"):
        assert_trees_close(projection.reshape(expected.shape), expected)
