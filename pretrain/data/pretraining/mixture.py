"""A stateless, shuffled and weighted interleaving of data sources."""

from collections.abc import Sequence

import numpy as np

from pretrain.utils.prng import derive_key, generate_bits, permute_indices

_FRACTION_BITS = 24  # fixed-point precision of the weights, which leaves 39 bits of an int64 for the row index


class Mixture:
    """Maps a global row index to an item of one source, in constant time and memory.

    Each source supplies evenly spaced rows in proportion to its weight, so every batch has approximately the requested
    proportions. Each source has independent epochs, and is reshuffled for each of them.

    Args:
        source_sizes: The number of items in each source.
        weights: The positive relative weight of each source.
        seed: The seed of the shuffles.
    """

    def __init__(self, source_sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self._source_sizes = source_sizes
        self._keys = [derive_key(seed, "shuffle", index) for index in range(len(source_sizes))]
        # Each source's share of the rows that no earlier source supplies.
        self._fractions = [
            max(round(weight / sum(weights[index:]) * 2**_FRACTION_BITS), 1) for index, weight in enumerate(weights)
        ]

    def assign_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the source index of each of `rows`, and its draw: the number of earlier rows from that source."""
        source_indices, draws = np.zeros((2, len(rows)), np.int64)
        unassigned = np.arange(len(rows))
        ranks = rows.astype(np.int64)  # the index of each row among the rows that no earlier source supplies
        # As in Bresenham's algorithm, a source supplies a row whenever floor(rank * fraction) increases.
        for source_index, fraction in enumerate(self._fractions):
            supplied_counts = ranks * fraction >> _FRACTION_BITS
            is_supplied = (ranks + 1) * fraction >> _FRACTION_BITS > supplied_counts
            source_indices[unassigned[is_supplied]] = source_index
            draws[unassigned[is_supplied]] = supplied_counts[is_supplied]
            unassigned, ranks = unassigned[~is_supplied], (ranks - supplied_counts)[~is_supplied]
        return source_indices, draws

    def count_draws(self, row_count: int) -> list[int]:
        """Return how many of the first `row_count` rows each source supplies."""
        counts: list[int] = []
        for fraction in self._fractions:
            counts.append((row_count - sum(counts)) * fraction >> _FRACTION_BITS)
        return counts

    def get_items(self, source_indices: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Return the index within its source of the item of each draw."""
        items = np.zeros(len(draws), np.int64)
        for source_index in np.unique(source_indices).tolist():
            mask, size = source_indices == source_index, self._source_sizes[source_index]
            epochs, ranks = np.divmod(draws[mask], size)
            items[mask] = permute_indices(ranks, size, generate_bits(self._keys[source_index], epochs))
        return items

    def get_ranks(self, source_index: int, epoch: int, items: np.ndarray) -> np.ndarray:
        """Return the index of each of a source's `items` in the shuffle of `epoch`."""
        keys = generate_bits(self._keys[source_index], np.full(len(items), epoch))
        return permute_indices(items, self._source_sizes[source_index], keys, inverse=True)
