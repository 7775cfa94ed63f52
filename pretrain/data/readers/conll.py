"""Reader for CoNLL files: one word per line, and a blank line after each sentence."""

import re
from collections import Counter

from pretrain.config.parsing import normalize_key
from pretrain.data.readers.delimited import MAX_HEADER_LENGTH, MAX_HEADER_LINE, Record, find_common_length, split_line
from pretrain.data.readers.table import Row, Table
from pretrain.errors import UserError

FIELD_BY_ALIAS = {
    **dict.fromkeys(["token", "tokens", "word", "words", "form", "text"], "tokens"),
    **dict.fromkeys(["tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "entity"], "tags"),
}
SAMPLE_LINE_COUNT = 1000
_TAG_PATTERN = re.compile(r"O|[BIESLU]-.+", re.IGNORECASE)
_CHUNK_TAG_PATTERN = re.compile(r"O|[BIES]-(NP|VP|PP|ADJP|ADVP|SBAR|PRT|CONJP|INTJ|LST|UCP|NC|VC|PC)")
_WORD_ID_PATTERN = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U has ranges (2-3) and empty nodes (4.1).
_BYTE_ORDER_MARK_PATTERN = re.compile(r"^\ufeff(?![ \t,;]+[^\s,;])", re.MULTILINE)  # Unless it is a tagged word.
_QUOTED_WORD_PATTERN = re.compile(r'"[^",]*+(,|"")([^"]|"")*+"\t')  # Spreadsheets quote words that contain , or ".


def parse_conll_table(path: str, text: str, separator: str | None, format_version: int = 2) -> Table:
    """Parse `text` into one row per sentence, with a list in each cell.

    Args:
        path: File name for error messages.
        text: Content of the file.
        separator: The column separator, or None to detect it.
        format_version: Version 1 runs read multiword tokens and empty nodes as words, and the last column as tags.

    Returns:
        A table whose word column is named `tokens`. A column is named `tags` only if no other could hold the tags.
    """
    lines = (_BYTE_ORDER_MARK_PATTERN.sub("", text) if format_version > 1 and "\ufeff" in text else text).split("\n")
    separator = separator or _detect_separator(lines[:SAMPLE_LINE_COUNT])
    if separator == "\t" and '"' in text and all(_QUOTED_WORD_PATTERN.match(line) for line in lines if '"' in line):
        lines = ["\t".join(split_line(line, separator)) if '"' in line else line for line in lines]
    header_line, names = _find_header(lines, separator)
    sentences = _split_sentences(lines, header_line, separator, format_version)

    records = [record for sentence in sentences for record in sentence]
    column_count = len(names) or find_common_length(records)
    for line_number, cells in records:
        if len(cells) != column_count:
            hint = "If this line is a title, remove it." if line_number == records[0][0] else "Correct the line."
            raise UserError(f"{path}, line {line_number}: {len(cells)} column(s), expected {column_count}. {hint}")

    rows = [Row(f"sentence at line {sentence[0][0]}", _get_columns(sentence)) for sentence in sentences if sentence]
    if rows and not names:
        names = _infer_column_names(_get_columns(records), format_version)
    return Table(path, rows, names, notes=[f"the header is on line {header_line}"] if header_line else [])


def is_conll_text(path: str, text: str) -> bool:
    """Return whether a CSV or TSV file has one tagged word per row, as opposed to one sentence per row."""
    lines = text.split("\n", SAMPLE_LINE_COUNT)[:SAMPLE_LINE_COUNT]
    separator = _detect_separator(lines)
    rows = [_split_cells(line, separator) for line in lines] if separator != " " else []
    tagged_count = sum(any(_TAG_PATTERN.fullmatch(cell) and " " not in cell for cell in cells[1:]) for cells in rows)
    is_conll = tagged_count > sum(map(bool, rows)) / 2
    if is_conll and len(rows) == SAMPLE_LINE_COUNT and all(rows[MAX_HEADER_LINE:]):
        raise UserError(f"{path} has one word per row, but no empty row between sentences. Add one after each.")
    return is_conll


def _split_sentences(lines: list[str], header_line: int, separator: str, format_version: int) -> list[list[Record]]:
    """Group the words after `header_line` into sentences, omitting the lines that are not words."""
    rows = [_split_cells(line, separator) for line in lines[header_line:]]
    is_current = format_version > 1
    header_cells = _split_cells(lines[header_line - 1], separator) if header_line and is_current else None
    words = [cells for cells in rows if cells and not cells[0].startswith(("#", "-DOCSTART-"))]
    has_word_ids = is_current and _has_word_ids(words)
    known_tags = {(len(cells), cells[-1]) for cells in words if is_current and len(cells) > 1}
    sentences: list[list[Record]] = [[]]
    for line_number, cells in enumerate(rows, header_line + 1):
        if not cells or cells[0] == "-DOCSTART-" or cells == header_cells:
            sentences.append([])
            continue
        if has_word_ids:
            is_word = cells[0].isdecimal()
        elif sentences[-1]:
            is_word = True
        else:
            has_known_tag = (len(cells), cells[-1]) in known_tags and "=" not in cells
            is_word = has_known_tag or not _is_comment(lines[line_number - 1], cells)
        if is_word:
            sentences[-1].append((line_number, cells))
    return sentences


def _has_word_ids(words: list[list[str]]) -> bool:
    """Return whether the first column numbers the words, in which case no word's line starts with `#`."""
    is_numbered = all(len(cells) > 1 and _WORD_ID_PATTERN.fullmatch(cells[0]) for cells in words)
    return is_numbered and any(cells[0] == "1" and not _TAG_PATTERN.fullmatch(cells[1]) for cells in words)


def _get_columns(records: list[Record]) -> list[list[str]]:
    return [[cells[index] for _, cells in records] for index in range(len(records[0][1]))]


def _detect_separator(lines: list[str]) -> str:
    lines = [line for line in lines if not line.startswith("# ")]
    if sum("\t" in line for line in lines) > len(lines) / 4:
        return "\t"
    for separator in ";,":  # Spreadsheet exports.
        count = sum(separator in line and " " not in line.strip().replace(f"{separator} ", separator) for line in lines)
        if count > sum(map(bool, lines)) / 2:
            return separator
    return " "


def _split_cells(line: str, separator: str) -> list[str]:
    """Split on `separator` only, because a word may be a no-break space or a quotation mark."""
    if separator in ";,":
        return [cell.strip(" ") for cell in split_line(line[:MAX_HEADER_LENGTH], separator)]
    line = line.strip(" \t")
    return [cell.strip(" ") for cell in line.split(separator) if cell or separator != " "] if line else []


def _find_header(lines: list[str], separator: str) -> tuple[int, list[str]]:
    """Return the number and column names of the first line that names both words and tags, or `(0, [])`."""
    for line_number, line in enumerate(lines[:MAX_HEADER_LINE], 1):
        names = _split_cells(line, separator)
        if line.startswith("#") or any(map(_TAG_PATTERN.fullmatch, names)):
            continue
        indices = {FIELD_BY_ALIAS.get(normalize_key(name)): index for index, name in enumerate(names)}
        next_rows = (_split_cells(text, separator) for text in lines[line_number : line_number + MAX_HEADER_LINE])
        if "tokens" in indices and "tags" in indices and len(names) in map(len, next_rows):
            names[indices["tokens"]], names[indices["tags"]] = "tokens", "tags"
            return line_number, names
    return 0, []


def _is_comment(line: str, cells: list[str]) -> bool:
    is_tagged_hash_sign = cells[0] == "#" and _TAG_PATTERN.fullmatch(cells[-1]) and "=" not in cells
    return (line == "#" or line.startswith("# ")) and not is_tagged_hash_sign


def _infer_column_names(columns: list[list[str]], format_version: int) -> list[str]:
    names = [f"column {number}" for number in range(1, len(columns) + 1)]
    word_index = 1 if len(columns) > 1 and all(cell[:1].isdigit() for cell in columns[0]) else 0  # Skip word ids.
    tag_indices = [index for index, column in enumerate(columns) if _is_tag_column(column)]
    candidates = list(range(word_index + 1, len(columns)))
    candidates = [index for index in candidates if index in tag_indices] or candidates
    if format_version == 1:
        candidates = candidates[-1:]
    elif len(columns) == 2 and tag_indices == [0]:  # The MIT corpora put the tag first.
        word_index, candidates = 1, [0]
    elif tag_indices:
        # CoNLL-2003 has chunk tags before its entity tags. A column with only O names no entity.
        entity_indices = [index for index in candidates if not all(map(_CHUNK_TAG_PATTERN.fullmatch, columns[index]))]
        candidates = entity_indices or candidates[-1:]
    names[word_index] = "tokens"
    if len(candidates) == 1:
        names[candidates[0]] = "tags"
    return names


def _is_tag_column(cells: list[str]) -> bool:
    return sum(count for cell, count in Counter(cells).items() if _TAG_PATTERN.fullmatch(cell)) > len(cells) / 2
