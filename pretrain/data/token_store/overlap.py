"""Removes from the validation split the token sequences that also occur in the training split of any source.

Every n-gram of the validation split is indexed, and the n-grams of the training split are looked up at every
`STRIDE`-th offset. That finds every common sequence of at least `NGRAM_LENGTH + STRIDE - 1` tokens, at any offset.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pretrain.data.token_store import shard_writer
from pretrain.data.token_store.shards import SPLIT_MARKER, START_MARKER, Shard, ShardArrays, ShardWriter
from pretrain.utils.iterators import map_in_threads
from pretrain.utils.prng import generate_bits

STRIDE = 8
NGRAM_LENGTH = 3 * STRIDE
MAX_VALIDATION_TOKENS = 2**23  # Bounds the index's memory. Four times the default of `eval_tokens`.
SCAN_LENGTH = 2**18
_MULTIPLIERS = generate_bits(0, np.arange(STRIDE + 1)) | np.uint64(1)


class ValidationIndex:
    """The n-grams of the validation `shards`. Above MAX_VALIDATION_TOKENS, of an equal fraction of each shard."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        fraction = MAX_VALIDATION_TOKENS / max(sum(shard.token_count for shard in shards), MAX_VALIDATION_TOKENS)
        self._tokens = {shard: shard.read_tokens(0, int(shard.token_count * fraction)) for shard in shards}
        self._hashes = np.concatenate([part for tokens in self._tokens.values() for part in _iter_hashes(tokens)])
        self._hashes.sort()
        # A table of the hashes' high bits rejects most lookups, which is much faster than a binary search.
        table_bits = len(self._hashes).bit_length() + 2
        self._shift, self._table = np.uint64(64 - table_bits), np.zeros(2**table_bits, bool)
        self._table[self._hashes >> self._shift] = True
        short_documents = [_read_short_documents(shard, len(tokens)) for shard, tokens in self._tokens.items()]
        self._short_documents = np.unique(np.concatenate(short_documents))

    def find_overlap(self, train_shards: Sequence[Shard]) -> np.ndarray:
        """Return a mask of the indexed n-grams and short documents that occur in `train_shards`."""
        overlap = np.zeros(len(self._hashes) + len(self._short_documents), bool)
        ranges = ((shard, start) for shard in train_shards for start in range(0, shard.token_count, SCAN_LENGTH))
        thread_count = shard_writer.THREAD_COUNT
        for indices in map_in_threads(self._scan_range, ranges, thread_count, 2 * thread_count):
            overlap[indices] = True
        for shard in train_shards if len(self._short_documents) else ():
            documents = _read_short_documents(shard, shard.token_count)
            overlap[len(self._hashes) + _find_indices(self._short_documents, documents)] = True
        return overlap

    def remove_overlap(self, shard: Shard, overlap: np.ndarray, prefix: Path) -> Shard:
        """Write `shard` without `overlap` to the files `prefix.*`. Return `shard` itself if nothing is removed."""
        stored_tokens = self._tokens[shard]
        tokens, is_removed = shard.decode_tokens(stored_tokens), np.zeros(len(stored_tokens), bool)
        matches = np.flatnonzero(
            np.concatenate([overlap[self._hashes.searchsorted(part)] for part in _iter_hashes(stored_tokens)])
        )
        for offset in range(1 - STRIDE, NGRAM_LENGTH + STRIDE - 1):  # A copy can extend to the next lookup's offset.
            is_removed[(matches + offset).clip(0, len(tokens) - 1)] = True
        segments, documents = shard.load_array("segments")[:], shard.load_array("documents")[:]
        is_copy = _find_short_segments(shard) & np.isin(documents, self._short_documents[overlap[len(self._hashes) :]])
        is_removed |= np.repeat(is_copy, np.diff(segments.clip(max=len(tokens)), append=len(tokens)))
        if len(tokens) == shard.token_count and not is_removed.any():
            return shard
        arrays = ShardArrays(tokens, shard.load_array("sentences")[:], segments, documents)
        with ShardWriter(prefix, shard.vocab_size) as writer:
            writer.append_arrays(_select_tokens(arrays, ~is_removed & (tokens >= 0)))
            writer.finish_files()
        return writer.shard

    def _scan_range(self, shard_range: tuple[Shard, int]) -> np.ndarray:
        shard, start = shard_range
        hashes = _hash_ngrams(shard.read_tokens(start, SCAN_LENGTH + NGRAM_LENGTH - STRIDE), STRIDE)
        return _find_indices(self._hashes, hashes[self._table[hashes >> self._shift]])


def _hash_ngrams(tokens: np.ndarray, stride: int) -> np.ndarray:
    """Return the uint64 hash of the n-gram at every `stride`-th offset. `stride` is 1 or STRIDE."""
    if len(tokens) < NGRAM_LENGTH:
        return np.zeros(0, np.uint64)
    blocks = np.lib.stride_tricks.sliding_window_view(tokens.astype(np.uint64), STRIDE)[::stride] @ _MULTIPLIERS[1:]
    step = STRIDE // stride
    return (blocks[: -2 * step] * _MULTIPLIERS[0] + blocks[step:-step]) * _MULTIPLIERS[0] + blocks[2 * step :]


def _iter_hashes(tokens: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the hashes of all n-grams in parts, which bounds the size of temporary arrays."""
    part_length = SCAN_LENGTH // STRIDE
    for start in range(0, max(len(tokens), 1), part_length):
        yield _hash_ngrams(tokens[start : start + part_length + NGRAM_LENGTH - 1], 1)


def _find_indices(sorted_values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the first index in `sorted_values` of each of `queries` that occurs in it."""
    indices = sorted_values.searchsorted(queries)
    return indices[sorted_values.take(indices, mode="clip") == queries] if len(sorted_values) else indices[:0]


def _find_short_segments(shard: Shard) -> np.ndarray:
    """Return a mask of the segments that n-grams can miss, which are compared by their document hash."""
    return np.diff(shard.load_array("segments")[:], append=shard.token_count) <= NGRAM_LENGTH + STRIDE


def _read_short_documents(shard: Shard, stop: int) -> np.ndarray:
    """Return the document hashes of the short segments that start before the token offset `stop`."""
    return shard.load_array("documents")[:][_find_short_segments(shard) & (shard.load_array("segments")[:] < stop)]


def _select_tokens(arrays: ShardArrays, is_kept: np.ndarray) -> ShardArrays:
    """Return arrays in which each run of kept tokens is a segment. `is_kept` is false at all markers."""
    starts, stops = np.flatnonzero(np.diff(is_kept, prepend=False, append=False)).reshape(-1, 2).T
    next_tokens = np.append(arrays.tokens, np.int32(SPLIT_MARKER))[stops]
    markers = np.stack([np.full(len(starts), START_MARKER), np.where(next_tokens < 0, next_tokens, SPLIT_MARKER)], 1)
    kept_counts = np.cumulative_sum(is_kept, dtype=np.int32, include_initial=True)
    tokens = np.insert(arrays.tokens[is_kept], kept_counts[np.stack([starts, stops], 1)].ravel(), markers.ravel())
    sentences = arrays.sentences[arrays.sentences < len(is_kept)]
    sentences = sentences[is_kept[sentences] & is_kept[sentences - 1]]
    return ShardArrays(
        tokens,
        kept_counts[sentences] + 2 * starts.searchsorted(sentences, "right") - 1,
        np.flatnonzero(tokens == START_MARKER),
        arrays.documents[arrays.segments.searchsorted(starts, "right") - 1],
    )
