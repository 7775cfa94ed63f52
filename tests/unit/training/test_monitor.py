from types import SimpleNamespace

import numpy as np
import pytest

from pretrain.config.training import OptimizerConfig
from pretrain.errors import PretrainError
from pretrain.training.lr_schedule import LearningRateSchedule
from pretrain.training.monitor import StepMonitor
from pretrain.training.state import TrainerProgress, TrainingCounters
from pretrain.training.train_step import StepMetrics


def record_losses(losses, total_steps, **counters):
    """Return the progress after steps with these losses, whose gradient norms are twice as large."""
    progress = TrainerProgress(LearningRateSchedule(OptimizerConfig()), TrainingCounters(**counters))
    monitor = StepMonitor(SimpleNamespace(losses=("loss",)), progress, total_steps, 1)
    for loss in losses:
        monitor.record_step(StepMetrics({"loss": 4 * loss}, {"loss": 4}, 2 * loss, np.isfinite(loss), 4, 0))
    monitor.flush_pending_steps()
    return progress


def test_record_step_keeps_finite_maxima():
    progress = record_losses([3, 6768, np.inf, 2], 4)
    assert progress.interval_maxima == {"max_loss": 6768, "max_gradient_norm": 13536}


@pytest.mark.parametrize(("total_steps", "failing_step"), [(6, 6), (60, 6), (10**6, 18)])
def test_record_step_with_frequent_skips_raises_early(total_steps, failing_step):
    with pytest.raises(PretrainError, match=f"of the first {failing_step} steps were skipped"):
        record_losses(([np.nan] * 5 + [1]) * min(total_steps // 6, 10), total_steps)


def test_record_step_with_rare_skips_continues():
    assert record_losses(([np.nan] + [1] * 99) * 20, 2000).counters.skipped_steps == 20


def test_record_step_with_one_early_burst_continues_after_resume():
    counters = record_losses([np.nan] * 5 + [1], 10**5).counters
    resumed = record_losses([np.nan, 1], 10**5, step=counters.step, skipped_steps=counters.skipped_steps)
    assert resumed.counters.skipped_steps == 6


def test_record_step_after_a_checkpoint_above_the_limit_counts_only_later_skips():
    assert record_losses([np.nan, 1], 10**5, step=1000, skipped_steps=100).counters.skipped_steps == 101
    with pytest.raises(PretrainError, match="steps were skipped"):
        record_losses([np.nan, 1] * 40, 10**5, step=1000, skipped_steps=100)
