"""On-disk format of one split (training or validation) of one shard: flat little-endian arrays.

- `tokens`: each segment as `START_MARKER`, its token ids, then `END_MARKER` if its document ends there and
  `SPLIT_MARKER` otherwise.
- `segments` (file suffix `.passages`): the offset of each segment in `tokens`.
- `documents`: the hash of each segment's document.
- `sentences`: the offset of each sentence that is not the first of its segment.
- `checksums` (since format version 2): a uint32 for each block of `tokens`, `sentences`, `segments` and `documents`,
  in that order. See `checksums.py`.
"""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pretrain.data.token_store.checksums import (
    BLOCK_BYTES,
    CHECKSUM_DTYPE,
    BlockVerifier,
    ChecksumBuilder,
    CorruptStoreError,
    VerifiedArray,
)
from pretrain.errors import UserError
from pretrain.utils.files import is_gcs_path, read_byte_range, sync_file, to_path, write_atomically
from pretrain.utils.integers import ceil_div, round_up_to_multiple

START_MARKER, END_MARKER, SPLIT_MARKER = -1, -2, -3
PAD_MARKER = -4  # Fills positions past the end of a shard. Never stored.
DENSITY_SPAN = 256
MAX_MAPPED_FILES = 16_384  # Well below Linux's default vm.max_map_count.
FILE_SUFFIXES = {"tokens": "tokens", "sentences": "sentences", "segments": "passages", "documents": "documents"}
_COUNT_KEYS = ("tokens", "sentences", "passages", "densest")  # The manifest keys of a `Shard`'s counts, in field order.


class ShardArrays(NamedTuple):
    """The arrays of consecutive segments, in the order of `FILE_SUFFIXES`."""

    tokens: np.ndarray
    sentences: np.ndarray
    segments: np.ndarray
    documents: np.ndarray


def get_token_dtype(vocab_size: int) -> np.dtype:
    """Return the storage dtype of token ids. In uint16, the markers wrap around to the three highest values."""
    return np.dtype("<u2" if vocab_size <= 2**16 + SPLIT_MARKER else "<i4")


def _map_file(path: str, dtype: np.dtype) -> np.ndarray:
    if is_gcs_path(path):
        # The local copy is unlinked at once, so its disk space is freed together with the mapping.
        with tempfile.NamedTemporaryFile() as local_copy:
            local_copy.write(to_path(path).read_bytes())
            local_copy.flush()
            return _map_file(local_copy.name, dtype)
    with pa.memory_map(path) as file:  # Unlike np.memmap, this keeps no file descriptor open.
        return np.frombuffer(file.read_buffer(), dtype)


@lru_cache(MAX_MAPPED_FILES)
def _load_verifiers(shard: "Shard") -> dict[str, BlockVerifier]:
    checksums = _map_file(f"{shard.prefix}.checksums", CHECKSUM_DTYPE)
    parts = np.split(checksums, np.cumsum(shard.count_blocks()))
    return {name: BlockVerifier(shard.get_path(name), part) for name, part in zip(FILE_SUFFIXES, parts, strict=False)}


@lru_cache(MAX_MAPPED_FILES)
def _open_array(shard: "Shard", name: str) -> np.ndarray | VerifiedArray:
    values = _map_file(shard.get_path(name), shard.get_dtype(name))
    return VerifiedArray(values, _load_verifiers(shard)[name]) if shard.has_checksums else values


def clear_mapped_files() -> None:
    """Forget all memory maps and verification results, so that files are read again."""
    _load_verifiers.cache_clear()
    _open_array.cache_clear()


@dataclass(frozen=True, slots=True)
class Shard:
    """Read access to the files `PREFIX.*` of one split of a shard."""

    prefix: str
    vocab_size: int
    token_count: int = 0
    """Includes markers."""
    sentence_count: int = 0
    segment_count: int = 0
    max_segment_density: int = 0
    """The maximum number of segments that start within any `DENSITY_SPAN` tokens."""
    has_checksums: bool = False

    def __hash__(self) -> int:
        return hash(self.prefix)  # Every read looks the shard up in a cache.

    @classmethod
    def from_dict(cls, record: Mapping[str, int], prefix: str, vocab_size: int, has_checksums: bool = False) -> "Shard":
        """Restore a shard from its entry in the store manifest."""
        tokens, sentences, segments, density = (record[key] for key in _COUNT_KEYS)
        return cls(prefix, vocab_size, tokens, sentences, segments, density, has_checksums)

    def to_dict(self) -> dict[str, int]:
        """Return the shard's entry in the store manifest."""
        counts = (self.token_count, self.sentence_count, self.segment_count, self.max_segment_density)
        return dict(zip(_COUNT_KEYS, counts, strict=True))

    def get_path(self, name: str) -> str:
        """Return the file path of the array `name`."""
        return f"{self.prefix}.{FILE_SUFFIXES[name]}"

    def get_dtype(self, name: str) -> np.dtype:
        """Return the storage dtype of the array `name`."""
        return get_token_dtype(self.vocab_size) if name == "tokens" else np.dtype("<i8")

    def get_file_sizes(self) -> list[int]:
        """Return the size in bytes of each array of `FILE_SUFFIXES`."""
        lengths = (self.token_count, self.sentence_count, self.segment_count, self.segment_count)
        return [length * self.get_dtype(name).itemsize for name, length in zip(FILE_SUFFIXES, lengths, strict=True)]

    def count_blocks(self) -> list[int]:
        """Return the number of checksums of each array of `FILE_SUFFIXES`."""
        return [ceil_div(size, BLOCK_BYTES) for size in self.get_file_sizes()]

    def load_array(self, name: str) -> np.ndarray | VerifiedArray:
        """Memory-map the array "sentences", "segments" or "documents". Use only the methods of `VerifiedArray`."""
        array = _open_array(self, name)
        return array.values if isinstance(array, VerifiedArray) and array.is_verified else array

    def read_tokens(self, start: int, length: int) -> np.ndarray:
        """Read up to `length` tokens in the storage dtype. Pass the result to `decode_tokens`.

        Raises:
            CorruptStoreError: If a block that holds the tokens has the wrong checksum.
        """
        stop = min(start + length, self.token_count)
        if is_gcs_path(self.prefix):
            return self._download_tokens(start, stop)
        array = _open_array(self, "tokens")
        return array.read_range(start, stop) if isinstance(array, VerifiedArray) else array[start:stop]

    def _download_tokens(self, start: int, stop: int) -> np.ndarray:
        """Read the whole blocks that hold the tokens, in one request."""
        dtype = self.get_dtype("tokens")
        if start >= stop:
            return np.zeros(0, dtype)
        first_block, skipped_bytes = divmod(start * dtype.itemsize, BLOCK_BYTES)
        stop_byte = min(round_up_to_multiple(stop * dtype.itemsize, BLOCK_BYTES), self.token_count * dtype.itemsize)
        content = read_byte_range(self.get_path("tokens"), first_block * BLOCK_BYTES, stop_byte)
        if self.has_checksums:
            size = stop_byte - first_block * BLOCK_BYTES
            _load_verifiers(self)["tokens"].verify_range(memoryview(content), 0, size, first_block)
        return np.frombuffer(content, dtype, stop - start, skipped_bytes)

    def decode_tokens(self, stored: np.ndarray) -> np.ndarray:
        """Convert stored tokens to int32 ids and negative markers. Raises `UserError` if an id is out of range."""
        ids = stored.astype(np.int32)
        if get_token_dtype(self.vocab_size).itemsize == 2:
            ids[ids >= 2**16 + SPLIT_MARKER] -= 2**16
        if ids.size and (ids.max() >= self.vocab_size or ids.min() < PAD_MARKER):
            raise UserError(f"{to_path(self.prefix).parents[2]} has ids outside its vocabulary. Prepare it again.")
        return ids

    def validate_files(self) -> None:
        """Raise `CorruptStoreError` unless all files exist with the expected size. I/O errors propagate."""
        sizes = dict(zip(map(self.get_path, FILE_SUFFIXES), self.get_file_sizes(), strict=True))
        if self.has_checksums:
            sizes[f"{self.prefix}.checksums"] = sum(self.count_blocks()) * CHECKSUM_DTYPE.itemsize
        for path, size in sizes.items():
            with suppress(FileNotFoundError):
                if to_path(path).stat().st_size == size:
                    continue
            raise CorruptStoreError(path, "is missing or truncated")


class ShardWriter(ExitStack):
    """Context manager that appends to the files `PREFIX.*`. `shard` describes what has been written."""

    def __init__(self, prefix: Path, vocab_size: int) -> None:
        super().__init__()
        self.shard = Shard(str(prefix), vocab_size, has_checksums=True)
        self._checksums = {name: ChecksumBuilder(self.shard.get_path(name)) for name in FILE_SUFFIXES}
        self._files = [self.enter_context(to_path(self.shard.get_path(name)).open("wb")) for name in FILE_SUFFIXES]
        self._recent_offsets = np.zeros(0, np.int64)

    def append_arrays(self, arrays: ShardArrays) -> None:
        """Append `arrays`, whose offsets are relative to the start of `arrays.tokens`."""
        shard, base_offset = self.shard, self.shard.token_count
        arrays = arrays._replace(sentences=arrays.sentences + base_offset, segments=arrays.segments + base_offset)
        for name, file, values in zip(FILE_SUFFIXES, self._files, arrays, strict=True):
            file.write(content := values.astype(shard.get_dtype(name)).tobytes())
            self._checksums[name].append_bytes(content)
        offsets = self._recent_offsets = np.concatenate([self._recent_offsets[-DENSITY_SPAN:], arrays.segments])
        densities = np.searchsorted(offsets, offsets + DENSITY_SPAN) - np.arange(len(offsets))
        self.shard = replace(
            shard,
            token_count=shard.token_count + len(arrays.tokens),
            sentence_count=shard.sentence_count + len(arrays.sentences),
            segment_count=shard.segment_count + len(arrays.segments),
            max_segment_density=int(densities.max(initial=shard.max_segment_density)),
        )

    def finish_files(self) -> None:
        """Write the checksums, and flush local files to disk. Objects in a bucket are uploaded on close."""
        checksums = b"".join(builder.to_bytes() for builder in self._checksums.values())
        write_atomically(to_path(f"{self.shard.prefix}.checksums"), checksums)
        if not is_gcs_path(self.shard.prefix):
            for file in self._files:
                sync_file(file)
