from functools import partial

import jax
import numpy as np
import optax

from tests.support.models import TOKENS, get_model


def test_compute_loss_with_label_smoothing_matches_the_loss_and_gradients_of_optax():
    model = get_model("transformer t5-tiny")
    hidden = np.random.default_rng(0).normal(size=(1, 20, 32)).astype("float32")
    targets = np.where(np.arange(20) % 5, TOKENS, -1)

    def compute_expected_loss(model, hidden):
        labels = optax.smooth_labels(jax.nn.one_hot(targets, 50), 0.2)
        return optax.softmax_cross_entropy(model.compute_logits(hidden), labels).sum(where=targets >= 0)

    def compute_actual_loss(model, hidden):
        return model.compute_loss(hidden, targets, 0.2)[0]

    actual = jax.jit(jax.value_and_grad(compute_actual_loss, (0, 1)))(model, hidden)
    expected = jax.jit(jax.value_and_grad(compute_expected_loss, (0, 1)))(model, hidden)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-5), actual, expected)
