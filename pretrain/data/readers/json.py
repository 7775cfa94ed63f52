"""Readers for JSON Lines and JSON arrays (streaming), and for JSON documents, including the SQuAD layout."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO, TextIO, cast

from pretrain.data.readers.table import MissingColumnError, format_value
from pretrain.data.readers.text import MAX_LINE_LENGTH, READ_BUFFER_LENGTH, TextFileReader
from pretrain.errors import UserError

MAX_JSON_DEPTH = 200
_VALUE_START_PATTERN = re.compile(r"[^\s\ufeff]")  # Concatenated files have byte-order marks between values.


class _DepthLimitedDecoder(json.JSONDecoder):
    """JSON decoder whose nesting limit does not depend on the Python version."""

    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        with suppress(RecursionError):
            value, end = super().raw_decode(s, idx)
            # The bracket count is a cheap upper bound on the depth.
            if s.count("[", idx, end) + s.count("{", idx, end) <= MAX_JSON_DEPTH or not _is_too_deep(value):
                return value, end
        raise ValueError(f"nested over {MAX_JSON_DEPTH} levels deep")


def _is_too_deep(root: Any) -> bool:
    values = [root]
    for _ in range(MAX_JSON_DEPTH):
        containers = [value for value in values if isinstance(value, dict | list)]
        values = [child for node in containers for child in (node.values() if isinstance(node, dict) else node)]
    return any(isinstance(value, dict | list) for value in values)


_DECODER = _DepthLimitedDecoder(strict=False)


class _JsonScanner:
    """Reads the punctuation and the values of a JSON text in order, buffering little more than one value."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._buffer, self._position = file, "", 0

    def peek_character(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end of the file."""
        while not (match := _VALUE_START_PATTERN.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._extend_buffer():
                return ""
        self._position = match.start()
        return match[0]

    def read_character(self) -> str:
        """Consume and return the result of `peek_character`."""
        character = self.peek_character()
        self._position += len(character)
        return character

    def read_object(self) -> dict[str, Any]:
        """Consume and return the next value. Raises `ValueError` unless it is an object."""
        if self.peek_character() != "{":
            raise ValueError("not an object")
        while True:
            try:
                record, self._position = _DECODER.raw_decode(self._buffer, self._position)
                return record
            except json.JSONDecodeError as error:
                # The end of the buffer can split a string, or a token as long as an escaped surrogate pair.
                is_incomplete = error.msg.startswith("Unterminated string") or len(self._buffer) - error.pos <= 12
                if len(self._buffer) - self._position > MAX_LINE_LENGTH:
                    raise ValueError(f"over {MAX_LINE_LENGTH:,} characters") from error
                if not (is_incomplete and self._extend_buffer()):
                    raise

    def _extend_buffer(self) -> bool:
        # Doubling the unread part keeps the time to parse a long value linear.
        unread_text = self._buffer[self._position :]
        new_text = self._file.read(max(READ_BUFFER_LENGTH, len(unread_text)))
        self._buffer, self._position = unread_text + new_text, 0
        return bool(new_text)


def read_json_objects(
    reader: TextFileReader, stream: BinaryIO, example_key: str
) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """Yield `(number, unit, object)` from JSON Lines (`unit` is "line") or from one array (`unit` is "record").

    Raises:
        MissingColumnError: If a `.json` file does not start with an object, so it may be a metadata file.
        UserError: If the JSON is invalid, or a later record is not an object.
    """
    buffered_stream = io.BufferedReader(cast(Any, stream))
    prefix = buffered_stream.peek().decode(reader.config.encoding, "ignore")
    if not prefix.removeprefix("\ufeff").lstrip().startswith("["):
        yield from (
            (number, "line", record) for number, record in read_json_lines(reader, buffered_stream, example_key)
        )
        return
    scanner = _JsonScanner(reader.decode_stream(buffered_stream))
    scanner.read_character()
    delimiter = scanner.read_character() if scanner.peek_character() == "]" else ","
    for number in itertools.count(1):
        try:
            if delimiter == "]" and not scanner.peek_character():
                return
            if delimiter != ",":
                raise ValueError("extra data after the array" if delimiter == "]" else "expecting ',' or ']'")
            record = scanner.read_object()
        except ValueError as error:
            error_class = MissingColumnError if number == 1 and reader.path.suffix.lower() == ".json" else UserError
            problem = f"not a valid JSON array ({getattr(error, 'msg', str(error)).lower()})"
            hint = f'Each element must be an object, such as {{"{example_key}": "..."}}.'
            raise error_class(f"{reader.path}, record {number}: {problem}. {hint}") from error
        yield number, "record", record
        delimiter = scanner.read_character()


def read_json_lines(reader: TextFileReader, stream: BinaryIO, example_key: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield `(line_number, object)` for each non-blank line. Error messages show an object with `example_key`.

    Raises:
        MissingColumnError: If a `.json` file does not start with a one-line object, so it may be a metadata file.
        UserError: If any other line is not exactly one JSON object.
    """
    error_class = MissingColumnError if reader.path.suffix.lower() == ".json" else UserError
    for line_number, line in enumerate(reader.iter_lines(stream), 1):
        if line.isspace():
            continue
        try:
            record = _DECODER.decode(line.removeprefix("\ufeff"))  # Concatenated files repeat the byte-order mark.
            reason = None if isinstance(record, dict) else "not an object"
        except ValueError as error:
            reason = getattr(error, "msg", str(error)).lower()
        if reason:
            reader.validate_text(line, line_number)  # A wrong encoding is the more probable cause.
            hint = f'Each line must be one object, such as {{"{example_key}": "..."}}.'
            raise error_class(f"{reader.path}, line {line_number}: not valid JSON Lines ({reason}). {hint}")
        error_class = UserError
        yield line_number, record


def parse_json_records(path: str, text: str) -> Iterator[tuple[str, Any]]:
    """Yield `(location, record)` from a sequence of JSON values, a list, or a list under the key `data`.

    Unlike in `read_json_lines`, a value may span lines. A SQuAD article yields one record per question, and
    a Self-Instruct task one per instance.
    """
    records = list(_parse_values(path, text))
    if len(records) == 1:
        root = records[0][1]
        items = root.get("data") if isinstance(root, dict) else root
        if isinstance(items, list) and all(isinstance(item, dict | list) for item in items):
            records = [(f"record {number}", item) for number, item in enumerate(items, 1)]
    for location, record in records:
        if isinstance(record, dict) and "paragraphs" in record:
            yield from _flatten_squad_article(path, location, record)
        elif _is_self_instruct_task(record):
            yield from ((location, record | instance) for instance in record["instances"])
        else:
            yield location, record


def _is_self_instruct_task(record: Any) -> bool:
    if not (isinstance(record, dict) and "instruction" in record and isinstance(record.get("instances"), list)):
        return False
    instances = record["instances"]
    return bool(instances) and all(isinstance(item, dict) and item.keys() == {"input", "output"} for item in instances)


def _parse_values(path: str, text: str) -> Iterator[tuple[str, Any]]:
    end, line_number = 0, 1
    while match := _VALUE_START_PATTERN.search(text, end):
        start = match.start()
        line_number += text.count("\n", end, start)
        try:
            value, end = _DECODER.raw_decode(text, start)
        except ValueError as error:
            # In JSON Lines, the decoder detects a truncated record only on a later line.
            if text[start] == "[" or end == 0:
                line_number = getattr(error, "lineno", line_number)
            raise UserError(f"{path}, line {line_number}: not valid JSON ({getattr(error, 'msg', error)}).") from error
        yield f"line {line_number}", value
        line_number += text.count("\n", start, end)


def _flatten_squad_article(path: str, location: str, article: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        for paragraph in article["paragraphs"]:
            for qa in paragraph["qas"]:
                name = str(qa["id"])[:60] if "id" in qa else f"{format_value(qa['question'])} of {location}"
                yield f"question {name}", qa | {"context": paragraph["context"]}
    except (KeyError, TypeError) as error:
        raise UserError(f"{path}, {location}: a SQuAD paragraph needs 'context' and a list 'qas' ({error}).") from error
