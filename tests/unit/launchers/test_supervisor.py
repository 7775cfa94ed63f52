"""The backoff between restarts, in the supervisor and in the Slurm batch script."""

import signal
import subprocess
import time

import pytest

from pretrain.errors import Interrupted
from pretrain.launchers import supervisor
from pretrain.launchers.slurm import SlurmLauncher
from pretrain.launchers.supervisor import ProcessSpec, supervise_job


def create_failing_specs(_attempt):
    return [ProcessSpec(["false"])]


def run_batch_script(directory, sleep_body):
    """Run a batch script with 5 restarts, a failing `srun` and a mock `sleep`. Return the status and output lines."""
    for name, body in {"srun": "echo srun; exit 1", "sleep": sleep_body}.items():
        (directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (directory / name).chmod(0o755)
    script = SlurmLauncher(kind="slurm", time="5", restarts=5).describe(["train", "--out", "run"])
    environment = {"PATH": f"{directory}:/usr/bin:/bin"}
    result = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True, timeout=30)
    return result.returncode, result.stdout.split()


@pytest.mark.parametrize(("threshold", "expected_delays"), [(60, [3, 12, 48, 120, 120]), (0, [0] * 5)])
def test_supervise_job_delays_restart_only_after_quick_failure(monkeypatch, threshold, expected_delays):
    delays = []
    monkeypatch.setattr(supervisor, "QUICK_FAILURE_SECONDS", threshold)
    monkeypatch.setattr(supervisor, "_wait_for_signal", lambda _, timeout: delays.append(timeout))
    assert supervise_job(create_failing_specs, restarts=5, grace_seconds=1) == 1
    assert delays == expected_delays


def test_supervise_job_with_outage_shorter_than_backoff_succeeds(monkeypatch):
    monkeypatch.setattr(supervisor, "BACKOFF_SECONDS", (0.3,))
    outage_end = time.monotonic() + 0.3

    def create_specs(attempt):
        return [ProcessSpec(["true" if attempt and time.monotonic() > outage_end else "false"])]

    assert supervise_job(create_specs, restarts=1, grace_seconds=1) == 0


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_supervise_job_with_signal_during_backoff_stops_without_restart(monkeypatch, signal_number):
    attempts = []
    monkeypatch.setattr(supervisor, "BACKOFF_SECONDS", (30,))
    monkeypatch.setattr(supervisor.log, "warning", lambda _: signal.raise_signal(signal_number))

    def create_specs(attempt):
        attempts.append(attempt)
        return create_failing_specs(attempt)

    start_time = time.monotonic()
    with pytest.raises(Interrupted):
        supervise_job(create_specs, restarts=3, grace_seconds=1)
    assert attempts == [0]
    assert time.monotonic() - start_time < 30


def test_slurm_batch_script_delays_restart_after_quick_failure(tmp_path):
    status, lines = run_batch_script(tmp_path, "echo $1")
    assert (status, lines[::2], lines[1::2]) == (1, ["srun"] * 6, ["3", "12", "48", "120", "120"])


def test_slurm_batch_script_with_signal_during_backoff_stops_without_restart(tmp_path):
    assert run_batch_script(tmp_path, "/bin/sleep 0.2; kill -TERM $PPID; exec /bin/sleep 60") == (1, ["srun"])
