"""A run that has lost a checkpoint announces the rollback in training, and opens only at a named step."""

import json
import shutil

import pytest

from pretrain import UserError
from pretrain.inference.loading import _select_checkpoint, open_model
from pretrain.runs.checkpointing.checkpoint import find_checkpoints, get_checkpoint_name, write_manifest
from pretrain.runs.directory import Run
from pretrain.runs.progress import SavedProgress, read_progress, write_progress
from tests.support.runs import assert_same_params, get_metric_values, train_tiny

LOSSES = {
    "manifest": lambda path: (path / "checkpoint.json").unlink(),
    "checkpoint": shutil.rmtree,
}


@pytest.fixture(scope="module")
def finished_run(store, tmp_path_factory):
    return train_tiny("gpt2-tiny", store, tmp_path_factory.mktemp("run"))


@pytest.fixture
def run(finished_run, tmp_path):
    return Run(shutil.copytree(finished_run.path, tmp_path / "run"))


@pytest.mark.parametrize("has_progress_file", [True, False])
@pytest.mark.parametrize("loss", LOSSES)
def test_open_model_without_latest_checkpoint_requires_step(run, loss, has_progress_file):
    if not has_progress_file:
        run.progress_file.unlink()
    assert open_model(run.path).step == 6
    LOSSES[loss](run.checkpoint_directory / "step-00000006")
    with pytest.raises(UserError, match=r"reached step 6, but .* --step 4"):
        open_model(run.path)
    assert open_model(run.path, 4).step == open_model(run.checkpoint_directory / "step-00000004").step == 4


def test_train_without_checkpoints_announces_rollback_and_retains_metrics(run, finished_run, store, caplog):
    shutil.rmtree(run.checkpoint_directory)
    with pytest.raises(UserError, match="reached step 6, but has no checkpoint"):
        open_model(run.path)
    train_tiny("gpt2-tiny", store, run.path)
    assert "reached step 6, but that checkpoint is missing or corrupt. Going back to step 0" in caplog.text
    assert run.superseded_metrics_file.read_text() == finished_run.metrics_file.read_text()
    assert get_metric_values(run, "loss") == get_metric_values(finished_run, "loss")
    assert_same_params(run, finished_run)


@pytest.mark.parametrize("loss", LOSSES)
def test_select_checkpoint_of_finetuning_run_requires_only_best(tmp_path, loss):
    run, metadata = Run(tmp_path), {"id": "id", "tuning": {}}
    paths = {step: run.checkpoint_directory / get_checkpoint_name(step) for step in (1, 2, 3)}
    for step, merit in {1: 0.9, 2: 0.5, 3: 0.6}.items():
        (paths[step] / "arrays").mkdir(parents=True)
        write_manifest(paths[step], {"run": "id", "step": step, "merit": merit})
    write_progress(run, SavedProgress.from_checkpoints(find_checkpoints(run.checkpoint_directory, "id")))
    LOSSES[loss](paths[3])
    assert _select_checkpoint(run, metadata, None).step == 1
    LOSSES[loss](paths[1])
    with pytest.raises(UserError, match="reached step 1, but"):
        _select_checkpoint(run, metadata, None)


@pytest.mark.parametrize(("logged_step", "expected_step"), [(10, 0), (20, 0), (21, 10), (30, 10), (95, 80), (100, 100)])
def test_read_progress_without_file_excludes_save_that_may_be_pending(tmp_path, logged_step, expected_step):
    run = Run(tmp_path)
    run.write_metadata("id", {"steps": 100, "checkpoint": {"every": 10}}, {}, 0)
    run.metrics_file.write_text(json.dumps({"step": logged_step}) + "\n")
    assert read_progress(run).step == expected_step


def test_format_version_of_started_run_is_retained(tmp_path):
    run = Run(tmp_path)
    (tmp_path / "run.json").write_text('{"version": 1}')
    assert run.format_version == 2
    run.metrics_file.write_text('{"step": 1}\n')
    run.write_metadata("id", {}, {}, 1)
    assert run.format_version == json.loads((tmp_path / "run.json").read_text())["version"] == 1
