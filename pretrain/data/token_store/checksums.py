"""Block checksums of shard arrays, so that a read verifies only the blocks that it touches."""

from typing import Any, Literal

import numpy as np
from xxhash import xxh3_64_intdigest

from pretrain.errors import UserError

BLOCK_BYTES = 4096  # One memory page, so that verification reads nothing more from disk.
CHECKSUM_DTYPE = np.dtype("<u4")
_CHECKSUM_MASK = 2**32 - 1


class CorruptStoreError(UserError):
    """A file of a token store does not have the content that was written."""

    def __init__(self, path: object, problem: str) -> None:
        super().__init__(f"{path} {problem}. Restore the token store from a copy, or delete it and prepare it again.")


def compute_salt(path: str) -> int:
    """Hash the shard name and the file name in `path`, so that the files of another shard or split do not verify."""
    return xxh3_64_intdigest("/".join(path.split("/")[-2:]).encode())


class ChecksumBuilder:
    """Computes the checksums of the file `path` from the bytes that are appended to it."""

    def __init__(self, path: str) -> None:
        self._salt, self._remainder, self._checksums = compute_salt(path), b"", list[int]()

    def append_bytes(self, content: bytes) -> None:
        content = self._remainder + content
        stop = len(content) - len(content) % BLOCK_BYTES
        self._checksums += self._hash_blocks(content[:stop])
        self._remainder = content[stop:]

    def to_bytes(self) -> bytes:
        """Return the checksums of all blocks, of which the last may be short."""
        return np.array(self._checksums + self._hash_blocks(self._remainder), CHECKSUM_DTYPE).tobytes()

    def _hash_blocks(self, content: bytes) -> list[int]:
        blocks = (content[start : start + BLOCK_BYTES] for start in range(0, len(content), BLOCK_BYTES))
        return [(xxh3_64_intdigest(block) ^ self._salt) & _CHECKSUM_MASK for block in blocks]


class BlockVerifier:
    """Verifies blocks of the file `path` against its `checksums`."""

    def __init__(self, path: str, checksums: np.ndarray) -> None:
        self._path, self._salt, self._checksums = path, compute_salt(path), checksums.data

    def verify_range(self, content: memoryview, start: int, stop: int, first_block: int = 0) -> None:
        """Verify the blocks that overlap `content[start:stop]`. `content` is the file's bytes from `first_block` on.

        Raises:
            CorruptStoreError: If a checksum differs.
        """
        offset = start - start % BLOCK_BYTES
        while offset < stop:
            block = first_block + offset // BLOCK_BYTES
            digest = xxh3_64_intdigest(content[offset : offset + BLOCK_BYTES])
            if (digest ^ self._salt) & _CHECKSUM_MASK != self._checksums[block]:
                raise CorruptStoreError(self._path, f"is corrupt: wrong checksum at byte {block * BLOCK_BYTES:,}")
            offset += BLOCK_BYTES


class VerifiedArray:
    """A read-only view of an array that verifies the elements on which each result depends.

    Once it has verified as many bytes as the array has, it verifies the whole array and sets `is_verified`, after
    which callers can use `values` directly. The total cost is at most twice that of verifying each access.
    """

    def __init__(self, values: np.ndarray, verifier: BlockVerifier) -> None:
        self.values, self.is_verified = values, False
        self._item_size = values.itemsize
        self._verifier, self._content, self._remaining_bytes = verifier, values.view(np.uint8).data, values.nbytes

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, key: int | slice) -> Any:
        indices = range(len(self.values))[key if isinstance(key, slice) else slice(key, key + 1 or None)]
        if indices:
            self._verify_elements(*sorted((indices[0], indices[-1])))
        return self.values[key]

    def read_range(self, start: int, stop: int) -> np.ndarray:
        """Return `values[start:stop]`, verifying it even if it has been verified before."""
        if start < stop:
            self._verifier.verify_range(self._content, start * self._item_size, stop * self._item_size)
        return self.values[start:stop]

    def searchsorted(self, value: Any, side: Literal["left", "right"] = "left") -> Any:
        """As `np.searchsorted`. An insertion index is right if the elements before and after it are intact."""
        indices = self.values.searchsorted(value, side)
        for index in indices.ravel().tolist():
            self._verify_elements(max(index - 1, 0), min(index, len(self.values) - 1))
        return indices

    def _verify_elements(self, first: int, last: int) -> None:
        start, stop = first * self._item_size, (last + 1) * self._item_size
        self._remaining_bytes -= max(stop - start, BLOCK_BYTES)
        if self._remaining_bytes > 0:
            self._verifier.verify_range(self._content, start, stop)
        elif not self.is_verified:
            self._verifier.verify_range(self._content, 0, self.values.nbytes)
            self.is_verified = True
