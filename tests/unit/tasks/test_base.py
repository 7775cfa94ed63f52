"""The Task base class and the reduction of its metrics."""

import jax.numpy as jnp
import numpy as np
import pytest

from pretrain.tasks.base import Task, accumulate_microbatches, compute_mean_metrics


class ConstantTask(Task):
    def compute_metric_counts(self, batch):
        return {}

    def compute_metric_sums(self, model, batch, dropout_keys):
        return {}


def create_task(**attributes):
    return type("CustomTask", (ConstantTask,), attributes)()


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [({}, False), ({"goal": "accuracy"}, True), ({"goal": "rmse", "greater_is_better": False}, False)],
)
def test_greater_is_better_follows_goal_unless_overridden(attributes, expected):
    assert create_task(**attributes).greater_is_better is expected


@pytest.mark.parametrize(("micro_batch_count", "expected"), [(1, 1), (3, 15)])
def test_accumulate_microbatches_sums_all_micro_batches(micro_batch_count, expected):
    batch = {"segments": jnp.arange(2 * micro_batch_count).reshape(-1, 2)}
    assert accumulate_microbatches(lambda micro_batch: micro_batch["segments"].sum(), batch, np.zeros(())) == expected


def test_compute_mean_metrics_adds_losses_and_omits_metrics_with_zero_count():
    sums = {"first": 6.0, "second": 1.0, "accuracy": 0.0}
    counts = {"first": 3, "second": 4, "accuracy": 0}
    assert compute_mean_metrics(create_task(losses=("first",)), sums, counts) == {"loss": 2.0, "second": 0.25}
    expected = {"loss": 2.25, "first": 2.0, "second": 0.25}
    assert compute_mean_metrics(create_task(losses=("first", "second")), sums, counts) == expected
