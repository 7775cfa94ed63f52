"""The learning-rate schedule. Changing the length of a run appends a segment, so past rates never change."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pretrain.config.training import OptimizerConfig


class ScheduleSegment(NamedTuple):
    """One warmup and decay over the steps in (start, stop], with a warmup from `initial_rate`."""

    start: int
    stop: int
    initial_rate: float
    warmup_steps: int | None = None
    """Replaces `optimizer.warmup` in a segment that is too short for it."""


class LearningRateSchedule:
    def __init__(self, config: OptimizerConfig, segments: Sequence[Sequence[Any]] = ()) -> None:
        self.config = config
        self.segments = [ScheduleSegment(*segment) for segment in segments]

    def extend_to(self, total_steps: int, completed_steps: int, fit_warmup: bool = False) -> "LearningRateSchedule":
        """Return a schedule that equals this one up to `completed_steps` and ends at `total_steps`.

        With `fit_warmup`, an extension that would end within `optimizer.warmup` steps warms up for the same fraction
        of its length as the first segment, so that it also decays.
        """
        if self.segments and self.segments[-1].stop == total_steps:
            return self
        initial_rate = self.get_learning_rate(completed_steps) if completed_steps else 0.0
        segment, length = ScheduleSegment(completed_steps, total_steps, initial_rate), total_steps - completed_steps
        if fit_warmup and self.segments and self.config.warmup >= length:
            segment = segment._replace(warmup_steps=int(self.config.warmup * length / self.segments[0].stop))
        return LearningRateSchedule(self.config, [*self.segments, segment])

    def to_list(self) -> list[list[float]]:
        """Return the segments as a checkpoint stores them, without an unset `warmup_steps`."""
        return [[value for value in segment if value is not None] for segment in self.segments]

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate of `step`, counted from 1. It is never zero."""
        config, peak_rate = self.config, self.config.learning_rate
        assert peak_rate, "call BaseRunConfig.resolve_learning_rate first"
        segment = next(segment for segment in reversed(self.segments) if segment.start < step)
        elapsed_steps, length = step - segment.start, segment.stop - segment.start
        warmup_steps = round(config.warmup if config.warmup >= 1 else config.warmup * length)
        if segment.warmup_steps is not None:
            warmup_steps = segment.warmup_steps
        if elapsed_steps <= warmup_steps:
            return segment.initial_rate + (peak_rate - segment.initial_rate) * elapsed_steps / warmup_steps
        decay_steps = length - warmup_steps
        if config.schedule == "stable_decay":
            decay_steps = min(decay_steps, round(config.decay * length))
        factor = min((length - elapsed_steps + 1) / decay_steps, 1) if decay_steps else 1
        if config.schedule == "cosine":
            factor = (1 - math.cos(math.pi * factor)) / 2
        return peak_rate * (config.final_rate + (1 - config.final_rate) * factor)
