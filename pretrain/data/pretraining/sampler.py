"""Stateless sampling of fixed-length windows from the shards of token stores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pretrain.data.pretraining.order import OrderSpec, WindowOrder
from pretrain.data.token_store.shards import DENSITY_SPAN, PAD_MARKER, Shard, get_token_dtype
from pretrain.utils.hashing import compute_fingerprint
from pretrain.utils.integers import ceil_div

FINGERPRINT_TOKENS = 1024


class Window(NamedTuple):
    """A window's index into `WindowSampler.shards`, and the offset of its first token in that shard."""

    shard_index: int
    start: int


def create_order_spec(
    sources: Sequence[Sequence[Shard]], stride: int, seed: int, weights: Sequence[float] | None
) -> OrderSpec:
    """Describe the order of a run. The arguments are those of `WindowSampler`."""
    token_counts = [[shard.token_count for shard in source] for source in sources]
    return OrderSpec(list(map(_compute_source_fingerprint, sources)), token_counts, stride, seed, weights)


def _compute_source_fingerprint(shards: Sequence[Shard]) -> str:
    # A store's own fingerprints also change with its format version, and with special tokens that an objective adds.
    counts = [(shard.token_count, shard.sentence_count, shard.segment_count) for shard in shards]
    ids = [shard.decode_tokens(shard.read_tokens(0, FINGERPRINT_TOKENS)).tolist() for shard in shards[:1]]
    return compute_fingerprint(counts, ids)


class WindowSampler:
    """Splits shards into windows, and maps each global row index to a window. Memory is O(number of shards).

    Args:
        sources: The shards of each source.
        stride: The distance in tokens between the starts of consecutive windows.
        seed: The seed of the shuffles.
        weights: The sampling weight of each source; see `Mixture`. If None, an epoch is one shuffle of all windows.
        history: What earlier runs trained on, which is sampled last; see `WindowOrder`.
    """

    def __init__(
        self,
        sources: Sequence[Sequence[Shard]],
        stride: int,
        seed: int,
        weights: Sequence[float] | None = None,
        history: Sequence[OrderSpec] = (),
    ) -> None:
        self.sources, self.stride = sources, stride
        self.shards = [shard for source in sources for shard in source]
        fingerprints = list(map(_compute_source_fingerprint, sources)) if history else []
        token_counts = [[shard.token_count for shard in source] for source in sources]
        self._order = WindowOrder(OrderSpec(fingerprints, token_counts, stride, seed, weights), history)

    def __len__(self) -> int:
        return len(self._order)

    @property
    def max_segments_per_row(self) -> int:
        """An upper bound on the number of segments that one window overlaps."""
        max_density = max(shard.max_segment_density for shard in self.shards)
        return min(max_density * ceil_div(self.stride, DENSITY_SPAN) + 1, self.stride)

    def locate_windows(self, rows: np.ndarray) -> list[Window]:
        """Return the window of each global row index. Indices from `len(self)` continue into later epochs."""
        shard_indices, starts = self._order.locate_rows(rows)
        return list(map(Window, shard_indices.tolist(), starts.tolist()))

    def read_windows(self, windows: Sequence[Window], length: int) -> np.ndarray:
        """Return int32 [len(windows), length] token ids and markers, with PAD_MARKER past the end of a shard."""
        stored_tokens = np.zeros((len(windows), length), get_token_dtype(self.shards[0].vocab_size))
        lengths = np.zeros(len(windows), int)
        for row, (shard_index, start) in enumerate(windows):
            values = self.shards[shard_index].read_tokens(start, length)
            stored_tokens[row, : len(values)], lengths[row] = values, len(values)
        ids = self.shards[0].decode_tokens(stored_tokens)
        for row in np.flatnonzero(lengths < length).tolist():
            ids[row, lengths[row] :] = PAD_MARKER
        return ids
