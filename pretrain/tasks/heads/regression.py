"""Regression with a mean squared error loss."""

from collections.abc import Sequence

import jax
import numpy as np
from pydantic import PositiveFloat

from pretrain.config.base import BaseConfig
from pretrain.data.finetuning.examples import Dataset, Example
from pretrain.data.finetuning.fields import parse_number
from pretrain.errors import UserError
from pretrain.models.task_model import Readout
from pretrain.tasks.heads.base import Prediction, Scores
from pretrain.tasks.heads.registry import register_head
from pretrain.tasks.heads.sequence import SequenceHead, create_text_fields
from pretrain.tasks.metrics.similarity import compute_correlations


class RegressionConfig(BaseConfig):
    mean: float | None = None
    """Target mean, which is an encoder's initial prediction. Default: the mean of the training labels."""
    spread: PositiveFloat | None = None
    """Target scale: the loss divides each error by it. Default: the standard deviation of the training labels."""


@register_head("regression")
class Regression(SequenceHead):
    """Regression on a text, a text pair or an image: similarity, rating."""

    fields = create_text_fields(parse_number, "score")
    Config = RegressionConfig
    goal = "spearman"

    @classmethod
    def resolve_config(cls, config: RegressionConfig, dataset: Dataset) -> RegressionConfig:
        labels = np.array([example["label"] for example in dataset.examples])
        if labels.min() == labels.max():
            raise UserError(f"Every label is {labels[0]:g}, but the labels must vary. Check columns.label.")
        statistics = {"mean": float(f"{labels.mean():.6g}"), "spread": float(f"{labels.std():.3g}")}
        return RegressionConfig(**(statistics | config.model_dump(exclude_none=True)))

    def is_goal_informative(self, examples: Sequence[Example]) -> bool:
        return self.goal not in ("spearman", "pearson") or len({example["label"] for example in examples}) > 1

    def readout(self) -> Readout:
        scale, shift = self.config.spread, self.config.mean
        if self.context.model.causal:  # A decoder's output layer has no bias to fold a shift into.
            scale, shift = float(np.hypot(scale, shift)), 0.0
        return Readout(kind="sequence", labels=("score",), problem_type="regression", scale=scale, shift=shift)

    def target(self, example: Example) -> float:
        return example["label"]

    def loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return ((logits[..., 0] - targets) / (self.config.spread or 1)) ** 2

    def prediction(self, logits: np.ndarray) -> Prediction:
        return {"score": float(logits[0])}

    def scores(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        rmse = float(np.sqrt(np.mean((logits[:, 0] - targets) ** 2)))
        return compute_correlations(targets, logits[:, 0]) | {"rmse": rmse}
