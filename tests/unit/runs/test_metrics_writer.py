"""Superseded metrics are retained, and a tracker's failure is not raised."""

import json
import sys
from unittest import mock

import pytest

from pretrain.config.checkpoint import TrackingConfig
from pretrain.runs.directory import Run
from pretrain.runs.metrics_writer import MetricsWriter


def write_steps(run, config, steps, loss=1.0):
    with MetricsWriter(run, config, resume_step=steps[0] - 1) as writer:
        for step in steps:
            writer.write_record({"step": step, "loss": loss})


def test_repeated_resume_retains_all_superseded_records(tmp_path):
    run = Run(tmp_path)
    for loss, steps in enumerate([[1, 2, 3], [3, 4], [2]]):
        write_steps(run, TrackingConfig(tensorboard=False), steps, loss)
    assert run.metrics() == [{"step": 1, "loss": 0}, {"step": 2, "loss": 2}]
    superseded = map(json.loads, run.superseded_metrics_file.read_text().splitlines())
    assert [(record["step"], record["loss"]) for record in superseded] == [(3, 0), (2, 0), (3, 1), (4, 1)]


@pytest.mark.parametrize("method", ["init", "config.update", "define_metric", "log", "finish"])
def test_wandb_failure_warns_once_and_loses_no_record(tmp_path, monkeypatch, caplog, method):
    wandb = mock.MagicMock()
    wandb.init.return_value = wandb
    wandb.configure_mock(**{f"{method}.side_effect": RuntimeError("service unavailable")})
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    run = Run(tmp_path)
    run.write_metadata("id", {}, {}, 0)
    write_steps(run, TrackingConfig(tensorboard=False, wandb="tests"), [1, 2, 3])
    assert [record["step"] for record in run.metrics()] == [1, 2, 3]
    assert caplog.text.count("Weights & Biases failed (service unavailable)") == 1


@pytest.mark.parametrize("failing_step", [0, 2])
def test_tensorboard_failure_warns_once_and_loses_no_record(tmp_path, caplog, failing_step):
    run = Run(tmp_path)
    if failing_step == 0:
        (tmp_path / "tensorboard").touch()
    with MetricsWriter(run, TrackingConfig(), resume_step=0) as writer:
        for step in (1, 2, 3):
            if step == failing_step:
                (tmp_path / "tensorboard").rename(tmp_path / "moved")
            writer.write_record({"step": step, "loss": 1.0})
    assert [record["step"] for record in run.metrics()] == [1, 2, 3]
    assert caplog.text.count("TensorBoard failed") == 1
