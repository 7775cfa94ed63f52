"""Sources, token stores and run directories on gs://, against a local emulator. Only subprocesses use GCS clients."""

import json
import shutil
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

import pretrain
from tests.support.fault_proxy import FAULTS, RESTORED_STEP, run_fault_proxy
from tests.support.finetuning import generate_examples
from tests.support.processes import run_cli, run_cli_checked, start_cli, wait_until
from tests.support.runs import (
    TINY_OVERRIDES,
    assert_same_params,
    build_train_arguments,
    get_metric_values,
    list_checkpoint_steps,
    read_directory,
    train_tiny,
)
from tests.support.servers import run_gcs_emulator

pytestmark = pytest.mark.slow


class BucketClient:
    """A minimal HTTP client for the emulator's bucket gs://test."""

    def __init__(self, environment):
        self.environment = environment | {"PRETRAIN_HEARTBEAT": "20"}
        self.url = environment["STORAGE_EMULATOR_HOST"]

    def write_object(self, name, content):
        url = f"{self.url}/upload/storage/v1/b/test/o?uploadType=media&name={urllib.parse.quote(name)}"
        request = urllib.request.Request(url, content, {"Content-Type": "application/octet-stream"})
        urllib.request.urlopen(request).close()

    def read_object(self, name):
        with urllib.request.urlopen(f"{self.url}/test/{urllib.parse.quote(name)}") as response:
            return response.read()

    def upload_directory(self, directory, prefix):
        for name, content in read_directory(directory).items():
            if content:  # the emulator rejects an empty upload of this type
                self.write_object(f"{prefix}/{name}", content)

    def download_directory(self, prefix, directory):
        for name, size in self.list_object_sizes(f"{prefix}/").items():
            path = directory / name.removeprefix(f"{prefix}/")
            if size:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.read_object(name))
        return directory

    def read_metric_values(self, run, name):
        return [json.loads(line)[name] for line in self.read_object(f"{run}/metrics.jsonl").splitlines()]

    def list_object_sizes(self, prefix):
        with urllib.request.urlopen(f"{self.url}/storage/v1/b/test/o?prefix={prefix}") as response:
            return {item["name"]: int(item["size"]) for item in json.load(response).get("items", [])}

    def list_checkpoint_steps(self, run):
        return sorted(
            int(name.split("/")[2].removeprefix("step-"))
            for name in self.list_object_sizes(f"{run}/")
            if name.endswith("/checkpoint.json") and "damaged" not in name
        )


@pytest.fixture(scope="module")
def bucket(corpus, tmp_path_factory):
    with run_gcs_emulator(tmp_path_factory.mktemp("bucket")) as environment:
        client = BucketClient(environment)
        for path in corpus.iterdir():
            client.write_object(f"text/{path.name}", path.read_bytes())
        yield client


def test_two_process_pipeline_in_bucket_matches_local_run_and_exports(bucket, corpus, tmp_path):
    launch = ["launch", "local", "--processes", 2, "--restarts", 0, "--"]
    overrides = [f"{key}={value}" for key, value in TINY_OVERRIDES.items()]
    prepare_arguments = ["prepare", "bert-tiny", "--data", "gs://test/text/*.txt", "--out", "gs://test/store"]
    run_cli_checked(*launch, *prepare_arguments, *overrides, env=bucket.environment)
    train_arguments = build_train_arguments("bert-tiny", "gs://test/store", "gs://test/a")
    assert run_cli_checked(*launch, *train_arguments, env=bucket.environment).stdout == "gs://test/a\n"
    expected_losses = get_metric_values(train_tiny("bert-tiny", corpus, tmp_path / "local"), "loss")
    assert bucket.read_metric_values("a", "loss") == pytest.approx(expected_losses, abs=1e-4)
    assert bucket.list_checkpoint_steps("a") == [4, 6]
    assert not bucket.list_object_sizes("a/checkpoints/step-00000002")

    bucket.write_object("labeled.jsonl", "\n".join(map(json.dumps, generate_examples("classification"))).encode())
    paths = ["--from", "gs://test/a", "--train", "gs://test/labeled.jsonl", "--out", "gs://test/tuned"]
    run_cli_checked("finetune", "classification", *paths, "steps=2", env=bucket.environment)
    run_cli_checked("export", "gs://test/tuned", "--out", tmp_path / "hf", env=bucket.environment)
    assert (tmp_path / "hf" / "model.safetensors").exists()


def test_bucket_run_rejects_second_job_and_resumes_after_kill_and_corruption(bucket):
    def build_arguments(steps):
        return build_train_arguments("gpt2-tiny", "gs://test/text", "gs://test/b", {"steps": steps})

    with start_cli(*build_arguments(10**6), env=bucket.environment) as first_job:
        try:
            wait_until(lambda: len(bucket.list_checkpoint_steps("b")) > 1 or first_job.poll())
            second_job = run_cli(*build_arguments(10**6), env=bucket.environment)
        finally:
            first_job.kill()
    assert second_job.returncode == 2, second_job.stderr
    assert "Another job is writing to gs://test/b" in second_job.stderr
    *_, previous_step, latest_step = bucket.list_checkpoint_steps("b")
    sizes = bucket.list_object_sizes(f"b/checkpoints/step-{latest_step:08}/")
    bucket.write_object(max(sizes, key=sizes.get), b"corrupt")
    result = run_cli_checked(*build_arguments(latest_step + 4), env=bucket.environment)
    assert f"step {previous_step} is used instead" in result.stderr
    assert bucket.list_checkpoint_steps("b")[-1] == latest_step + 4
    assert bucket.read_metric_values("b", "step") == list(range(1, latest_step + 5))
    assert bucket.list_object_sizes(f"b/checkpoints/step-{latest_step:08}.damaged-1/")
    assert not bucket.list_object_sizes("b/.pretrain-lease")


def run_with_faults(bucket, arguments):
    """Restart a command behind a FaultProxy until it succeeds. Return the kinds of call that met every fault."""
    with run_fault_proxy(bucket.url) as proxy:
        urls = dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], proxy.url)
        options = {"program": ("-m", "tests.support.restart_job"), "cwd": Path(__file__).parents[2]}
        environment = bucket.environment | urls | {"PRETRAIN_HEARTBEAT": "1"}
        result = run_cli_checked(*arguments, env=environment, timeout=None, **options)  # each attempt has a timeout
    attempts = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    assert attempts[-1] == {"status": 0, "outages": {}}, result.stderr[-2000:]
    assert {attempt["status"] for attempt in attempts} == {0, 1}
    for text in ("corrupt", "Going back", "renamed"):
        assert text not in result.stderr
    return {kind for kind, count in proxy.fault_counts.items() if count == len(FAULTS)}


def test_prepare_with_storage_faults_matches_undisturbed_store(bucket, corpus, store, tmp_path):
    overrides = [f"tokenizer.path={store.path}", "data.holdout=0.1"]
    expected_store = pretrain.prepare("gpt2-tiny", corpus / "00[0-3].txt", tmp_path / "expected", overrides)
    paths = ["--data", "gs://test/text/00[0-3].txt", "--out", "gs://test/faulted-store"]
    arguments = ["prepare", "gpt2-tiny", *paths, *overrides]
    failed_kinds = run_with_faults(bucket, arguments)
    assert failed_kinds >= {f"gcsfs {operation} store" for operation in ("stat", "list", "read", "write", "delete")}
    actual, expected = (
        [(path.name, path.read_bytes()) for path in sorted(directory.glob("shards/*/*.tokens")) if path.stat().st_size]
        for directory in (bucket.download_directory("faulted-store", tmp_path / "actual"), expected_store.path)
    )
    assert sorted(actual) == sorted(expected) != []


def test_resume_with_storage_faults_loses_nothing_and_matches_undisturbed_run(bucket, store, tmp_path):
    overrides = {"steps": 14, "checkpoint.every": 1, "eval_every": 14}  # some calls occur only after a commit
    started_run = train_tiny("gpt2-tiny", store, tmp_path / "started", {"steps": RESTORED_STEP})
    bucket.upload_directory(store.path, "c-store")
    bucket.upload_directory(started_run.path, "c")
    expected_run = train_tiny("gpt2-tiny", store, shutil.copytree(started_run.path, tmp_path / "expected"), overrides)

    arguments = build_train_arguments("gpt2-tiny", "gs://test/c-store", "gs://test/c", overrides)
    failed_kinds = run_with_faults(bucket, arguments)
    expected_operations = {
        "lease": "list read write delete",
        "store": "stat read",
        "tokenizer": "stat read write",
        "metadata": "stat read write",
        "metrics": "stat read write",
        "progress": "read write",
        "tensorboard": "write",
        "checkpoints": "stat list",
        "marker": "list write delete",
        "manifest": "stat read write delete",
        "restored arrays": "stat read",
        "arrays": "write delete",
    }
    expected_kinds = {f"gcsfs {verb} {name}" for name, verbs in expected_operations.items() for verb in verbs.split()}
    assert failed_kinds >= expected_kinds | {"tensorstore read restored arrays", "tensorstore write arrays"}

    run = bucket.download_directory("c", tmp_path / "actual")
    assert_same_params(run, expected_run)
    for name in ("step", "loss", "eval_loss"):
        assert get_metric_values(run, name) == get_metric_values(expected_run, name)
    assert set(list_checkpoint_steps(run)) >= set(list_checkpoint_steps(expected_run))
    assert not list(run.glob("checkpoints/step-*.*"))
    assert (run / "progress.json").read_text() == expected_run.progress_file.read_text()
