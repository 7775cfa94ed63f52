"""Parsing, locating and scoring the answers of SQuAD-style extractive questions."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from pretrain.data.finetuning.fields import parse_literal, parse_number, parse_text

MAX_OFFSET_ERROR = 8  # In characters. Changes to whitespace, diacritics or line endings shift offsets slightly.

_PUNCTUATION_TABLE = str.maketrans("", "", string.punctuation)


class Answer(NamedTuple):
    """An answer's text and, if known, its character offset in the context."""

    text: str
    start: int | None


def parse_answers(value: Any) -> list[Answer]:
    """Parse SQuAD's list of objects, the `datasets` library's object of lists, or plain text.

    An empty result means that the question is unanswerable.
    """
    literal = parse_literal(value)
    if isinstance(literal, dict | list) and not (isinstance(value, str) and _is_citation(literal)):
        value = literal
    if isinstance(value, dict) and isinstance(texts := value.get("text"), list):
        starts = value.get("answer_start") or [None] * len(texts)
        value = [{"text": text, "answer_start": start} for text, start in zip(texts, starts, strict=True)]
    answers = []
    for item in value if isinstance(value, list) else [value]:
        text, start = (item.get("text"), item.get("answer_start")) if isinstance(item, dict) else (item, None)
        if (text := parse_text(text)).strip():
            answers.append(Answer(text, None if start is None else int(parse_number(start))))
    return answers


def _is_citation(literal: Any) -> bool:
    """Whether a parsed string is answer text such as `[12]`, and not a list of answers."""
    return isinstance(literal, list) and any(isinstance(item, int | float) for item in literal)


def locate_answer(answer: Answer, context: str) -> tuple[int, int, str | None]:
    """Return the start and end offsets of the stripped answer in `context`, and a warning if they were inferred.

    Raises:
        ValueError: If the answer is not in the context, or if its offset is wrong and the correct one is ambiguous.
    """
    text = answer.text.strip()
    offsets = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)]
    if not offsets:
        raise ValueError(f"the answer {text[:80]!r} is not in its context")
    if answer.start is None:
        whole_word_pattern = rf"(?<!\w)(?={re.escape(text)}(?!\w))"
        candidates = [match.start() for match in re.finditer(whole_word_pattern, context)] or offsets
        warning = "answer(s) have no offset and occur more than once; the first occurrence is used"
        return candidates[0], candidates[0] + len(text), warning if len(candidates) > 1 else None
    start = answer.start + answer.text.index(text)
    if start in offsets:
        return start, start + len(text), None
    candidates = [offset for offset in offsets if len(offsets) == 1 or abs(offset - start) <= MAX_OFFSET_ERROR]
    if len(candidates) != 1:
        raise ValueError(f"the answer {text[:80]!r} is not at offset {answer.start}, and occurs at {offsets[:6]}")
    return candidates[0], candidates[0] + len(text), "answer offset(s) did not match their text, and were corrected"


def score_answer(prediction: str, answers: Sequence[Answer]) -> tuple[float, float]:
    """Return SQuAD's exact match and F1, each against the best-matching reference answer."""
    predicted = _normalize_answer(prediction)
    references = [words for answer in answers if (words := _normalize_answer(answer.text))]
    if not references:
        return float(not predicted), float(not predicted)
    f1 = max(2 * (Counter(predicted) & Counter(words)).total() / (len(predicted) + len(words)) for words in references)
    return float(predicted in references), f1


def _normalize_answer(text: str) -> list[str]:
    """Split into lowercase words without punctuation and articles, as SQuAD's evaluation script does."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION_TABLE)).split()
