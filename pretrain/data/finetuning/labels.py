"""The label set of a head: its config, its order, and the mapping from names to ids."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, field_validator

from pretrain.config.base import BaseConfig
from pretrain.data.finetuning.examples import Example
from pretrain.data.finetuning.row_filters import canonicalize_label
from pretrain.data.readers.table import format_names, format_value
from pretrain.errors import UserError
from pretrain.utils.files import to_local_path

BaseRate = Annotated[float, Field(gt=0, lt=1)]


class LabelConfig(BaseConfig):
    """Config keys shared by heads that predict labels."""

    labels: tuple[str, ...] | None = None
    """Label names in id order: comma-separated, or a file with one per line. Default: those in the data, sorted."""
    label_ids: bool | None = None
    """Whether 0, 1, ... in the data are indices into `labels`. Default: true if the label order was specified."""

    @field_validator("labels", mode="before")
    @classmethod
    def _parse_labels(cls, value: Any) -> Any:
        if isinstance(value, str):
            path = to_local_path(value)
            if "," not in value and not path.is_file():
                raise UserError(f"head.labels={value} is neither a file nor a comma-separated list of names.")
            is_list = "," in value and not (len(value) < 256 and path.is_file())
            names = value.strip("[]").split(",") if is_list else path.read_text("utf-8-sig").splitlines()
            value = [name.strip() for name in names if name.strip()]
        if value and (duplicates := [name for name, count in Counter(value).items() if count > 1]):
            raise UserError(f"head.labels lists {format_value(duplicates[0])} twice. Remove one.")
        return value and tuple(map(str, value))

    def resolve_labels(self, class_names: Sequence[str] | None, observed_labels: Iterable[str]) -> Self:
        """Return a copy with `labels` and `label_ids` set.

        Args:
            class_names: Names from the file's metadata, used if `labels` is unset.
            observed_labels: The distinct labels in the data, in order, used if neither is set.
        """
        declared_labels = self.labels or class_names
        labels = tuple(declared_labels or observed_labels)
        if not declared_labels:
            spellings: dict[str, str] = {}
            for label in labels:
                if (first_spelling := spellings.setdefault(_normalize_label(label), label)) != label:
                    hint = "Set head.labels, with both if they are distinct, or else with the spelling to keep."
                    pair = f"{format_value(first_spelling)} and {format_value(label)}"
                    raise UserError(f"The labels {pair} may be the same label. {hint}")
        label_ids = bool(declared_labels) if self.label_ids is None else self.label_ids
        return self.model_copy(update={"labels": labels, "label_ids": label_ids})


def _normalize_label(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def clip_base_rate(fraction: float) -> float:
    """Clip the fraction of positive labels to [1e-4, 0.5] and round it to four decimals."""
    return round(min(max(fraction, 1e-4), 0.5), 4)


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Return the distinct labels: integers first, in numeric order, then the others in lexicographic order."""
    return sorted(set(labels), key=lambda name: (int(name) if re.fullmatch(r"-?\d{1,18}", name) else math.inf, name))


class LabelEncoder:
    """Maps label names to ids, and counts each inexact match in `warning_counts`."""

    def __init__(self, config: LabelConfig, warning_counts: Counter[str]) -> None:
        self.names = config.labels or ()
        self.ids = {name: index for index, name in enumerate(self.names)}
        accepts_ids = config.label_ids and not any(name.isdecimal() for name in self.names)
        self._ids_by_numeral = {str(index): index for index in range(len(self.names))} if accepts_ids else {}
        self._names_by_spelling: dict[str, list[str]] = {}
        for name in self.names:
            self._names_by_spelling.setdefault(_normalize_label(canonicalize_label(name)), []).append(name)
        self._warning_counts = warning_counts

    def get_id(self, label: str, example: Example) -> int:
        """Return the id of `label`. Raises `UserError`, with the location of `example`, if it is unknown."""
        if label in self.ids:
            return self.ids[label]
        canonical_label = canonicalize_label(label)
        if canonical_label in self.ids:
            return self.ids[canonical_label]
        if canonical_label in self._ids_by_numeral:
            self._warning_counts[f"label(s) were numbers, and were read as 0={self.names[0]} and so on"] += 1
            return self._ids_by_numeral[canonical_label]
        matches = self._names_by_spelling.get(_normalize_label(canonical_label), [])
        if len(matches) == 1:
            self._warning_counts[f"label(s) {format_value(label)} were read as {format_value(matches[0])}"] += 1
            return self.ids[matches[0]]
        problem = f"the label {format_value(label)} is unknown. The {len(self.names)} labels are "
        problem += format_names(self.names)
        raise example.error(f"{problem}. Correct it, or add it to head.labels and train again.")
