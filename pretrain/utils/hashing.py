"""Non-cryptographic 128-bit hashes. They are stored in runs and token stores, so their values must not change."""

import hashlib
import json
from pathlib import Path

import xxhash


def compute_fingerprint(*parts: object) -> str:
    """Return the hexadecimal hash of JSON-serializable values. The order of dict keys has no effect."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def hash_file(path: Path) -> str:
    """Return the hexadecimal hash of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
