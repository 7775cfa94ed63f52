"""Supervision of a job that has no scheduler: its processes are stopped together and restarted after a failure."""

import logging
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from pretrain.errors import Interrupted, PretrainError, UserError

log = logging.getLogger(__name__)

EXIT_TIMEOUT_SECONDS = 5  # after one process fails, how long the others get to report the same cause and exit
NON_RETRYABLE_STATUSES = (UserError.exit_status, Interrupted.exit_status)
BACKOFF_SECONDS = (3, 12, 48, 120)
"""The delay after each attempt that fails quickly, so that the restarts outlast a brief outage. The last repeats."""
QUICK_FAILURE_SECONDS = 60  # an attempt that ran for longer is restarted without a delay


class ProcessSpec(NamedTuple):
    """The command and environment of one process."""

    command: Sequence[str]
    environment: Mapping[str, str] | None = None
    launch_request: str | None = None
    """For a remote agent, the first line of its stdin. Signals are then sent as further lines."""


class Worker(ExitStack):
    """A child process that is killed on leaving the `with` block."""

    def __init__(self, spec: ProcessSpec, capture_output: bool) -> None:
        super().__init__()
        self.is_remote = spec.launch_request is not None
        self.output = self.enter_context(tempfile.TemporaryFile()) if capture_output else None  # noqa: SIM115
        streams = {"stdin": subprocess.PIPE, "stdout": self.output, "stderr": self.output, "bufsize": 0}
        try:
            # A new session, so that Ctrl-C reaches only the supervisor.
            self.process = subprocess.Popen(spec.command, env=spec.environment, start_new_session=True, **streams)  # type: ignore[call-overload]
        except FileNotFoundError:
            raise UserError(f"{spec.command[0]} is not on the PATH. Install it.") from None
        self.enter_context(self.process)
        self.callback(self._kill_process)
        if spec.launch_request:  # in a thread, because the write blocks if the host is not reading
            threading.Thread(target=self._write_line, args=[spec.launch_request], daemon=True).start()

    def send_signal(self, signal_number: signal.Signals) -> None:
        if self.is_remote:
            self._write_line(signal_number.name)
        else:
            self.process.send_signal(signal_number)

    def _write_line(self, line: str) -> None:
        with suppress(BrokenPipeError, ValueError):
            self.process.stdin.write(f"{line}\n".encode())

    def _kill_process(self) -> None:
        self.send_signal(signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_TIMEOUT_SECONDS)
        self.process.kill()


def supervise_job(
    create_specs: Callable[[int], Iterable[ProcessSpec]],
    restarts: int,
    grace_seconds: int,
    non_retryable_statuses: Collection[int] = NON_RETRYABLE_STATUSES,
) -> int:
    """Run a job's processes to completion, restarting all of them when one fails.

    Process 0 inherits stdout and stderr. The output of another process is shown only if it alone caused a failure.
    An attempt that fails within QUICK_FAILURE_SECONDS is restarted after a delay from BACKOFF_SECONDS.

    Args:
        create_specs: Returns the processes to start for an attempt number, counted from 0.
        restarts: Maximum number of restarts.
        grace_seconds: How long processes may keep running after a signal, or after another has finished.
        non_retryable_statuses: Exit statuses that end the job without a restart.

    Returns:
        The job's exit status.

    Raises:
        Interrupted: The job failed after the supervisor received SIGINT or SIGTERM.
        PretrainError: The last attempt failed, and process 0 did not report the cause.
    """
    for attempt in range(restarts + 1):
        specs = list(create_specs(attempt))
        start_time = time.monotonic()
        with ExitStack() as stack:
            signals = _record_signals(stack)
            workers = [stack.enter_context(Worker(spec, capture_output=rank > 0)) for rank, spec in enumerate(specs)]
            index, status = _wait_for_workers(workers, signals, grace_seconds)
            if output := workers[index].output:
                output.seek(0)
                sys.stderr.write(output.read().decode(errors="replace")[-20_000:])
        if not status or status in non_retryable_statuses:
            return status
        cause = f"exited with status {status}" if status > 0 else f"was terminated by signal {-status}"
        if attempt < restarts and not signals:
            is_quick_failure = time.monotonic() - start_time < QUICK_FAILURE_SECONDS
            delay = BACKOFF_SECONDS[min(attempt, len(BACKOFF_SECONDS) - 1)] if is_quick_failure else 0
            with ExitStack() as stack:
                signals = _record_signals(stack)
                log.warning(
                    f"Process {index} {cause}. Restarting from the last checkpoint ({attempt + 1} of {restarts})"
                    + (f" in {delay} s." if delay else ".")
                )
                _wait_for_signal(signals, delay)
        if signals:
            raise Interrupted("The job was stopped. Run the same command to resume it.")
    if index == 0 and status == PretrainError.exit_status:  # process 0 has printed the error
        return status
    raise PretrainError(f"Process {index} {cause}, so the job was stopped. Run the same command to resume it.")


def _wait_for_workers(workers: list[Worker], signals: list[int], grace_seconds: int) -> tuple[int, int]:
    """Wait until all workers succeed or one fails, forwarding `signals` as they arrive.

    Returns:
        The index and exit status of the worker that caused the failure, or (0, 0). The index is 0 if process 0 exited
        with the same status.
    """
    deadline, forwarded_count = float("inf"), 0
    while not any(statuses := [worker.process.poll() for worker in workers]):
        if None not in statuses:
            return 0, 0
        if len(signals) > forwarded_count:  # a second signal kills the job without waiting for the checkpoint
            forwarded_count = len(signals)
            for worker in workers:
                worker.send_signal(signal.SIGTERM if forwarded_count == 1 else signal.SIGKILL)
        if forwarded_count or 0 in statuses:
            deadline = min(deadline, time.monotonic() + grace_seconds)
        if time.monotonic() > deadline:
            return statuses.index(None), -signal.SIGKILL
        time.sleep(0.05)
    # A killed process makes the others fail or abort, possibly within one polling interval, so prefer it as the cause.
    failures = [(index, status) for index, status in enumerate(statuses) if status]
    index, status = min(failures, key=lambda failure: failure[1] > 0 or failure[1] == -signal.SIGABRT)
    if status == -signal.SIGTERM:  # the signal arrived before the process had installed its handler
        return index, Interrupted.exit_status
    with suppress(subprocess.TimeoutExpired):
        workers[0].process.wait(EXIT_TIMEOUT_SECONDS if status > 0 else 0)
    return 0 if workers[0].process.returncode == status else index, status


def _wait_for_signal(signals: list[int], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not signals and time.monotonic() < deadline:
        time.sleep(0.05)


def _record_signals(stack: ExitStack) -> list[int]:
    """Until `stack` closes, append SIGINT and SIGTERM to the returned list instead of exiting."""
    signals: list[int] = []
    if threading.current_thread() is threading.main_thread():  # no other thread can set handlers
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handler = signal.signal(number, lambda number, _: signals.append(number))
            stack.callback(signal.signal, number, previous_handler)
    return signals
