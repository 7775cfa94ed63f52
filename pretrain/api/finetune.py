"""`pretrain finetune`."""

import logging
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path

from pretrain.config.loading import Overrides, parse_overrides
from pretrain.distributed.runtime import get_process_group, initialize_distributed
from pretrain.errors import UserError
from pretrain.inference.loading import ModelName
from pretrain.runs.checkpointing.checkpoint import find_best_checkpoint, find_checkpoints
from pretrain.runs.directory import Run
from pretrain.tasks.heads.goal import resolve_goal_direction
from pretrain.tasks.heads.registry import Plugins
from pretrain.training import resume
from pretrain.training.builder import build_trainer
from pretrain.training.data_loader import FinetuningDataLoader
from pretrain.training.finetune_setup import FinetuneSetup, build_finetune_setup
from pretrain.training.initialization import load_initial_params
from pretrain.training.session import lock_run_directory, run_training
from pretrain.utils.files import DataPaths
from pretrain.utils.hashing import compute_fingerprint
from pretrain.utils.progress import ProgressCallback, ignore_progress

log = logging.getLogger(__name__)


def finetune(
    head: str,
    start_from: ModelName,
    train: DataPaths,
    out: str | Path,
    overrides: Overrides = (),
    *,
    eval: DataPaths | None = None,
    plugins: Plugins = (),
    progress: ProgressCallback = ignore_progress,
) -> Run:
    """Fine-tune a model on labeled examples. Repeating the call resumes the run.

    In a multi-process job, every process makes the same call.

    Args:
        head: The name of a head, such as `classification`.
        start_from: A run, a Hugging Face directory or a Hub name; or a preset, for random initialization.
        train: One file of training examples, or a list of files.
        out: The run directory, which may be a `gs://` path.
        overrides: Config values, as a mapping or as `key=value` strings.
        eval: The validation examples. Default: the fraction `data.holdout` of `train`.
        plugins: Python files that register heads.
        progress: Called with the progress of tokenization, and with each metrics record.

    Returns:
        The run directory. `load` and `export` use its checkpoint with the best validation metric.

    Raises:
        UserError: If the config or the data is invalid, or contradicts the run in `out`.
        Interrupted: On SIGTERM, after saving a checkpoint.
        PretrainError: If the loss diverges, or a checkpoint cannot be saved.
    """
    initialize_distributed()
    process_group, values = get_process_group(), parse_overrides(overrides)
    run = Run(out)
    version, start_time = run.format_version, process_group.run_on_primary(partial(_get_start_time, run))
    setup = build_finetune_setup(
        head,
        start_from,
        train,
        eval,
        values,
        plugins,
        progress,
        process_group,
        version,
        datetime.fromisoformat(start_time),
    )
    _set_goal_direction(setup, version)
    config, tokenizer, goal, readout = setup.config, setup.head.tokenizer, setup.head.goal, setup.head_metadata.readout
    with lock_run_directory(run, config, process_group):
        resume.validate_task(run, head)
        data = [compute_fingerprint(split.examples) for split in (setup.train_dataset, setup.validation_dataset)]
        metadata = resume.compute_fingerprints(run, tokenizer, data, setup.source_model, process_group)
        metadata |= {"tuning": setup.head_metadata.to_dict(), "goal": goal, "start_time": start_time}
        resume.validate_config(run, config)
        loader = FinetuningDataLoader(setup)
        trainer = build_trainer(setup.head, config, loader, process_group, readout=readout, lora=config.lora)
        load_params = partial(load_initial_params, trainer.train_step, config.seed, setup.source_model, readout)
        run_training(trainer, run, metadata, tokenizer, load_params, progress)
    best = find_best_checkpoint(find_checkpoints(run.checkpoint_directory, run.read_metadata()["id"]))
    if best and best.manifest:
        log.info(f"Best checkpoint, used by default: step {best.step:,}, {goal} {best.manifest['scores'][goal]:.4f}")
    return run


def _get_start_time(run: Run) -> str:
    """Return the time at which `run` started, or else the current time, in ISO format."""
    stored_time = run.read_metadata().get("start_time") if run.has_started else None
    return stored_time or datetime.now().isoformat(timespec="seconds")


def _set_goal_direction(setup: FinetuneSetup, format_version: int) -> None:
    head = setup.head
    if format_version > 1:
        head.greater_is_better = resolve_goal_direction(head, setup.validation_dataset)
        return
    # The checkpoints of a version 1 run store the signed metric, so its direction cannot change.
    with suppress(UserError):
        if resolve_goal_direction(head, setup.validation_dataset) != head.greater_is_better:
            log.warning(f"This run's best checkpoint has the worst {head.goal}. Select a checkpoint with --step.")
