"""Named entity recognition. Each word is tagged at its first token. Raw text is split at spaces and punctuation."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from pydantic import NonNegativeInt
from tokenizers import Regex, pre_tokenizers

from pretrain.data.finetuning.examples import Dataset, Example
from pretrain.data.finetuning.fields import Field, parse_tags, parse_text, parse_words
from pretrain.data.finetuning.labels import BaseRate, LabelConfig, clip_base_rate
from pretrain.data.finetuning.packing import EncodedSequence
from pretrain.data.tokenization.template import split_into_windows
from pretrain.errors import UserError
from pretrain.kernels import crf
from pretrain.models.task_model import Readout
from pretrain.sharding.global_batch import DeviceBatch
from pretrain.tasks.heads.base import Head, Outputs, Prediction, Scores
from pretrain.tasks.heads.registry import register_head
from pretrain.tasks.metrics.classification import count_confusions
from pretrain.tasks.metrics.entities import OUTSIDE, build_tag_set, compute_entity_scores, extract_entities

_WORD_SPLITTER = pre_tokenizers.Sequence(
    [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(r"\p{Han}"), "isolated")]
)


class NerConfig(LabelConfig):
    crf: bool = False
    """Score whole tag sequences with a conditional random field (CRF). No `transformers` class supports this."""
    overlap: NonNegativeInt = 128
    """Number of tokens shared by consecutive windows of a long text (`stride` in `transformers`), up to half a
    window."""
    base_rate: BaseRate | None = None
    """Prior probability that a word is in an entity, which sets the initial output bias. Default: the fraction of such
    words in the training data."""


@register_head("ner")
class Ner(Head):
    """Named entity recognition from BIO or BIOES tags. Predictions have character offsets."""

    fields = {
        "tokens": Field(parse_words, ("words",), optional=True),
        "text": Field(parse_text, optional=True),
        "tags": Field(parse_tags, ("ner_tags", "labels", "label"), is_target=True),
    }
    Config = NerConfig
    default_format = "conll"
    goal = "f1"

    @classmethod
    def resolve_config(cls, config: NerConfig, dataset: Dataset) -> NerConfig:
        tags = {tag for example in dataset.examples for tag in example["tags"]}
        if not (config.labels or dataset.class_names) and (tags == {OUTSIDE} or all(map(str.isdecimal, tags))):
            raise UserError("The tags name no entity. Check columns.tags, or name integer tags in head.labels.")
        resolved = config.resolve_labels(dataset.class_names, build_tag_set(tags))
        labels = resolved.labels or ()
        outside_tags = (OUTSIDE, str(labels.index(OUTSIDE))) if OUTSIDE in labels else ()
        entity_fraction = np.mean([tag not in outside_tags for example in dataset.examples for tag in example["tags"]])
        return resolved.model_copy(update={"base_rate": config.base_rate or clip_base_rate(float(entity_fraction))})

    def get_labels(self, example: Example) -> Iterable[str]:
        return [entity.type for entity in extract_entities(self._get_target_tags(example))]

    def is_goal_informative(self, examples: Sequence[Example]) -> bool:
        return self.goal not in ("f1", "precision", "recall") or any(map(self.get_labels, examples))

    def readout(self) -> Readout:
        # Without the prior as a bias, the first steps would distort the backbone toward O, sometimes irrecoverably.
        names, base_rate = self.labels.names, self.config.base_rate
        shift = tuple(math.log(1 - base_rate if name == OUTSIDE else base_rate / len(names)) for name in names)
        return Readout(kind="token", labels=names, crf=self.config.crf, shift=shift)

    def encode(self, example: Example) -> list[EncodedSequence]:
        """Encode a text as overlapping windows.

        A sequence's `metadata` is a pair: a map from the text's token indices to the positions that the sequence
        tags, and the index of each word's first token in the text (-1 if it has none).
        """
        text, word_spans = _split_words(example)
        ids, offsets = self.tokenizer.encode_with_offsets(text)
        first_tokens = _find_first_tokens(offsets, word_spans)
        tag_ids = np.zeros(len(ids), np.int32)
        if "tags" in example:
            has_token = first_tokens >= 0
            self.warning_counts["word(s) have no token, are not trained and count as O"] += int((~has_token).sum())
            word_tag_ids = np.array([self.labels.get_id(tag, example) for tag in example["tags"]], np.int32)
            tag_ids[first_tokens[has_token]] = word_tag_ids[has_token]

        template = self.context.template
        windows = split_into_windows(len(ids), template.get_token_budget(self.context.seq_len, 1), self.config.overlap)
        # A token that is in two windows is tagged in the one that gives it more context.
        boundaries = [0, *((left.stop + right.start) // 2 for left, right in itertools.pairwise(windows)), len(ids)]
        word_starts = np.setdiff1d(first_tokens, [-1])
        sequences = []
        for window, tagged_range in zip(windows, itertools.pairwise(boundaries), strict=True):
            sequence = template.build_sequence(self.context.seq_len, ids[window.start : window.stop])
            token_indices = word_starts[slice(*word_starts.searchsorted(tagged_range))]
            positions = token_indices - window.start + len(template.prefix)
            crf_flags, targets = np.zeros((2, len(sequence.ids)), np.int32)
            crf_flags[positions], targets[positions] = crf.IN_SEQUENCE, tag_ids[token_indices]
            crf_flags[positions[:1]] += crf.SEQUENCE_START
            crf_flags[positions[-1:]] += crf.SEQUENCE_END
            sequence.per_token = {"links": crf_flags, "targets": targets, "scored": crf_flags > 0}
            sequence.metadata = dict(zip(token_indices.tolist(), positions.tolist(), strict=True)), first_tokens
            sequences.append(sequence)
        return sequences

    def compute_loss_sum(self, model: Any, outputs: jax.Array, batch: DeviceBatch) -> jax.Array:
        if self.config.crf:
            transitions = model.get_transition_scores()
            return crf.compute_negative_log_likelihood(outputs, transitions, batch["links"], batch["targets"])
        return optax.softmax_cross_entropy_with_integer_labels(outputs, batch["targets"]).sum(where=batch["scored"])

    def postprocess_outputs(self, model: Any, outputs: jax.Array, batch: DeviceBatch) -> jax.Array:
        if self.config.crf:
            return crf.decode_viterbi(outputs, model.get_transition_scores(), batch["links"])
        return jax.nn.softmax(outputs)

    def predict(self, example: Example, outputs: Outputs) -> Prediction:
        text, word_spans = _split_words(example)
        tags, probabilities = self._decode_tags(outputs)
        entities = []
        for entity in extract_entities(tags):
            start, end = word_spans[entity.start][0], word_spans[entity.stop - 1][1]
            score = float(np.mean(probabilities[entity.start : entity.stop]))
            entities.append({"type": entity.type, "text": text[start:end], "start": start, "end": end, "score": score})
        return {"entities": entities} | ({"tags": tags} if "tokens" in example else {})

    def score(self, examples: Sequence[Example], outputs: Sequence[Outputs]) -> Scores:
        targets = [self._get_target_tags(example) for example in examples]
        predictions = [self._decode_tags(example_outputs)[0] for example_outputs in outputs]
        # A word with no token is predicted as O, which may not be among the model's labels.
        ids = self.labels.ids
        pairs = zip(itertools.chain.from_iterable(targets), itertools.chain.from_iterable(predictions), strict=True)
        id_pairs = [(ids[target], ids[prediction]) for target, prediction in pairs if prediction in ids]
        target_ids, predicted_ids = [pair[0] for pair in id_pairs], [pair[1] for pair in id_pairs]
        return compute_entity_scores(targets, predictions) | count_confusions(target_ids, predicted_ids)

    def _get_target_tags(self, example: Example) -> list[str]:
        return [self.labels.names[self.labels.get_id(tag, example)] for tag in example["tags"]]

    def _decode_tags(self, outputs: Outputs) -> tuple[list[str], list[float]]:
        """Return each word's predicted tag and its probability."""
        token_scores: dict[int, np.ndarray] = {}
        for sequence, sequence_scores in outputs:
            token_positions, first_tokens = sequence.metadata
            token_scores |= {index: sequence_scores[position] for index, position in token_positions.items()}
        word_scores = [token_scores.get(token_index) for token_index in first_tokens.tolist()]
        tags = [OUTSIDE if scores is None else self.labels.names[scores.argmax()] for scores in word_scores]
        return tags, [1.0 if scores is None else scores.max() for scores in word_scores]


def _split_words(example: Example) -> tuple[str, list[tuple[int, int]]]:
    """Return the example's text and the character span of each word."""
    if "tokens" not in example and "text" not in example:
        raise example.error("there is no column of words. Set columns.tokens, or columns.text for raw text.")
    if "tokens" not in example and "tags" not in example:
        return example["text"], [span for _, span in _WORD_SPLITTER.pre_tokenize_str(example["text"])]
    words = example["tokens"] if "tokens" in example else example["text"].split()
    if "tags" in example and len(words) != len(example["tags"]):
        raise example.error(f"there are {len(words)} word(s) and {len(example['tags'])} tag(s).")
    stops = itertools.accumulate(len(word) + 1 for word in words)
    return " ".join(words), [(stop - 1 - len(word), stop - 1) for word, stop in zip(words, stops, strict=True)]


def _find_first_tokens(offsets: np.ndarray, spans: list[tuple[int, int]]) -> np.ndarray:
    """Return the index of the first token that overlaps each character span, or -1 if none does."""
    starts, stops = np.array(spans, int).reshape(-1, 2).T
    indices = np.searchsorted(offsets[:, 1], starts, side="right")
    return np.where((np.append(offsets[:, 0], np.inf)[indices] < stops) & (starts < stops), indices, -1)
