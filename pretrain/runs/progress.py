"""How far a run got, independently of the checkpoints that it still has."""

import re
from pathlib import Path
from typing import NamedTuple, Self

from pretrain.errors import UserError
from pretrain.runs.checkpointing.checkpoint import MANIFEST_FILE, Checkpoint, find_best_checkpoint
from pretrain.runs.checkpointing.commit import STAGING_DIRECTORY
from pretrain.runs.directory import Run
from pretrain.utils.files import read_versioned_json, write_versioned_json

FORMAT_VERSION = 1


class SavedProgress(NamedTuple):
    """The content of `progress.json`, which is written after each checkpoint is committed.

    Attributes:
        step: The step of the latest checkpoint, or 0.
        best_step: The step of the best checkpoint, if it is known.
        best_merit: The signed validation metric of that checkpoint.
    """

    step: int = 0
    best_step: int | None = None
    best_merit: float | None = None

    @classmethod
    def from_checkpoints(cls, checkpoints: list[Checkpoint]) -> Self:
        """Return the progress that `checkpoints` contain."""
        step, best = max((checkpoint.step for checkpoint in checkpoints), default=0), find_best_checkpoint(checkpoints)
        return cls(step, best.step, best.manifest["merit"]) if best and best.manifest else cls(step)

    def is_best_missing(self, checkpoints: list[Checkpoint]) -> bool:
        """Return whether all of `checkpoints` are worse than the recorded best one."""
        merit = self.from_checkpoints(checkpoints).best_merit
        return self.best_merit is not None and (merit is None or merit < self.best_merit)


def write_progress(run: Run, progress: SavedProgress) -> None:
    """Atomically replace the run's `progress.json`."""
    write_versioned_json(run.progress_file, FORMAT_VERSION, progress._asdict())


def read_progress(run: Run) -> SavedProgress:
    """Read `progress.json`. Without that file, infer a lower bound of the latest saved step from the other files."""
    try:
        return SavedProgress(**read_versioned_json(run.progress_file, FORMAT_VERSION))
    except FileNotFoundError:
        return SavedProgress(_infer_saved_step(run) if run.has_started else 0)
    except (ValueError, TypeError) as error:
        raise UserError(f"{run.progress_file} is corrupt. Restore it, or delete it.") from error


def find_steps_without_manifest(run: Run) -> list[int]:
    """Return the steps of the checkpoints that have arrays but no manifest, and are not being written or deleted."""

    def is_orphan(path: Path) -> bool:
        marker = path.parent / STAGING_DIRECTORY / path.name
        return (path / "arrays").exists() and not marker.exists() and not (path / MANIFEST_FILE).exists()

    paths = [path for path in run.checkpoint_directory.glob("step-*") if re.fullmatch(r"step-[0-9]{8,}", path.name)]
    return sorted(int(path.name.removeprefix("step-")) for path in paths if is_orphan(path))


def _infer_saved_step(run: Run) -> int:
    metadata = run.read_metadata()
    logged_step = max((record["step"] for record in run.metrics()), default=0)
    interval = metadata["config"]["checkpoint"]["every"]
    # A save is asynchronous, but is complete before the next one starts. The last step is always saved.
    saved_step = ((logged_step - 1) // interval - 1) * interval
    if logged_step == metadata["config"]["steps"]:
        saved_step = logged_step
    return max(0, saved_step, *metadata.get("restarts", [])[-1:], *find_steps_without_manifest(run))
