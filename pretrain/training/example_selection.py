"""Selects the examples of a fine-tuning run: none that teach nothing, and none in both training and validation."""

import logging
import operator
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from pretrain.data.finetuning.examples import Example
from pretrain.data.finetuning.packing import EncodedSequence, flatten_examples
from pretrain.data.readers.table import format_names
from pretrain.errors import UserError
from pretrain.tasks.heads.base import GenerativeHead, Head
from pretrain.tasks.heads.encoding import MAX_UNUSABLE_FRACTION, EncodedDataset, validate_loss_coverage
from pretrain.utils.hashing import compute_fingerprint

log = logging.getLogger(__name__)

MAX_OVERLAP_FRACTION = 0.5  # A split that loses more than this is no longer the one that the user gave.

_WHITESPACE_TABLE = str.maketrans("", "", string.whitespace)


def select_examples(
    head: Head, train: EncodedDataset, validation: EncodedDataset, is_holdout: bool
) -> tuple[EncodedDataset, EncodedDataset]:
    """Return the training and validation examples to use.

    Args:
        head: The head that encoded the examples.
        train: The candidates for training.
        validation: The candidates for validation.
        is_holdout: Whether `validation` was split from the training files, so that examples may return to training.

    Raises:
        UserError: If too many examples are unusable or in both splits, or if nothing can be learned from the rest.
    """
    train = _remove_unusable_examples(head, train)
    if is_holdout:
        train, validation = _move_untrained_labels(head, train, validation)
    _validate_truncated_inputs(head, train)
    if validation.examples:
        train, validation = _remove_overlap(head, train, validation, is_holdout)
        validate_loss_coverage(head, validation, "Validation")
    head.validate_training_data(train.examples, flatten_examples(train.sequences)[0])
    if labels := sorted(_collect_labels(head, validation) - _collect_labels(head, train)):
        log.warning(f"Validation: {len(labels):,} label(s) have no training example: {format_names(labels)}")
    return train, validation


def _remove_unusable_examples(head: Head, train: EncodedDataset) -> EncodedDataset:
    reasons = list(map(head.get_skip_reason, train.examples, train.sequences))
    counts = Counter(filter(None, reasons))
    messages = [
        f"{count:,} of {len(reasons):,} examples {reason}. "
        f"The first is {train.examples[reasons.index(reason)].location}"
        for reason, count in counts.most_common()
    ]
    if counts.total() > MAX_UNUSABLE_FRACTION * len(reasons):
        raise UserError(
            f"Training: {messages[0]}. At most {MAX_UNUSABLE_FRACTION:.0%} may be skipped. Raise seq_len if they are "
            "too long; otherwise check columns.*, or remove them."
        )
    for message in messages:
        log.warning(f"Training: {message}. They are skipped.")
    return train.filter_examples([not reason for reason in reasons])


def _collect_labels(head: Head, dataset: EncodedDataset) -> set[str]:
    return {label for example in dataset.examples for label in head.get_labels(example)}


def _move_untrained_labels(
    head: Head, train: EncodedDataset, validation: EncodedDataset
) -> tuple[EncodedDataset, EncodedDataset]:
    """Move validation examples to training until every label is trained on."""
    trained_labels, moved_keys = _collect_labels(head, train), set()
    keys = [compute_fingerprint(head.get_split_key(example)) for example in validation.examples]
    is_usable = [not reason for reason in map(head.get_skip_reason, validation.examples, validation.sequences)]
    for index, example in enumerate(validation.examples):
        if is_usable[index] and (labels := set(head.get_labels(example)) - trained_labels):
            trained_labels |= labels
            moved_keys.add(keys[index])
    moved = validation.filter_examples([key in moved_keys and is_usable[index] for index, key in enumerate(keys)])
    if moved.examples:
        log.info(f"Moved {len(moved.examples):,} validation example(s) to training, which lacked their labels")
    train = EncodedDataset([*train.examples, *moved.examples], train.sequences + moved.sequences)
    return train, validation.filter_examples([key not in moved_keys for key in keys])


def _validate_truncated_inputs(head: Head, train: EncodedDataset) -> None:
    """Raise UserError if truncation leaves only a prefix that many examples share, such as an instruction."""
    texts_by_input = defaultdict(set)
    for example, sequences in zip(train.examples, train.sequences, strict=True):
        if input_key := _get_truncated_input_key(head, sequences):
            texts_by_input[input_key].add(_get_text_key(head, example))
    count = sum(len(texts) for texts in texts_by_input.values() if len(texts) > 1)
    if count > MAX_UNUSABLE_FRACTION * len(train.examples):
        raise UserError(
            f"Training: {count:,} of {len(train.examples):,} examples equal another one once they are truncated to "
            f"seq_len={head.context.seq_len}. Raise seq_len, or remove the text that they start with."
        )


def _remove_overlap(
    head: Head, train: EncodedDataset, validation: EncodedDataset, is_holdout: bool
) -> tuple[EncodedDataset, EncodedDataset]:
    """Remove the shared inputs from training if it can spare them, since a published validation set must stay whole."""
    train_keys, validation_keys = _list_input_keys(head, train), _list_input_keys(head, validation)
    shared_keys = set().union(*train_keys) & set().union(*validation_keys)
    if isinstance(head, GenerativeHead) and head.context.model.model_type == "decoder":
        train_turns, validation_turns = (list(map(_hash_turns, split.sequences)) for split in (train, validation))
        # A conversation overlaps one that continues it. A shared opening, such as a greeting, is not enough.
        for turns, other_turns in ((train_turns, validation_turns), (validation_turns, train_turns)):
            shared_keys |= {hashes[-1] for hashes in turns if hashes} & set().union(*other_turns)
        train_keys = list(map(operator.add, train_keys, train_turns))
        validation_keys = list(map(operator.add, validation_keys, validation_turns))
    if not shared_keys:
        return train, validation
    train_mask = [shared_keys.isdisjoint(keys) for keys in train_keys]
    validation_mask = [shared_keys.isdisjoint(keys) for keys in validation_keys]
    message = (
        f"{validation_mask.count(False):,} of {len(validation_mask):,} validation examples have the same input as "
        f"{train_mask.count(False):,} of {len(train_mask):,} training examples. The first is "
        f"{validation.examples[validation_mask.index(False)].location}"
    )
    if train_mask.count(False) <= MAX_OVERLAP_FRACTION * len(train_mask):
        log.warning(f"{message}. They are removed from training.")
        return train.filter_examples(train_mask), validation
    if validation_mask.count(False) <= MAX_OVERLAP_FRACTION * len(validation_mask):
        log.warning(f"{message}. They are removed from validation.")
        return train, validation.filter_examples(validation_mask)
    if is_holdout:
        raise UserError(f"{message}. Give separate examples as --eval, or set data.holdout=0.")
    raise UserError(f"{message}. Give --eval examples that are not in --train, or omit --eval to split --train.")


def _list_input_keys(head: Head, dataset: EncodedDataset) -> list[tuple[Hashable, ...]]:
    """Return the keys of each example. Two examples have the same input if they share a key."""
    return [
        tuple(filter(None, (_get_text_key(head, example), _get_truncated_input_key(head, sequences))))
        for example, sequences in zip(dataset.examples, dataset.sequences, strict=True)
    ]


def _hash_turns(sequences: list[EncodedSequence]) -> tuple[int, ...]:
    """Return a hash of a decoder's tokens up to the end of each response. The hash of integers is deterministic."""
    return tuple(
        hash((*sequence.ids[: end + 1], int(sequence.per_token["targets"][end])))
        for sequence in sequences
        for end in np.flatnonzero(np.diff(np.asarray(sequence.per_token["scored"], int), append=0) < 0)
    )


def _get_text_key(head: Head, example: Example) -> str:
    return compute_fingerprint(_normalize_texts(head.get_overlap_key(example)))


def _get_truncated_input_key(head: Head, sequences: list[EncodedSequence]) -> str | None:
    """Return a hash of the token ids that remain of a truncated text, or None if it is not truncated."""
    if head.context.model.image_size or not any(sequence.truncated_token_count for sequence in sequences):
        return None
    return compute_fingerprint([list(map(int, sequence.source or sequence.ids)) for sequence in sequences])


def _normalize_texts(value: Any) -> Any:
    """Remove the differences of letter case, whitespace and Unicode form from the strings in `value`."""
    if isinstance(value, str):
        return unicodedata.normalize("NFKC", value).casefold().translate(_WHITESPACE_TABLE)
    if isinstance(value, dict):
        return {key: _normalize_texts(item) for key, item in value.items()}
    return list(map(_normalize_texts, value)) if isinstance(value, list | tuple) else value
