"""Coordinated shutdown: when one process has to exit, all processes of the job exit promptly with the same status."""

import atexit
import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn

from pretrain.errors import Interrupted

POLL_INTERVAL_SECONDS = 0.25
EXIT_DELAY_SECONDS = 1.0  # lets the other processes read the cause before they detect the lost connection


class ShutdownChannel(NamedTuple):
    """A write-once message that every process can read. Later writes are ignored."""

    process_index: int
    write_message: Callable[[str], None]
    read_message: Callable[[], str | None]


_channel: ShutdownChannel | None = None
_exit_lock = threading.Lock()
_sigterm_received, _sigterm_deferred = threading.Event(), threading.Event()


@contextmanager
def defer_sigterm() -> Iterator[Callable[[], bool]]:
    """Record SIGTERM instead of exiting, so that the caller can save first. A custom handler is left in place.

    Yields:
        A function that returns whether SIGTERM has been received.
    """
    if should_install := _can_install_sigterm_handler():
        signal.signal(signal.SIGTERM, lambda *_: _sigterm_received.set())
    _sigterm_deferred.set()
    try:
        yield _sigterm_received.is_set
    finally:
        _sigterm_received.clear()
        _sigterm_deferred.clear()
        if should_install:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def start_shutdown_listener(channel: ShutdownChannel) -> None:
    """Start a thread that exits this process when another calls `exit_job`, and exits the job on SIGTERM."""
    global _channel
    _channel = channel
    stopped = threading.Event()
    read_fd, write_fd = os.pipe()
    if _can_install_sigterm_handler():
        # Python runs signal handlers only when the main thread is in the interpreter, and compiling can take minutes.
        os.set_blocking(write_fd, False)
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.set_wakeup_fd(write_fd)

    def poll_for_shutdown() -> None:
        while not stopped.is_set():
            if select.select([read_fd], [], [], POLL_INTERVAL_SECONDS)[0] and signal.SIGTERM in os.read(read_fd, 64):
                _sigterm_received.set()
                if not _sigterm_deferred.is_set():
                    exit_job(Interrupted.exit_status, "Stopped by SIGTERM. Run the same command to resume the job.")
            if channel.read_message():
                exit_job(1, "Another process has exited.")

    listener = threading.Thread(target=poll_for_shutdown, daemon=True)
    listener.start()
    atexit.register(listener.join)
    atexit.register(stopped.set)  # runs before the join, as atexit calls in reverse order


def exit_job(exit_status: int, message: str) -> NoReturn:
    """Print `message` and exit all processes. If another process called this first, use its status and message."""
    if not _channel:
        print(message, file=sys.stderr)
        sys.exit(exit_status)
    with _exit_lock:
        payload = json.dumps([exit_status, message, _channel.process_index])
        _channel.write_message(payload)
        exit_status, cause, index = json.loads(_channel.read_message() or payload)
        with suppress(OSError):
            print(cause if cause == message else f"{cause} (Reported by process {index}.)", file=sys.stderr, flush=True)
        time.sleep(EXIT_DELAY_SECONDS * (1 if _channel.process_index else 1.5))  # process 0 serves the channel
        os._exit(exit_status)  # a normal exit would wait for the other processes at JAX's shutdown barrier


def _can_install_sigterm_handler() -> bool:
    return threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
