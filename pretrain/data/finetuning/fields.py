"""Field declarations for heads, and cell parsers. Each parser raises `ValueError` with the reason for a bad cell."""

import ast
import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pretrain.config.parsing import AMBIGUOUS_NUMBER_PATTERN, DECIMAL_COMMA_PATTERN
from pretrain.data.readers.table import format_value

_FLAGS = {"0": False, "0.0": False, "false": False, "no": False, "1": True, "1.0": True, "true": True, "yes": True}


@dataclass(frozen=True)
class Field:
    """One value of an example, read from the column with the field's name or the one that `columns.NAME` selects."""

    parse: Callable[[Any], Any]
    """Converts a cell to the field's value, or raises `ValueError`."""
    aliases: tuple[str, ...] = ()
    """Other column names that are recognized without `columns.NAME`."""
    optional: bool = False
    """Whether a file may lack the column."""
    is_target: bool = False
    """Targets are needed for training and evaluation, but not for prediction."""
    required_if_trained: bool = False
    """For an optional field: a trained model requires it if its training data had it, and otherwise ignores it."""


class Version1Cell(str):
    r"""A cell of a version 1 run, which `parse_literal` never parses as JSON: `\/` and `null` differ in Python."""


def parse_text(value: Any) -> str:
    """Parse a string, UTF-8 bytes or a number as text."""
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("the value is missing" if value is None else f"expected text, got {type(value).__name__}")
    try:
        str(value).encode()
    except UnicodeEncodeError as error:  # JSON can represent a lone surrogate.
        character = error.object[error.start]
        raise ValueError(f"{character!r} is not valid Unicode; set data.bad_bytes=replace to replace it") from None
    return str(value)


def parse_label(value: Any) -> str:
    """Parse a label verbatim: `NA`, `no` and `007` stay strings."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("the value is missing")
    if isinstance(value, bool):
        return str(value).lower()
    label = parse_text(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    if not label:
        raise ValueError("the value is empty")
    return label


def parse_number(value: Any) -> float:
    """Parse a finite number."""
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    hint = "; write it without a comma" if "," in str(value) else ""
    raise ValueError(f"{format_value(value)} is not a number{hint}")


def parse_flag(value: Any) -> bool:
    """Parse 0 or 1, true or false, yes or no."""
    if (flag := _FLAGS.get(str(value).strip().lower().replace(",", "."))) is None:
        raise ValueError(f"expected 0 or 1, got {format_value(value)}")
    return flag


def parse_labels(value: Any) -> list[str]:
    """Parse a list of labels, or a string of labels separated by commas, semicolons or vertical bars."""
    return [parse_label(item) for item in _parse_list(value, r"[,;|]") if item != ""]


def parse_words(value: Any) -> list[str]:
    """Parse a list of words, or a string of words separated by whitespace."""
    return [parse_text(item) for item in _parse_list(value, r"\s+") if item != "" or not isinstance(value, str)]


def parse_tags(value: Any) -> list[str]:
    """Parse a list of tags, converting O and the scheme prefixes to uppercase."""
    return [re.sub(r"^(o$|[bieslu]-)", lambda match: match[0].upper(), tag) for tag in parse_words(value)]


def parse_literal(value: Any) -> Any:
    """Parse a list or dict that pandas or JSON serialized into a cell. Return any other value unchanged."""
    if isinstance(value, str) and value.strip().startswith(("[", "{")):
        for parse in (ast.literal_eval,) if isinstance(value, Version1Cell) else (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def select_number_parser(column: Sequence[Any]) -> Callable[[Any], float]:
    """Select the parser for a numeric column.

    The comma in `1,234` is ambiguous. The column uses decimal commas if it has any cell like `1,23` or `0,123`.
    """
    cells = (cell.strip() for cell in column if isinstance(cell, str))
    if any(DECIMAL_COMMA_PATTERN.fullmatch(cell) and not AMBIGUOUS_NUMBER_PATTERN.fullmatch(cell) for cell in cells):
        return _parse_decimal_comma_number
    return parse_number


def _parse_decimal_comma_number(value: Any) -> float:
    if isinstance(value, str) and "." in value and AMBIGUOUS_NUMBER_PATTERN.fullmatch(value.strip()):
        raise ValueError(f"the column has decimal commas, so '.' in {value!r} may be a thousands separator; remove it")
    return parse_number(value.replace(",", ".") if isinstance(value, str) else value)


def _parse_list(value: Any, separator_pattern: str) -> Sequence[Any]:
    value = parse_literal(value)
    if isinstance(value, list | tuple):
        return value
    text = value if isinstance(value, str) else parse_label(value)
    return [item.strip() for item in re.split(separator_pattern, text)]
