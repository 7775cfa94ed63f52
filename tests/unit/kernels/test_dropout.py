"""The statistics of dropout masks."""

import jax.numpy as jnp
import numpy as np
import pytest

from pretrain.kernels.dropout import DropoutKeys, apply_dropout


def test_dropout_masks_across_rows_and_sites_are_uniform_and_independent():
    keys = DropoutKeys(jnp.array([[1, 2], [3, 4]], jnp.uint32))
    ones = jnp.ones((2, 200, 500))
    outputs = [apply_dropout(ones, 0.1, keys.fold_in(layer), site) for layer, site in [(0, 0), (1, 0), (0, 1)]]
    rows = [np.ravel(row) for output in outputs for row in output]
    assert np.mean(rows) == pytest.approx(1, abs=0.002)
    assert all(np.mean(row == 0) == pytest.approx(0.1, abs=0.004) for row in rows)
    correlations = np.corrcoef([*rows, np.roll(rows[0], 1), np.roll(rows[0], 500)])
    assert abs(correlations - np.eye(8)).max() < 0.015
