"""Inputs and comparisons for the tests of kernels."""

import jax
import jax.numpy as jnp
import numpy as np


def draw_normal(*shapes):
    random = np.random.default_rng(0)
    return [jnp.asarray(random.normal(size=shape), jnp.float32) for shape in shapes]


def evaluate_with_gradients(function, *arrays):
    """Return the output of `function`, and the gradients of a nonlinear scalar function of that output."""
    return jax.jit(lambda *xs: (function(*xs), jax.grad(lambda xs: jnp.sin(function(*xs)).sum())(xs)))(*arrays)


def assert_trees_close(actual, expected, tolerance=2e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance), actual, expected)
