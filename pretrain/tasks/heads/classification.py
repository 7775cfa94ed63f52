"""Single-label classification."""

from collections.abc import Iterable

import jax
import numpy as np
import optax
from scipy.special import softmax

from pretrain.data.finetuning.examples import Dataset, Example
from pretrain.data.finetuning.labels import LabelConfig, sort_labels
from pretrain.data.readers.table import format_names
from pretrain.errors import UserError
from pretrain.models.task_model import Readout
from pretrain.tasks.heads.base import Prediction, Scores
from pretrain.tasks.heads.registry import register_head
from pretrain.tasks.heads.sequence import SequenceHead
from pretrain.tasks.metrics.classification import compute_f1_scores, compute_matthews_correlation, count_confusions


@register_head("classification")
class Classification(SequenceHead):
    """Single-label classification of a text, a text pair or an image: sentiment, topic, entailment."""

    Config = LabelConfig
    goal = "accuracy"

    @classmethod
    def resolve_config(cls, config: LabelConfig, dataset: Dataset) -> LabelConfig:
        examples = dataset.examples
        resolved = config.resolve_labels(dataset.class_names, sort_labels(example["label"] for example in examples))
        labels = resolved.labels or ()
        # If almost every example has its own label, the label column probably holds ids or text.
        if len(labels) < 2 or (not config.labels and len(labels) > max(0.8 * len(examples), 20)):
            raise UserError(
                f"The {len(examples):,} examples have {len(labels):,} different label(s): "
                f"{format_names(labels)}. Check columns.label, or list the classes in head.labels."
            )
        return resolved

    def get_labels(self, example: Example) -> Iterable[str]:
        return [self.labels.names[self.target(example)]]

    def readout(self) -> Readout:
        return Readout(kind="sequence", labels=self.labels.names, problem_type="single_label_classification")

    def target(self, example: Example) -> int:
        return self.labels.get_id(example["label"], example)

    def loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets)

    def prediction(self, logits: np.ndarray) -> Prediction:
        probabilities = dict(zip(self.labels.names, softmax(logits).tolist(), strict=True))
        label = self.labels.names[logits.argmax()]
        return {"label": label, "score": probabilities[label], "scores": probabilities}

    def scores(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        predictions = logits.argmax(1)
        _, macro_f1, label_f1 = compute_f1_scores(targets, predictions, self.labels.names)
        matthews = compute_matthews_correlation(targets, predictions)
        scores = {"accuracy": float((predictions == targets).mean()), "macro_f1": macro_f1, "matthews": matthews}
        return scores | label_f1 | count_confusions(targets.tolist(), predictions.tolist())
