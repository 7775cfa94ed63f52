"""The first two keys of a GGUF export, which identify the file as pretrain's and as unmodified."""

import hashlib
import re
from pathlib import Path

import gguf
import xxhash

from pretrain.conversion.atomic_output import FORMAT_VERSION, OutputState

VERSION_KEY = "pretrain.format_version"
CHECKSUM_KEY = "pretrain.checksum"
HEADER_BYTES = 256
_PLACEHOLDER = "0" * 32
# A key is followed by a 4-byte type, and a string value starts with an 8-byte length.
_CHECKSUM_PATTERN = re.compile(re.escape(CHECKSUM_KEY).encode() + rb".{12}([0-9a-f]{32})", re.DOTALL)


def add_checksum_keys(writer: gguf.GGUFWriter) -> None:
    """Add the format version, and a placeholder for `write_checksum`. They must be within HEADER_BYTES."""
    writer.add_uint32(VERSION_KEY, FORMAT_VERSION)
    writer.add_string(CHECKSUM_KEY, _PLACEHOLDER)


def write_checksum(path: Path) -> None:
    """Replace the placeholder with the hash of all other bytes of the file."""
    match = _CHECKSUM_PATTERN.search(_read_header(path))
    assert match
    checksum = _compute_checksum(path, match)
    with path.open("r+b") as file:
        file.seek(match.start(1))
        file.write(checksum)


def inspect_gguf_file(path: Path) -> OutputState:
    """Return whether `path` is an unmodified export. llama.cpp's tools copy both keys to the files that they derive."""
    header = _read_header(path) if path.is_file() else b""
    if not header.startswith(b"GGUF") or VERSION_KEY.encode() not in header:
        return OutputState.FOREIGN
    if not (match := _CHECKSUM_PATTERN.search(header)):
        return OutputState.UNVERIFIABLE
    return OutputState.UNMODIFIED if match[1] == _compute_checksum(path, match) else OutputState.FOREIGN


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEADER_BYTES)


def _compute_checksum(path: Path, match: re.Match[bytes]) -> bytes:
    digest = xxhash.xxh3_128(match.string[: match.start(1)])
    with path.open("rb") as file:
        file.seek(match.end(1))
        return hashlib.file_digest(file, lambda: digest).hexdigest().encode()  # type: ignore[arg-type,return-value]
