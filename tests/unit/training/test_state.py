import math

import pytest

from pretrain import UserError
from pretrain.training.state import BestMetricConfig, BestMetricTracker


@pytest.mark.parametrize(("greater_is_better", "expected"), [(True, [1, 0, 1, 0]), (False, [1, 1, 0, 0])])
def test_tracker_follows_metric_direction_and_ignores_nan(greater_is_better, expected):
    config, tracker = BestMetricConfig("error", greater_is_better), BestMetricTracker()
    is_best = [tracker.record_metric(config.get_signed_metric({"error": value})) for value in (2, 1, 3, math.nan)]
    assert is_best == expected
    assert tracker.should_stop_early(patience=2) != greater_is_better


def test_missing_goal_metric_raises():
    with pytest.raises(UserError, match="goal 'f1' is not one of its metrics: accuracy"):
        BestMetricConfig("f1", True).get_signed_metric({"accuracy": 1.0})
