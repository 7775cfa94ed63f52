"""Atomic creation and deletion of checkpoint directories: by rename on a disk, by marker objects in a bucket."""

import itertools
import logging
from pathlib import Path
from typing import Any, cast

from pretrain.runs.checkpointing.checkpoint import MANIFEST_FILE
from pretrain.utils.files import remove_tree

log = logging.getLogger(__name__)

STAGING_DIRECTORY = ".unfinished"


class RenameCommitter:
    """Commit protocol for file systems: write to a staging directory, add the manifest, then rename."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.staging_directory = directory, directory / STAGING_DIRECTORY

    def get_temporary_path(self, name: str) -> Path:
        """Return the directory to which checkpoint `name` is written before its commit."""
        return self.staging_directory / name

    def begin_checkpoint(self, name: str) -> None:
        """Prepare to write checkpoint `name`, quarantining any entry that already has that name."""
        self.staging_directory.mkdir(parents=True, exist_ok=True)
        if (path := self.directory / name).exists():
            log.warning("%s is not a checkpoint of this run, and is renamed so that one can be saved there", path)
            self.quarantine_checkpoint(path, "foreign")

    def commit_checkpoint(self, name: str) -> None:
        """Finalize checkpoint `name`, whose arrays and manifest have been written."""
        self.get_temporary_path(name).rename(self.directory / name)

    def remove_checkpoint(self, path: Path) -> None:
        """Delete a checkpoint such that a crash cannot leave a partial one visible."""
        if not path.is_symlink():
            remove_tree(path.rename(self.staging_directory / path.name))

    def remove_unfinished(self) -> None:
        """Delete the partial saves and partial deletions left by a killed job."""
        if self.staging_directory.exists():
            remove_tree(self.staging_directory)

    def quarantine_checkpoint(self, path: Path, reason: str) -> None:
        """Move `path` to the first unused name of the form `PATH.REASON-N`."""
        candidates = (path.with_name(f"{path.name}.{reason}-{number}") for number in itertools.count(1))
        self._move_directory(path, next(candidate for candidate in candidates if not candidate.exists()))

    def _move_directory(self, source: Path, destination: Path) -> None:
        source.rename(destination)


class MarkerCommitter(RenameCommitter):
    """Commit protocol for buckets, which have no atomic rename.

    A checkpoint is written at its final path and is valid while it has a manifest. A marker object in the staging
    directory records that a directory without a manifest belongs to this run and may be deleted.
    """

    def get_temporary_path(self, name: str) -> Path:
        return self.directory / name

    def begin_checkpoint(self, name: str) -> None:
        super().begin_checkpoint(name)
        (self.staging_directory / name).write_text("")

    def commit_checkpoint(self, name: str) -> None:
        (self.staging_directory / name).unlink()

    def remove_checkpoint(self, path: Path) -> None:
        (self.staging_directory / path.name).write_text("")
        (path / MANIFEST_FILE).unlink(missing_ok=True)
        self.remove_unfinished()

    def remove_unfinished(self) -> None:
        for marker in list(self.staging_directory.glob("*")):
            if (path := self.directory / marker.name).exists() and not (path / MANIFEST_FILE).exists():
                remove_tree(path)
            marker.unlink()

    def _move_directory(self, source: Path, destination: Path) -> None:
        cast(Any, source).fs.copy(f"{source}/", f"{destination}/", recursive=True)
        self.remove_checkpoint(source)
