"""Runs the CLI in subprocesses."""

import os
import socket
import subprocess
import sys
import time


def start_cli(*arguments, program=("-m", "pretrain"), env=(), **options):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | dict(env)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *program, *map(str, arguments)], env=environment, **pipes | options)


def run_cli(*arguments, timeout=400, **options):
    """Run `pretrain` to completion in a subprocess with one device."""
    with start_cli(*arguments, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def run_cli_checked(*arguments, **options):
    result = run_cli(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, timeout=200):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} seconds"
        time.sleep(0.05)
    return result
