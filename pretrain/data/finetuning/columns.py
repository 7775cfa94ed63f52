"""Maps a head's fields to the columns of a table, and detects a header above numbered columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pretrain.data.finetuning.fields import Field
from pretrain.data.finetuning.layouts import find_label_column, find_text_columns, list_layout_names
from pretrain.data.readers.table import (
    MissingColumnError,
    Table,
    find_column_name,
    format_names,
    format_value,
    match_column_names,
)
from pretrain.errors import UserError

_NUMERIC_PATTERN = re.compile(r"(?=\D*\d)[-+\d\s.,;|eE]*+(?<![-+eE])")


@dataclass(frozen=True)
class ColumnSpec:
    """The fields to read, and the columns that the user selected for them."""

    fields: Mapping[str, Field]
    explicit_columns: Mapping[str, str]
    """The `columns.*` values: a name, a 1-based number, or a comma-separated list of these."""
    labels: Sequence[str] | None = None
    """The label names, if `head.labels` or a trained model determines them."""
    format_version: int = 2
    """The run's format version. A version 1 run must get the examples that it started with, including wrong ones."""
    keep_empty_rows: bool = False
    """Whether rows must stay aligned with the file's records, as for prediction."""

    @property
    def max_column_number(self) -> int:
        """The highest number in `explicit_columns`, or 0 if it has none."""
        selectors = (selector for value in self.explicit_columns.values() for selector in _split_selectors(value))
        return max((int(selector) for selector in selectors if selector.isdecimal()), default=0)

    def count_matching_columns(self, header: list[str]) -> int:
        """Count the fields that a candidate header names."""
        keys = [key for key in self.fields if not self.explicit_columns.get(key, "").replace(",", "").isdecimal()]
        # If every required column is selected by number, a cell that equals an optional field's name is just data.
        needs_name = any(key in self.explicit_columns or not self.fields[key].optional for key in keys)
        if self.max_column_number and not needs_name:
            return 0
        names_by_key = {key: self._get_candidate_names(key) for key in keys}
        for key in keys:
            if key not in self.explicit_columns and self.format_version > 1:
                names_by_key[key] = [*names_by_key[key], *list_layout_names(key)]
        return sum(any(match_column_names(header, name) for name in names) for names in names_by_key.values())

    def resolve_columns(self, table: Table) -> dict[str, list[int]]:
        """Return the 0-based column indices of each field, omitting optional fields that have no column.

        Raises:
            MissingColumnError: If a required field has no column, or if no input field has one.
        """
        columns = {key: self._resolve_explicit(table, key) for key in self.fields if key in self.explicit_columns}
        used_indices = {index for indices in columns.values() for index in indices}
        for key, field in self.fields.items():
            if key in columns:
                continue
            matches = (_find_column_index(table, name) for name in self._get_candidate_names(key))
            if (index := next((index for index in matches if index not in (None, *used_indices)), None)) is not None:
                columns[key] = [index]
            elif self.format_version > 1:
                columns = self._resolve_published_layout(table, key, used_indices) | columns
            used_indices.update(index for indices in columns.values() for index in indices)
            if key not in columns and not field.optional:
                raise _create_missing_column_error(table, key, key)
        input_keys = [key for key, field in self.fields.items() if not field.is_target and key != "id"]
        if columns.keys().isdisjoint(input_keys):
            raise _create_missing_column_error(table, input_keys[0], "' or '".join(input_keys))
        return {key: columns[key] for key in self.fields if key in columns}

    def _resolve_published_layout(self, table: Table, key: str, used_indices: set[int]) -> dict[str, list[int]]:
        """Resolve a field that has no column under its own names, and any field that the layout pairs with it."""
        unused_names = [name for index, name in enumerate(table.column_names) if index not in used_indices]
        names = {}
        if key == "text" and not self.fields[key].optional:
            names = dict(zip(("text", "text_pair"), find_text_columns(unused_names), strict=False))
        elif key == "label" and (name := find_label_column(unused_names, self.fields[key])):
            names = {key: name}
        if not names.keys() <= self.fields.keys():
            return {}
        return {field_key: [table.column_names.index(name)] for field_key, name in names.items()}

    def _get_candidate_names(self, key: str) -> Sequence[str]:
        if key in self.explicit_columns:
            return [self.explicit_columns[key], *_split_selectors(self.explicit_columns[key])]
        return [key, *self.fields[key].aliases]

    def _resolve_explicit(self, table: Table, key: str) -> list[int]:
        value = self.explicit_columns[key]
        index = _find_column_index(table, value)  # A column name may itself contain commas.
        if index is not None and not value.isdecimal():
            return [index]
        indices = []
        for selector in _split_selectors(value):
            index = int(selector) - 1 if selector.isdecimal() else _find_column_index(table, selector)
            if selector.isdecimal() and _find_column_index(table, selector) not in (None, index):
                raise UserError(f"{table.path} has a column named {selector} that is not column {selector}. Rename it.")
            if index is None or not 0 <= index < table.column_count:
                raise _create_missing_column_error(table, key, selector)
            indices.append(index)
        return indices


def is_first_row_header(table: Table, columns: Mapping[str, list[int]], fields: Mapping[str, Field]) -> bool:
    """Return whether the first row has a field name, or text above a numeric column, in a selected column.

    Raises:
        UserError: If that is undecidable because the first row has a label that no other row has.
    """
    first_row, *other_rows = (row.cells for row in table.rows)
    selected_columns = [(key, index) for key, indices in columns.items() for index in indices]
    for key, index in selected_columns:
        cell = first_row[index]
        is_field_name = any(match_column_names([cell], name) for name in (key, *fields[key].aliases))
        is_numeric_column = len(other_rows) > 1 and all(_NUMERIC_PATTERN.fullmatch(row[index]) for row in other_rows)
        if is_field_name or (is_numeric_column and cell.strip() and not _NUMERIC_PATTERN.fullmatch(cell)):
            return True
    for key, index in selected_columns:
        other_values = {row[index] for row in other_rows}
        is_unique_text = first_row[index] not in other_values and not _NUMERIC_PATTERN.fullmatch(first_row[index])
        if fields[key].is_target and is_unique_text and len(other_values) < len(other_rows) / 4:
            raise UserError(
                f"{table.path}, {table.rows[0].location}: {format_value(first_row[index])} occurs in no other row, "
                "so this row may be a header or a title. Set data.header=true or data.header=false."
            )
    return False


def _create_missing_column_error(table: Table, key: str, name: str) -> MissingColumnError:
    problem = f"{table.path} has no column '{name}'"
    hint = f"Set columns.{key} to a name, or to a number from 1 to {table.column_count}."
    if table.column_count == 1:
        hint += " Set data.separator=space to split lines at their first spaces."
    if key == "tags" and all(isinstance(cell, list) and cell for cell in table.rows[0].cells):
        hint += f" The columns of the first word are {format_names(cell[0] for cell in table.rows[0].cells)}."
    if table.column_names:
        return MissingColumnError(f"{problem}, only {format_names(table.column_names)}. {hint}")
    hint += " Pass line-aligned files as one argument, as in train.en,train.de."
    return MissingColumnError(f"{problem} and no header. Its first row is {format_names(table.rows[0].cells)}. {hint}")


def _split_selectors(value: str) -> list[str]:
    return [selector.strip() for selector in value.split(",")]


def _find_column_index(table: Table, query: str) -> int | None:
    name = find_column_name(table.path, table.column_names, query)
    return None if name is None else table.column_names.index(name)
