"""Column names of published benchmarks, which apply only if a field has no column under its own names."""

import re
from collections.abc import Sequence

from pretrain.data.finetuning.fields import Field, parse_label, parse_number
from pretrain.data.readers.table import match_column_names

TEXT_LAYOUTS = (
    ("question", "sentence"),  # QNLI
    ("question", "passage"),  # BoolQ
    ("#1 String", "#2 String"),  # MRPC
    ("sentence",),  # CoLA, SST-2
    ("question",),
)
# Next to one of these, `question` alone would be half of the input.
SECOND_TEXT_NAMES = ("answer", "context", "paragraph", "document", "response", "choices", "options")
FLAG_NAMES = ("is_duplicate", "similar")
CLASS_NAMES = (*FLAG_NAMES, "gold_label", "quality", "entailment_judgment", "category")
SCORE_NAMES = (*FLAG_NAMES, "relatedness_score", "similarity_score")
COLA_HEADER = ("source", "label", "original_judgment", "sentence")
_COLA_ROWS_PATTERN = re.compile(r"([\w-]+\t[01]\t[*?]*\t[^\t\n]+(\n|\Z)){3}")


def list_layout_names(key: str) -> list[str]:
    """Return the names under which any layout has the field `key`."""
    if key == "label":
        return [*CLASS_NAMES, *SCORE_NAMES]
    index = {"text": 0, "text_pair": 1}.get(key)
    return [] if index is None else [layout[index] for layout in TEXT_LAYOUTS if len(layout) == 2 or index == 0]


def find_text_columns(column_names: Sequence[str]) -> list[str]:
    """Return the names of the text column and of any second text column, or an empty list if no layout matches."""
    for layout in TEXT_LAYOUTS:
        matches = [match_column_names(column_names, name) for name in layout]
        if layout == ("question",) and any(match_column_names(column_names, name) for name in SECOND_TEXT_NAMES):
            continue
        if all(len(names) == 1 for names in matches):
            return [names[0] for names in matches]
    return []


def find_label_column(column_names: Sequence[str], field: Field) -> str | None:
    """Return the name of the only column that a benchmark uses for labels of the type of `field`, or None."""
    queries = CLASS_NAMES if field.parse is parse_label else SCORE_NAMES if field.parse is parse_number else ()
    matches = [name for query in queries for name in match_column_names(column_names, query)]
    return matches[0] if len(matches) == 1 else None


def is_cola_text(text: str) -> bool:
    """Return whether `text` starts like GLUE's CoLA files, which have the columns `COLA_HEADER` and no header."""
    return bool(_COLA_ROWS_PATTERN.match(text))
