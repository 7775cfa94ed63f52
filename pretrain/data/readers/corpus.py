"""Extracts documents from the records of a corpus file, in bounded memory."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from pretrain.config.data import DataConfig
from pretrain.data.readers.delimited import SEPARATORS, find_header, read_delimited_records
from pretrain.data.readers.json import read_json_objects
from pretrain.data.readers.parquet import ParquetReader
from pretrain.data.readers.table import MissingColumnError, find_column_name, format_names, match_column_names
from pretrain.data.readers.text import DECOMPRESSORS, HEAD_LENGTH, TextFileReader, read_text_records
from pretrain.data.readers.tfds import read_tfds_records
from pretrain.errors import UserError

Document = Iterable[str]
"""The text of a document as consecutive fragments, so that it need not fit in memory."""
_Fragments = Iterator[tuple[int, str]]
"""`(document_id, fragment)` pairs."""

SPLIT_VERSION = 2
"""The version of the rules that select a corpus's files, read them and split their text into training and validation.

Runs that started under version 1 need its rules to obtain the same shards from the same files.
"""
_JSON_START_PATTERN = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_TABLE_HEADER_PATTERN = re.compile(r'[\w"]*([,\t][\w"]+)+$', re.MULTILINE)


@dataclass(frozen=True)
class InputFile:
    """A corpus file. `format` is a `data.format` choice or `tfds-CONTAINER`, and is hashed into shard names."""

    path: Path
    format: str

    @cached_property
    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from error


class CorpusReader(TextFileReader):
    """Reads one document per record, from the column `data.column`."""

    config: DataConfig

    def __init__(self, config: DataConfig, split_version: int = SPLIT_VERSION) -> None:
        super().__init__(config)
        self.split_version = split_version
        self._is_format_inferred_as_text = False

    def check_fragments(self, fragments: Iterator[str]) -> Iterator[str]:
        """Also apply `data.bad_bytes` to NUL bytes, which no text contains but which are valid in every encoding."""
        return fragments if self.split_version == 1 else self._remove_nul_bytes(super().check_fragments(fragments))

    def validate_head(self, head: str) -> None:
        """Also reject records in a text file, whose syntax would become training text."""
        super().validate_head(head)
        if not self._is_format_inferred_as_text:
            return
        if head.startswith(("%PDF-", "{\\rtf")):
            raise UserError(f"{self.path} is a PDF or RTF document, not plain text. Extract its text.")
        header = _TABLE_HEADER_PATTERN.match(head)
        is_table = header and self._has_text_column(re.findall(r"\w+", header[0]))
        if is_table or _JSON_START_PATTERN.match(head):
            name = ("tsv" if "\t" in head.partition("\n")[0] else "csv") if is_table else "jsonl"
            raise UserError(
                f"{self.path} starts like {name.upper()}, but has no such extension. Set data.format={name} to read "
                f"its '{self.config.column}' column, or data.format=text to train on its syntax too."
            )

    def _remove_nul_bytes(self, fragments: Iterator[str]) -> Iterator[str]:
        for fragment in fragments:
            if "\0" in fragment:
                if self.config.bad_bytes == "error":
                    raise UserError(
                        f"{self.path} contains NUL bytes, so it is corrupt or not {self.config.encoding} text. Restore "
                        "it, or set data.encoding=NAME (such as utf-16-le), or data.bad_bytes=replace to remove them."
                    )
                self.counts["nul_bytes"] += fragment.count("\0")
                yield fragment.replace("\0", "") or "\n"
            else:
                yield fragment

    def read_documents(self, file: InputFile) -> Iterator[Document]:
        """Yield the documents of `file`. Consume each one before requesting the next."""
        for _, fragments in itertools.groupby(self._read_fragments(file), key=lambda fragment: fragment[0]):
            yield (text for _, text in fragments)

    def _read_fragments(self, file: InputFile) -> _Fragments:
        self._is_format_inferred_as_text = file.format == "text" and not self.config.format
        with self.open_file(file.path) as stream:
            if file.format == "text":
                yield from read_text_records(self, stream, self.config.document)
            elif file.format == "jsonl":
                yield from self._read_json(stream)
            elif file.format == "parquet":
                yield from self._read_parquet(stream)
            elif file.format.startswith("tfds-"):
                yield from self._read_tfds(stream, file.format.removeprefix("tfds-"))
            else:
                yield from self._read_delimited(stream, "\t" if file.format == "tsv" else ",")

    def _read_json(self, stream: BinaryIO) -> _Fragments:
        column = None
        for number, unit, record in read_json_objects(self, stream, self.config.column):
            if column is None or column not in record:
                column = self._find_text_column(record, f", {unit} {number}")
            yield number, self._convert_to_text(record[column], number, "record on line" if unit == "line" else unit)

    def _read_delimited(self, stream: BinaryIO, default_separator: str) -> _Fragments:
        lines = self.iter_lines(stream)
        valid_lines = (self.validate_text(line, line_number) for line_number, line in enumerate(lines, 1))
        header = find_header(valid_lines, [default_separator, *SEPARATORS], self._has_text_column, stop_early=True)
        names = header.names
        column_index = names.index(self._find_text_column(names, f", line {header.line_number}")) if names else 0
        self.counts["title_lines"] += header.line_number - 1
        for line_number, cells in read_delimited_records(self.path, lines, header, self.config.quotes):
            yield line_number, self.validate_text(cells[column_index], line_number)

    def _has_text_column(self, names: list[str]) -> bool:
        return bool(match_column_names(names, self.config.column))

    def _read_parquet(self, stream: BinaryIO) -> _Fragments:
        parquet = ParquetReader(stream, in_memory=self.path.suffix.lower() in DECOMPRESSORS)
        for row_number, values in enumerate(parquet.read_records([self._find_text_column(parquet.column_names)]), 1):
            yield row_number, self._convert_to_text(values[0], row_number, "row")

    def _read_tfds(self, stream: BinaryIO, container: str) -> _Fragments:
        for number, record in enumerate(read_tfds_records(stream, container), 1):
            names = [name for name, values in record.items() if all(isinstance(value, bytes) for value in values)]
            yield number, self._convert_to_text(b"\n".join(record[self._find_text_column(names)]), number, "example")

    def _convert_to_text(self, value: object, position: int, unit: str) -> str:
        if isinstance(value, bytes):
            value = value.decode(self.config.encoding, "surrogateescape")
            if position == 1 and self.split_version > 1:  # A column of bytes can hold images or token ids.
                self.validate_head(value[:HEAD_LENGTH])
        if not isinstance(value, str | None):
            problem = f"'{self.config.column}' has type {type(value).__name__}, expected text"
            raise UserError(f"{self.path}, {unit} {position}: {problem}. Fix the record or set data.column.")
        if value and "\0" in value and self.split_version > 1:  # The record is well formed, so the file is not corrupt.
            self.counts["nul_bytes"] += value.count("\0")
            value = value.replace("\0", "")
        return self.validate_text(value or "", position, unit).replace("\r\n", "\n")

    def _find_text_column(self, names: Collection[str], location_suffix: str = "") -> str:
        location, query = f"{self.path}{location_suffix}", self.config.column
        if (name := find_column_name(location, names, query)) is None:
            hint = "Set data.column, or add a header if the file has none."
            raise MissingColumnError(f"{location} has no column '{query}', only {format_names(names)}. {hint}")
        return name
