"""Evaluation of a language model on raw text."""

import pytest

import pretrain
from pretrain.evaluation.perplexity import evaluate_text
from pretrain.sharding.mesh import MeshShape, create_mesh
from pretrain.tasks.objectives.causal_lm import CausalLM
from pretrain.utils.progress import ignore_progress
from tests.support.corpus import generate_document
from tests.support.runs import train_tiny


@pytest.fixture(scope="module")
def model(store, tmp_path_factory):
    return pretrain.load(train_tiny("gpt2-tiny", store, tmp_path_factory.mktemp("run"), {"steps": 1}))


@pytest.fixture
def text_file(tmp_path):
    (path := tmp_path / "text.txt").write_text(generate_document(0))
    return path


def test_evaluate_text_on_two_devices_matches_one_device(model, text_file):
    mesh = create_mesh(MeshShape(fsdp=2))
    metrics = evaluate_text(
        model.source, model.source.load(mesh=mesh), mesh, text_file, {"batch_size": 3}, ignore_progress
    )
    assert metrics == pytest.approx(model.evaluate(text_file), rel=1e-5)


def test_evaluation_step_applies_frozen_model_before_computing_sums(model, text_file, monkeypatch):
    def apply_frozen_model(self, frozen_params, batch):
        return batch | {"teacher_loss": frozen_params["loss"]}

    def compute_metric_sums(self, model, batch, dropout_keys):
        return {"lm_loss": batch["teacher_loss"] * (batch["targets"] >= 0).sum()}

    monkeypatch.setattr(CausalLM, "frozen_params", {"loss": 2.5})
    monkeypatch.setattr(CausalLM, "apply_frozen_model", apply_frozen_model)
    monkeypatch.setattr(CausalLM, "compute_metric_sums", compute_metric_sums)
    assert model.evaluate(text_file)["loss"] == 2.5
