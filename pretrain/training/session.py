"""Connects a Trainer to its run directory: the lock, the latest checkpoint, the metadata and the metrics files."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import jax

from pretrain.config.run import BaseRunConfig
from pretrain.data.tokenization.base import Tokenizer
from pretrain.distributed.directory_lock import lock_directory
from pretrain.distributed.process_group import ProcessGroup
from pretrain.errors import UserError, summarize_error
from pretrain.launchers.attachments import get_attached_files
from pretrain.models.params import Params
from pretrain.runs.checkpointing.checkpoint import find_checkpoints
from pretrain.runs.checkpointing.manager import CheckpointManager
from pretrain.runs.directory import METADATA_FILE, Run
from pretrain.runs.metrics_writer import MetricsRecord, MetricsWriter
from pretrain.runs.progress import SavedProgress, read_progress, write_progress
from pretrain.training.lr_schedule import LearningRateSchedule
from pretrain.training.profiler import Profiler
from pretrain.training.resume import ResumeError, resolve_warmup
from pretrain.training.state import TrainerProgress, TrainingCounters, TrainState
from pretrain.training.trainer import Trainer
from pretrain.utils.progress import ProgressCallback, ProgressUpdate

log = logging.getLogger(__name__)


@contextmanager
def lock_run_directory(run: Run, config: BaseRunConfig, process_group: ProcessGroup) -> Iterator[None]:
    """Check that all processes have the same config, and prevent other jobs from writing to `run`."""
    run.validate_path()
    # Hosts may download the tokenizer to different paths. Its fingerprint is compared instead.
    process_group.assert_same_on_all(config.to_flat_dict() | {"tokenizer.path": None})
    with lock_directory(run.path, METADATA_FILE, run.store_directory.name, process_group):
        yield


def run_training(
    trainer: Trainer,
    run: Run,
    metadata: dict[str, Any],
    tokenizer: Tokenizer,
    load_params: Callable[[], Params],
    callback: ProgressCallback,
) -> TrainingCounters:
    """Start or resume `run`, whose directory must be locked, and return its final counters.

    Args:
        trainer: The trainer of the run.
        run: The run directory.
        metadata: Entries for `run.json`, in addition to the config.
        tokenizer: The tokenizer, which is saved in the run directory.
        load_params: Returns the initial parameters. It is not called if the run has a checkpoint.
        callback: Receives each metrics record.
    """
    trainer.config = resolve_warmup(run, trainer.config, trainer.total_steps)
    config, process_group = trainer.config, trainer.process_group
    run_id = process_group.all_gather_json(run.get_or_create_id())[0]
    checkpoints = CheckpointManager(run.checkpoint_directory, run_id, config.checkpoint, process_group)
    checkpoints.after_commit = lambda intact: write_progress(run, SavedProgress.from_checkpoints(intact))
    saved_progress = SavedProgress(*process_group.run_on_primary(partial(read_progress, run)))
    with _translate_oom_error(trainer.oom_hint), ExitStack() as resources:
        if restored := checkpoints.restore_latest(trainer.train_step.abstract_state.to_dict()):
            progress = TrainerProgress.from_dict(restored[0], config.optimizer)
            state = TrainState.from_dict(restored[1])
        else:
            progress = TrainerProgress(LearningRateSchedule(config.optimizer))
            state = trainer.train_step.init_state(load_params())
        step = progress.counters.step
        process_group.run_on_primary(partial(_reconcile_progress, run, run_id, saved_progress, step))
        write_metadata = partial(run.write_metadata, run_id, config.model_dump(mode="json"), metadata, step)
        if not _has_remaining_steps(trainer, progress, run):
            stored_family = process_group.run_on_primary(lambda: run.read_metadata()["config"]["model"]["family"])
            if stored_family != config.model.family:  # exports read it from the metadata
                process_group.run_on_primary(write_metadata)
            return progress.counters
        progress.schedule = progress.schedule.extend_to(trainer.total_steps, step, fit_warmup=run.format_version > 1)
        writers: list[MetricsWriter] = []  # only process 0 has one

        def prepare_run_directory() -> None:
            write_metadata()
            tokenizer.save(run.tokenizer_directory)
            run.save_launch_files(get_attached_files())
            last_logged_step = step - 1 if progress.pending_eval_metrics else step
            writers.append(resources.enter_context(MetricsWriter(run, config.tracking, last_logged_step)))
            checkpoints.before_save = writers[0].flush

        def write_record(record: MetricsRecord) -> None:
            for writer in writers:
                writer.write_record(record)
            callback(ProgressUpdate("Training", record["step"], trainer.total_steps, record))

        process_group.run_on_primary(prepare_run_directory)
        callback(ProgressUpdate("Training", step, trainer.total_steps))
        trainer.train(state, progress, checkpoints, write_record, Profiler(config.profile_range, run.profile_directory))
    if progress.counters.step < trainer.total_steps:
        log.info(f"Stopped early: no improvement in the last {progress.tracker.evaluations_since_best} evaluation(s)")
    return progress.counters


def _reconcile_progress(run: Run, run_id: str, saved_progress: SavedProgress, step: int) -> None:
    """Update `progress.json` for a run that continues after `step`. Warn if its latest or best checkpoint is lost."""
    checkpoints = find_checkpoints(run.checkpoint_directory, run_id)
    if step > saved_progress.step:  # the previous job ended between a commit and its record
        write_progress(run, SavedProgress.from_checkpoints(checkpoints))
    elif step < saved_progress.step:
        write_progress(run, saved_progress)  # it may be inferred from metrics that are about to be superseded
        log.warning(
            f"{run.path} reached step {saved_progress.step:,}, but that checkpoint is missing or corrupt. Going back "
            f"to step {step:,}. The metrics of retrained steps are moved to {run.superseded_metrics_file.name}."
        )
    if saved_progress.is_best_missing(checkpoints):
        log.warning(f"The best checkpoint of {run.path}, of step {saved_progress.best_step:,}, is missing or corrupt.")


def _has_remaining_steps(trainer: Trainer, progress: TrainerProgress, run: Run) -> bool:
    """Log where the run continues, or why it does not."""
    config, step, total_steps = trainer.config, progress.counters.step, trainer.total_steps
    if step > total_steps:
        raise ResumeError(run, f"it has completed {step} steps, more than the {total_steps} requested")
    if step == total_steps and not progress.pending_eval_metrics:
        log.info(f"{run.path} has finished its {total_steps:,} steps. A larger steps= extends it.")
        return False
    if progress.tracker.should_stop_early(trainer.best_metric.patience):
        log.info(f"{run.path} stopped early, after step {step:,}. A larger patience= continues it.")
        return False
    if step:
        log.info(f"Resuming after step {step:,}")
    if config.profile_range and (config.profile_range[-1] <= step or config.profile_range[0] > total_steps):
        log.warning(f"No trace is written: profile_steps={config.profile_steps} is outside the remaining steps")
    return True


@contextmanager
def _translate_oom_error(hint: str) -> Iterator[None]:
    """Replace XLA's out-of-memory error with a UserError that ends with `hint`."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise UserError(f"The devices are out of memory ({summarize_error(error)}). {hint}") from error
