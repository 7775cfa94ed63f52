"""The schema of a training file, and reading of evaluation or prediction files that may or may not share it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pretrain.config.data import TableConfig
from pretrain.data.finetuning.columns import ColumnSpec
from pretrain.data.finetuning.examples import Dataset, Example, add_table, parse_table, read_dataset
from pretrain.data.finetuning.fields import Field, parse_text
from pretrain.data.readers.delimited import SEPARATORS, find_header
from pretrain.data.readers.discovery import detect_table_format, find_table_files
from pretrain.data.readers.table import MissingColumnError
from pretrain.data.readers.text import TextFileReader
from pretrain.errors import UserError
from pretrain.utils.files import to_path

SAMPLE_LINE_COUNT = 40

Fields = Mapping[str, Field]
ExampleValidator = Callable[[Example], object]


@dataclass(frozen=True)
class TableSchema:
    """The format and columns of a model's training file. Empty for an imported model."""

    format: str | None = None
    """The format that the file name implied."""
    columns: dict[str, str] = field(default_factory=dict)
    """The column of each field, as a `columns.*` value."""
    dialect: dict[str, Any] = field(default_factory=dict)
    """The explicit `data.*` values that apply only to files of this format."""

    @classmethod
    def from_dataset(cls, name: str, dataset: Dataset, config: TableConfig) -> "TableSchema":
        """Describe `dataset`, whose first file is `name`."""
        dialect = config.model_dump(include={"format", "separator", "header", "quotes"}, exclude_none=True)
        return cls(detect_table_format(name), dataset.columns, dialect)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "TableSchema":
        """Restore a schema from its stored form."""
        return cls(record.get("format"), record.get("columns", {}), record.get("splitting", {}))

    def to_dict(self) -> dict[str, Any]:
        """Return the form stored in runs and exports."""
        return {"format": self.format, "columns": dict(self.columns), "splitting": dict(self.dialect)}

    def resolve_fields(self, fields: Fields) -> dict[str, Field]:
        """Make each `required_if_trained` field required if the training file had it, and drop it otherwise."""
        resolved_fields = {}
        for key, spec in fields.items():
            if not (spec.required_if_trained and self.columns):
                resolved_fields[key] = spec
            elif key in self.columns:
                resolved_fields[key] = replace(spec, optional=False)
        return resolved_fields


@dataclass(frozen=True)
class SchemaResolver:
    """Reads files for a trained model.

    The user's `columns` and `config` take precedence, then the training `schema`, then the fields' default names.
    """

    fields: Fields
    default_format: str
    schema: TableSchema
    columns: dict[str, str]
    config: TableConfig
    labels: Sequence[str] | None = None
    """The model's label names, if it has any."""

    def read_labeled(self, names: Sequence[str]) -> Dataset:
        """Read the input and target fields."""
        return self._read_fields(names, self.fields, keep_empty_rows=False)

    def read_unlabeled(self, names: Sequence[str], validate_example: ExampleValidator) -> Dataset:
        """Read the input fields and any `id` column, with one example for each record.

        Args:
            names: Tables, or files with one text per line.
            validate_example: Raises `UserError` for an example that the model could not have been trained on.
        """
        input_fields = {key: spec for key, spec in self.fields.items() if not spec.is_target}
        if self._is_plain_text(next(find_table_files(names)), input_fields, validate_example):
            return read_dataset(names, ColumnSpec(input_fields, {}, keep_empty_rows=True), self.config, "lines")
        return self._read_fields(names, add_id_field(input_fields), keep_empty_rows=True)

    def _read_fields(self, names: Sequence[str], fields: Fields, keep_empty_rows: bool) -> Dataset:
        errors = []
        for columns, config in self._list_candidates(next(find_table_files(names))):
            column_spec = replace(
                _build_column_spec(fields, columns), labels=self.labels, keep_empty_rows=keep_empty_rows
            )
            try:
                return read_dataset(names, column_spec, config, self.default_format)
            except MissingColumnError as error:
                errors.append(error)
        raise errors[0]

    def _list_candidates(self, name: str) -> list[tuple[dict[str, str], TableConfig]]:
        """List the `(columns, config)` pairs with which to try reading a file, in order."""
        file_format = detect_table_format(name)
        dialect = self.schema.dialect if file_format == self.schema.format else {}
        inherited_config = TableConfig(**dialect | self.config.model_dump(exclude_unset=True))
        inherited = self.schema.columns | self.columns, inherited_config
        default = self.columns, self.config
        if not ColumnSpec(self.fields, self.schema.columns).max_column_number:
            return [inherited, default]
        # Column numbers match any table, so try them last, and never for another format that names its columns.
        return [default, inherited] if file_format in (self.schema.format, "csv", "tsv", None) else [default]

    def _is_plain_text(self, name: str, fields: Fields, validate_example: ExampleValidator) -> bool:
        """Return whether a file of unknown format has one text per line. `fields` are the input fields."""
        needs_columns = any(not spec.optional and "text" not in (key, *spec.aliases) for key, spec in fields.items())
        has_table_options = self.config.format or self.config.separator or self.config.header or self.columns
        if detect_table_format(name) or has_table_options or needs_columns:
            return False
        text = TextFileReader(self.config).read_text(to_path(name))
        lines = text.split("\n", SAMPLE_LINE_COUNT)[:SAMPLE_LINE_COUNT]
        if sum("\t" in line.strip() for line in lines) > sum(map(bool, lines)) / 2:
            return False
        for columns, config in self._list_candidates(name):
            file_format = config.format or self.default_format
            column_spec = replace(_build_column_spec(self.fields, columns), keep_empty_rows=True)
            if file_format in ("json", "jsonl"):
                is_table = _parses_as_table(name, text, file_format, config, _build_column_spec(fields, columns))
            elif file_format == "conll" or column_spec.max_column_number:
                # Without a header, valid labels are the only evidence of columns.
                sample = Dataset()
                with suppress(UserError):
                    add_table(
                        sample, parse_table(name, "\n".join(lines), file_format, config, column_spec), column_spec
                    )
                is_table = _count_valid(sample.examples, validate_example) > len(sample.examples) / 2
            else:
                is_table = _has_header(
                    name, text, lines, config, _build_column_spec(add_id_field(self.fields), columns)
                )
            if is_table:
                return False
        return True


def _has_header(name: str, text: str, lines: list[str], config: TableConfig, column_spec: ColumnSpec) -> bool:
    """Return whether `text`, which starts with `lines`, is a table. A line of prose may equal a column name."""
    header = find_header(lines, config.separator or SEPARATORS, column_spec.count_matching_columns)
    match_count = column_spec.count_matching_columns(header.names)
    if not match_count or len(header.names) < 2:
        return False
    is_first_line = not "".join(lines[: header.line_number - 1]).strip()
    if is_first_line and match_count > 1:
        return True
    input_spec = replace(
        column_spec, fields={key: spec for key, spec in column_spec.fields.items() if not spec.is_target}
    )
    return (is_first_line or match_count > 1) and _parses_as_table(name, text, "tsv", config, input_spec)


def _parses_as_table(name: str, text: str, file_format: str, config: TableConfig, column_spec: ColumnSpec) -> bool:
    """Return whether `text` has at least one row, and the columns of `column_spec`."""
    try:
        table = parse_table(name, text, file_format, config, column_spec)
        return bool(table.rows and column_spec.resolve_columns(table))
    except UserError:
        return file_format in ("json", "jsonl") and text.lstrip().startswith(('{"', "[{"))


def add_id_field(fields: Fields) -> dict[str, Field]:
    """Return `fields` with an optional `id` field, which is copied to the predictions."""
    return {**fields, "id": Field(_parse_id, optional=True)}


def _parse_id(value: object) -> int | str | None:
    if isinstance(value, int | None):
        return value
    return parse_text(value if isinstance(value, bytes) else str(value))


def _build_column_spec(fields: Fields, columns: dict[str, str]) -> ColumnSpec:
    return ColumnSpec(fields, {key: column for key, column in columns.items() if key in fields})


def _count_valid(examples: list[Example], validate_example: ExampleValidator) -> int:
    valid_count = 0
    for example in examples:
        with suppress(UserError):
            validate_example(example)
            valid_count += 1
    return valid_count
