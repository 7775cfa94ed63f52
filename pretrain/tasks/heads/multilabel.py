"""Multi-label classification."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import numpy as np
import optax
import pydantic
from scipy.special import expit, logit

from pretrain.data.finetuning.examples import Dataset, Example
from pretrain.data.finetuning.fields import parse_labels
from pretrain.data.finetuning.labels import BaseRate, LabelConfig, clip_base_rate, sort_labels
from pretrain.errors import UserError
from pretrain.models.task_model import Readout
from pretrain.tasks.heads.base import Prediction, Scores
from pretrain.tasks.heads.registry import register_head
from pretrain.tasks.heads.sequence import SequenceHead, create_text_fields
from pretrain.tasks.metrics.classification import compute_f1_scores


class MultilabelConfig(LabelConfig):
    threshold: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.5
    """Decision threshold: a label is predicted if its probability is greater."""
    base_rate: BaseRate | None = None
    """Prior probability of each label, which sets an encoder's initial output bias. Default: the fraction of positive
    labels in the training data."""


@dataclass(frozen=True, slots=True)
class SparseMultiHot:
    """A boolean vector that is stored as its true indices, so that a dataset's size is independent of `size`."""

    indices: list[int]
    size: int

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = np.zeros(self.size, dtype or bool)
        array[self.indices] = True
        return array


@register_head("multilabel")
class Multilabel(SequenceHead):
    """Multi-label classification: toxicity, emotions."""

    fields = create_text_fields(parse_labels)
    Config = MultilabelConfig
    goal = "micro_f1"

    @classmethod
    def resolve_config(cls, config: MultilabelConfig, dataset: Dataset) -> MultilabelConfig:
        label_lists = [example["label"] for example in dataset.examples]
        resolved = config.resolve_labels(dataset.class_names, sort_labels(itertools.chain.from_iterable(label_lists)))
        if not resolved.labels:
            raise UserError("No example has any label. Check columns.label.")
        positive_counts = [labels.count("1") if _is_multi_hot(labels) else len(labels) for labels in label_lists]
        base_rate = clip_base_rate(float(np.mean(positive_counts) / len(resolved.labels)))
        return resolved.model_copy(update={"base_rate": config.base_rate or base_rate})

    def get_labels(self, example: Example) -> Iterable[str]:
        return [self.labels.names[index] for index in np.flatnonzero(np.asarray(self.target(example)))]

    def is_goal_informative(self, examples: Sequence[Example]) -> bool:
        return self.goal not in ("micro_f1", "macro_f1") or any(map(self.get_labels, examples))

    def readout(self) -> Readout:
        # Without the prior as a bias, the first steps would distort the backbone just to predict mostly negatives.
        shift = 0.0 if self.context.model.causal else float(logit(self.config.base_rate))
        labels = self.labels.names
        return Readout(kind="sequence", labels=labels, problem_type="multi_label_classification", shift=shift)

    def target(self, example: Example) -> SparseMultiHot:
        labels, label_count = example["label"], len(self.labels.names)
        if not _is_multi_hot(labels):
            indices = sorted({self.labels.get_id(label, example) for label in labels})
        elif len(labels) == label_count:
            indices = [index for index, flag in enumerate(labels) if flag == "1"]
        else:
            raise example.error(f"the labels look like 0/1 flags. List all {len(labels)} names in head.labels.")
        return SparseMultiHot(indices, label_count)

    def loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits, targets).mean(-1)

    def prediction(self, logits: np.ndarray) -> Prediction:
        scores = dict(zip(self.labels.names, expit(logits).tolist(), strict=True))
        return {"labels": [label for label in scores if scores[label] > self.config.threshold], "scores": scores}

    def scores(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        predictions = np.array([expit(row) > self.config.threshold for row in logits])  # Avoids a copy of `logits`.
        micro_f1, macro_f1, label_f1 = compute_f1_scores(targets, predictions, self.labels.names)
        return {"micro_f1": micro_f1, "macro_f1": macro_f1} | label_f1


def _is_multi_hot(labels: list[str]) -> bool:
    return len(labels) > 2 and set(labels) <= {"0", "1"}
