"""Tracks throughput and non-finite steps. It reads each step's metrics late, so the devices always have queued work."""

import logging
import math
import time
from collections import deque
from dataclasses import asdict

import jax

from pretrain.errors import PretrainError
from pretrain.tasks.base import Task, compute_mean_metrics
from pretrain.training.state import TrainerProgress
from pretrain.training.train_step import StepMetrics

log = logging.getLogger(__name__)

MAX_STEPS_IN_FLIGHT = 2
MAX_CONSECUTIVE_SKIPS = 5
MAX_SKIPPED_FRACTION = 0.02
SKIP_HORIZON_STEPS = 500  # the fraction includes this many future steps, which tolerates a few early skips


class StepMonitor:
    """Updates `progress` in place. `peak_tokens_per_second` is the throughput at an MFU of 1."""

    def __init__(self, task: Task, progress: TrainerProgress, total_steps: int, peak_tokens_per_second: float) -> None:
        self.task, self.total_steps, self.peak_tokens_per_second = task, total_steps, peak_tokens_per_second
        self.counters, self.interval_maxima = progress.counters, progress.interval_maxima
        self.consecutive_skips = 0
        # A version 1 checkpoint may exceed the limit, which would make its next skip fail on every resume.
        is_above_limit = self.counters.skipped_steps > self._compute_skip_limit()
        self._exempt_skip_count = self.counters.skipped_steps if is_above_limit else 0
        self._pending_steps: deque[StepMetrics] = deque()
        self._run_start_time = time.perf_counter() - self.counters.seconds
        self.start_timer()

    def start_timer(self) -> None:
        """Start the interval over which `flush_pending_steps` measures the throughput."""
        self._timer_start, self._timer_start_tokens = time.perf_counter(), self.counters.tokens

    def record_step(self, metrics: StepMetrics) -> None:
        self._pending_steps.append(metrics)
        if len(self._pending_steps) > MAX_STEPS_IN_FLIGHT:
            self._read_oldest_step()

    def flush_pending_steps(self) -> dict[str, float]:
        """Wait for all dispatched steps. Return the last step's metrics and the throughput."""
        while self._pending_steps:
            self._read_oldest_step()
        now = time.perf_counter()
        self.counters.seconds = round(now - self._run_start_time, 3)
        tokens_per_second = (self.counters.tokens - self._timer_start_tokens) / (now - self._timer_start)
        return {
            "step": self.counters.step,
            **compute_mean_metrics(self.task, self._last_step.sums, self._last_step.counts),
            "gradient_norm": float(self._last_step.gradient_norm),
            "tokens_per_second": round(tokens_per_second, 1),
            "mfu": round(tokens_per_second / self.peak_tokens_per_second, 4),
            **asdict(self.counters),
        }

    def raise_if_diverged(self, max_skips: int) -> None:
        if self.consecutive_skips > max_skips:
            raise PretrainError(
                f"The loss or gradient is not finite from step {self.counters.step - self.consecutive_skips + 1} on. "
                "Earlier checkpoints are intact. Start a new run with a lower optimizer.learning_rate."
            )

    def _compute_skip_limit(self) -> int:
        return max(int(MAX_SKIPPED_FRACTION * min(self.counters.step + SKIP_HORIZON_STEPS, self.total_steps)), 1)

    def _raise_if_skips_are_frequent(self) -> None:
        step, skipped_steps = self.counters.step, self.counters.skipped_steps
        limit = self._exempt_skip_count + self._compute_skip_limit()
        if skipped_steps > limit:
            raise PretrainError(
                f"{skipped_steps:,} of the first {step:,} steps were skipped because the loss or gradient was not "
                f"finite, and the limit is {limit:,}. Earlier checkpoints are intact. Check the data, or start a new "
                "run with a lower optimizer.learning_rate."
            )

    def _read_oldest_step(self) -> None:
        self._last_step = metrics = jax.device_get(self._pending_steps.popleft())
        self.counters.step += 1
        self.counters.tokens += int(metrics.token_count)
        self.counters.dropped_tokens += int(metrics.dropped_token_count)
        loss = compute_mean_metrics(self.task, metrics.sums, metrics.counts)["loss"]
        for name, value in (("max_loss", loss), ("max_gradient_norm", float(metrics.gradient_norm))):
            if math.isfinite(value):  # `skipped_steps` counts the others
                self.interval_maxima[name] = max(value, self.interval_maxima.get(name, value))
        if metrics.is_finite and self.consecutive_skips:  # skips that never end are reported as divergence
            self._raise_if_skips_are_frequent()
        self.consecutive_skips = 0 if metrics.is_finite else self.consecutive_skips + 1
        if not metrics.is_finite:
            self.counters.skipped_steps += 1
            log.warning("Step %d was skipped: its loss or gradient is not finite", self.counters.step)
            self.raise_if_diverged(MAX_CONSECUTIVE_SKIPS)
