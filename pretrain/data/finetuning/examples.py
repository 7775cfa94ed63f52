"""Loads labeled files as examples: the parsed values of a head's fields, with their source location."""

import io
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pretrain.config.data import TableConfig
from pretrain.data.finetuning.columns import ColumnSpec, is_first_row_header
from pretrain.data.finetuning.fields import (
    Version1Cell,
    parse_flag,
    parse_label,
    parse_labels,
    parse_number,
    parse_tags,
    select_number_parser,
)
from pretrain.data.finetuning.layouts import COLA_HEADER, is_cola_text
from pretrain.data.finetuning.row_filters import remove_total_row, remove_unlabeled_rows, unify_label_spellings
from pretrain.data.readers.conll import is_conll_text, parse_conll_table
from pretrain.data.readers.delimited import Header, parse_delimited_table, read_delimited_records
from pretrain.data.readers.discovery import detect_table_format, find_table_files
from pretrain.data.readers.images import parse_image, read_image_table, resolve_image_path
from pretrain.data.readers.json import parse_json_records
from pretrain.data.readers.parquet import ParquetReader
from pretrain.data.readers.table import Row, Table, format_value
from pretrain.data.readers.text import TextFileReader, read_parallel_table, split_parallel_paths
from pretrain.data.readers.tfds import read_tfds_table
from pretrain.errors import UserError
from pretrain.utils.files import to_path
from pretrain.utils.prng import derive_key

MAX_VALIDATION_EXAMPLES = 5000
MAX_REASON_LENGTH = 400  # Characters. A parser may quote its cell.


class NoExamplesError(UserError):
    """A file contains no examples."""


class Example(dict[str, Any]):
    """Parsed values by field name. `location` is the file and position, such as "train.csv, line 12"."""

    def __init__(self, location: str, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.location = location

    def error(self, problem: str) -> UserError:
        """Return a `UserError` that reports `problem` at this example's location."""
        return UserError(f"{self.location}: {problem}")


@dataclass
class Dataset:
    """The examples of one or more files."""

    examples: list[Example] = field(default_factory=list)
    class_names: list[str] | None = None
    """Label names in id order, if a file declares them."""
    summaries: list[str] = field(default_factory=list)
    """One log line per file, with its row count and column mapping."""
    columns: dict[str, str] = field(default_factory=dict)
    """The column of each field in the first file, as a `columns.*` value."""


def read_dataset(names: Sequence[str], column_spec: ColumnSpec, config: TableConfig, default_format: str) -> Dataset:
    """Read labeled files into memory.

    Args:
        names: Files, globs, image directories, comma-separated line-aligned files, or `tfds:NAME`.
        column_spec: The fields to read and their columns.
        config: Format, encoding and dialect options.
        default_format: The format to use if neither `config.format` nor the file name determines one.
    """
    dataset = Dataset()
    for name in find_table_files(names):
        reader = TextFileReader(config)
        table = _read_table(name, reader, column_spec, config, default_format)
        if config.bad_bytes == "replace":
            table.rows = [Row(location, _replace_invalid_text(list(cells), reader)) for location, cells in table.rows]
        if replaced_count := reader.counts["replaced_bytes"]:
            table.notes.append(f"{replaced_count:,} undecodable byte(s) replaced")
        add_table(dataset, table, column_spec, config.skip_unlabeled)
    if column_spec.format_version > 1 and not column_spec.labels:
        for key, spec in column_spec.fields.items():
            if key in dataset.columns and spec.is_target and spec.parse in (parse_label, parse_labels, parse_tags):
                unify_label_spellings(dataset.examples, key)
    return dataset


def _replace_invalid_text(value: Any, reader: TextFileReader) -> Any:
    """Replace the lone surrogates, which JSON escapes can denote, in every string of a nested value."""
    if isinstance(value, list):
        return [_replace_invalid_text(item, reader) for item in value]
    if isinstance(value, dict):
        return {_replace_invalid_text(key, reader): _replace_invalid_text(item, reader) for key, item in value.items()}
    return reader.validate_text(value, 0) if isinstance(value, str) else value


def _read_table(
    name: str, reader: TextFileReader, column_spec: ColumnSpec, config: TableConfig, default_format: str
) -> Table:
    fields = column_spec.fields
    detected_format = detect_table_format(name)
    file_format = config.format or detected_format or default_format
    if detected_format == "tfds":
        return read_tfds_table(name, reader)
    if file_format == "parquet":
        with reader.open_file(to_path(name)) as stream:
            parquet = ParquetReader(stream, in_memory=True)
            rows = [Row(f"row {number}", cells) for number, cells in enumerate(parquet.read_records(), 1)]
        return Table(name, rows, parquet.column_names, class_names=parquet.read_class_names())
    if detected_format == "images":
        if "image" not in fields:
            description = "a directory" if to_path(name).is_dir() else "an image"
            raise UserError(f"{name} is {description}. Pass a file of examples, or a quoted glob.")
        return read_image_table(name, with_labels=any(field.is_target for field in fields.values()))
    if detected_format == "aligned":
        table = read_parallel_table(name, reader, [key for key in fields if not fields[key].optional])
        table.rows = [row for row in table.rows if column_spec.keep_empty_rows or "".join(row.cells).strip()]
        return table
    return parse_table(name, reader.read_text(to_path(name)), file_format, config, column_spec)


def parse_table(name: str, text: str, file_format: str, config: TableConfig, column_spec: ColumnSpec) -> Table:
    """Parse the content of a file in a text format. `column_spec` guides header and separator detection."""
    if file_format in ("json", "jsonl"):
        return Table.from_records(name, parse_json_records(name, text))
    may_be_conll = file_format in ("csv", "tsv") and "tokens" in column_spec.fields and not config.format
    if file_format == "conll" or (may_be_conll and is_conll_text(name, text)):
        return parse_conll_table(name, text, config.separator, column_spec.format_version)
    if file_format == "lines":
        lines = text.removesuffix("\n").split("\n") if text else []
        return Table(name, [Row(f"line {number}", [line]) for number, line in enumerate(lines, 1)], ["text"])
    if file_format == "tsv" and not column_spec.max_column_number and is_cola_text(text):
        records = read_delimited_records(name, io.StringIO(text), Header(0, list(COLA_HEADER), "\t", False), False)
        return Table(name, [Row(f"line {number}", cells) for number, cells in records], list(COLA_HEADER))
    separator = "," if file_format == "csv" else "\t"
    count_matches = column_spec.count_matching_columns
    table = parse_delimited_table(
        name,
        text,
        config,
        separator,
        count_matches,
        column_spec.max_column_number,
        keep_empty_rows=column_spec.keep_empty_rows,
        allow_merged_rows=column_spec.format_version == 1,
    )
    table.is_delimited = True
    return table


def add_table(dataset: Dataset, table: Table, column_spec: ColumnSpec, skip_unlabeled: bool | None = None) -> None:
    """Parse the rows of `table` and append them to `dataset`. `skip_unlabeled` is `data.skip_unlabeled`.

    Raises:
        NoExamplesError: If the table is empty.
        MissingColumnError: If a required field has no column.
        UserError: If a cell is invalid, or the table has different fields than earlier ones.
    """
    if not table.rows:
        raise NoExamplesError(f"{table.path} contains no examples.")
    table.flatten_nested_columns()
    columns = column_spec.resolve_columns(table)
    if table.may_have_header and is_first_row_header(table, columns, column_spec.fields):
        table.column_names = list(table.rows.pop(0).cells)
        if not table.rows:
            raise NoExamplesError(f"{table.path} contains no examples.")
    if column_spec.format_version > 1 and not column_spec.keep_empty_rows:
        target_columns = {key: indices for key, indices in columns.items() if column_spec.fields[key].is_target}
        if table.is_delimited:
            remove_total_row(table, target_columns)
        for key, indices in target_columns.items():
            if column_spec.fields[key].parse is parse_label:
                remove_unlabeled_rows(table, indices[0], column_spec.labels, skip_unlabeled)
    if dataset.examples and (mismatched_keys := (dataset.examples[0].keys() ^ columns.keys()) - {"id"}):
        raise UserError(f"{table.path} and the preceding files must all have or all lack '{min(mismatched_keys)}'.")
    titles = [name.strip() for name in table.column_names] or [f"column {i + 1}" for i in range(table.column_count)]
    dataset.columns = dataset.columns or {
        key: ",".join(titles[index] if table.column_names else str(index + 1) for index in indices)
        for key, indices in columns.items()
    }

    values = {}
    for key, indices in columns.items():
        parse = column_spec.fields[key].parse
        if len(indices) > 1 and parse is not parse_labels:
            raise UserError(f"columns.{key} selects {len(indices)} columns, expected one.")
        column_titles = [titles[index] for index in indices]
        values[key], class_names = _parse_column(table, indices, column_titles, parse, column_spec.format_version)
        if column_spec.fields[key].is_target:
            dataset.class_names = dataset.class_names or class_names
    for row, *cells in zip(table.rows, *values.values(), strict=True):
        dataset.examples.append(Example(f"{table.path}, {row.location}", dict(zip(values, cells, strict=True))))
    dataset.summaries.append(_summarize_table(table, columns, titles))


def _parse_column(
    table: Table, indices: list[int], titles: list[str], parse: Callable[[Any], Any], format_version: int
) -> tuple[list[Any], list[str] | None]:
    """Return a field's value in each row, and the class names that its columns declare."""
    cells = [row.cells[indices[0]] for row in table.rows]
    class_names = table.class_names.get(titles[0])
    if len(indices) > 1:
        cells = [[row.cells[index] for index in indices] for row in table.rows]
        parse, class_names = partial(_parse_multi_hot, titles), titles
    elif parse is parse_number:
        parse, class_names = select_number_parser(cells), None
    elif parse is parse_image:
        table_directory = to_path(table.path).parent
        cells = [resolve_image_path(cell, table_directory) for cell in cells]
    elif class_names:
        cells = [_get_class_name(cell, class_names) for cell in cells]
    elif format_version == 1:
        cells = [Version1Cell(cell) if type(cell) is str else cell for cell in cells]
    values = []
    for row, cell in zip(table.rows, cells, strict=True):
        try:
            values.append(parse(cell))
        except ValueError as error:
            problem = f"invalid {format_value(', '.join(titles))}: {str(error)[:MAX_REASON_LENGTH]}"
            raise UserError(f"{table.path}, {row.location}: {problem}.") from error
    return values, class_names


def _parse_multi_hot(labels: list[str], cells: list[Any]) -> list[str]:
    return [label for label, cell in zip(labels, cells, strict=True) if parse_flag(cell)]


def _get_class_name(cell: Any, class_names: list[str]) -> Any:
    """Map class ids to names. An id out of range maps to None."""
    if isinstance(cell, list):
        return [_get_class_name(item, class_names) for item in cell]
    return class_names[cell] if cell in range(len(class_names)) else None


def _summarize_table(table: Table, columns: dict[str, list[int]], titles: list[str]) -> str:
    parallel_paths = split_parallel_paths(table.path)
    sources = parallel_paths or titles
    parts = [f"{key} from {', '.join(sources[index] for index in indices)}" for key, indices in columns.items()]
    used_indices = {index for indices in columns.values() for index in indices}
    if unused_titles := [title for index, title in enumerate(titles) if index not in used_indices]:
        parts.append(f"not used: {', '.join(title[:40] for title in unused_titles[:12])}")
    name = "Line-aligned files" if parallel_paths else table.path
    return f"{name}: {len(table.rows):,} rows; {'; '.join(parts + table.notes)}"


def split_train_validation(
    examples: list[Example], fraction: float, get_split_key: Callable[[Example], Any]
) -> tuple[list[Example], list[Example]]:
    """Split examples by the hash of their split key, independently of their order.

    Args:
        examples: All examples.
        fraction: Target size of the validation set, capped at `MAX_VALIDATION_EXAMPLES`.
        get_split_key: Examples with equal keys go to the same split.

    Returns:
        The training examples, which are never empty, and the validation examples.
    """
    hashes = [derive_key("holdout", get_split_key(example)) for example in examples]
    group_sizes = Counter(hashes)
    remaining_count = min(fraction * len(examples), MAX_VALIDATION_EXAMPLES)
    validation_hashes = set()
    for group_hash in sorted(group_sizes)[:-1]:
        if remaining_count <= 0:
            break
        validation_hashes.add(group_hash)
        remaining_count -= group_sizes[group_hash]
    train_examples = [example for example, key in zip(examples, hashes, strict=True) if key not in validation_hashes]
    return train_examples, [example for example, key in zip(examples, hashes, strict=True) if key in validation_hashes]
