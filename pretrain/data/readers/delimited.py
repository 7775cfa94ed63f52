"""Reader for CSV, TSV and other delimited text, with detection of the header, separator and quoting."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from pretrain.config.data import TableConfig
from pretrain.data.readers.table import Row, Table
from pretrain.data.readers.text import MAX_LINE_LENGTH
from pretrain.errors import UserError

MAX_HEADER_LINE = 20  # A header may follow a title or empty rows.
MAX_HEADER_LENGTH = 2**17  # Characters.
SEPARATORS = ("\t", ";", "|", ",")  # In order of increasing frequency in prose.
SAMPLE_ROW_COUNT = 200

Record = tuple[int, list[str]]
"""The 1-based line number at which a row starts, and its cells."""
MatchCounter = Callable[[list[str]], int]
"""Returns the number of expected column names among the cells of a line."""


class Header(NamedTuple):
    """A header line and the dialect under which it was parsed."""

    line_number: int
    names: list[str]
    separator: str
    skip_spaces: bool  # Whether a space follows each separator.


def split_line(line: str, separator: str) -> list[str]:
    """Split one line into cells, dropping the trailing empty cells that spreadsheets add."""
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def find_header(
    lines: Iterable[str], separators: Sequence[str], count_matches: MatchCounter, stop_early: bool = False
) -> Header:
    """Find the first line and separator that yield the most expected column names.

    Args:
        lines: Lines of the file. At most `MAX_HEADER_LINE` are consumed.
        separators: Candidate separators, in order of preference.
        count_matches: Scores a candidate header.
        stop_early: Return the first line with any match and consume no further line, so that a stream can continue.

    Returns:
        The best candidate. If nothing matches, this is the first non-empty line.
    """
    header, best_score = Header(1, [], separators[0], False), (0, False)
    for line_number, line in enumerate(itertools.islice(lines, MAX_HEADER_LINE), 1):
        for separator in separators:
            names = split_line(line[:MAX_HEADER_LENGTH], separator)
            score = (count_matches(names), bool(names))
            if score > best_score:
                header, best_score = Header(line_number, names, separator, f"{separator} " in line), score
            if stop_early and score[0]:
                return header
    return header


def read_delimited_records(
    path: object, lines: Iterable[str], header: Header, quoted: bool | None, keep_empty_rows: bool = False
) -> Iterator[Record]:
    """Yield the rows in `lines`, except the repeated headers of concatenated files.

    Args:
        path: File name for error messages.
        lines: The lines after `header`.
        header: The dialect. If it has names, every row must have as many cells.
        quoted: Whether `"` quotes a field. None is like True, but a field that may have merged rows is an error.
        keep_empty_rows: Yield rows whose cells are all empty. A blank line is a row only under a one-column header.
    """
    csv.field_size_limit(MAX_LINE_LENGTH)
    quoting = csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL
    _, names, separator, skip_spaces = header
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces, quoting=quoting, strict=True)  # type: ignore[arg-type]
    line_number = header.line_number + 1
    deferred_error, has_multiline_field = None, False
    try:
        for cells in reader:
            last_line_number = header.line_number + reader.line_num
            if quoted is None and last_line_number > line_number:
                if not _may_be_merged_rows(cells, separator, skip_spaces):
                    has_multiline_field = True
                elif separator == "\t" or last_line_number > line_number + 1:
                    raise _create_merged_rows_error(path, line_number, last_line_number)
                else:  # Two lines can match by chance, so the file's other multi-line fields decide.
                    deferred_error = deferred_error or _create_merged_rows_error(path, line_number, last_line_number)
            if any(cell.strip() for cell in cells):
                row = _trim_row(path, line_number, cells, len(names)) if names else cells
                if len(names) < 2 or row[1:] != names[1:] or row[0].strip('\ufeff"') != names[0]:
                    yield line_number, row
            elif keep_empty_rows and (len(cells) > 1 or len(names) == 1):
                yield line_number, [""] * len(names) or cells
            line_number = last_line_number + 1
    except csv.Error as error:
        raise _create_row_error(path, line_number, str(error)) from error
    if deferred_error and not has_multiline_field:
        raise deferred_error


def parse_delimited_table(
    path: str,
    text: str,
    config: TableConfig,
    default_separator: str,
    count_matches: MatchCounter,
    min_columns: int,
    *,
    keep_empty_rows: bool = False,
    allow_merged_rows: bool = False,
) -> Table:
    """Parse `text` into a table, detecting whatever `config` leaves unset.

    Args:
        path: File name for error messages.
        text: Content of the file.
        config: Explicit `separator`, `header` and `quotes` options.
        default_separator: The separator that the file's suffix implies.
        count_matches: Scores a candidate header.
        min_columns: The highest column number that the user selected, or 0.
        keep_empty_rows: Return a row for every record: keep empty rows, and never skip a record as a title.
        allow_merged_rows: Accept a quoted field whose lines are each a complete row.
    """
    read_rows = partial(_read_rows, path, config.quotes, keep_empty_rows, allow_merged_rows)
    lines = list(io.StringIO(text))
    while keep_empty_rows and lines and lines[-1] == "\n":
        lines.pop()
    if config.separator == " ":
        # The last column takes the rest of the line.
        split_lines = (line.rstrip("\n").split(None, max(min_columns, 1) - 1) for line in lines)
        records = [(line_number, cells) for line_number, cells in enumerate(split_lines, 1) if cells]
        return _build_table(path, _build_rows(path, records, min_columns), config.header)

    separators = [config.separator] if config.separator else [default_separator, *SEPARATORS]
    header = find_header(lines, separators, count_matches)
    has_header = count_matches(header.names) and config.header is not False
    if has_header and keep_empty_rows and not config.header and count_matches(header.names) == 1:
        # One name is weak evidence of a header if a line above it has the shape of a record.
        title_lines = (line[:MAX_HEADER_LENGTH] for line in lines[: header.line_number - 1])
        has_header = all(len(split_line(line, header.separator)) < len(header.names) for line in title_lines)
    if has_header:
        notes = [f"the header is on line {header.line_number}"] if header.line_number > 1 else []
        return Table(path, read_rows(lines[header.line_number :], header), header.names, notes)

    separator = config.separator or max(SEPARATORS, key=lambda option: _score_separator(lines, option, min_columns))
    if not min_columns and not config.header:
        # No column can be resolved. Keep only the first row, which the error message will quote.
        return Table(path, [Row("line 1", line.strip().split(separator)) for line in lines if line.strip()][:1])
    has_spaces = all(line.count(separator) == line.count(f"{separator} ") for line in lines[:SAMPLE_ROW_COUNT])
    rows = read_rows(lines, Header(0, [], separator, has_spaces))
    return _build_table(path, rows, config.header)


def find_common_length(records: Iterable[Record]) -> int:
    """Return the most common number of cells per record, or 0 if there are no records."""
    counts = Counter(len(cells) for _, cells in records)
    return max(counts, key=counts.__getitem__, default=0)


def _build_table(path: str, rows: list[Row], has_header: bool | None) -> Table:
    """Build a table from rows among which no expected column name was found."""
    if has_header and rows:
        # Skip a title, which a spreadsheet pads with empty cells.
        header_index = next((index for index, row in enumerate(rows[:MAX_HEADER_LINE]) if any(row.cells[1:])), 0)
        return Table(path, rows[header_index + 1 :], list(rows[header_index].cells))
    return Table(path, rows, may_have_header=has_header is None)


def _score_separator(lines: list[str], separator: str, min_columns: int) -> float:
    """Return the largest fraction of rows that `separator` splits into the same, sufficient number of cells."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    rows = csv.reader((line[:MAX_HEADER_LENGTH] for line in lines[: 5 * SAMPLE_ROW_COUNT]), delimiter=separator)
    counts = Counter(map(len, itertools.islice(filter(any, rows), SAMPLE_ROW_COUNT)))
    row_count = max((count for length, count in counts.items() if length >= max(min_columns, 2)), default=0)
    return round(row_count / max(counts.total(), 1), 1)


def _may_be_merged_rows(cells: list[str], separator: str, skip_spaces: bool) -> bool:
    """Return whether each line of a multi-line row would be a complete row if its quotation marks were literal."""
    lines = [line for line in separator.join(cells).split("\n") if line]
    if len(lines) < 2 or any(line.count(separator) != len(cells) - 1 for line in lines):
        return False
    if separator == "\t":
        return True
    # Other separators occur in prose, where a space or a line break follows them.
    is_prose = any(f"{separator} " in cell or f"{separator}\n" in cell for cell in cells)
    return len(cells) > 1 and (skip_spaces or not is_prose)


def _read_rows(
    path: str, quotes: bool | None, keep_empty_rows: bool, allow_merged_rows: bool, lines: list[str], header: Header
) -> list[Row]:
    """Read all rows. With `quotes=None`, detect whether a TSV file uses quoting."""

    def parse_rows(quoted: bool | None) -> list[Row]:
        quoted = True if quoted is None and allow_merged_rows else quoted
        return _build_rows(path, list(read_delimited_records(path, lines, header, quoted, keep_empty_rows)))

    if quotes is not None or header.separator != "\t":
        return parse_rows(quotes)
    # Many TSV files do not quote. Parsed with quoting, a stray quotation mark breaks a row or merges several.
    try:
        unquoted_rows = parse_rows(False)
    except UserError:
        return parse_rows(None)
    try:
        quoted_rows = parse_rows(True)
    except UserError:
        return unquoted_rows
    if len(quoted_rows) == len(unquoted_rows):
        return quoted_rows
    # Any text parses as one unquoted column, so that is no evidence against quoting.
    return parse_rows(None) if len(unquoted_rows[0].cells) == 1 else unquoted_rows


def _build_rows(path: str, records: list[Record], column_count: int = 0) -> list[Row]:
    """Convert records to rows of `column_count` cells, by default the most common count."""
    column_count = column_count or find_common_length(records)
    return [Row(f"line {number}", _trim_row(path, number, cells, column_count)) for number, cells in records]


def _trim_row(path: object, line_number: int, cells: list[str], column_count: int) -> list[str]:
    """Return the first `column_count` cells. Any further cells must be empty."""
    if len(cells) < column_count or "".join(cells[column_count:]).strip():
        raise _create_row_error(path, line_number, f"{len(cells)} field(s), expected {column_count}")
    return cells[:column_count]


def _create_merged_rows_error(path: object, first_line_number: int, last_line_number: int) -> UserError:
    return UserError(
        f"{path}, lines {first_line_number} to {last_line_number}: quotation marks join these lines into one row, but "
        "each is a complete row. Set data.quotes=false if quotation marks in this file are literal text, or "
        "data.quotes=true if they enclose fields."
    )


def _create_row_error(path: object, line_number: int, reason: str) -> UserError:
    hint = " If this line is a title, remove it or select the columns by name." if line_number == 1 else ""
    return UserError(
        f"{path}, line {line_number}: malformed row ({reason}). Quote fields that contain a separator or a quotation "
        f"mark, or set data.quotes=false if quotation marks in this file are literal text.{hint}"
    )
