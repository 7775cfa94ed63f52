"""Atomic creation of an export's output, which replaces only an unmodified earlier export."""

import glob
import logging
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path

from safetensors import SafetensorError

from pretrain.distributed.directory_lock import try_lock
from pretrain.errors import PretrainError, UserError
from pretrain.utils.files import LOCK_FILE_NAME, read_versioned_json, write_versioned_json
from pretrain.utils.hashing import hash_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
MANIFEST_FILE = "pretrain_export.json"
STAGING_INFIX = ".pretrain-partial-"
BACKUP_SUFFIX = ".backup"
MTIME_TOLERANCE_SECONDS = 5  # a copy or a checkout may write the manifest before the other files
REMOTE_STAGING_TIMEOUT_SECONDS = 24 * 3600


class OutputState(Enum):
    """What an existing output path contains."""

    UNMODIFIED = auto()
    """Only what an export wrote."""
    UNVERIFIABLE = auto()
    """An export of format version 1, which has no hashes."""
    FOREIGN = auto()
    """Other data, or an export that was modified."""


@contextmanager
def create_path_atomically(output_path: Path, inspect_output: Callable[[Path], OutputState]) -> Iterator[Path]:
    """Yield a temporary path to write to, and move it to `output_path` if the block succeeds.

    An UNVERIFIABLE output is not deleted: it is renamed with BACKUP_SUFFIX.

    Raises:
        UserError: If `output_path` exists and `inspect_output` finds it FOREIGN, before or after the block.
        PretrainError: If writing fails.
    """
    backup_path = output_path.with_name(output_path.name + BACKUP_SUFFIX)

    def validate_output_path() -> OutputState:
        state = inspect_output(output_path) if output_path.exists() else OutputState.UNMODIFIED
        if state == OutputState.FOREIGN:
            raise UserError(
                f"{output_path} contains data that pretrain did not export, or that was modified since. "
                "Move it, or change --out."
            )
        if state == OutputState.UNVERIFIABLE and backup_path.exists():
            raise UserError(f"{output_path} has no checksums, and {backup_path} exists. Move one, or change --out.")
        return state

    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_staging_directories(output_path)
        validate_output_path()
        with _create_staging_directory(output_path) as staging_directory:
            yield staging_directory / "new"
            if validate_output_path() == OutputState.UNVERIFIABLE:
                output_path.rename(backup_path)
                log.warning(f"The previous export has no checksums and may be modified, so it is kept: {backup_path}")
            elif output_path.is_dir():
                output_path.rename(staging_directory / "old")
            (staging_directory / "new").replace(output_path)
    except (OSError, SafetensorError) as error:
        raise PretrainError(f"Cannot write {output_path}: {error}.") from error


@contextmanager
def create_directory_atomically(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory that becomes `output_directory`, with a manifest that has the hash of each file."""
    with create_path_atomically(output_directory, _inspect_directory) as directory:
        directory.mkdir()
        yield directory
        names = _list_entries(directory)
        hashes = {name: hash_file(directory / name) for name in names if (directory / name).is_file()}
        write_versioned_json(directory / MANIFEST_FILE, FORMAT_VERSION, {"files": names, "hashes": hashes})


@contextmanager
def _create_staging_directory(output_path: Path) -> Iterator[Path]:
    """Yield a directory next to `output_path`, with a lock that the kernel releases if this process is killed.

    The lock file contains the host name once it is locked.
    """
    directory = Path(tempfile.mkdtemp(prefix=output_path.name + STAGING_INFIX, dir=output_path.parent))
    try:
        with (directory / LOCK_FILE_NAME).open("a") as lock_file:
            with suppress(OSError):  # without a lock, the file stays empty and no other process deletes `directory`
                if try_lock(lock_file):
                    lock_file.write(socket.gethostname())
                    lock_file.flush()
            yield directory
    finally:
        _remove_staging_directory(directory)


def _remove_staging_directory(directory: Path) -> None:
    """Delete `directory`, after restoring the previous export if the process stopped between the two renames."""
    output_path = directory.with_name(directory.name.rpartition(STAGING_INFIX)[0])
    if (directory / "old").exists() and (directory / "new").exists() and not output_path.exists():
        (directory / "old").rename(output_path)
    shutil.rmtree(directory, ignore_errors=True)


def _remove_abandoned_staging_directories(output_path: Path) -> None:
    """Delete what killed exports left in the parent directory of `output_path`."""
    for directory in output_path.parent.glob(f"?*{STAGING_INFIX}????????/"):
        with suppress(OSError, UnicodeError), (directory / LOCK_FILE_NAME).open("r+") as lock_file:
            if not (host_name := lock_file.read()):
                continue
            # On some shared file systems, the lock of a running export is visible only on its own host.
            age_seconds = time.time() - (directory / LOCK_FILE_NAME).stat().st_mtime
            is_removable = host_name == socket.gethostname() or age_seconds > REMOTE_STAGING_TIMEOUT_SECONDS
            if is_removable and try_lock(lock_file):
                _remove_staging_directory(directory)
    # Format version 1 has no lock file to distinguish these from a running export or a user's directory.
    for path in output_path.parent.glob(f".{glob.escape(output_path.name)}.????????/new"):
        log.warning(f"{path.parent} may be a partial export of an earlier version. If it is, delete it.")


def _list_entries(directory: Path) -> list[str]:
    return sorted({str(path.relative_to(directory)) for path in directory.rglob("*")} - {MANIFEST_FILE})


def _inspect_directory(directory: Path) -> OutputState:
    if not directory.is_dir():
        return OutputState.FOREIGN
    if not any(directory.iterdir()):
        return OutputState.UNMODIFIED
    try:
        manifest = read_versioned_json(directory / MANIFEST_FILE, FORMAT_VERSION)
    except (FileNotFoundError, ValueError):
        return OutputState.FOREIGN
    names = _list_entries(directory)
    if not set(names) <= set(manifest.get("files", ())):
        return OutputState.FOREIGN
    paths = {name: directory / name for name in names if not (directory / name).is_dir()}
    if "hashes" in manifest:
        is_modified = any(hash_file(path) != manifest["hashes"].get(name) for name, path in paths.items())
        return OutputState.FOREIGN if is_modified else OutputState.UNMODIFIED
    max_mtime = (directory / MANIFEST_FILE).stat().st_mtime + MTIME_TOLERANCE_SECONDS
    is_modified = any(path.stat().st_mtime > max_mtime for path in paths.values())
    return OutputState.FOREIGN if is_modified else OutputState.UNVERIFIABLE
