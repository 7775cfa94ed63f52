"""File access for all readers (decompression, decoding, length limits), and readers for plain text."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pyarrow as pa

from pretrain.config.data import FileReadingConfig
from pretrain.data.readers.table import Row, Table
from pretrain.errors import UserError
from pretrain.utils.files import to_path

DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda raw_file: pa.CompressedInputStream(raw_file, "zstd"),
}
MAX_LINE_LENGTH = 250_000_000  # Characters. Applies wherever a line or a field must be held in memory.
READ_BUFFER_LENGTH = 2**20
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")  # `surrogateescape` maps each undecodable byte to a surrogate.
_CONTROL_PATTERN = re.compile("[\0-\x06\x0e-\x1a\x1c-\x1f]")  # Excludes those of terminal output.
HEAD_LENGTH = 1024  # The number of characters that decide whether a file is text.


class TextFileReader:
    """Opens one file at a time and converts I/O and decoding errors to `UserError`.

    `counts` accumulates statistics over all files, such as `replaced_bytes`. Token stores record its keys.
    """

    def __init__(self, config: FileReadingConfig) -> None:
        self.config = config
        self.counts: Counter[str] = Counter()
        self.path = Path()
        self._raw_file: BinaryIO = io.BytesIO()

    @property
    def position(self) -> int:
        """Byte offset in the current file, before decompression."""
        return 0 if self._raw_file.closed else self._raw_file.tell()

    @contextmanager
    def open_file(self, path: Path) -> Iterator[BinaryIO]:
        """Open `path` as a binary stream, decompressing it according to its suffix."""
        self.path = path
        decompress = DECOMPRESSORS.get(path.suffix.lower())
        try:
            with path.open("rb") as self._raw_file:
                yield decompress(self._raw_file) if decompress else self._raw_file
        except UnicodeError as error:
            raise UserError(f"{path} is not valid {self.config.encoding}. Set data.encoding.") from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
            raise UserError(f"Cannot read {path}: {error}. Restore the file or remove it.") from error

    def decode_stream(self, stream: BinaryIO) -> TextIO:
        """Decode `stream`. Invalid bytes become surrogates, so pass any text that is used to `validate_text`."""
        is_utf8 = self.config.encoding.lower().replace("_", "-") in ("utf-8", "utf8")
        return io.TextIOWrapper(stream, "utf-8-sig" if is_utf8 else self.config.encoding, "surrogateescape")

    def iter_lines(self, stream: BinaryIO) -> Iterator[str]:
        """Yield decoded, unvalidated lines of at most `MAX_LINE_LENGTH` characters."""
        file = self.decode_stream(stream)
        for line_number, line in enumerate(
            self.check_fragments(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), "")), 1
        ):
            if len(line) > MAX_LINE_LENGTH:
                raise UserError(f"{self.path}, line {line_number} has over {MAX_LINE_LENGTH:,} characters. Split it.")
            yield line

    def check_fragments(self, fragments: Iterator[str]) -> Iterator[str]:
        """Return the decoded `fragments` of the current file, after passing their start to `validate_head`."""
        buffered, head = [], ""
        while len(head) < HEAD_LENGTH and (fragment := next(fragments, "")):
            buffered.append(fragment)
            head += fragment[: HEAD_LENGTH - len(head)]
        self.validate_head(head)
        return itertools.chain(buffered, fragments)

    def validate_head(self, head: str) -> None:
        """Raise `UserError`, regardless of `data.bad_bytes`, if a file that starts with `head` is not text."""
        control_count, invalid_count = len(_CONTROL_PATTERN.findall(head)), len(_SURROGATE_PATTERN.findall(head))
        if ("\0" in head and control_count > max(len(head) / 20, 3)) or invalid_count > max(len(head) / 5, 16):
            raise UserError(
                f"{self.path} is not {self.config.encoding} text. Extract it if it is an archive, and remove it if it "
                "is binary. For text in another encoding, set data.encoding=NAME (such as utf-16-le or cp1251)."
            )
        if head.startswith("version https://git-lfs.github.com/spec/"):
            raise UserError(f"{self.path} is a Git LFS pointer, not the file's content. Run 'git lfs pull'.")

    def validate_text(self, text: str, position: int, unit: str = "line") -> str:
        """Apply `data.bad_bytes` to `text`: replace undecodable bytes with U+FFFD, or raise `UserError`.

        `unit` and `position` give the start of `text` for the error message, as in "row 12".
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            if self.config.bad_bytes == "error":
                position += text.count("\n", 0, error.start) if unit == "line" else 0
                raise UserError(
                    f"{self.path}, {unit} {position}: the text is not valid {self.config.encoding}. Set "
                    "data.bad_bytes=replace to replace and count invalid bytes, or data.encoding=NAME "
                    "(such as cp1252 or utf-16) if all files use another encoding."
                ) from None
            text, replaced_count = _SURROGATE_PATTERN.subn("\ufffd", text)
            self.counts["replaced_bytes"] += replaced_count
        return text

    def read_text(self, path: Path) -> str:
        """Return the validated text of a whole file."""
        with self.open_file(path) as stream:
            return self.validate_text("".join(self.iter_lines(stream)), 1)


def read_text_records(reader: TextFileReader, stream: BinaryIO, document_unit: str) -> Iterator[tuple[int, str]]:
    """Yield `(document_id, fragment)` pairs. A document is a "file", a "paragraph" or a "line" (`document_unit`)."""
    if document_unit == "file":
        file = reader.decode_stream(stream)
        line_number = 1
        for fragment in reader.check_fragments(iter(lambda: file.read(READ_BUFFER_LENGTH), "")):
            yield 0, reader.validate_text(fragment, line_number)
            line_number += fragment.count("\n")
        return
    document_id, separator = 0, ""
    for line_number, line in enumerate(reader.iter_lines(stream), 1):
        if not line.isspace():
            yield document_id, separator + reader.validate_text(line.removesuffix("\n"), line_number)
            separator = "\n"
        if line.isspace() or document_unit == "line":
            document_id, separator = document_id + 1, ""


def split_parallel_paths(name: str) -> list[str]:
    """Split a list of line-aligned files, such as `train.en,train.de`. Return an empty list for any other `name`."""
    paths = [path.strip() for path in name.split(",")]
    if len(paths) < 2 or to_path(name).exists() or not any(path and to_path(path).is_file() for path in paths):
        return []
    for path in paths:
        if not to_path(path).is_file():
            raise UserError(f"'{path}' in {name} is not a file. Check the path.")
    return paths


def read_parallel_table(name: str, reader: TextFileReader, field_names: Sequence[str]) -> Table:
    """Read each file as a column, named after `field_names` in order. Ignores blank lines at the end."""
    paths = split_parallel_paths(name)
    columns = [reader.read_text(to_path(path)).split("\n") for path in paths]
    for lines in columns:
        while lines and not lines[-1].strip():
            lines.pop()
    if len(set(map(len, columns))) > 1:
        counts = " and ".join(f"{path} has {len(lines):,}" for path, lines in zip(paths, columns, strict=True))
        raise UserError(f"Line-aligned files must have equal line counts, but {counts}. Fix the missing or extra line.")
    records = enumerate(zip(*columns, strict=True), 1)
    rows = [Row(f"line {line_number}", cells) for line_number, cells in records]
    extra_names = [f"file {index + 1}" for index in range(len(field_names), len(paths))]
    return Table(name, rows, [*field_names[: len(paths)], *extra_names])
