"""Add special tokens to one text or a pair of texts, and truncate or window texts to a maximum length."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tokenizers

from pretrain.data.finetuning.packing import EncodedSequence


@dataclass(frozen=True)
class SpecialTokenTemplate:
    """The special ids in `prefix text suffix` and in `prefix first separator second suffix`."""

    prefix: tuple[int, ...]
    separator: tuple[int, ...]
    suffix: tuple[int, ...]
    has_token_types: bool
    """Whether the second text of a pair has token type 1."""

    @classmethod
    def from_backend(cls, backend: tokenizers.Tokenizer) -> "SpecialTokenTemplate":
        """Infer the template of a Hugging Face tokenizer by encoding a pair of texts."""
        pair = backend.encode("a", "b")
        ids = tuple(pair.ids)
        text_indices = [index for index, is_special in enumerate(pair.special_tokens_mask) if not is_special]
        first_length = len(backend.encode("a", add_special_tokens=False))
        separator = ids[text_indices[first_length - 1] + 1 : text_indices[first_length]]
        return cls(ids[: text_indices[0]], separator, ids[text_indices[-1] + 1 :], pair.type_ids[text_indices[-1]] == 1)

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "SpecialTokenTemplate":
        """Restore a template from the result of `to_dict`."""
        return cls(tuple(record["before"]), tuple(record["between"]), tuple(record["after"]), record["has_types"])

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form that runs and exports store. Its keys must not change."""
        special_ids = {"before": list(self.prefix), "between": list(self.separator), "after": list(self.suffix)}
        return special_ids | {"has_types": self.has_token_types}

    def limit_token_types(self, token_type_count: int) -> "SpecialTokenTemplate":
        """Return a copy that uses token types only if the model has more than one."""
        return replace(self, has_token_types=self.has_token_types and token_type_count > 1)

    def get_token_budget(self, max_length: int, text_count: int) -> int:
        """Return the number of text tokens that fit in `max_length` together with the special tokens."""
        return max_length - len(self.prefix) - len(self.separator) * (text_count - 1) - len(self.suffix)

    def build_sequence(
        self, max_length: int, first_ids: Sequence[int], second_ids: Sequence[int] | None = None
    ) -> EncodedSequence:
        """Add the special tokens, and truncate to `max_length` like the "longest_first" strategy of `transformers`."""
        budget = self.get_token_budget(max_length, 1 if second_ids is None else 2)
        if second_ids is None:
            # An empty text needs a placeholder token if the template adds none, as for a decoder without BOS.
            ids = [*self.prefix, *first_ids[:budget], *self.suffix] or list(self.separator or (0,))
            return EncodedSequence(ids, truncated_token_count=max(len(first_ids) - budget, 0))
        half_budget = (budget + 1) // 2 if len(first_ids) > len(second_ids) else budget // 2
        first_length = min(len(first_ids), max(budget - len(second_ids), half_budget))
        first_segment = [*self.prefix, *first_ids[:first_length], *self.separator]
        ids = [*first_segment, *second_ids[: budget - first_length], *self.suffix]
        truncated_token_count = max(len(first_ids) + len(second_ids) - budget, 0)
        return EncodedSequence(ids, len(first_segment) if self.has_token_types else None, truncated_token_count)


def split_into_windows(token_count: int, window_size: int, overlap: int) -> list[range]:
    """Return sliding windows that cover `range(token_count)`. `overlap` is capped at half of `window_size`."""
    overlap = min(overlap, window_size // 2)
    starts = range(0, max(token_count - overlap, 1), window_size - overlap)
    return [range(start, min(start + window_size, token_count)) for start in starts]
