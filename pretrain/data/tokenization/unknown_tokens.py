"""The check that a tokenizer's vocabulary covers a text."""

import itertools
import logging
from collections.abc import Iterable, Sequence

import numpy as np

from pretrain.data.tokenization.base import Tokenizer
from pretrain.errors import UserError

log = logging.getLogger(__name__)

# SentencePiece encodes a word in an unknown script as a space and one unknown token, so such text is only 50% unknown.
MAX_SUBWORD_FRACTION = 1 / 3
MAX_WORD_FRACTION = 0.9  # a word-level vocabulary omits rare words by design


def check_unknown_tokens(
    tokenizer: Tokenizer, sequences: Iterable[Sequence[int] | np.ndarray], name: str, *, strict: bool = True
) -> None:
    """Count the unknown tokens among the text tokens of `sequences`, and call `check_unknown_count`."""
    if tokenizer.unknown_id is None:
        check_unknown_count(tokenizer, 0, 0, name, strict=strict)
        return
    counts = np.zeros(tokenizer.vocab_size, np.int64)
    for batch in itertools.batched(sequences, 1024):
        ids = np.concatenate(batch).astype(np.int64)
        counts += np.bincount(ids[(ids >= 0) & (ids < len(counts))], minlength=len(counts))
    unknown_count, counts[tokenizer.unknown_id] = int(counts[tokenizer.unknown_id]), 0
    token_count = unknown_count + int(counts[~tokenizer.is_special].sum())
    check_unknown_count(tokenizer, unknown_count, token_count, name, strict=strict)


def check_unknown_count(
    tokenizer: Tokenizer, unknown_count: int, token_count: int, name: str, *, strict: bool = True
) -> None:
    """Log a warning if an input has unknown tokens.

    Args:
        tokenizer: The tokenizer that encoded the input.
        unknown_count: The number of occurrences of `tokenizer.unknown_id`.
        token_count: The number of text tokens, including the unknown ones.
        name: The input's name in messages.
        strict: Whether too large a fraction is an error. Use it for training and evaluation data.

    Raises:
        UserError: If `strict` and the fraction exceeds MAX_SUBWORD_FRACTION or MAX_WORD_FRACTION, or the tokenizer
            deletes unknown text.
    """
    if tokenizer.deletes_unknown_text:
        message = f"{name}: the tokenizer has no unknown token, so it deletes the characters that its vocabulary lacks"
        if strict:
            raise UserError(f"{message}. Set model.unk_token in its tokenizer.json.")
        log.warning(message)
    if not unknown_count or tokenizer.unknown_id is None:
        return
    fraction = unknown_count / token_count
    message = (
        f"{name}: {unknown_count:,} tokens ({fraction:.2%}) are out of vocabulary, and become the unknown token "
        f"{tokenizer.pieces[tokenizer.unknown_id]}"
    )
    limit = MAX_WORD_FRACTION if tokenizer.is_word_level else MAX_SUBWORD_FRACTION
    if strict and fraction > limit:
        raise UserError(f"{message}. The limit is {limit:.0%}. Use a model or a tokenizer.path that covers this text.")
    log.warning(message)
