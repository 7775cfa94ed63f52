"""The base class of heads that give one output per text, text pair or image."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from pretrain.data.finetuning.examples import Example
from pretrain.data.finetuning.fields import Field, parse_label, parse_text
from pretrain.data.finetuning.packing import EncodedSequence
from pretrain.sharding.global_batch import DeviceBatch
from pretrain.tasks.heads.base import Head, Outputs, Prediction, Scores

TEXT_ALIASES = ("sentence1", "sentence_1", "sentence_a", "text1", "text_a", "question1", "question_1", "premise")
PAIR_ALIASES = ("sentence2", "sentence_2", "sentence_b", "text2", "text_b", "question2", "question_2", "hypothesis")


def create_text_fields(label_parser: Callable[[Any], Any], *label_aliases: str) -> dict[str, Field]:
    """Return the fields `text`, `text_pair` (optional) and `label`."""
    return {
        "text": Field(parse_text, TEXT_ALIASES),
        "text_pair": Field(parse_text, PAIR_ALIASES, optional=True, required_if_trained=True),
        "label": Field(label_parser, ("labels", *label_aliases), is_target=True),
    }


def _get_texts(example: Example) -> list[str]:
    return [example[key] for key in ("text", "text_pair") if key in example]


class SequenceHead(Head):
    """A head with one vector of logits per text, text pair or image.

    A subclass sets `goal`, and implements `readout`, `target`, `loss`, `prediction` and `scores`.
    """

    fields: ClassVar[dict[str, Field]] = create_text_fields(parse_label)
    supports_images = True

    @abstractmethod
    def target(self, example: Example) -> Any:
        """Convert the example's label to a number, or to an array whose shape is the same for all examples."""

    @abstractmethod
    def loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """Return the per-example loss [...] of `logits` [..., outputs] and their `targets`. It runs under `jit`."""

    @abstractmethod
    def prediction(self, logits: np.ndarray) -> Prediction:
        """Convert one example's `logits` [outputs] to the JSON object that `pretrain predict` prints."""

    @abstractmethod
    def scores(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        """Return the evaluation metrics of `logits` [examples, outputs] and `targets` [examples, ...]."""

    def encode(self, example: Example) -> list[EncodedSequence]:
        texts = _get_texts(example)
        self.warning_counts["text(s) are empty"] += sum(not text.strip() for text in texts)
        sequence = EncodedSequence(self.encode_image(example)) if "image" in example else self.encode_texts(*texts)
        if "label" in example:
            sequence.per_sequence = {"targets": self.target(example), "scored": True}
        return [sequence]

    def get_skip_reason(self, example: Example, sequences: Sequence[EncodedSequence]) -> str | None:
        if (texts := _get_texts(example)) and not any(text.strip() for text in texts):
            return "have an empty text"
        return super().get_skip_reason(example, sequences)

    def compute_loss_sum(self, model: Any, outputs: jax.Array, batch: DeviceBatch) -> jax.Array:
        return self.loss(outputs, batch["targets"]).sum(where=batch["scored"])

    def predict(self, example: Example, outputs: Outputs) -> Prediction:
        return self.prediction(outputs[0][1])

    def score(self, examples: Sequence[Example], outputs: Sequence[Outputs]) -> Scores:
        sequences, logits = zip(*(example_outputs[0] for example_outputs in outputs), strict=True)
        return self.scores(np.array(logits), np.array([sequence.per_sequence["targets"] for sequence in sequences]))
