"""Sequence packing: several short sequences share a row, so that little compute is spent on padding."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pretrain.utils.batch import Batch
from pretrain.utils.integers import ceil_div

MAX_SEQUENCES_PER_ROW = 64

PackedRows = list[list[int]]
"""The indices of the sequences in each row."""


@dataclass(slots=True)
class EncodedSequence:
    """One tokenized model input. An example has one or more, such as a long text's windows or a pair's two texts."""

    ids: list[int]
    """Token ids. For an image, this field or `source` holds an `ImagePatches` instead."""
    second_segment_start: int | None = None
    """The offset at which token type 1 starts, or None if all tokens have type 0."""
    truncated_token_count: int = 0
    """The number of the example's tokens that truncation removed."""
    per_token: dict[str, Any] = field(default_factory=dict)
    """Arrays with the length of `ids`. In a batch they have shape [rows, length, ...], and are 0 on padding."""
    per_sequence: dict[str, Any] = field(default_factory=dict)
    """Values of the whole sequence. In a batch they have shape [rows, slots, ...], and are 0 in unused slots."""
    metadata: Any = None
    """Any data that the head needs to interpret the model's output. It is not part of the batch."""
    source: list[int] = field(default_factory=list)
    """The encoder input of an encoder-decoder model."""
    source_length_ratio: int = 1
    """The row length of `source` divided by the row length of `ids`. It must be equal for all sequences."""

    @property
    def packed_length(self) -> int:
        """The number of positions that the sequence occupies in a row."""
        return max(len(self.ids), ceil_div(len(self.source), self.source_length_ratio))


def count_slots(length: int) -> int:
    """Return the maximum number of sequences in a row of `length` positions."""
    return min(max(length // 4, 1), MAX_SEQUENCES_PER_ROW)


def pack_sequences(lengths: Sequence[int], row_length: int) -> PackedRows:
    """Assign sequences to rows by best-fit decreasing: longest first, each to the fullest row in which it fits."""
    rows: PackedRows = []
    open_rows: list[tuple[int, int]] = []  # sorted (free length, row index)
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        best_fit = bisect.bisect_left(open_rows, (lengths[index], 0))
        free_length, row = open_rows.pop(best_fit) if best_fit < len(open_rows) else (row_length, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        if len(rows[row]) < count_slots(row_length):
            bisect.insort(open_rows, (free_length - lengths[index], row))
    return rows


def collate_rows(
    sequences: Sequence[EncodedSequence], example_indices: Sequence[int], rows: PackedRows, length: int
) -> Batch:
    """Copy packed sequences into the arrays of a batch.

    Args:
        sequences: Sequences that all have the same `per_token` and `per_sequence` keys.
        example_indices: The index of each sequence's example.
        rows: The indices into `sequences` for each row. A row may be empty.
        length: The row length.

    Returns:
        [rows, length] "tokens", "positions", "segments" and "types"; [rows, slots] "example" (the example index, or -1
        in an unused slot); [rows] "dropped" (truncated tokens); and the `per_token` and `per_sequence` arrays. If the
        sequences have sources, also "source_tokens", "source_positions" and "source_segments".
    """

    def allocate_array(size: int, prototype: Any = 0, skipped_axes: int = 0) -> np.ndarray:
        prototype = np.asarray(prototype)
        dtype = {"f": np.float32, "b": bool}.get(prototype.dtype.kind, np.int32)
        return np.zeros((len(rows), size, *prototype.shape[skipped_axes:]), dtype)

    first = sequences[0]
    batch = _collate_tokens([[sequences[index].ids for index in row] for row in rows], first.ids, length)
    batch |= {name: allocate_array(length, values, skipped_axes=1) for name, values in first.per_token.items()}
    batch |= {name: allocate_array(count_slots(length), value) for name, value in first.per_sequence.items()}
    batch |= {"types": allocate_array(length), "example": allocate_array(count_slots(length)) - 1}
    batch["dropped"] = np.zeros(len(rows), np.int32)
    if first.source:
        source_rows = [[sequences[index].source for index in row] for row in rows]
        source_batch = _collate_tokens(source_rows, first.source, length * first.source_length_ratio)
        batch |= {f"source_{name}": array for name, array in source_batch.items()}
    for row, indices in enumerate(rows):
        start = 0
        for slot, index in enumerate(indices):
            sequence = sequences[index]
            stop = start + len(sequence.ids)
            for name, values in sequence.per_token.items():
                batch[name][row, start:stop] = values
            for name, value in ({"example": example_indices[index]} | sequence.per_sequence).items():
                batch[name][row, slot] = value
            if sequence.second_segment_start is not None:
                batch["types"][row, start + sequence.second_segment_start : stop] = 1
            batch["dropped"][row] += sequence.truncated_token_count
            start = stop
    return batch


def _collate_tokens(rows: list[list[list[int]]], prototype: Sequence[int], length: int) -> Batch:
    """Return "tokens", "positions" and "segments". For images, "tokens" is uint8 [rows, length, pixels]."""
    array = np.asarray(prototype)
    tokens = np.zeros((len(rows), length, *array.shape[1:]), np.int32 if array.ndim == 1 else array.dtype)
    positions, segments = np.zeros((2, len(rows), length), np.int32)
    for row, row_ids in enumerate(rows):
        start = 0
        for segment, ids in enumerate(row_ids, 1):
            stop = start + len(ids)
            tokens[row, start:stop] = ids
            positions[row, start:stop] = np.arange(len(ids))
            segments[row, start:stop] = segment
            start = stop
    return {"tokens": tokens, "positions": positions, "segments": segments}


def flatten_examples(examples: Sequence[Sequence[EncodedSequence]]) -> tuple[list[EncodedSequence], list[int]]:
    """Return the sequences of all examples in one list, and the index of each sequence's example."""
    example_indices = [index for index, example in enumerate(examples) for _ in example]
    return [sequence for example in examples for sequence in example], example_indices
