"""Training on several devices and in several processes, mostly through the command line."""

import os
import pty
import signal
import time
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

import pretrain
from pretrain.distributed.environment import ProcessInfo
from tests.support.processes import find_free_port, run_cli, run_cli_checked, start_cli
from tests.support.runs import (
    TINY_OVERRIDES,
    assert_same_params,
    build_train_arguments,
    get_metric_values,
    list_checkpoint_steps,
    train_tiny,
)

LAUNCH_TWO = ("launch", "local", "--processes", 2, "--restarts", 0, "--")
# With nine validation rows, the last validation batch has one row.
LONG_RUN_OVERRIDES = {"steps": 40, "checkpoint.every": 4, "eval_every": 20, "eval_tokens": 9 * 32}


def assert_same_losses(actual_run, expected_run):
    assert get_metric_values(actual_run, "tokens") == get_metric_values(expected_run, "tokens")
    for name in ("loss", "eval_loss"):
        assert get_metric_values(actual_run, name) == pytest.approx(get_metric_values(expected_run, name), abs=1e-4)


def wait_for_checkpoint(process, run):
    while not list_checkpoint_steps(run):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


@pytest.fixture(scope="module")
def single_device_run(store, tmp_path_factory):
    return train_tiny("bert-tiny", store, tmp_path_factory.mktemp("single"), LONG_RUN_OVERRIDES)


@pytest.mark.parametrize("axis", ["mesh.data", "mesh.context"])
def test_train_on_eight_devices_matches_single_device_losses(store, single_device_run, tmp_path, axis):
    overrides = LONG_RUN_OVERRIDES | {"mesh.fsdp": 2, "mesh.tensor": 2, "accumulation": 2, axis: 2}
    assert_same_losses(train_tiny("bert-tiny", store, tmp_path, overrides, device_count=8), single_device_run)


def test_muon_on_mesh_matches_single_device_losses(store, tmp_path):
    overrides = {"optimizer.name": "muon", "mesh.tensor": 2}
    sharded_run = train_tiny("llama-tiny", store, tmp_path / "sharded", overrides, device_count=4)
    expected_run = train_tiny("llama-tiny", store, tmp_path / "single", overrides | {"mesh.tensor": 1})
    assert_same_losses(sharded_run, expected_run)


@pytest.mark.parametrize(
    "mesh", [{}, pytest.param({"mesh.tensor": 2}, marks=pytest.mark.slow)], ids=["data parallel", "tensor parallel"]
)
def test_train_in_two_processes_matches_single_device_losses(corpus, single_device_run, tmp_path, mesh):
    arguments = build_train_arguments("bert-tiny", corpus, tmp_path, LONG_RUN_OVERRIDES | mesh)
    result = run_cli_checked(*LAUNCH_TWO, *arguments)
    assert result.stdout == f"{tmp_path}\n"
    assert "in 2 process(es)" in result.stderr
    assert_same_losses(tmp_path, single_device_run)


TRAIN_LOAD_EXPORT_SCRIPT = """
import faulthandler
import sys

import jax
import numpy as np

import pretrain
from pretrain.distributed.runtime import get_process_group

faulthandler.dump_traceback_later(150, exit=True)  # shows where a deadlocked process is blocked
store, directory, *overrides = sys.argv[1:]
run = pretrain.train("gpt2-tiny", store, f"{directory}/run", overrides)
# The processes take turns, so a barrier or a collective inside `load` or `export` would deadlock.
for index in range(jax.process_count()):
    if index == jax.process_index():
        model = pretrain.load(run)
        np.save(f"{directory}/logits-{index}.npy", model.logits([5, 6, 7, 8]))
        model.generate("river", max_tokens=2)
        if index == 0:
            pretrain.export(run, f"{directory}/export")
    get_process_group().barrier()
"""


def test_load_and_export_after_two_process_training_run_on_one_process(store, tmp_path):
    overrides = [f"{key}={value}" for key, value in (TINY_OVERRIDES | {"steps": 2, "mesh.fsdp": 2}).items()]
    coordinator = f"127.0.0.1:{find_free_port()}"
    with ExitStack() as stack:
        processes = []
        for index in range(2):
            options = {
                "program": ("-c", TRAIN_LOAD_EXPORT_SCRIPT),
                "env": ProcessInfo(coordinator, 2, index).to_environment(),
            }
            processes.append(stack.enter_context(start_cli(store.path, tmp_path, *overrides, **options)))
            stack.callback(processes[-1].kill)
        stderr_texts = [process.communicate(timeout=200)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], "\n".join(stderr_texts)
    expected_logits = pretrain.load(tmp_path / "run").logits([5, 6, 7, 8])
    for index in range(2):
        np.testing.assert_allclose(np.load(tmp_path / f"logits-{index}.npy"), expected_logits, atol=1e-6)
    np.testing.assert_allclose(pretrain.load(tmp_path / "export").logits([5, 6, 7, 8]), expected_logits, atol=1e-5)


def test_resume_after_sigkill_gives_identical_params(store, single_device_run, tmp_path):
    arguments = build_train_arguments("bert-tiny", store, tmp_path, LONG_RUN_OVERRIDES)
    with start_cli(*arguments) as process:
        wait_for_checkpoint(process, tmp_path)
        process.kill()
    assert list_checkpoint_steps(tmp_path)[-1] < 40
    stderr = run_cli_checked(*arguments).stderr
    assert "Resuming after step" in stderr
    assert "tokens/s  MFU" in stderr
    assert "\x1b" not in stderr
    assert get_metric_values(tmp_path, "loss") == get_metric_values(single_device_run, "loss")
    assert_same_params(tmp_path, single_device_run)


@pytest.mark.slow
def test_job_with_killed_process_exits_and_resumes_in_one_process(store, single_device_run, tmp_path):
    arguments = build_train_arguments("bert-tiny", store, tmp_path, LONG_RUN_OVERRIDES | {"mesh.fsdp": 2})
    with start_cli(*LAUNCH_TWO, *arguments) as launcher:
        wait_for_checkpoint(launcher, tmp_path)
        workers = psutil.Process(launcher.pid).children()
        addresses = {connection.laddr.ip for worker in workers for connection in worker.net_connections()}
        next(worker for worker in workers if worker.environ()["PRETRAIN_PROCESS_ID"] == "1").kill()
        assert launcher.wait(30) == 1
        assert "Process 1 was terminated by signal 9" in launcher.stderr.read()
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert not any(worker.is_running() for worker in workers)
    assert list_checkpoint_steps(tmp_path)[-1] < 40
    assert_same_losses(train_tiny("bert-tiny", store, tmp_path, LONG_RUN_OVERRIDES), single_device_run)


def test_two_process_job_resumes_in_two_processes(store, tmp_path):
    """The second launch starts with whatever the first one wrote to the compilation cache."""
    for steps in (2, 4):
        arguments = build_train_arguments("gpt2-tiny", store, tmp_path, {"steps": steps, "mesh.fsdp": 2})
        result = run_cli_checked(*LAUNCH_TWO, *arguments)
    assert "Resuming after step 2" in result.stderr
    assert list_checkpoint_steps(tmp_path) == [2, 4]


def test_workers_exit_when_launcher_is_killed(store, tmp_path):
    with start_cli(*LAUNCH_TWO, *build_train_arguments("gpt2-tiny", store, tmp_path, {"steps": 10**6})) as launcher:
        while len(workers := psutil.Process(launcher.pid).children()) < 2:
            time.sleep(0.05)
        launcher.send_signal(signal.SIGKILL)
        launcher.communicate(timeout=60)  # returns when process 0, which shares these pipes, has exited
    assert len(workers) == 2
    assert not list_checkpoint_steps(tmp_path)


@pytest.mark.slow
def test_diverged_job_fails_with_one_error_message(store, tmp_path):
    overrides = LONG_RUN_OVERRIDES | {"optimizer.learning_rate": 1e30}
    result = run_cli(*LAUNCH_TWO, *build_train_arguments("bert-tiny", store, tmp_path, overrides))
    assert result.returncode == 1
    assert result.stderr.count("Error: The loss or gradient is not finite") == 1


@pytest.mark.parametrize(
    ("launch", "content", "overrides", "message"),
    [
        ((), None, {}, "does not exist"),
        ((), b"", {}, "contains no text"),
        ((), b'{"text": "a"}\n{"text": ', {}, "line 2"),
        ((), b'{"text": "a"}', {"stesp": 1}, "Did you mean 'steps'"),
        (LAUNCH_TWO, b'{"text": "\xff"}', {}, "data.bad_bytes=replace"),
        (LAUNCH_TWO, b'{"text": "a"}', {"batch_size": 3}, "batch_size=3 must be divisible"),
    ],
)
def test_cli_with_user_error_prints_one_line_and_exits_with_status_2(tmp_path, launch, content, overrides, message):
    if content is not None:
        (tmp_path / "a.jsonl").write_bytes(content)
    result = run_cli(*launch, *build_train_arguments("gpt2-tiny", tmp_path / "a.jsonl", tmp_path / "run", overrides))
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("Error: ")
    assert result.stderr.count("\n") == 1
    assert message in result.stderr


def test_cli_on_terminal_shows_progress_bar(store, tmp_path):
    controller_fd, terminal_fd = pty.openpty()
    arguments = build_train_arguments("bert-tiny", store, tmp_path, LONG_RUN_OVERRIDES)
    output = b""
    with start_cli(*arguments, env={"TERM": "xterm", "COLUMNS": "120"}, stderr=terminal_fd) as process:
        os.close(terminal_fd)
        with suppress(OSError):  # reading a closed pseudoterminal raises EIO
            while chunk := os.read(controller_fd, 4096):
                output += chunk
    os.close(controller_fd)
    assert process.returncode == 0
    for expected in ("━", "tokens/s  MFU", " left"):
        assert expected in output.decode()


def test_prepare_and_list_do_not_import_jax(corpus, tmp_path):
    for arguments in (["prepare", "gpt2-tiny", "--data", corpus, "--out", tmp_path], ["list", "presets"]):
        result = run_cli_checked(*arguments, program=("-X", "importtime", "-m", "pretrain"))
        assert "jaxlib" not in result.stderr
    assert "llama-8b" in result.stdout
    assert (tmp_path / "store.json").exists()
