"""Sentence and word boundary detection on token ids, for any tokenizer."""

import re

import numpy as np
import pyarrow as pa

from pretrain.data.tokenization.base import Tokenizer

# Abbreviations that often precede a capital letter, grouped by length because a lookbehind must have a fixed width.
# Any single letter is treated as an initial.
_ABBREVIATIONS = (
    "mr ms dr st mt jr sr vs no ул им св гр др оз",
    "mrs gen col gov sen rev hon fig vol mme вул тов стр рис гђа",
    "prof capt mlle проф акад",
)
_NOT_ABBREVIATION = "".join(rf"(?<!\b(?i:{'|'.join(group.split())})\.)" for group in _ABBREVIATIONS)
_UPPERCASE_LETTERS = "".join(character for character in map(chr, range(0x2000)) if character.isupper())


def _compile_sentence_end_pattern(first_letter_class: str) -> re.Pattern[str]:
    """Compile a pattern that matches at a sentence's final punctuation. Its groups capture the following whitespace."""
    return re.compile(
        r"[.!?…。！？\n]"  # `re` scans quickly for a leading character class
        r"(?:"
        rf"(?<=[.!?…])(?<!\b[^\W\d]\.){_NOT_ABBREVIATION}[\"'”’»“)\]_]*+(\s++)"
        rf"(?=(?:[\"'“‘„«(\[_¿¡—–-]\s?){{0,3}}{first_letter_class})"
        r"|(?<=[。！？])[」』”]*+()(?=\w)"
        r"|(?<=[^\s\0]\n)(\n\s*+)(?=[^\0])"  # a blank line also ends a heading or an unterminated sentence
        r")"
    )


_CASED_PATTERN = _compile_sentence_end_pattern(f"[{_UPPERCASE_LETTERS}]")
_UNCASED_PATTERN = _compile_sentence_end_pattern(r"[^\W\d_]")


class TextSegmenter:
    """Finds sentence and word boundaries in arrays of token ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        token_bytes = [*tokenizer.get_token_bytes(), b"\0"]  # the extra entry represents every segment marker
        for token_id in np.flatnonzero(tokenizer.is_special):
            token_bytes[token_id] = " \ufffd".encode()
        self._token_bytes = pa.array(token_bytes, pa.large_binary())
        self._character_counts = np.array([sum(byte & 0xC0 != 0x80 for byte in token) for token in token_bytes])
        # An incomplete UTF-8 sequence is treated as a letter.
        token_texts = [token.decode(errors="replace").replace("\ufffd", "a") for token in token_bytes]
        self._starts_with_letter = np.array([text[:1].isalnum() for text in token_texts])
        self._ends_with_letter = np.array([text[-1:].isalnum() or text == " " for text in token_texts])
        self._is_utf8_continuation = np.array([b"\x80" <= token[:1] < b"\xc0" for token in token_bytes])

    def find_sentence_starts(self, ids: np.ndarray) -> np.ndarray:
        """Return the sorted offsets of the tokens that start a sentence, except the first sentence of each segment.

        Whitespace belongs to the following sentence, so that a sentence's end reveals nothing about the next one.

        Args:
            ids: [length] token ids, with negative markers at the segment boundaries.
        """
        table_indices = np.where(ids < 0, len(self._token_bytes) - 1, ids)
        text = self._token_bytes.take(table_indices).buffers()[2].to_pybytes().decode(errors="replace")
        pattern = _UNCASED_PATTERN if text.islower() else _CASED_PATTERN
        # The character range between two sentences. For a blank line (group 3), it includes the first newline.
        gaps = [(match.start(0 if match[3] else match.lastindex or 0), match.end()) for match in pattern.finditer(text)]
        gap_starts, gap_ends = np.array(gaps, np.int64).reshape(-1, 2).T
        lengths = self._character_counts[table_indices]
        token_starts = np.cumsum(lengths) - lengths
        # Tokens of UTF-8 continuation bytes have length 0, and cannot start a sentence.
        nonempty_offsets = np.flatnonzero(lengths)
        insertion_points = np.searchsorted(token_starts[nonempty_offsets], gap_starts)
        candidates = nonempty_offsets[insertion_points.clip(max=len(nonempty_offsets) - 1)]
        is_in_gap = (token_starts[candidates] >= gap_starts) & (token_starts[candidates] <= gap_ends)
        return np.unique(candidates[is_in_gap & (ids[candidates] >= 0)])

    def find_word_starts(self, ids: np.ndarray) -> np.ndarray:
        """Return a bool [rows, length] mask of the tokens in `ids` that start a word. Punctuation counts as a word."""
        continues_word = self._ends_with_letter[ids[:, :-1]] & self._starts_with_letter[ids[:, 1:]]
        return np.insert(~(continues_word | self._is_utf8_continuation[ids[:, 1:]]), 0, True, axis=1)
