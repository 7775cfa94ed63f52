"""Behavior on signals, lost processes, mismatched hosts and out-of-memory errors."""

import json
import signal
from contextlib import ExitStack
from pathlib import Path

import jax
import pytest

import pretrain
from pretrain import Interrupted, UserError
from pretrain.distributed.environment import ProcessInfo
from pretrain.evaluation.loss import LossEvaluator
from pretrain.training.train_step import TrainStep
from tests.support.processes import find_free_port, run_cli, start_cli, wait_until
from tests.support.runs import (
    TINY_OVERRIDES,
    assert_same_params,
    build_train_arguments,
    get_metric_values,
    list_checkpoint_steps,
    read_directory,
    train_tiny,
)


def start_two_processes(stack, commands, process_options=({}, {})):
    """Start a job without a launcher, which could mask a hanging process by killing it."""
    coordinator = f"127.0.0.1:{find_free_port()}"
    processes = []
    for index, (arguments, options) in enumerate(zip(commands, process_options, strict=True)):
        environment = ProcessInfo(coordinator, 2, index).to_environment() | options.get("env", {})
        processes.append(stack.enter_context(start_cli(*arguments, **options | {"env": environment})))
        stack.callback(processes[-1].kill)
    return processes


@pytest.mark.parametrize(("phase", "step"), [("training", 2), ("saving", 3), ("evaluating", 3), ("evaluating", 6)])
def test_resume_after_sigterm_matches_uninterrupted_run(store, tmp_path, monkeypatch, phase, step):
    expected_run = train_tiny("gpt2-tiny", store, tmp_path / "a")
    compute_totals = LossEvaluator.compute_totals
    evaluation_count = 0

    def signal_on_progress(update):
        if update.metrics and update.done == {"training": 1, "saving": 2}.get(phase):
            signal.raise_signal(signal.SIGTERM)

    def signal_on_evaluation(*arguments):
        nonlocal evaluation_count
        evaluation_count += 1
        if phase == "evaluating" and evaluation_count * TINY_OVERRIDES["eval_every"] == step:
            signal.raise_signal(signal.SIGTERM)
        return compute_totals(*arguments)

    monkeypatch.setattr(LossEvaluator, "compute_totals", signal_on_evaluation)
    with pytest.raises(Interrupted, match=f"step {step} saved"):
        train_tiny("gpt2-tiny", store, tmp_path / "b", progress=signal_on_progress)
    assert list_checkpoint_steps(tmp_path / "b")[-1] == step
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    resumed_run = train_tiny("gpt2-tiny", store, tmp_path / "b")
    for name in ("step", "loss", "eval_loss"):
        assert get_metric_values(resumed_run, name) == get_metric_values(expected_run, name)
    assert_same_params(resumed_run, expected_run)
    manifest = json.loads((resumed_run.checkpoint_directory / "step-00000006" / "checkpoint.json").read_text())
    assert manifest["scores"]["loss"] == get_metric_values(expected_run, "eval_loss")[-1]


@pytest.mark.parametrize(
    ("signaled_index", "trigger_text", "overrides"),
    [
        pytest.param(1, "Steps:", {}, id="compiling", marks=pytest.mark.slow),
        pytest.param(0, "step 3/", {}, id="training", marks=pytest.mark.slow),
        pytest.param(1, "step 3/", {"checkpoint.every": 1}, id="saving", marks=pytest.mark.slow),
        pytest.param(1, "step 3/", {"eval_every": 1, "eval_tokens": 10**6}, id="evaluating"),
    ],
)
def test_sigterm_on_one_process_stops_both_at_same_step(store, tmp_path, signaled_index, trigger_text, overrides):
    overrides = {"steps": 10**6, "checkpoint.every": 10**6} | overrides
    with ExitStack() as stack:
        processes = start_two_processes(stack, [build_train_arguments("gpt2-tiny", store, tmp_path, overrides)] * 2)
        assert any(trigger_text in line for line in processes[0].stderr)
        processes[signaled_index].terminate()
        last_lines = [process.communicate(timeout=30)[1].splitlines()[-1] for process in processes]
    assert [process.returncode for process in processes] == [143, 143], last_lines
    if trigger_text != "Steps:":
        assert all(f"with step {list_checkpoint_steps(tmp_path)[-1]:,} saved" in line for line in last_lines)
    assert all("Stopped by SIGTERM" in line for line in last_lines)


@pytest.mark.parametrize(
    ("mismatch", "message"),
    [
        ("seed", "disagree on seed: process 0 has 0, and process 1 has 1"),
        pytest.param(
            "devices", "disagree on the devices: process 0 has 1 x cpu, and process 1 has 2", marks=pytest.mark.slow
        ),
        pytest.param("package", "disagree on the version of optax", marks=pytest.mark.slow),
        pytest.param("data", "disagree on the data", marks=pytest.mark.slow),
        pytest.param("storage", "Process 1 does not see the files that process 0 writes", marks=pytest.mark.slow),
        ("missing file", "'text.txt' does not exist"),
    ],
)
def test_job_with_mismatched_hosts_fails_at_startup(corpus, tmp_path, mismatch, message):
    text = (corpus / "000.txt").read_text()
    for host in ("a", "b"):
        (tmp_path / host).mkdir()
    (tmp_path / "a" / "text.txt").write_text(text)
    if mismatch != "missing file":
        (tmp_path / "b" / "text.txt").write_text(text[::-1] if mismatch == "data" else text)
    dist_info = tmp_path / "site" / "optax-0.0.1.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text("Name: optax\nVersion: 0.0.1\n")
    arguments = build_train_arguments("gpt2-tiny", "text.txt", "run" if mismatch == "storage" else tmp_path / "run")
    commands = [arguments, [*arguments, "seed=1"] if mismatch == "seed" else arguments]
    environments = {"devices": {"JAX_NUM_CPU_DEVICES": "2"}, "package": {"PYTHONPATH": str(dist_info.parent)}}
    options = [{"cwd": tmp_path / "a"}, {"cwd": tmp_path / "b", "env": environments.get(mismatch, {})}]
    with ExitStack() as stack:
        for process in start_two_processes(stack, commands, options):
            stderr = process.communicate(timeout=50)[1]  # shorter than the heartbeat timeout
            assert process.returncode == 2, stderr
            assert message in stderr
            assert "Traceback" not in stderr
    assert not any(tmp_path.rglob("checkpoint.json"))


def test_launch_without_requested_devices_fails_without_restart(store, tmp_path):
    arguments = build_train_arguments("gpt2-tiny", store, tmp_path)
    result = run_cli("launch", "local", "--processes", 1, "--", *arguments, env={"PRETRAIN_DEVICES": "gpu:8"})
    assert result.returncode == 2
    assert result.stderr.count("should have 8 gpu device(s), but JAX finds 1 cpu") == 1


@pytest.mark.parametrize(
    ("name", "message"), [("a\\b", "cannot contain"), ("run[1]", "cannot contain"), ("caf\udce9", "not valid UTF-8")]
)
def test_run_path_unsupported_by_orbax_raises(store, tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        train_tiny("gpt2-tiny", store, tmp_path / name)
    assert not any(tmp_path.iterdir())
    moved_run = train_tiny("gpt2-tiny", store, tmp_path / "run", {"steps": 1}).path.rename(tmp_path / name)
    with pytest.raises(UserError, match=message):  # instead of reporting a corrupt checkpoint
        pretrain.load(moved_run)


@pytest.mark.slow
def test_launch_of_failing_job_restarts_up_to_limit(store, tmp_path):
    arguments = build_train_arguments("gpt2-tiny", store, tmp_path, {"optimizer.learning_rate": 1e30})
    result = run_cli("launch", "local", "--processes", 1, "--restarts", 1, "--", *arguments)
    assert result.returncode == 1
    assert result.stderr.count("is not finite from step") == 2
    assert "(1 of 1)" in result.stderr


def test_launch_interrupted_by_sigint_saves_checkpoint_and_attached_config(store, tmp_path):
    (tmp_path / "base.yaml").write_text("extends: gpt2-tiny\nseed: 3\nepochs: 2\n")
    (tmp_path / "my $config.yaml").write_text("extends: base.yaml\nsteps: 1000000\n")
    overrides = [f"{key}={value}" for key, value in TINY_OVERRIDES.items() if key not in ("steps", "checkpoint.every")]
    arguments = ["train", "my $config.yaml", "--data", store.path, "--out", "run", "checkpoint.every=1000000"]
    run = tmp_path / "run"
    with start_cli("launch", "local", "--processes", 1, "--", *arguments, *overrides, cwd=tmp_path) as launcher:
        wait_until(lambda: get_metric_values(run, "step") or launcher.poll())
        launcher.send_signal(signal.SIGINT)
        stderr = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 143
    assert f"step {list_checkpoint_steps(run)[0]:,} saved" in stderr
    assert (run / "launch" / "my $config.yaml").read_text() == "extends: gpt2-tiny\nseed: '3'\nsteps: '1000000'\n"


COUNT_SHARDS_SCRIPT = """
from pretrain.cli.main import main
from pretrain.data.token_store.shard_writer import ShardTokenizer

write_shard = ShardTokenizer._write_shard
ShardTokenizer._write_shard = lambda *arguments: print("shard") or write_shard(*arguments)
main()
"""


def test_prepare_in_two_processes_matches_single_process_store(corpus, tmp_path):
    overrides = {"tokenizer.vocab_size": 401, "data.shard_mb": 0.004, "data.document": "line"}
    text = "".join(path.read_text().replace(". ", ".\n") for path in sorted(corpus.iterdir()))
    (tmp_path / "large.txt").write_text(text)
    sources = [corpus, tmp_path / "large.txt"]
    expected_store = pretrain.prepare("gpt2-tiny", sources, tmp_path / "single", overrides)
    arguments = ["prepare", "gpt2-tiny", *(f"--data={source}" for source in sources), f"--out={tmp_path / 'shared'}"]
    arguments += [f"{key}={value}" for key, value in overrides.items()]
    with ExitStack() as stack:
        processes = start_two_processes(stack, [arguments] * 2, [{"program": ("-c", COUNT_SHARDS_SCRIPT)}] * 2)
        shard_counts = [process.communicate()[0].count("shard\n") for process in processes]
    assert read_directory(tmp_path / "shared") == read_directory(expected_store.path)
    assert sum(shard_counts) == sum(len(source["shards"]) for source in expected_store.sources)
    assert min(shard_counts) > 0.4 * sum(shard_counts)


@pytest.mark.parametrize(
    ("overrides", "hint"),
    [
        ({}, "accumulation=2"),
        ({"accumulation": 8}, "remat=true"),
        ({"accumulation": 8, "remat": True}, "mesh.context=2"),
    ],
)
def test_train_out_of_memory_suggests_config_change(store, tmp_path, monkeypatch, overrides, hint):
    monkeypatch.setattr(TrainStep, "get_compiled_step", lambda *_: jax.numpy.zeros(2**46).block_until_ready())
    with pytest.raises(UserError, match=f"out of memory.*{hint}"):
        train_tiny("gpt2-tiny", store, tmp_path, overrides)


@pytest.mark.slow
def test_run_with_injected_faults_gives_identical_params(corpus, tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "chaos.py"
    with start_cli(corpus, tmp_path / "out", "--faults", 4, program=(script,)) as process:
        stdout, stderr = process.communicate()
    assert "After 4 faults" in stdout, stderr
    assert "identical weights" in stdout, stderr
