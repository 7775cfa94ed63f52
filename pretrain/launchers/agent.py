"""The agent that runs one process of a job on an SSH host.

Usage: `python -m pretrain.launchers.agent run|status|logs|stop NAME`.

`run` reads a JSON launch request from the first line of stdin, so that no shell parses the arguments and no secret
appears in the process list. Each later line is the name of a signal to forward. While the job runs, `NAME.state` is
locked and contains the agent's PID; afterwards it contains the outcome. `NAME.log` has the job's output.
"""

import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import IO

from pretrain.distributed.directory_lock import try_lock, wait_until
from pretrain.distributed.environment import LOCK_WAIT_ENV
from pretrain.errors import UserError
from pretrain.launchers.base import SUPERVISED_ENV, build_command, run_command
from pretrain.utils.files import get_cache_directory, to_local_path

STOP_SIGNAL = signal.SIGUSR1
STOPPED_EXIT_STATUS = 130  # the agent's exit status after STOP_SIGNAL


def run_job(state_path: Path, log_path: Path) -> int:
    """Run the launch request from stdin to completion, and return the job's exit status."""
    request = json.loads(sys.stdin.readline())
    with state_path.open("a") as lock_file:
        # Wait at least one second, because a status query holds the lock briefly.
        if not wait_until(lambda: try_lock(lock_file), 1 + float(request["environment"].get(LOCK_WAIT_ENV, 0))):
            raise UserError("This job is already running. Stop it, or choose another --out.")
        if not (workdir := to_local_path(request["workdir"] or ".")).is_dir():
            raise UserError(f"workdir={workdir} does not exist on this host.")
        environment = os.environ | request["environment"] | {SUPERVISED_ENV: "1"}
        command = build_command(request["arguments"])
        child = Popen(command, cwd=workdir, env=environment, stdin=PIPE, stdout=PIPE, stderr=PIPE)
        received_signals = []

        def terminate_child(signal_number: int, _: object) -> None:
            received_signals.append(signal_number)
            child.terminate()

        for signal_number in (STOP_SIGNAL, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signal_number, terminate_child)
        state_path.write_text(str(os.getpid()))

        threading.Thread(target=_forward_signals, args=[child, request["grace"]], daemon=True).start()
        with log_path.open("ab", buffering=0) as log_file, ThreadPoolExecutor(2) as pool:
            pool.submit(_copy_output, child.stdout, 1, log_file)
            pool.submit(_copy_output, child.stderr, 2, log_file)
            status = child.wait()
        status = 128 - status if status < 0 else status  # the shell's convention for death by signal
        status = STOPPED_EXIT_STATUS if status and STOP_SIGNAL in received_signals else status
        outcomes = {0: "finished", STOPPED_EXIT_STATUS: "stopped"}
        state_path.write_text(outcomes.get(status, f"ended with status {status}"))
        return status


def _forward_signals(child: Popen, grace_seconds: int) -> None:
    """Forward the signals named on stdin. At end of input the launcher is gone, so make the job save and exit."""
    for line in sys.stdin:
        child.send_signal(signal.Signals[line.strip()])
    child.terminate()
    time.sleep(grace_seconds)
    child.kill()


def _copy_output(source: IO[bytes] | None, output_fd: int, log_file: IO[bytes]) -> None:
    while source and (chunk := os.read(source.fileno(), 4096)):
        for fd in (log_file.fileno(), output_fd):
            with suppress(OSError):  # a full disk or a lost connection must not block the job
                os.write(fd, chunk)


def handle_query(action: str, state_path: Path, log_path: Path) -> str:
    """Perform `status`, `logs` or `stop`, and return the text to print."""
    if not state_path.exists():
        return "no such job"
    if action == "logs":
        return run_command(["tail", "-c", "100000", str(log_path)])  # the last 100 kB
    with state_path.open() as lock_file:
        is_running, state = not try_lock(lock_file), lock_file.read()
    if not is_running:
        return "was killed" if state.isdigit() else state
    if action == "stop" and state.isdigit():
        os.kill(int(state), STOP_SIGNAL)
        return "stopping"
    return "running"


def main(action: str, name: str) -> int:
    directory = get_cache_directory() / "jobs"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    paths = directory / f"{name}.state", directory / f"{name}.log"
    try:
        if action == "run":
            return run_job(*paths)
        print(handle_query(action, *paths), flush=True)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        return error.exit_status
    return 0


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # skips interpreter shutdown, since a thread may still be reading stdin
