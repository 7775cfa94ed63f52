"""Token masking for masked language modeling, as in BERT."""

import math

import numpy as np

from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.segmentation import TextSegmenter
from pretrain.utils.batch import IGNORE_INDEX, Batch
from pretrain.utils.prng import generate_bits, generate_uniform

MASK_TOKEN_FRACTION = 0.8
RANDOM_TOKEN_FRACTION = 0.1  # the remaining targets are left unchanged in the input
WHOLE_WORD_EXTRA_SLOTS = 4  # for a word that crosses a row's target count


class TokenMasker:
    """Selects the fraction `mask_rate` of the text tokens of each row as targets, and corrupts them in the input.

    With `whole_word`, the tokens of a word are selected together. `length` is the row length.
    """

    def __init__(self, tokenizer: Tokenizer, length: int, mask_rate: float, whole_word: bool) -> None:
        assert tokenizer.special_ids.mask is not None, "call Tokenizer.with_mask_token first"
        extra_slots = WHOLE_WORD_EXTRA_SLOTS if whole_word else 0
        self.max_targets_per_row = min(math.ceil(mask_rate * length) + extra_slots, length)
        self._mask_rate, self._mask_id, self._is_special = mask_rate, tokenizer.special_ids.mask, tokenizer.is_special
        self._text_ids = np.flatnonzero(~tokenizer.is_special)
        self._segmenter = TextSegmenter(tokenizer) if whole_word else None

    def mask_batch(self, batch: Batch, keys: np.ndarray) -> Batch:
        """Mask a batch.

        Args:
            batch: [rows, length] "tokens" and "segments". It is not modified.
            keys: uint64 [rows] PRNG keys.

        Returns:
            `batch` with corrupted "tokens", and with [rows, max_targets_per_row] "target_positions" and "targets".
            Unused slots of "targets" are IGNORE_INDEX.
        """
        tokens = batch["tokens"].copy()
        is_maskable = (batch["segments"] > 0) & ~self._is_special[tokens]
        score_keys, count_keys, action_keys, replacement_keys = generate_bits(keys, np.arange(4)[:, None])
        # Stochastic rounding makes the expected rate exact, even for short rows.
        target_counts = np.floor(self._mask_rate * is_maskable.sum(1, keepdims=True) + generate_uniform(count_keys, 1))
        scores = generate_uniform(score_keys, tokens.shape[1])
        positions, is_target = self._select_targets(tokens, is_maskable, scores, target_counts)

        original_ids = np.take_along_axis(tokens, positions, 1)
        actions = generate_uniform(action_keys, self.max_targets_per_row)
        text_indices = generate_uniform(replacement_keys, self.max_targets_per_row) * len(self._text_ids)
        replacements = np.where(actions < MASK_TOKEN_FRACTION, self._mask_id, self._text_ids[text_indices.astype(int)])
        is_replaced = is_target & (actions < MASK_TOKEN_FRACTION + RANDOM_TOKEN_FRACTION)
        np.put_along_axis(tokens, positions, np.where(is_replaced, replacements, original_ids), 1)
        targets = np.where(is_target, original_ids, IGNORE_INDEX)
        return batch | {"tokens": tokens, "targets": targets, "target_positions": positions.astype(np.int32)}

    def _select_targets(
        self, tokens: np.ndarray, is_maskable: np.ndarray, scores: np.ndarray, target_counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the [rows, max_targets_per_row] positions with the lowest scores, and which of them are targets."""
        slots = np.arange(self.max_targets_per_row)
        if not self._segmenter:
            return np.argsort(np.where(is_maskable, scores, 1), axis=1)[:, : len(slots)], slots < target_counts

        is_word_start = self._segmenter.find_word_starts(tokens) | ~is_maskable | np.roll(~is_maskable, 1, axis=1)
        word_starts = np.maximum.accumulate(is_word_start * np.arange(tokens.shape[1]), axis=1)
        word_ids = np.cumsum(is_word_start) - 1  # unique across the batch
        word_scores = np.where(is_maskable, np.take_along_axis(scores, word_starts, 1), 1)
        positions = np.argsort(word_scores, axis=1, kind="stable")[:, : len(slots)]
        word_lengths = np.bincount(word_ids)[np.take_along_axis(word_ids.reshape(tokens.shape), positions, 1)]
        # The first slot of each word, which equals the token count of all words with lower scores.
        first_slots = slots - (positions - np.take_along_axis(word_starts, positions, 1))
        has_slots = (first_slots + word_lengths / 2 <= target_counts) & (first_slots + word_lengths <= len(slots))
        return positions, np.take_along_axis(is_maskable, positions, 1) & has_slots
