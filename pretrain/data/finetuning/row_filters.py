"""Removes the rows of a labeled table that are not examples, and unifies equivalent spellings of a label."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pretrain.data.finetuning.fields import parse_label, select_number_parser
from pretrain.data.readers.table import Table, format_names, format_value
from pretrain.errors import UserError

UNLABELED = "-1"  # The convention of the `datasets` library.
NLI_GOLD_LABELS = {"entailment", "neutral", "contradiction", "-"}  # SNLI and MultiNLI mark no consensus with "-".
_INTEGER_PATTERN = re.compile(r"(?:\+|(-))?(0|[1-9][0-9]*)(?:\.0+|,00?)?")
_TOTAL_PATTERN = re.compile(r"((grand |sub-?)?totals?|sum|average|mean|gesamt|summe|итого|всего|разом|合计):?", re.I)
_NUMBER_PATTERN = re.compile(r"[-+\d\s.,%eE]*")


def canonicalize_label(label: str) -> str:
    """Return the same string for spellings that denote one value: `1` and `1.0`, or Unicode NFC and NFD."""
    match = _INTEGER_PATTERN.fullmatch(label)
    return (match[1] or "") + match[2] if match else unicodedata.normalize("NFC", label)


def unify_label_spellings(examples: Sequence[dict[str, Any]], key: str) -> None:
    """Canonicalize, in place, each label of the field `key` that has several spellings. A value may be a list."""
    label_lists = (example[key] if isinstance(example[key], list) else [example[key]] for example in examples)
    canonical_labels = {label: canonicalize_label(label) for label in set().union(*label_lists)}
    spelling_counts = Counter(canonical_labels.values())
    if len(spelling_counts) == len(canonical_labels):
        return
    unified = {label: name if spelling_counts[name] > 1 else label for label, name in canonical_labels.items()}
    for example in examples:
        value = example[key]
        example[key] = [unified[label] for label in value] if isinstance(value, list) else unified[value]


def remove_unlabeled_rows(table: Table, index: int, labels: Sequence[str] | None, skip_unlabeled: bool | None) -> None:
    """Remove the rows whose class is the marker for "no label".

    Args:
        table: The table to change.
        index: The index of the label column.
        labels: The class names, if they are known.
        skip_unlabeled: The value of `data.skip_unlabeled`.

    Raises:
        UserError: If the marker may be a class, or if no row has a label.
    """
    column_name = table.column_names[index] if table.column_names else ""
    row_labels = [_get_canonical_label(row.cells[index]) for row in table.rows]
    marker = "-" if column_name == "gold_label" and NLI_GOLD_LABELS.issuperset(row_labels) else UNLABELED
    if marker not in row_labels or skip_unlabeled is False:
        return
    if skip_unlabeled is None and marker == UNLABELED and column_name not in table.class_names:
        if labels and UNLABELED in map(canonicalize_label, labels):
            return
        counts = Counter(row_labels)
        other_labels = counts.keys() - {UNLABELED}
        if not labels and _is_minus_one_a_class(counts):
            return
        if other_labels and not _is_minus_one_excluded(labels, other_labels):
            raise UserError(
                f"{table.path}, {table.rows[row_labels.index(marker)].location}: the label -1, which "
                f"{counts[UNLABELED]:,} of {counts.total():,} rows have, may mean that a row is unlabeled. The other "
                f"labels are {format_names(sorted(other_labels))}. Set data.skip_unlabeled=true to skip these rows, "
                "or set it to false if -1 is a class."
            )
    table.rows = [row for row, label in zip(table.rows, row_labels, strict=True) if label != marker]
    if not table.rows:
        raise UserError(
            f"{table.path} is unlabeled: every label is {marker}. Use it with 'pretrain predict', or set "
            f"data.skip_unlabeled=false if {marker} is a class."
        )
    table.notes.append(f"skipped {len(row_labels) - len(table.rows):,} unlabeled row(s), whose label is {marker}")


def _get_canonical_label(cell: Any) -> str:
    try:
        return canonicalize_label(parse_label(cell))
    except ValueError:  # Parsing the column reports the cell.
        return ""


def _is_minus_one_a_class(counts: Counter[str]) -> bool:
    """Return whether the label counts are those of a signed scale, such as negative, neutral and positive."""
    other_labels = counts.keys() - {UNLABELED}
    if other_labels == {"0", "1"}:
        return counts[UNLABELED] >= min(counts["0"], counts["1"]) / 2
    return other_labels == {"1"} or any(label.startswith("-") for label in other_labels)


def _is_minus_one_excluded(class_names: Sequence[str] | None, other_labels: set[str]) -> bool:
    """Return whether -1 cannot denote one of `class_names`, as it does in -1, 0, 1 for three named classes."""
    if not class_names:
        return False
    return len(other_labels) >= len(class_names) or not other_labels.isdisjoint(map(canonicalize_label, class_names))


def remove_total_row(table: Table, target_columns: Mapping[str, list[int]]) -> None:
    """Remove a last row that has a caption such as `Total` and the sums or means of the rows above it.

    Raises:
        UserError: If the row has such a caption, and is both an aggregate and labeled like another row, or neither.
    """
    *rows, (location, cells) = table.rows
    filled_indices = [index for index, cell in enumerate(cells) if cell.strip()]
    if len(rows) < 2 or len(cells) < 2 or not filled_indices:
        return
    caption_index, *number_indices = filled_indices
    caption = cells[caption_index].strip()
    if not (_TOTAL_PATTERN.fullmatch(caption) and all(_NUMBER_PATTERN.fullmatch(cells[i]) for i in number_indices)):
        return
    columns = list(zip(*(row.cells for row in table.rows), strict=True))
    target_indices = [index for indices in target_columns.values() for index in indices]
    has_known_label = any(cells[index].strip() and cells[index] in columns[index][:-1] for index in target_indices)
    divisor = len(rows) if caption.lower().startswith(("average", "mean")) else 1
    is_aggregate = not number_indices or any(_ends_with_aggregate(columns[index], divisor) for index in number_indices)
    if has_known_label and not is_aggregate:
        return
    if has_known_label or not is_aggregate:
        raise UserError(
            f"{table.path}, {location}: the last row starts with {format_value(caption)}, so it may be a row of "
            "totals. Remove it, or move it up if it is an example."
        )
    table.rows.pop()
    table.notes.append(f"skipped the row of totals on {location}")


def _ends_with_aggregate(column: Sequence[str], divisor: int) -> bool:
    """Return whether the last cell is the sum of the others divided by `divisor`, up to rounding."""
    with suppress(ValueError):
        *numbers, aggregate = map(select_number_parser(column), filter(str.strip, column))
        return math.isclose(sum(numbers) / divisor, aggregate, rel_tol=1e-3, abs_tol=0.005)
    return False
