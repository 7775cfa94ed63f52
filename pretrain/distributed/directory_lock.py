"""An exclusive write lock on an output directory that is released however the job exits."""

import fcntl
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from pretrain.distributed.environment import LOCK_WAIT_ENV, get_heartbeat_timeout
from pretrain.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from pretrain.errors import StorageError, UserError, is_storage_failure
from pretrain.utils.files import LOCK_FILE_NAME, is_gcs_path, write_atomically

LEASE_PREFIX = ".pretrain-lease-"


class DirectoryLockedError(UserError):
    """Another job holds the lock on a directory."""

    def __init__(self, directory: Path) -> None:
        super().__init__(f"Another job is writing to {directory}. Stop it or choose another --out.")


@contextmanager
def lock_directory(
    directory: Path, metadata_file: str, first_entry: str, process_group: ProcessGroup = SINGLE_PROCESS
) -> Iterator[None]:
    """Create `directory` if needed, and hold its lock on process 0 for the duration of the `with` block.

    Args:
        directory: A local or `gs://` directory that is new, empty, or the output of an earlier job of the same type.
        metadata_file: The name of the file that identifies such an output, such as `run.json`.
        first_entry: The name of the entry that a job creates before `metadata_file`. Together with the lock file, it
            identifies the output of a job that was interrupted early.
        process_group: The processes of the job, all of which must make this call.

    Raises:
        DirectoryLockedError: Another job holds the lock.
        UserError: The directory contains unrelated files, is not writable, or is not shared by all processes.
    """

    def acquire_lock() -> None:
        try:
            if not is_gcs_path(directory):
                directory.mkdir(parents=True, exist_ok=True)
            names = {path.name for path in directory.glob("*") if not path.name.startswith(".")}
            is_output = metadata_file in names or (first_entry in names and (directory / LOCK_FILE_NAME).exists())
            if names and not is_output:
                raise UserError(f"{directory} already contains other files ({min(names)}). Choose another --out.")
            stack.enter_context(_hold_lease(directory) if is_gcs_path(directory) else _hold_file_lock(directory))
        except OSError as error:
            if is_storage_failure(error) or (is_gcs_path(directory) and not isinstance(error, FileNotFoundError)):
                raise StorageError.from_cause(directory, error) from error
            raise UserError(f"Cannot write to {directory}: {error.strerror or error}. Choose another --out.") from error

    with ExitStack() as stack:
        process_group.run_on_primary(acquire_lock)
        if process_group.size > 1:
            _validate_shared_storage(directory, process_group)
        yield


def try_lock(file: IO[str]) -> bool:
    """Try to take an exclusive `flock` without blocking, and return whether it succeeded."""
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Poll `condition` for at most `timeout` seconds, and return whether it became true."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.25)
    return True


@contextmanager
def _hold_file_lock(directory: Path) -> Iterator[None]:
    with (directory / LOCK_FILE_NAME).open("a") as lock_file:
        if not wait_until(lambda: try_lock(lock_file), float(os.environ.get(LOCK_WAIT_ENV, 0))):
            raise DirectoryLockedError(directory)
        yield


@contextmanager
def _hold_lease(directory: Path) -> Iterator[None]:
    """Emulate a lock in a bucket, which has none.

    Each job periodically rewrites its own lease object with "DURATION TIMESTAMP". Another job's lease that changes
    within its duration is live and blocks this job; one that does not has expired and is deleted.
    """
    lease = directory / f"{LEASE_PREFIX}{uuid.uuid4().hex}"
    duration = get_heartbeat_timeout() / 2
    released = threading.Event()

    def read_other_leases() -> dict[Path, str]:
        with suppress(FileNotFoundError):
            return {path: path.read_text() for path in directory.glob(f"{LEASE_PREFIX}*") if path.name != lease.name}
        return read_other_leases()  # a lease was released between listing and reading

    def renew_lease() -> None:
        while not released.wait(max(duration / 4, 1)):
            with suppress(Exception):  # the bucket may be temporarily unreachable
                try:
                    lease.read_text()
                except FileNotFoundError:
                    print(f"Error: This job's lease on {directory} expired and another job took it.", file=sys.stderr)
                    os._exit(UserError.exit_status)
                lease.write_text(f"{duration} {time.time()}")

    lease.write_text(f"{duration} 0")
    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        deadline = time.monotonic() + float(os.environ.get(LOCK_WAIT_ENV, 0))
        while leases := read_other_leases():
            max_duration = max(float(text.split()[0]) for text in leases.values())
            if not wait_until(lambda leases=leases: read_other_leases() != leases, max_duration):  # type: ignore[misc]
                for path in leases:
                    path.unlink(missing_ok=True)
            elif read_other_leases() and time.monotonic() > deadline:
                raise DirectoryLockedError(directory)
        (directory / LOCK_FILE_NAME).write_text("")
        yield
    finally:
        released.set()
        renewal_thread.join()
        with suppress(StorageError, OSError):  # the lease then expires
            lease.unlink(missing_ok=True)


def _validate_shared_storage(directory: Path, process_group: ProcessGroup) -> None:
    probe = directory / f".pretrain-probe-{process_group.run_on_primary(lambda: uuid.uuid4().hex)}"
    process_group.run_on_primary(lambda: write_atomically(probe, ""))
    is_visible = process_group.all_gather_json(wait_until(lambda: any(directory.glob(probe.name)), timeout=10))
    process_group.run_on_primary(probe.unlink)
    if not all(is_visible):
        raise UserError(
            f"Process {is_visible.index(False)} does not see the files that process 0 writes in {directory}. "
            "Put --out on a file system that all hosts share, or in a gs:// bucket."
        )
