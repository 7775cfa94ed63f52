"""Normalizes the different spellings of one key, choice or number."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args, get_origin

DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "f16", "float16": "f16"}
DECIMAL_COMMA_PATTERN = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def normalize_key(key: str) -> str:
    """Convert to lower case, and replace spaces and hyphens with underscores."""
    return re.sub(r"[\s-]+", "_", key.strip().casefold())


def normalize_choice(text: str) -> str:
    """Normalize like a key, and expand dtype aliases such as `bf16`."""
    return DTYPE_ALIASES.get(normalize_key(text), normalize_key(text))


def list_allowed_types(annotation: Any) -> Iterator[Any]:
    """Yield the types and literal values that a type annotation allows."""
    generic_type, arguments = get_origin(annotation), get_args(annotation)
    if generic_type in (None, tuple, dict):
        yield generic_type or annotation
    elif generic_type is Literal:
        yield from arguments
    else:
        for argument in arguments[:1] if generic_type is Annotated else arguments:
            yield from list_allowed_types(argument)


def coerce_value(text: str, annotation: Any) -> Any:
    """Convert text such as `AdamW`, `0,001` or `1e5` to a value that a field of type `annotation` accepts.

    Raises:
        ValueError: If the number contains what could be a decimal or a thousands separator.
    """
    allowed = list(list_allowed_types(annotation))
    for choice in allowed:
        if isinstance(choice, str) and normalize_key(choice) == normalize_choice(text):
            return choice
    if int not in allowed and float not in allowed:
        return text
    number = text.strip()
    if AMBIGUOUS_NUMBER_PATTERN.fullmatch(number) and ("," in number or int in allowed):
        options = f"{re.sub('[.,]', '', number)} or {float(number.replace(',', '.')):g}"
        raise ValueError(f"'{number[-4]}' can be a decimal or a thousands separator. Write {options}")
    if DECIMAL_COMMA_PATTERN.fullmatch(number):
        number = number.replace(",", ".")
    return float(number) if re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d\d?", number) else number
