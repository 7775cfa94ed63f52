"""The order in which a run reads the windows of its sources, given what the runs that it continues have read."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pretrain.data.pretraining.least_seen import LeastSeenOrder
from pretrain.data.pretraining.mixture import Mixture
from pretrain.utils.integers import ceil_div
from pretrain.utils.prng import derive_key

EPOCH_SAMPLE_SIZE = 4096


class OrderSpec(NamedTuple):
    """All that determines which windows a run reads, apart from its history. The field names are keys in `run.json`."""

    fingerprints: Sequence[str]
    """The identity of each source across runs."""
    token_counts: Sequence[Sequence[int]]
    """The size of each shard of each source."""
    stride: int
    seed: int
    weights: Sequence[float] | None
    row_count: int = 0
    """The number of rows that were trained on. It matters only in a history."""


class WindowOrder:
    """Maps global row indices to windows. Every epoch is a permutation of the windows of one source of the mixture.

    With a history, the first epoch starts with the windows that the earlier runs trained on least. A window's
    exposure is the mean number of times that its tokens were trained on, so strides may differ between runs.

    Args:
        spec: The sources and the sampling parameters of the run.
        history: The runs that it continues, oldest first.
    """

    def __init__(self, spec: OrderSpec, history: Sequence[OrderSpec] = ()) -> None:
        self._spec = spec
        self._previous = WindowOrder(history[-1], history[:-1]) if history else None
        # The last token of a shard is a marker, and starts no window.
        self._shard_lengths = np.array([count - 1 for counts in spec.token_counts for count in counts], np.int64)
        self._first_shards = np.cumsum([0, *map(len, spec.token_counts)])
        # The offsets are global window indices.
        self._shard_offsets = np.cumsum([0, *(ceil_div(size, spec.stride) for size in self._shard_lengths.tolist())])
        self._source_offsets = self._shard_offsets[self._first_shards]
        # A pool is a source of the mixture. Without weights, all sources form a single pool.
        self._pool_offsets = self._source_offsets if spec.weights else self._source_offsets[[0, -1]]
        self._pool_sizes = np.diff(self._pool_offsets).tolist()
        seed = derive_key(spec.seed, "continuation", len(history)) if history else spec.seed
        self._mixture = Mixture(self._pool_sizes, spec.weights or [1], seed)
        seen_fingerprints = {fingerprint for earlier in history for fingerprint in earlier.fingerprints}
        pools = {self._get_pool(index) for index, name in enumerate(spec.fingerprints) if name in seen_fingerprints}
        self._first_epochs = {
            pool: LeastSeenOrder(self._pool_sizes[pool], partial(self._get_exposure_by_rank, pool)) for pool in pools
        }

    def __len__(self) -> int:
        return int(self._shard_offsets[-1])

    def locate_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each row's shard among all shards, and the offset of its first token in that shard."""
        pools, draws = self._mixture.assign_rows(rows)
        for pool, order in self._first_epochs.items():
            is_reordered = (pools == pool) & (draws < self._pool_sizes[pool])
            draws[is_reordered] = order.find_positions(draws[is_reordered]) % self._pool_sizes[pool]
        return self._locate_windows(self._pool_offsets[pools] + self._mixture.get_items(pools, draws))

    def estimate_epochs(self, source_index: int, row_count: int) -> tuple[float, float]:
        """Return the number of passes over a source in the first `row_count` rows, and in the earlier runs."""
        pool = self._get_pool(source_index)
        epochs = self._mixture.count_draws(row_count)[pool] / self._pool_sizes[pool]
        if pool not in self._first_epochs:
            return epochs, 0.0
        start, stop = self._source_offsets[source_index : source_index + 2]
        windows = np.arange(start, stop, ceil_div(stop - start, EPOCH_SAMPLE_SIZE))
        exposure = self._get_prior_exposure(windows)
        if self._pool_sizes[pool] > stop - start:  # the sources of a pool advance at different rates
            epochs = float(self._count_visits(pool, windows, exposure, row_count).mean())
        return epochs, float(exposure.mean())

    def _get_pool(self, source_index: int) -> int:
        return source_index if self._spec.weights else 0

    def _locate_windows(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shards = np.searchsorted(self._shard_offsets, windows, side="right") - 1
        return shards, (windows - self._shard_offsets[shards]) * self._spec.stride

    def _get_exposure_by_rank(self, pool: int, ranks: np.ndarray) -> np.ndarray:
        items = self._mixture.get_items(np.full(len(ranks), pool), ranks)
        return self._get_prior_exposure(self._pool_offsets[pool] + items)

    def _get_prior_exposure(self, windows: np.ndarray) -> np.ndarray:
        """Return the exposure of `windows` at the start of this run."""
        exposure = np.zeros(len(windows))
        if not self._previous:
            return exposure
        shards, starts = self._locate_windows(windows)
        stops = np.minimum(starts + self._spec.stride, self._shard_lengths[shards])
        source_indices = np.searchsorted(self._first_shards, shards, side="right") - 1
        for index in np.unique(source_indices).tolist():
            mask = source_indices == index
            spans = shards[mask] - self._first_shards[index], starts[mask], stops[mask]
            exposure[mask] = self._previous._get_final_exposure(self._spec.fingerprints[index], *spans)
        return exposure

    def _get_final_exposure(
        self, fingerprint: str, shards: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> np.ndarray:
        """Return the exposure at the end of this run of token spans in the shards of the source `fingerprint`."""
        spec, previous = self._spec, self._previous
        source_indices = [index for index, name in enumerate(spec.fingerprints) if name == fingerprint]
        if not source_indices:
            return (
                previous._get_final_exposure(fingerprint, shards, starts, stops) if previous else np.zeros(len(starts))
            )
        # Split each span into its overlaps with this run's windows.
        overlap_counts = (stops - 1) // spec.stride - starts // spec.stride + 1
        spans = np.repeat(np.arange(len(starts)), overlap_counts)
        indices_in_shard = starts[spans] // spec.stride + np.arange(len(spans)) - np.searchsorted(spans, spans)
        window_starts = indices_in_shard * spec.stride
        lengths = np.minimum(stops[spans], window_starts + spec.stride) - np.maximum(starts[spans], window_starts)
        shard_offsets = self._shard_offsets[self._first_shards[source_indices[0]] + shards[spans]]
        windows, inverse = np.unique(shard_offsets + indices_in_shard, return_inverse=True)
        exposure = prior_exposure = self._get_prior_exposure(windows)
        for index in source_indices:  # a source may be listed more than once
            copies = windows + self._source_offsets[index] - self._source_offsets[source_indices[0]]
            exposure = exposure + self._count_visits(self._get_pool(index), copies, prior_exposure, spec.row_count)
        return np.bincount(spans, lengths * exposure[inverse]) / (stops - starts)

    def _count_visits(self, pool: int, windows: np.ndarray, prior_exposure: np.ndarray, row_count: int) -> np.ndarray:
        """Return how often each of a pool's `windows` occurs in the first `row_count` rows."""
        epoch, draw_count = divmod(self._mixture.count_draws(row_count)[pool], self._pool_sizes[pool])
        ranks = self._mixture.get_ranks(pool, epoch, windows - self._pool_offsets[pool])
        if epoch or not (order := self._first_epochs.get(pool)):
            return epoch + (ranks < draw_count)
        return order.compute_positions(ranks, prior_exposure) < order.find_positions(np.array([draw_count]))
