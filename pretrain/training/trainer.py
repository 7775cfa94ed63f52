"""The training loop, which pretraining and fine-tuning share."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import jax

from pretrain.config.run import BaseRunConfig
from pretrain.distributed.process_group import ProcessGroup
from pretrain.distributed.shutdown import defer_sigterm
from pretrain.errors import Interrupted
from pretrain.kernels.cpu.runtime import disable_malloc_trim
from pretrain.models.params import Params
from pretrain.runs.checkpointing.manager import CheckpointManager
from pretrain.runs.metrics_writer import MetricsRecord, MetricsSink
from pretrain.sharding.global_batch import DeviceBatch, HostBatch, prefetch_batches
from pretrain.training.monitor import StepMonitor
from pretrain.training.profiler import Profiler
from pretrain.training.state import BestMetricConfig, TrainerProgress, TrainState
from pretrain.training.stop_vote import StopVote
from pretrain.training.train_step import TrainStep
from pretrain.utils.progress import ProgressCallback, ProgressUpdate

Evaluator = Callable[[Params, ProgressCallback], dict[str, float]]
VALIDATION = "validation"  # this evaluator's metrics are logged as `eval_METRIC`, and others' as `eval_METRIC/NAME`


@dataclass
class Trainer:
    """Steps, evaluates, logs and saves. `build_trainer` creates it, and `run_training` connects it to a run."""

    config: BaseRunConfig
    total_steps: int
    train_step: TrainStep
    build_batch: Callable[[int], HostBatch]
    """A pure function of the step number, counted from 1."""
    evaluators: dict[str, Evaluator]
    best_metric: BestMetricConfig
    peak_tokens_per_second: float
    oom_hint: str
    process_group: ProcessGroup
    # `train` sets these.
    _progress: TrainerProgress = field(init=False)
    _checkpoints: CheckpointManager = field(init=False)
    _sink: MetricsSink = field(init=False)
    _stop_vote: StopVote = field(init=False)

    def train(
        self,
        state: TrainState,
        progress: TrainerProgress,
        checkpoints: CheckpointManager,
        sink: MetricsSink,
        profiler: Profiler,
    ) -> None:
        """Train from `progress.counters.step + 1` to `total_steps`, and update `progress` in place.

        Raises:
            Interrupted: On SIGTERM, after saving a checkpoint.
            PretrainError: If the loss diverges, too many steps are skipped, or a checkpoint cannot be saved.
        """
        self._progress, self._checkpoints, self._sink = progress, checkpoints, sink
        steps = range(progress.counters.step + 1, self.total_steps + 1)
        monitor = StepMonitor(self.train_step.task, progress, self.total_steps, self.peak_tokens_per_second)
        batches = prefetch_batches(self.build_batch, steps)
        with jax.set_mesh(self.train_step.mesh), disable_malloc_trim(), closing(batches):
            if steps:  # compile before SIGTERM is deferred, while there is nothing to save
                self.train_step.get_compiled_step(self.build_batch(steps.start).to_device())
            with defer_sigterm() as was_signaled:
                self._stop_vote = StopVote(self.train_step.mesh, was_signaled)
                with checkpoints, profiler:
                    self._run_steps(state, zip(steps, batches, strict=True), monitor, profiler)
                self.process_group.barrier()  # no process exits before process 0 has committed the last checkpoint
        monitor.raise_if_diverged(max_skips=0)
        step = progress.counters.step
        if self._stop_vote.should_stop and (step < self.total_steps or progress.pending_eval_metrics):
            raise Interrupted(f"Stopped by SIGTERM, with step {step:,} saved. The same command resumes the run.")

    def _run_steps(
        self, state: TrainState, batches: Iterator[tuple[int, DeviceBatch]], monitor: StepMonitor, profiler: Profiler
    ) -> None:
        if self._progress.pending_eval_metrics:
            self._finish_step(state, self._progress.pending_eval_metrics, is_finite=True, force_save=True)
        intervals = self.config.log_every, self.config.eval_every, self.config.checkpoint.every
        monitor.start_timer()
        for step, batch in batches:
            if self._should_stop():
                break
            profiler.begin_step(step, state)
            learning_rate = self._progress.schedule.get_learning_rate(step)
            state, metrics = self.train_step(state, batch, learning_rate)
            monitor.record_step(metrics)
            self._checkpoints.raise_if_failed()
            # The host waits for the devices only on steps that log, evaluate, save or stop.
            if self._stop_vote.poll_stop() or any(self._is_due(step, interval) for interval in intervals):
                record = monitor.flush_pending_steps() | {"learning_rate": learning_rate}
                self._finish_step(state, record, is_finite=not monitor.consecutive_skips)
                monitor.start_timer()

    def _finish_step(self, state: TrainState, record: MetricsRecord, is_finite: bool, force_save: bool = False) -> None:
        """Evaluate, log and save, each if it is due. `record` has the training metrics of the step."""
        progress, step = self._progress, self._progress.counters.step
        try:
            eval_metrics = self.evaluate(state.params) if self._is_due(step, self.config.eval_every) else {}
        except Interrupted:
            eval_metrics, progress.pending_eval_metrics = {}, record
        else:
            progress.pending_eval_metrics = None
            if eval_metrics and progress.tracker.record_metric(self.best_metric.get_signed_metric(eval_metrics)):
                force_save |= self.best_metric.save_on_improvement
            self.log_metrics(record, eval_metrics)
        # Do not save after a non-finite step: with `checkpoint.keep`, that would delete an older valid checkpoint.
        if is_finite and (force_save or self._is_due(step, self.config.checkpoint.every) or self._should_stop()):
            self.save_checkpoint(state, eval_metrics)

    def evaluate(self, params: Params) -> dict[str, float]:
        """Run all evaluators. Raises Interrupted between two batches if the job received SIGTERM."""
        return {
            metric if name == VALIDATION else f"{metric}/{name}": value
            for name, evaluator in self.evaluators.items()
            for metric, value in evaluator(params, self._raise_if_stop_requested).items()
        }

    def log_metrics(self, record: MetricsRecord, eval_metrics: dict[str, float]) -> None:
        if eval_metrics or self._is_due(self._progress.counters.step, self.config.log_every):
            maxima = self._progress.interval_maxima
            self._sink(record | maxima | {f"eval_{name}": value for name, value in eval_metrics.items()})
            maxima.clear()

    def save_checkpoint(self, state: TrainState, eval_metrics: dict[str, float]) -> None:
        step, signed_metric = self._progress.counters.step, self.best_metric.get_signed_metric(eval_metrics)
        self._checkpoints.save(step, state.to_dict(), self._progress.to_dict(), eval_metrics, signed_metric)

    def _is_due(self, step: int, interval: int) -> bool:
        return step % interval == 0 or step == self.total_steps

    def _should_stop(self) -> bool:
        return self._stop_vote.should_stop or self._progress.tracker.should_stop_early(self.best_metric.patience)

    def _raise_if_stop_requested(self, _: ProgressUpdate) -> None:
        if self._stop_vote.poll_stop():
            raise Interrupted
