"""Extractive question answering: the answer is a span of the context."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import NonNegativeInt, PositiveInt
from scipy.special import softmax

from pretrain.config.base import BaseConfig
from pretrain.data.finetuning.examples import Dataset, Example
from pretrain.data.finetuning.fields import Field, parse_number, parse_text
from pretrain.data.finetuning.packing import EncodedSequence
from pretrain.data.tokenization.template import split_into_windows
from pretrain.errors import UserError
from pretrain.models.task_model import Readout, build_segment_mask
from pretrain.sharding.global_batch import DeviceBatch
from pretrain.tasks.formatting import format_tokens
from pretrain.tasks.heads.base import Head, HeadContext, Outputs, Prediction, Scores
from pretrain.tasks.heads.registry import register_head
from pretrain.tasks.metrics.squad import locate_answer, parse_answers, score_answer

NULL_POSITION = 0  # The start and end target of a window that does not contain the whole answer.
ANSWER_LENGTH_QUANTILE = 0.99  # The default `longest_answer` admits this fraction of the training answers.


def _parse_offset(value: Any) -> int | None:
    return None if value in ("", None) else int(parse_number(value))


class QaConfig(BaseConfig):
    overlap: NonNegativeInt = 128
    """Number of tokens shared by consecutive windows of a long context (`doc_stride` in `transformers`), up to half a
    window."""
    longest_answer: PositiveInt = 30
    """Maximum length of a predicted answer, in tokens (`max_answer_length`). Unless it is set, training raises it to
    the 99th percentile of the training answers."""
    unanswerable: bool | None = None
    """Whether the model may predict no answer, as in SQuAD 2.0. Default: true if a training question has none."""


@register_head("qa")
class Qa(Head):
    """Extractive question answering, with sliding windows and unanswerable questions."""

    fields = {
        "question": Field(parse_text),
        "context": Field(parse_text),
        "answers": Field(parse_answers, ("answer", "answer_text"), is_target=True),
        "answer_start": Field(_parse_offset, optional=True, is_target=True),
    }
    Config = QaConfig
    defaults = {"seq_len": 384, "batch_size": 16}
    default_format = "json"
    goal = "f1"

    def __init__(self, config: QaConfig, context: HeadContext) -> None:
        super().__init__(config, context)
        self._encode_context = lru_cache(64)(self.tokenizer.encode_with_offsets)  # Many questions share a context.

    @classmethod
    def resolve_config(cls, config: QaConfig, dataset: Dataset) -> QaConfig:
        if config.unanswerable is not None:
            return config
        return config.model_copy(update={"unanswerable": not all(example["answers"] for example in dataset.examples)})

    @classmethod
    def get_split_key(cls, example: Example) -> Any:
        return example["context"]

    @classmethod
    def get_overlap_key(cls, example: Example) -> Any:
        return [example["question"], example["context"]]

    def get_labels(self, example: Example) -> Iterable[str]:
        return ["answerable" if example["answers"] else "unanswerable"]

    def readout(self) -> Readout:
        return Readout(kind="span", labels=("start", "end"))

    def encode(self, example: Example) -> list[EncodedSequence]:
        """Encode the question with each window of the context.

        A sequence's `metadata` is a pair: the position of its first context token, and the character offsets of its
        context tokens.
        """
        template, seq_len = self.context.template, self.context.seq_len
        token_budget = template.get_token_budget(seq_len, 2)
        full_question_ids, remaining_count = self.tokenize_prefix(example["question"])
        question_ids = full_question_ids[: token_budget // 2]
        context_ids, offsets = self._encode_context(example["context"])
        context_start = len(template.prefix) + len(question_ids) + len(template.separator)
        answer_span = self._find_answer_tokens(example, offsets)
        sequences, has_answer_window = [], False
        for window in split_into_windows(len(context_ids), token_budget - len(question_ids), self.config.overlap):
            sequence = template.build_sequence(seq_len, question_ids, context_ids[window.start : window.stop])
            sequence.metadata = context_start, offsets[window.start : window.stop]
            sequence.per_sequence = {"ends": [NULL_POSITION, NULL_POSITION], "scored": True}
            if all(index in window for index in answer_span):
                sequence.per_sequence["ends"] = [context_start + index - window.start for index in answer_span]
                has_answer_window = True
            sequences.append(sequence)
        sequences[0].truncated_token_count = len(full_question_ids) - len(question_ids) + remaining_count
        if example.get("answers") and not has_answer_window:
            self.warning_counts["answer(s) fit in no window, so they cannot be predicted"] += 1
        return sequences

    def get_skip_reason(self, example: Example, sequences: Sequence[EncodedSequence]) -> str | None:
        if not example["context"].strip():
            return "have an empty context"
        if example["answers"] and not _get_answer_lengths(sequences):  # Training would treat it as unanswerable.
            return f"have an answer in no window of seq_len={self.context.seq_len}, head.overlap={self.config.overlap}"
        return None

    def validate_training_data(self, examples: Sequence[Example], sequences: Sequence[EncodedSequence]) -> None:
        if not _get_answer_lengths(sequences):
            raise UserError(f"None of the {len(examples):,} training questions has an answer. Check columns.answers.")

    def resolve_lengths(self, sequences: Sequence[EncodedSequence]) -> QaConfig:
        if self.context.format_version == 1 or "longest_answer" in self.config.model_fields_set:
            return self.config
        length = int(np.quantile(_get_answer_lengths(sequences), ANSWER_LENGTH_QUANTILE, method="higher"))
        return self.config.model_copy(update={"longest_answer": max(self.config.longest_answer, length)})

    def format_targets(self, example: Example, sequence: EncodedSequence) -> str:
        start, end = sequence.per_sequence["ends"]
        return format_tokens(sequence.ids[start : end + 1], self.tokenizer)

    def compute_loss_sum(self, model: Any, outputs: jax.Array, batch: DeviceBatch) -> jax.Array:
        mask = build_segment_mask(batch["segments"], batch["scored"].shape[1])[..., None]  # [rows, slots, length, 1]
        log_probs = jax.nn.log_softmax(jnp.where(mask, outputs[:, None], -1e9), axis=2)
        is_target = mask & (batch["positions"][:, None, :, None] == batch["ends"][:, :, None])
        return -log_probs.sum(where=is_target) / 2

    def predict(self, example: Example, outputs: Outputs) -> Prediction:
        null_logits = min((logits for _, logits in outputs), key=lambda logits: logits[NULL_POSITION].sum())
        best_logit = null_logits[NULL_POSITION].sum() if self.config.unanswerable else -np.inf
        score = _compute_span_probability(null_logits, NULL_POSITION, NULL_POSITION)
        prediction: Prediction = {"answer": "", "start": None, "end": None, "score": score}
        for sequence, logits in outputs:
            context_start, offsets = sequence.metadata
            start_logits, end_logits = logits[context_start : context_start + len(offsets)].T
            max_length = min(self.config.longest_answer, len(offsets))
            end_logits = np.pad(end_logits, (0, max_length), constant_values=-np.inf)
            span_logits = start_logits[:, None] + sliding_window_view(end_logits, max_length)[:-1]  # [start, length]
            if span_logits.max(initial=-np.inf) > best_logit:
                best_logit = span_logits.max()
                first_token, distance = divmod(int(span_logits.argmax()), max_length)
                last_token = first_token + distance
                start, end = int(offsets[first_token, 0]), int(offsets[last_token, 1])
                score = _compute_span_probability(logits, context_start + first_token, context_start + last_token)
                prediction = {"answer": example["context"][start:end], "start": start, "end": end, "score": score}
        return prediction

    def score(self, examples: Sequence[Example], outputs: Sequence[Outputs]) -> Scores:
        predictions = [prediction["answer"] for prediction in map(self.predict, examples, outputs)]
        references = [example["answers"] for example in examples]
        exact_match, f1 = np.mean(list(map(score_answer, predictions, references)), axis=0)
        return {"exact_match": float(exact_match), "f1": float(f1)}

    def _find_answer_tokens(self, example: Example, offsets: np.ndarray) -> tuple[int, int]:
        """Return the indices of the first answer's first and last context tokens, or (-1, -1) if there are none."""
        if not example.get("answers"):
            return -1, -1
        answer = example["answers"][0]
        if answer.start is None:
            answer = answer._replace(start=example.get("answer_start"))
        try:
            start, end, warning = locate_answer(answer, example["context"])
        except ValueError as error:
            raise example.error(f"{error}. Correct it.") from error
        if warning:
            self.warning_counts[warning] += 1
        token_indices = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
        return (int(token_indices[0]), int(token_indices[-1])) if len(token_indices) else (-1, -1)


def _get_answer_lengths(sequences: Sequence[EncodedSequence]) -> list[int]:
    """Return the answer's number of tokens in each window that contains it."""
    spans = (sequence.per_sequence["ends"] for sequence in sequences)
    return [end - start + 1 for start, end in spans if start != NULL_POSITION]


def _compute_span_probability(logits: np.ndarray, start_position: int, end_position: int) -> float:
    probabilities = softmax(logits, axis=0)
    return float(probabilities[start_position, 0] * probabilities[end_position, 1])
