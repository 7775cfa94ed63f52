"""An order of items by how often earlier runs trained on them, computed without materializing it."""

import bisect
import threading
from collections.abc import Callable
from functools import cached_property, lru_cache

import numpy as np

CHUNK_SIZE = 2**14
LEVELS_PER_EPOCH = 8  # partly seen items are grouped by eighths


class LeastSeenOrder:
    """Sorts `range(size)` stably by exposure, so that unseen items come first.

    The order is a scan that makes one pass over the items for each level of exposure, and takes that level's items.
    Item `i` has the scan position `pass_index * size + i`. Only a count for each scanned chunk is kept in memory.

    Args:
        size: The number of items.
        get_exposure: Returns the mean number of times that the tokens of each given item were trained on.
    """

    def __init__(self, size: int, get_exposure: Callable[[np.ndarray], np.ndarray]) -> None:
        self._size, self._get_exposure = size, get_exposure
        self._chunk_offsets = [0]  # the number of items that the scan takes before each chunk
        self._get_chunk_positions = lru_cache(4)(self._scan_chunk)
        self._lock = threading.Lock()

    def compute_positions(self, items: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """Return the scan positions of `items`, which have the given `exposure`."""
        return np.searchsorted(self._pass_levels, np.ceil(exposure * LEVELS_PER_EPOCH)) * self._size + items

    def find_positions(self, indices: np.ndarray) -> np.ndarray:
        """Return the scan position of the item at each of `indices` in the order. Modulo `size`, it is the item."""
        positions = np.zeros(len(indices), np.int64)
        with self._lock:
            offsets, last_index = self._chunk_offsets, indices.max(initial=-1)
            while offsets[-1] <= last_index:
                offsets.append(offsets[-1] + len(self._get_chunk_positions(len(offsets) - 1)))
            for row, index in enumerate(indices.tolist()):
                chunk_index = bisect.bisect(offsets, index) - 1
                positions[row] = self._get_chunk_positions(chunk_index)[index - offsets[chunk_index]]
        return positions

    @cached_property
    def _pass_levels(self) -> np.ndarray:
        # The items are shuffled, so the first chunk is a random sample. A level that is too rare to occur in it joins
        # the next pass, which avoids a full scan for a few items.
        return np.unique(np.ceil(self._get_exposure(np.arange(min(self._size, CHUNK_SIZE))) * LEVELS_PER_EPOCH))

    def _scan_chunk(self, chunk_index: int) -> np.ndarray:
        start = chunk_index * CHUNK_SIZE
        positions = np.arange(start, min(start + CHUNK_SIZE, (len(self._pass_levels) + 1) * self._size))
        items = positions % self._size
        return positions[self.compute_positions(items, self._get_exposure(items)) == positions]
