"""Asynchronous saving, retention and restoring of a run's checkpoints. Orbax serializes the arrays."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Self

from orbax.checkpoint import v1 as orbax

from pretrain.config.checkpoint import CheckpointConfig
from pretrain.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from pretrain.errors import PretrainError, UserError, summarize_error
from pretrain.runs.checkpointing import checkpoint as storage
from pretrain.runs.checkpointing.checksums import compute_checksums
from pretrain.runs.checkpointing.commit import MarkerCommitter, RenameCommitter
from pretrain.utils.files import is_gcs_path

log = logging.getLogger(__name__)

MIN_RETAINED_CHECKPOINTS = 2  # so that a run can always fall back if its newest checkpoint is corrupt


class CheckpointManager:
    """Manager of the checkpoints of a run in training. Leaving its `with` block waits for the pending save.

    Every process of `process_group` must make the same calls. Process 0 writes the manifests and commits.

    Attributes:
        before_save: A hook that is called before each checkpoint is written, for example to flush metrics.
        after_commit: A hook that process 0 calls with all intact checkpoints, after a commit and before pruning.
    """

    def __init__(
        self, directory: Path, run_id: str, config: CheckpointConfig, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        self.directory, self.run_id = directory, run_id
        self.config, self.process_group = config, process_group
        self.before_save: Callable[[], None] = lambda: None
        self.after_commit: Callable[[list[storage.Checkpoint]], None] = lambda _: None
        self._committer = MarkerCommitter(directory) if is_gcs_path(directory) else RenameCommitter(directory)
        self._restored_step: int | None = None
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="checkpoints")
        self._pending_save: Future[None] | None = None

    def restore_latest(self, abstract_tree: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """Load the newest intact checkpoint, and quarantine any newer corrupt ones.

        Returns:
            The manifest and the arrays, or None if the run has no checkpoints.

        Raises:
            UserError: Checkpoints exist, but none is intact. No checkpoint is moved in that case.
            StorageError: A checkpoint cannot be accessed. It is neither skipped nor moved.
        """
        self.process_group.run_on_primary(self._committer.remove_unfinished)
        errors: list[storage.CorruptCheckpointError] = []
        for checkpoint in reversed(storage.find_checkpoints(self.directory, self.run_id)):
            try:
                tree = checkpoint.load(abstract_tree, self.process_group)
            except storage.CorruptCheckpointError as load_error:
                errors.append(load_error)
                continue
            for error in errors:
                log.warning("%s It is quarantined, and step %d is used instead.", error, checkpoint.step)
                self.process_group.run_on_primary(partial(self._committer.quarantine_checkpoint, error.path, "damaged"))
            self._restored_step = checkpoint.step
            return checkpoint.manifest or {}, tree
        if errors:
            raise UserError(f"{errors[0]} No older checkpoint is intact. Restore a backup, or choose another --out.")
        if orphan := max(self.directory.glob(f"step-{'[0-9]' * 8}/arrays"), default=None):
            raise UserError(f"{orphan.parent} has no checkpoint.json of this run. Restore it, or choose another --out.")
        return None

    def save(
        self, step: int, tree: dict, trainer_progress: dict, eval_metrics: dict[str, float], signed_metric: float | None
    ) -> None:
        """Start a save, and return once the arrays have been copied to the host.

        Args:
            step: The number of completed training steps.
            tree: The arrays to save.
            trainer_progress: JSON-serializable entries to add to the manifest.
            eval_metrics: The validation metrics at this step, if any. Non-finite values are omitted.
            signed_metric: The model selection metric, signed so that higher is better, or None. The checkpoint with
                the highest value is never pruned.

        Raises:
            PretrainError: An array is not finite, or this save or the previous one failed.
        """
        self.wait_until_finished()
        checksums, non_finite_names = compute_checksums(tree)
        if non_finite_names:
            raise PretrainError(f"{non_finite_names[0]} is not finite at step {step}. Earlier checkpoints are intact.")
        finite_metrics = {name: value for name, value in eval_metrics.items() if math.isfinite(value)}
        manifest = {"run": self.run_id, "step": step, "scores": finite_metrics, "merit": signed_metric}
        manifest |= trainer_progress | {"checksums": checksums}
        name = storage.get_checkpoint_name(step)
        try:
            self.before_save()
            if step == self._restored_step:  # its arrays are already saved; only the metrics are new
                self.process_group.run_on_primary(partial(storage.write_manifest, self.directory / name, manifest))
                self.process_group.run_on_primary(lambda: self.after_commit(self._find_intact_checkpoints()))
                return
            self.process_group.run_on_primary(partial(self._committer.begin_checkpoint, name))
            response = orbax.save_async(str(self._committer.get_temporary_path(name) / "arrays"), tree)
        except Exception as error:
            raise self._create_save_error(error) from error
        self._pending_save = self._executor.submit(self._finish_save, response, name, manifest)

    def raise_if_failed(self) -> None:
        """Raise a PretrainError if the pending save has failed. Does not block."""
        if self._pending_save and self._pending_save.done():
            self.wait_until_finished()

    def wait_until_finished(self) -> None:
        """Block until the pending save is complete, and raise a PretrainError if it failed."""
        future, self._pending_save = self._pending_save, None
        if future and (error := future.exception()):
            raise self._create_save_error(error) from error

    def __enter__(self) -> Self:
        self.process_group.run_on_primary(self._committer.remove_unfinished)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._executor.shutdown()
        self.wait_until_finished()

    def _create_save_error(self, error: BaseException) -> PretrainError:
        reason = summarize_error(error)
        return PretrainError(f"Cannot save a checkpoint in {self.directory}: {reason}. Earlier checkpoints are intact.")

    def _finish_save(self, response: orbax.AsyncResponse, name: str, manifest: dict[str, Any]) -> None:
        response.result()
        if self.process_group.is_primary:
            storage.write_manifest(self._committer.get_temporary_path(name), manifest)
            self._committer.commit_checkpoint(name)
            self.after_commit(intact := self._find_intact_checkpoints())
            self._prune_checkpoints(intact)

    def _find_intact_checkpoints(self) -> list[storage.Checkpoint]:
        return [entry for entry in storage.find_checkpoints(self.directory, self.run_id) if entry.manifest]

    def _prune_checkpoints(self, intact: list[storage.Checkpoint]) -> None:
        for checkpoint in intact[: -max(self.config.keep, MIN_RETAINED_CHECKPOINTS)]:
            if checkpoint is not storage.find_best_checkpoint(intact):
                self._committer.remove_checkpoint(checkpoint.path)
