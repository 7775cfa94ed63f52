"""Tokenizes a rendered conversation, in which only the template may produce special tokens."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.chat_rendering import BLOCK_END, BLOCK_START, Span

# Unicode noncharacters. ESCAPE follows each character of a special token in data; ALIAS delimits a special id.
ESCAPE, ALIAS = "\ufdd2\ufdd3"
RESERVED_PATTERN = re.compile(f"[{BLOCK_START}{BLOCK_END}{ESCAPE}{ALIAS}]")


class ChatEncoder:
    """Encodes the whole text in one call, as `transformers` does: the tokens after a special token depend on it.

    Attributes:
        special_ids: The id of each special token.
        special_pattern: Matches the special tokens that are not escaped.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.special_ids = {tokenizer.pieces[index]: int(index) for index in np.flatnonzero(tokenizer.is_special)}
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        self.special_pattern = re.compile(f"(?:{'|'.join(map(re.escape, longest_first))})(?!{ESCAPE})")

    def escape_data(self, value: Any) -> Any:
        """Return a copy of a JSON value in whose strings `encode` treats special tokens as ordinary text."""
        if isinstance(value, str):
            value.encode()  # Raises a ValueError for a lone surrogate.
            text = RESERVED_PATTERN.sub("\ufffd", value)
            return self.special_pattern.sub(lambda match: ESCAPE.join(match[0]) + ESCAPE, text)
        if isinstance(value, dict):
            return {self.escape_data(key): self.escape_data(item) for key, item in value.items()}
        return list(map(self.escape_data, value)) if isinstance(value, list | tuple) else value

    def encode(self, text: str, spans: Sequence[Span] = ()) -> tuple[list[int], list[bool]]:
        """Return the token ids of `text`, and a mask that is true for the tokens that overlap one of `spans`."""
        if ESCAPE not in text:
            encoding = self._backend.encode(text, add_special_tokens=False)
            ids = encoding.ids
            special_count = self.tokenizer.is_special[ids].sum()
            # There are more if a normalizer turns data into a special token, or if a token is unknown.
            if special_count <= len(self.special_pattern.findall(text)):
                return ids, _compute_mask(encoding, spans)
        return self._encode_with_aliases(text, spans)

    def decode(self, ids: Sequence[int]) -> str:
        """Convert token ids to text, including special tokens."""
        return self._backend.decode(ids, skip_special_tokens=False)

    def _encode_with_aliases(self, text: str, spans: Sequence[Span]) -> tuple[list[int], list[bool]]:
        """Encode with a backend that matches an alias of each special token, and not the token itself."""

        def insert_aliases(part: str) -> str:
            aliased_part = self.special_pattern.sub(lambda match: _format_alias(self.special_ids[match[0]]), part)
            return aliased_part.replace(ESCAPE, "")

        backend, alias_to_id = self._alias_backend
        encoding = backend.encode(insert_aliases(text), add_special_tokens=False)
        spans = [(len(insert_aliases(text[:start])), len(insert_aliases(text[:stop]))) for start, stop in spans]
        ids, mask = [], []
        for token_id, is_in_span in zip(encoding.ids, _compute_mask(encoding, spans), strict=True):
            if token_id in alias_to_id:
                expansion = [alias_to_id[token_id]]
            elif self.tokenizer.is_special[token_id] and token_id != self.tokenizer.unknown_id:
                expansion = self.tokenizer.encode(self.tokenizer.pieces[token_id])  # The model's vocabulary matched it.
            else:
                expansion = [token_id]
            ids += expansion
            mask += [is_in_span] * len(expansion)
        return ids, mask

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        return self._create_backend()

    @cached_property
    def _alias_backend(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The backend with aliases, and the special id that the id of each alias stands for."""
        backend = self._create_backend()
        backend.encode_special_tokens = True
        added_tokens = backend.get_added_tokens_decoder()
        aliases = {token_id: _format_alias(token_id) for token_id in self.special_ids.values()}
        options = {
            token_id: {"lstrip": token.lstrip, "rstrip": token.rstrip} for token_id, token in added_tokens.items()
        }
        backend.add_tokens(
            [tokenizers.AddedToken(alias, normalized=False, **options[token_id]) for token_id, alias in aliases.items()]
        )
        vocabulary = backend.get_vocab()
        return backend, {vocabulary[alias]: token_id for token_id, alias in aliases.items()}

    def _create_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.tokenizer.to_json())
        backend.post_processor = None  # It may trim whitespace from the offsets.
        added_tokens = backend.get_added_tokens_decoder()
        special_added_ids = {token_id for token_id, token in added_tokens.items() if token.special}
        backend.add_special_tokens([text for text, index in self.special_ids.items() if index not in special_added_ids])
        return backend


def _format_alias(token_id: int) -> str:
    return f"{ALIAS}{token_id}{ALIAS}"


def _compute_mask(encoding: tokenizers.Encoding, spans: Sequence[Span]) -> list[bool]:
    starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
    mask = np.zeros(len(starts), bool)
    for start, stop in spans:
        mask |= (stops > start) & (starts < stop)
    return mask.tolist()
