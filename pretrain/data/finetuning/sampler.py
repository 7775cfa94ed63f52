"""Selects and packs the examples of each fine-tuning step, as a pure function of the seed and the step number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pretrain.data.finetuning.packing import EncodedSequence, PackedRows, collate_rows, flatten_examples, pack_sequences
from pretrain.utils.batch import Batch
from pretrain.utils.integers import ceil_div, round_up_to_multiple
from pretrain.utils.prng import derive_key, generate_bits

SHAPE_SAMPLE_STEPS = 64
SHAPE_QUANTILE = 0.97  # this fraction of the steps fits the default shape; larger shapes are compiled on demand
ATTENTION_CROSSOVER_LENGTH = 768  # the approximate row length at which attention takes half of the step time


class PackedBatch(NamedTuple):
    """The assignment of sequences to rows. The fields are the arguments of `packing.collate_rows`."""

    sequences: list[EncodedSequence]
    example_indices: list[int]
    rows: PackedRows
    length: int

    def collate_rows(self, row_indices: np.ndarray) -> Batch:
        """Return the arrays of the rows at `row_indices`. An index past the last row gives an empty row."""
        rows = [self.rows[index] if index < len(self.rows) else [] for index in row_indices]
        return collate_rows(self.sequences, self.example_indices, rows, self.length)


@dataclass(eq=False)
class PackedBatchSampler:
    """Samples each example once per epoch, in steps of `batch_size` examples and a final step with the remainder.

    Sampling is stratified by length: a step has one example from each of `batch_size` length ranges. All steps then
    have nearly the same number of tokens, and most fit the default shape [row_count, row_length].

    Attributes:
        examples: The sequences of each example.
        batch_size: The number of examples per step.
        seed: The seed of the shuffles and of the augmentation.
        length_multiple: Row lengths are rounded up to a multiple of this.
        augment_sequence: Maps a sequence and a PRNG key to the variant that is used in one step.
    """

    examples: Sequence[Sequence[EncodedSequence]]
    batch_size: int
    seed: int
    length_multiple: int
    augment_sequence: Callable[[EncodedSequence, int], EncodedSequence] = lambda sequence, key: sequence

    def __post_init__(self) -> None:
        self.steps_per_epoch = ceil_div(len(self.examples), self.batch_size)
        self.source_length_ratio = self.examples[0][0].source_length_ratio
        self._example_lengths = np.array([sum(item.packed_length for item in example) for example in self.examples])
        self._get_epoch_order = lru_cache(2)(self._shuffle_epoch)
        self.max_length = self._pad_length(max(item.packed_length for example in self.examples for item in example))
        self.row_count, self.row_length = self._select_default_shape()

    def get_example_indices(self, step: int) -> np.ndarray:
        """Return the indices of the examples of `step`. The first step is 1."""
        epoch, step_in_epoch = divmod(step - 1, self.steps_per_epoch)
        return self._get_epoch_order(epoch)[step_in_epoch * self.batch_size :][: self.batch_size]

    def get_packed_batch(self, step: int) -> PackedBatch:
        """Pack the sequences of `step` into the default shape or, if they do not fit, into one of a few larger ones."""
        sequences, example_indices = self._sample_sequences(step)
        lengths = [sequence.packed_length for sequence in sequences]
        length = self.row_length
        if max(lengths) > length:
            length = max(self.max_length, self._pad_length(max(lengths)))
        rows = pack_sequences(lengths, length)
        row_count = ceil_div(self.row_count * self.row_length, length)
        while row_count < len(rows):
            row_count += ceil_div(row_count, 2)
        return PackedBatch(sequences, example_indices, rows + [[]] * (row_count - len(rows)), length)

    def _sample_sequences(self, step: int) -> tuple[list[EncodedSequence], list[int]]:
        sequences, example_indices = flatten_examples([self.examples[i] for i in self.get_example_indices(step)])
        keys = generate_bits(derive_key(self.seed, "forms", step), np.arange(len(sequences))).tolist()
        return list(map(self.augment_sequence, sequences, keys)), example_indices

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        """Return the example indices of an epoch, in the order in which its steps use them."""
        full_step_count = len(self.examples) // self.batch_size
        order = np.argsort(generate_bits(derive_key(self.seed, "order", epoch), np.arange(len(self.examples))))
        indices, remainder = np.split(order, [full_step_count * self.batch_size])
        sorted_indices = indices[np.argsort(self._example_lengths[indices], kind="stable")]
        strata = sorted_indices.reshape(self.batch_size, full_step_count)
        permutations = np.argsort(generate_bits(derive_key(self.seed, "deal", epoch), strata), axis=1)
        return np.concatenate([np.take_along_axis(strata, permutations, axis=1).T.ravel(), remainder])

    def _select_default_shape(self) -> tuple[int, int]:
        """Return the (row count, row length) with the lowest estimated cost that fits most of the first steps."""
        steps = range(1, SHAPE_SAMPLE_STEPS + 1)
        lengths_by_step = [[sequence.packed_length for sequence in self._sample_sequences(step)[0]] for step in steps]
        min_length = self._pad_length(_compute_shape_quantile(list(map(max, lengths_by_step))))
        shapes = []
        for length in {self._pad_length(min_length + min_length * eighths // 8) for eighths in range(9)}:
            row_counts = [len(pack_sequences(lengths, length)) for lengths in lengths_by_step if max(lengths) <= length]
            shapes.append((_compute_shape_quantile(row_counts), length))
        return min(sorted(shapes), key=lambda shape: shape[0] * shape[1] * (ATTENTION_CROSSOVER_LENGTH + shape[1]))

    def _pad_length(self, length: int) -> int:
        return round_up_to_multiple(length, self.length_multiple)


def _compute_shape_quantile(values: Sequence[int]) -> int:
    return int(np.quantile(values, SHAPE_QUANTILE, method="higher"))
