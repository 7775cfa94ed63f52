"""Format-independent in-memory table, and lookup of columns by name."""

import itertools
import reprlib
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pretrain.config.parsing import normalize_key
from pretrain.errors import UserError

_VALUE_FORMATTER = reprlib.Repr(maxlevel=2, maxlist=4, maxdict=3, maxstring=60, maxother=60)


class MissingColumnError(UserError):
    """A file lacks a required column."""


class Row(NamedTuple):
    """One table row. `location` is its position for error messages, such as "line 12"."""

    location: str
    cells: Sequence[Any]


@dataclass
class Table:
    """The records of one labeled file."""

    path: str
    rows: list[Row]
    column_names: list[str] = field(default_factory=list)
    """Empty if the file has no header."""
    notes: list[str] = field(default_factory=list)
    """Parsing decisions to report to the user."""
    may_have_header: bool = False
    """Whether the first row may be an undetected header."""
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """Class names from the file's metadata, for each column that contains class ids."""
    is_delimited: bool = False
    """Whether the file is a CSV or TSV, to which a spreadsheet may have added a row of totals."""

    @property
    def column_count(self) -> int:
        return len(self.column_names) or len(self.rows[0].cells)

    @classmethod
    def from_records(cls, path: str, records: Iterable[tuple[str, Any]]) -> "Table":
        """Build a table from `(location, record)` pairs. The records are dicts, or lists of equal length."""
        records = list(records)
        if records and all(isinstance(record, list) and len(record) == len(records[0][1]) for _, record in records):
            return cls(path, [Row(*pair) for pair in records])
        for location, record in records:
            if not isinstance(record, dict):
                raise UserError(f'{path}, {location}: expected an object, such as {{"text": "...", "label": "..."}}.')
        names = list(dict.fromkeys(name for _, record in records for name in record))
        return cls(path, [Row(location, list(map(record.get, names))) for location, record in records], names)

    def flatten_nested_columns(self) -> None:
        """Add a column for each key of a dict-of-text column: `translation` gives `translation.en` and so on."""
        for index, (name, first_cell) in enumerate(zip(list(self.column_names), self.rows[0].cells, strict=False)):
            if isinstance(first_cell, dict) and all(isinstance(value, str | bytes) for value in first_cell.values()):
                self.column_names = [*self.column_names, *(f"{name}.{key}" for key in first_cell)]
                for row_index, (location, cells) in enumerate(self.rows):
                    nested = cells[index] if isinstance(cells[index], dict) else {}
                    self.rows[row_index] = Row(location, [*cells, *map(nested.get, first_cell)])


def match_column_names(names: Collection[str], query: str) -> list[str]:
    """Return the names equal to `query` or, if there are none, those equal up to case and spacing."""
    exact_matches = [name for name in names if name == query]
    normalized_query = _normalize_name(query)
    return exact_matches or [name for name in names if _normalize_name(name) == normalized_query]


def _normalize_name(name: object) -> str:
    return unicodedata.normalize("NFC", normalize_key(str(name)))


def find_column_name(location: str, names: Collection[str], query: str) -> str | None:
    """Return the name that matches `query`, or None. Raises `UserError` at `location` if several match."""
    if len(matches := match_column_names(names, query)) > 1:
        raise UserError(f"{location} has {len(matches)} columns named {format_value(matches[0])}. Rename one.")
    return matches[0] if matches else None


def format_value(value: object) -> str:
    """Return the `repr` of a value from a file, abbreviated for a message."""
    return _VALUE_FORMATTER.repr(value)


def format_names(names: Iterable[object]) -> str:
    """Format the first 12 names as a quoted list for a message."""
    return ", ".join(repr(str(name)[:40]) for name in itertools.islice(names, 12))
