"""Launching on each cluster type: against local SSH, Slurm and Kubernetes servers, and a fake `gcloud`."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import pretrain
from pretrain.launchers.base import get_job_name
from tests.support import servers
from tests.support.processes import find_free_port, run_cli, run_cli_checked, start_cli, wait_until
from tests.support.runs import build_train_arguments, get_metric_values, list_checkpoint_steps, train_tiny

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "launch"
SHELL_METACHARACTERS = """a b 'c' "d" $HOME $(id) `id` $$ %j; #"""
SECRET = "hunter2-very-secret"
ENDLESS_RUN_OVERRIDES = {"steps": 10**6, "checkpoint.every": 50, "eval_every": 10**6}


def write_cluster_file(directory, **values):
    defaults = {
        "python": sys.executable,
        "workdir": str(directory),
        "env": {name: os.environ[name] for name in ("JAX_PLATFORMS", "XLA_FLAGS")} | {"JAX_NUM_CPU_DEVICES": 1},
        "secrets": ["MY_TOKEN"],
        "heartbeat": 20,
    }
    (directory / "cluster.yaml").write_text(yaml.safe_dump(defaults | values))
    return directory / "cluster.yaml"


@pytest.fixture(autouse=True)
def secret_variable(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)


def find_workers(run):
    """Return the processes that train in the directory `run`."""
    command_lines = {process: process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])}
    return [
        process
        for process, command_line in command_lines.items()
        if command_line[1:4] == ["-P", "-m", "pretrain"] and str(run) in command_line
    ]


def assert_secret_only_in_environment(directory, run):
    assert [worker.environ()["MY_TOKEN"] for worker in find_workers(run)] == [SECRET] * 2
    assert not any(SECRET in " ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
    assert not any(SECRET.encode() in path.read_bytes() for path in directory.rglob("*.log"))


def wait_for_resumed_step(launcher, log_path):
    wait_until(lambda: re.search("Resuming after step.*tokens/s", log_path.read_text(), re.DOTALL) or launcher.poll())


@pytest.mark.parametrize("example", sorted(EXAMPLE_DIRECTORY.glob("*.yaml")), ids=lambda path: path.stem)
def test_dry_run_without_cluster_tools_prints_job_and_no_secret(example, tmp_path):
    cluster = tmp_path / "cluster.yaml"
    cluster.write_text(f"extends: {example}\nsecrets: [MY_TOKEN]\nenv:\n  TOKENIZERS_PARALLELISM: false\n")
    arguments = ["train", "gpt2-tiny", "--data", "text", "--out", "runs/First one"]
    output = run_cli_checked("launch", cluster, "--dry-run", "--", *arguments, env={"PATH": ""}).stdout
    assert "pretrain-first-one-" in output
    assert "TOKENIZERS_PARALLELISM" in output
    assert SECRET not in output


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"))))
def test_slurm_batch_script_passes_any_arguments_unchanged(tmp_path_factory, extra_arguments):
    fake_srun = tmp_path_factory.getbasetemp() / "srun"
    fake_srun.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    fake_srun.chmod(0o755)
    arguments = ["train", "--out", "run", SHELL_METACHARACTERS, *extra_arguments]
    script = pretrain.open_cluster(EXAMPLE_DIRECTORY / "slurm.yaml").describe(arguments)
    environment = {"PATH": f"{fake_srun.parent}:/usr/bin:/bin"}
    result = subprocess.run(["bash", "-c", script], env=environment, capture_output=True)
    assert result.stdout.decode().split("\0")[-len(arguments) - 1 : -1] == arguments


@pytest.mark.slow
def test_ssh_job_with_suspended_process_restarts_and_stops_on_request(store, tmp_path):
    run = tmp_path / SHELL_METACHARACTERS
    log_path = tmp_path / "launcher.log"
    with servers.run_sshd(tmp_path) as options:
        hosts = ["127.0.0.1"] * 2
        cluster = write_cluster_file(tmp_path, kind="ssh", hosts=hosts, options=options, port=find_free_port())
        launch = ["launch", cluster, "--", *build_train_arguments("gpt2-tiny", store, run, ENDLESS_RUN_OVERRIDES)]
        with log_path.open("w") as log_file, start_cli(*launch, stderr=log_file) as launcher:
            try:
                wait_until(lambda: list_checkpoint_steps(run) or launcher.poll())
                assert_secret_only_in_environment(tmp_path, run)
                assert run_cli_checked("status", cluster, run).stdout.count("running") == 2
                duplicate = run_cli(*launch)
                assert duplicate.returncode == 2
                assert "already running" in duplicate.stderr
                next(worker for worker in find_workers(run) if worker.environ()["PRETRAIN_PROCESS_ID"] == "0").suspend()
                wait_for_resumed_step(launcher, log_path)
                assert run_cli_checked("stop", cluster, run).stdout.count("stopping") >= 1
                assert launcher.wait(60) in (130, 143)
            finally:
                launcher.kill()
        assert f"with step {list_checkpoint_steps(run)[-1]:,} saved" in run_cli_checked("logs", cluster, run).stdout
        assert "running" not in run_cli_checked("status", cluster, run).stdout
        assert not find_workers(run)


@pytest.fixture(scope="module")
def slurm_env(tmp_path_factory):
    with servers.run_slurm(tmp_path_factory.mktemp("slurm")) as environment:
        yield environment


@pytest.mark.slow
def test_slurm_job_near_time_limit_requeues_resumes_and_finishes(slurm_env, store, tmp_path):
    run = tmp_path / SHELL_METACHARACTERS
    cluster = write_cluster_file(tmp_path, kind="slurm", nodes=2, time="60", grace=600)
    overrides = ENDLESS_RUN_OVERRIDES | {"steps": 800, "checkpoint.every": 10**6}
    arguments = build_train_arguments("gpt2-tiny", store, run, overrides)
    job_id = run_cli_checked("launch", cluster, "--", *arguments, env=slurm_env).stdout.split()[-1]

    def set_time_limit(minutes):
        command = ["scontrol", "update", f"JobId={job_id}", f"TimeLimit={minutes}"]
        subprocess.run(command, env=os.environ | slurm_env, check=True)

    def get_job_state():
        command = ["squeue", "-h", "-tall", f"-j{job_id}", "-o%T"]
        return subprocess.run(command, env=os.environ | slurm_env, capture_output=True, text=True).stdout.strip()

    wait_until(lambda: get_metric_values(run, "step"))
    assert_secret_only_in_environment(tmp_path, run)
    # Slurm checks time limits every 30 seconds. Throttle the job so that it does not finish before then.
    workers = find_workers(run)
    set_time_limit(10)
    while not list_checkpoint_steps(run):
        workers[0].suspend()
        time.sleep(1)
        workers[0].resume()
        time.sleep(0.02)
    wait_until(lambda: get_job_state() == "PENDING")
    set_time_limit(60)
    assert "PENDING" in run_cli_checked("status", cluster, run, env=slurm_env).stdout
    wait_until(lambda: get_job_state() in ("COMPLETED", "FAILED"), 300)
    logs = run_cli_checked("logs", cluster, run, env=slurm_env).stdout
    assert get_job_state() == "COMPLETED", logs[-3000:]
    assert f"Resuming after step {list_checkpoint_steps(run)[0]:,}" in logs, logs[-3000:]
    assert get_metric_values(run, "step") == list(range(1, 801))
    expected_losses = get_metric_values(train_tiny("gpt2-tiny", store, tmp_path / "reference", overrides), "loss")
    assert get_metric_values(run, "loss")[:50] == pytest.approx(expected_losses[:50], abs=1e-4)


@pytest.mark.slow
def test_slurm_job_does_not_retry_user_error_and_saves_on_stop(slurm_env, store, tmp_path):
    cluster = write_cluster_file(tmp_path, kind="slurm", nodes=2, time="60")
    invalid_arguments = build_train_arguments("gpt2-tiny", "absent.txt", "invalid")
    run_cli_checked("launch", cluster, "--", *invalid_arguments, env=slurm_env)
    wait_until(lambda: "FAILED" in run_cli_checked("status", cluster, "invalid", env=slurm_env).stdout)
    logs = run_cli_checked("logs", cluster, "invalid", env=slurm_env).stdout
    assert logs.count("does not exist") == 2  # once per task

    overrides = ENDLESS_RUN_OVERRIDES | {"checkpoint.every": 10**6}
    launch = ["launch", cluster, "--", *build_train_arguments("gpt2-tiny", store, "run", overrides)]
    run_cli_checked(*launch, env=slurm_env)
    assert "already in the queue" in run_cli(*launch, env=slurm_env).stderr
    wait_until(lambda: get_metric_values(tmp_path / "run", "step"))
    run_cli_checked("stop", cluster, "run", env=slurm_env)
    wait_until(lambda: "CANCELLED" in run_cli_checked("status", cluster, "run", env=slurm_env).stdout)
    assert list_checkpoint_steps(tmp_path / "run") == get_metric_values(tmp_path / "run", "step")[-1:]


@pytest.mark.slow
def test_srun_without_launcher_forms_one_job(slurm_env, store, tmp_path):
    arguments = build_train_arguments("gpt2-tiny", store, tmp_path)
    command = ["srun", "--nodes=2", sys.executable, "-m", "pretrain", *arguments]
    environment = os.environ | slurm_env | {"JAX_NUM_CPU_DEVICES": "2"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0
    assert "4 x cpu in 2 process(es)" in result.stderr
    assert list_checkpoint_steps(tmp_path)[-1] == 6


def expand_variables(text):
    """Expand `$(NAME)` and `$$` as the kubelet does."""
    return re.sub(r"\$\$|\$\(\w+\)", lambda match: "$" if match[0] == "$$" else "expanded", text)


@pytest.mark.slow
def test_kubernetes_api_accepts_jobs_and_preserves_arguments(tmp_path):
    config = tmp_path / "custom.yaml"
    config.write_text("extends: gpt2-tiny\ndata.column: $(HOME) $$\n")
    run = SHELL_METACHARACTERS
    arguments = build_train_arguments(str(config), "text", run)
    with servers.run_kubernetes(tmp_path) as environment:
        for cluster in sorted(EXAMPLE_DIRECTORY.glob("kubernetes*.yaml")):
            launch = ["launch", cluster, "--", *arguments]
            assert run_cli_checked(*launch, env=environment | {"WANDB_API_KEY": SECRET}).stdout.count("created") == 2
            assert "already" in run_cli(*launch, env=environment).stderr
            assert "0/4" in run_cli_checked("status", cluster, run, env=environment).stdout
            run_cli_checked("logs", cluster, run, env=environment)
            get_command = ["kubectl", "get", "job", get_job_name(run), "-ojson"]
            stored_job = subprocess.check_output(get_command, env=os.environ | environment)
            assert run_cli_checked("stop", cluster, run, env=environment).stdout.count("deleted") == 2
            assert "no such job" in run_cli_checked("status", cluster, run, env=environment).stdout
            assert SECRET.encode() not in stored_job

    [container] = json.loads(stored_job)["spec"]["template"]["spec"]["containers"]
    variables = {entry["name"]: expand_variables(entry.get("value", "")) for entry in container["env"]}
    assert list(map(expand_variables, container["command"][4:])) == arguments
    assert "$(HOME) $$" in json.loads(variables["PRETRAIN_FILES"])[str(config)]
    assert variables["PRETRAIN_PROCESSES"] == "4"


FAKE_GCLOUD = """
import json, os, pathlib, sys

directory = pathlib.Path(sys.argv[0]).parent
verb, *arguments = sys.argv[4:]
with (directory / "calls").open("a") as calls:
    print(verb, *(argument for argument in arguments if argument in ("--spot", "--worker=all")), file=calls)
state = directory / "state"
if verb == "list":
    node = {"name": "projects/p/locations/z/nodes/slice", "networkEndpoints": [{"ipAddress": "127.0.0.1"}] * 2}
    print(json.dumps([node | {"state": state.read_text()}] if state.exists() else []))
elif verb == "ssh":
    command = next(argument for argument in arguments if argument.startswith("--command="))
    os.execlp("sh", "sh", "-c", command.partition("=")[2])
elif verb == "delete":
    state.unlink()
else:
    state.write_text("READY")
"""


@pytest.mark.slow
def test_tpu_job_after_preemption_recreates_slice_and_resumes(store, tmp_path):
    """A script replaces `gcloud`, and local CPU processes replace the slice's workers."""
    (tmp_path / "gcloud").write_text(f"#!{sys.executable}{FAKE_GCLOUD}")
    (tmp_path / "gcloud").chmod(0o755)
    tpu = {"name": "slice", "project": "p", "zone": "z", "accelerator": "v5litepod-8", "runtime": "r", "spot": True}
    cluster = write_cluster_file(tmp_path, kind="tpu", port=find_free_port(), env={"PRETRAIN_DEVICES": "cpu"}, **tpu)
    run = tmp_path / "run"
    log_path = tmp_path / "launcher.log"
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "XDG_CACHE_HOME": str(tmp_path)}
    launch = ["launch", cluster, "--", *build_train_arguments("gpt2-tiny", store, run, ENDLESS_RUN_OVERRIDES)]
    with log_path.open("w") as log_file, start_cli(*launch, env=environment, stderr=log_file) as launcher:
        try:
            wait_until(lambda: list_checkpoint_steps(run) or launcher.poll())
            (tmp_path / "state").write_text("PREEMPTED")
            find_workers(run)[0].send_signal(signal.SIGTERM)
            wait_for_resumed_step(launcher, log_path)
            run_cli_checked("stop", cluster, run, env=environment)
            assert launcher.wait(60) == 130
        finally:
            launcher.kill()
    calls = [line for line in (tmp_path / "calls").read_text().splitlines() if line not in ("list", "ssh")]
    assert calls == ["create --spot", "ssh --worker=all", "delete", "create --spot", "ssh --worker=all"]
