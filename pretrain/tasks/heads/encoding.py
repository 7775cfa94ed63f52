"""Encoding of examples with a head, and the warnings, summary and preview of the result."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

from pretrain.data.finetuning.examples import Example
from pretrain.data.finetuning.packing import EncodedSequence, flatten_examples
from pretrain.data.finetuning.sampler import PackedBatchSampler
from pretrain.data.tokenization.unknown_tokens import check_unknown_tokens
from pretrain.errors import UserError
from pretrain.tasks.formatting import format_section, format_tokens
from pretrain.tasks.heads.base import Head, has_scored_target
from pretrain.utils.progress import ProgressCallback, ProgressUpdate

log = logging.getLogger(__name__)

MAX_LOGGED_LABELS = 30
MAX_UNUSABLE_FRACTION = 0.25  # More unusable examples than this indicate a wrong column or too small a seq_len.


@dataclass(frozen=True)
class EncodedDataset:
    """Examples, and the sequences that each one was encoded into."""

    examples: Sequence[Example]
    sequences: list[list[EncodedSequence]]

    def filter_examples(self, mask: Sequence[bool]) -> "EncodedDataset":
        """Return the dataset of the examples for which `mask` is true."""
        return EncodedDataset(list(compress(self.examples, mask)), list(compress(self.sequences, mask)))


def encode_examples(
    head: Head, examples: Sequence[Example], split_name: str, progress: ProgressCallback, inputs_only: bool = False
) -> EncodedDataset:
    """Encode examples, for prediction if `inputs_only`, and warn of corrections and truncation."""
    head.warning_counts.clear()
    sequences, truncations = [], []
    for index, example in enumerate(examples):
        sequences.append(head.encode_input(example) if inputs_only else head.encode(example))
        if truncated_token_count := sum(sequence.truncated_token_count for sequence in sequences[-1]):
            truncations.append((truncated_token_count, example))
        if index % 1000 == 0:
            progress(ProgressUpdate("Tokenizing", index, len(examples)))
    _check_vocabulary_coverage(head, sequences, split_name, strict=not inputs_only and head.context.format_version > 1)
    for warning, count in (+head.warning_counts).items():
        log.warning(f"{split_name}: {count:,} {warning}")
    if truncations:
        log.warning(
            f"{split_name}: {len(truncations):,} of {len(examples):,} examples are truncated to "
            f"seq_len={head.context.seq_len}, and lose {sum(count for count, _ in truncations):,} tokens. "
            f"The first is {truncations[0][1].location}."
        )
    return EncodedDataset(examples, sequences)


def _check_vocabulary_coverage(head: Head, examples: list[list[EncodedSequence]], name: str, strict: bool) -> None:
    """Check sources and targets separately, so that long sources do not hide unknown targets."""
    sequences = flatten_examples(examples)[0]
    has_sources = bool(sequences and len(sequences[0].source))
    if not head.context.model.image_size:
        inputs = (sequence.source if has_sources else sequence.ids for sequence in sequences)
        check_unknown_tokens(head.tokenizer, inputs, name, strict=strict)
    if has_sources:
        check_unknown_tokens(head.tokenizer, (sequence.ids for sequence in sequences), f"{name} targets", strict=strict)


def validate_loss_coverage(head: Head, dataset: EncodedDataset, split_name: str) -> None:
    """Raise UserError if the head's goal is the loss, and truncation excludes many examples from it."""
    if head.goal != "loss":
        return
    examples = list(compress(dataset.examples, (not has_scored_target(item) for item in dataset.sequences)))
    if not examples:
        return
    message = (
        f"{split_name}: the loss excludes {len(examples):,} of {len(dataset.examples):,} examples, which have no "
        f"target within seq_len={head.context.seq_len}. The first is {examples[0].location}."
    )
    if len(examples) > MAX_UNUSABLE_FRACTION * len(dataset.examples):
        raise UserError(f"{message} Raise seq_len, or remove them.")
    log.warning(message)


def log_dataset_summary(head: Head, dataset: EncodedDataset, split_name: str) -> None:
    """Log the numbers of examples and tokens, and the label distribution."""
    sequences = [sequence for example_sequences in dataset.sequences for sequence in example_sequences]
    lengths = [len(ids) for sequence in sequences for ids in (sequence.ids, sequence.source)]
    sequence_summary = f" as {len(sequences):,} sequences" if len(sequences) > len(dataset.examples) else ""
    log.info(
        f"{split_name}: {len(dataset.examples):,} examples{sequence_summary}, {sum(lengths):,} tokens, maximum length "
        f"{max(lengths):,}, {sum(sequence.truncated_token_count for sequence in sequences):,} tokens truncated"
    )
    if label_counts := Counter(label for example in dataset.examples for label in head.get_labels(example)):
        summary = ", ".join(f"{label} {count:,}" for label, count in label_counts.most_common(MAX_LOGGED_LABELS))
        if len(label_counts) > MAX_LOGGED_LABELS:
            summary += f" and {len(label_counts) - MAX_LOGGED_LABELS:,} more"
        log.info(f"{split_name} labels: {summary}")


def format_examples(head: Head, dataset: EncodedDataset, sampler: PackedBatchSampler, row_count: int) -> Iterator[str]:
    """Yield a section with the inputs and targets of each sequence in the first `row_count` rows of step 1."""
    batch = sampler.get_packed_batch(1)
    examples = [dataset.examples[index] for index in sampler.get_example_indices(1)]
    for row_number, row in enumerate(batch.rows[:row_count], 1):
        for index in row:
            sequence, example = batch.sequences[index], examples[batch.example_indices[index]]
            inputs = {"source": sequence.source, "input": sequence.ids}
            lines = {name: format_tokens(ids, head.tokenizer) for name, ids in inputs.items() if len(ids)}
            title = f"Row {row_number}, {example.location}: {len(sequence.ids)} of {batch.length} tokens"
            yield format_section(title, lines | {"targets": head.format_targets(example, sequence)})
