import itertools

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from pretrain.kernels import crf


def test_crf_loss_and_viterbi_match_exhaustive_search():
    rng = np.random.default_rng(0)
    emissions = rng.normal(size=(1, 8, 3)).astype(np.float32)
    transitions = rng.normal(size=(4, 4)).astype(np.float32)  # index 3 is the start and end state
    flags = np.array([[0, 3, 0, 1, 5, 7, 0, 0]])  # two sequences, at the positions [1, 3, 4] and [5]
    tags = rng.integers(3, size=(1, 8))
    expected_loss = 0
    expected_marginals = np.zeros((8, 3))  # nonzero only for the tags of the best path
    for positions in ([1, 3, 4], [5]):
        paths = list(itertools.product(range(3), repeat=len(positions)))
        scores = np.array(
            [emissions[0, positions, path].sum() + transitions[[3, *path], [*path, 3]].sum() for path in paths]
        )
        expected_loss += logsumexp(scores) - scores[paths.index(tuple(tags[0, positions]))]
        probabilities = np.exp(scores - logsumexp(scores))
        for index, (position, tag) in enumerate(zip(positions, paths[scores.argmax()], strict=True)):
            expected_marginals[position, tag] = probabilities[np.array(paths)[:, index] == tag].sum()
    loss = jax.jit(crf.compute_negative_log_likelihood)(emissions, transitions, flags, tags)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    marginals = jax.jit(crf.decode_viterbi)(emissions, transitions, flags)[0]
    np.testing.assert_allclose(marginals, expected_marginals, atol=1e-5)
