"""Subword regularization: random alternative tokenizations of the same text."""

from collections.abc import Sequence

from pretrain.data.tokenization.base import Tokenizer
from pretrain.utils.prng import RandomStream

_PROBABILITY_SCALE = 2**32


class SubwordSampler:
    """Recursively splits each token, with probability `split_probability`, into two tokens with the same text.

    It uses only the vocabulary, so it supports any tokenizer and does not depend on a library's random numbers.
    """

    def __init__(self, tokenizer: Tokenizer, split_probability: float) -> None:
        self._threshold = split_probability * _PROBABILITY_SCALE
        token_bytes = tokenizer.get_token_bytes()
        tokens = {token_id: token for token_id, token in enumerate(token_bytes) if not tokenizer.is_special[token_id]}
        # A learned token has a higher id than the byte token with the same text, so it overrides that one here.
        token_to_id = {token: token_id for token_id, token in tokens.items()}
        self._splits = {
            token_id: [
                (token_to_id[token[:split]], token_to_id[token[split:]])
                for split in range(1, len(token))
                if token[:split] in token_to_id and token[split:] in token_to_id
                if token[split] & 0xC0 != 0x80  # not inside a UTF-8 character
            ]
            for token_id, token in tokens.items()
        }

    def sample_ids(self, ids: Sequence[int], random_stream: RandomStream) -> list[int]:
        """Return a random tokenization of the text that `ids` encodes."""
        sampled_ids, stack = [], list(reversed(ids))
        while stack:
            splits = self._splits.get(token_id := stack.pop())
            if splits and random_stream.draw_integer(_PROBABILITY_SCALE) < self._threshold:
                stack += reversed(splits[random_stream.draw_integer(len(splits))])
            else:
                sampled_ids.append(token_id)
        return sampled_ids
