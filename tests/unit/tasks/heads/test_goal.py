"""The direction and the validation of a custom head's goal."""

import numpy as np
import optax
import pytest

import pretrain
from pretrain import UserError
from pretrain.tasks.heads.goal import resolve_goal_direction
from pretrain.tasks.heads.ner import Ner
from pretrain.tasks.heads.regression import Regression
from pretrain.tasks.heads.seq2seq import Seq2Seq
from tests.support.finetuning import finetune_tiny, generate_examples
from tests.support.heads import build_setup
from tests.support.runs import get_metric_values

THRESHOLDS = 1000 + 100 * np.arange(-2, 2)


class OrdinalHead(pretrain.SequenceHead):
    """Ordinal regression, with one binary output per threshold."""

    def readout(self):
        return pretrain.Readout(kind="sequence", labels=list(map(str, THRESHOLDS)))

    def target(self, example):
        return float(example["label"])

    def loss(self, logits, targets):
        return optax.sigmoid_binary_cross_entropy(logits, targets[..., None] > THRESHOLDS).sum(-1)

    def prediction(self, logits):
        return {}

    def scores(self, logits, targets):
        errors = abs((logits > 0).sum(-1) - (targets[:, None] > THRESHOLDS).sum(-1))
        return {"within_one": (errors <= 1).mean(), "mean_error": errors.mean(), "rmse": -errors.mean(), "count": 1}


class ModelDependentHead(Regression):
    def compute_loss_sum(self, model, outputs, batch):
        return model.readout.scale * super().compute_loss_sum(model, outputs, batch)


@pytest.fixture(scope="module")
def resolve_direction(tmp_path_factory):
    setups = {
        name: build_setup(tmp_path_factory.mktemp(name), name, generate_examples(name))
        for name in ("regression", "ner", "seq2seq")
    }

    def resolve_direction(base_class, **attributes):
        setup = setups[{Ner: "ner", Seq2Seq: "seq2seq"}.get(base_class, "regression")]
        head = type("Custom", (base_class,), attributes | {"__module__": "pretrain_plugin"})
        return resolve_goal_direction(head(setup.head.config, setup.head.context), setup.validation_dataset)

    return resolve_direction


def score_ner_errors(head, examples, outputs):
    return {"error": 1 - Ner.score(head, examples, outputs)["f1"]}


def score_seq2seq_errors(head, examples, outputs):
    return {"error": 1 - Seq2Seq.score(head, examples, outputs)["chrf"]}


@pytest.mark.parametrize(
    ("base_class", "attributes", "expected"),
    [
        (OrdinalHead, {"goal": "within_one"}, True),
        (OrdinalHead, {"goal": "mean_error"}, False),
        (OrdinalHead, {"goal": "rmse"}, True),  # This head negates it.
        (OrdinalHead, {"goal": "count", "greater_is_better": False}, False),
        (Regression, {"goal": "rmse"}, False),
        (Regression, {"goal": "pearson"}, True),
        (Ner, {"goal": "error", "score": score_ner_errors}, False),
        (Seq2Seq, {"goal": "error", "score": score_seq2seq_errors}, False),
        (ModelDependentHead, {"goal": "rmse"}, False),
    ],
)
def test_resolve_goal_direction_follows_loss(resolve_direction, base_class, attributes, expected):
    assert resolve_direction(base_class, **attributes) is expected


@pytest.mark.parametrize(
    ("base_class", "goal", "message"),
    [
        (OrdinalHead, "count", "Set greater_is_better"),
        (OrdinalHead, "accuracy", "goal='accuracy' is not one of its metrics: within_one, mean_error"),
        (ModelDependentHead, "mae", "goal='mae' is not one of its metrics: pearson"),
    ],
)
def test_resolve_goal_direction_with_invalid_goal_raises_error(resolve_direction, base_class, goal, message):
    with pytest.raises(UserError, match=message):
        resolve_direction(base_class, goal=goal)


@pytest.mark.slow
def test_finetune_with_rmse_goal_keeps_lowest_rmse(tmp_path, monkeypatch):
    head_class = type("Custom", (Regression,), {"goal": "rmse", "__module__": "pretrain_plugin"})
    heads = {"regression": head_class}
    monkeypatch.setattr("pretrain.training.finetune_setup.load_heads", lambda plugins=(): heads)
    monkeypatch.setattr("pretrain.training.finetune_setup.load_head_overrides", lambda *_: {})
    run = finetune_tiny(
        "regression", "bert-tiny", tmp_path, {"steps": 60, "eval_every": 20, "optimizer.learning_rate": 5e-3}
    )
    errors = get_metric_values(run, "eval_rmse")
    assert pretrain.load(run).source.step == 20 * (1 + np.argmin(errors)) != 20 * (1 + np.argmax(errors))
