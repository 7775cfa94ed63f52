"""T5 span corruption: the source has a sentinel in place of each masked span, and the target lists the spans."""

import math

import numpy as np

from pretrain.data.pretraining.packing import compute_segments_and_positions
from pretrain.data.tokenization.base import Tokenizer
from pretrain.utils.batch import IGNORE_INDEX, Batch
from pretrain.utils.integers import round_up_to_multiple
from pretrain.utils.prng import generate_uniform

LENGTH_MULTIPLE = 8


class SpanCorruptor:
    """Builds encoder-decoder rows by masking random spans.

    The span mask is rotated by a random offset, so every token has the same probability of being masked. Each segment
    of a window becomes a separate source and target, whose sentinels start at `<extra_id_0>`.

    Args:
        tokenizer: A tokenizer with sentinel tokens.
        window_length: The number of token ids and markers in a window.
        max_segments: An upper bound on the number of segments in a window.
        mask_rate: The fraction of the text tokens to mask.
        mean_span_length: The mean length of a masked span, in tokens.
    """

    def __init__(
        self, tokenizer: Tokenizer, window_length: int, max_segments: int, mask_rate: float, mean_span_length: float
    ) -> None:
        self._mask_rate, self._mean_span_length = mask_rate, mean_span_length
        self._eos_id, self._pad_id = tokenizer.special_ids.eos, tokenizer.special_ids.pad
        self._sentinel_ids = np.array(tokenizer.sentinel_ids)
        masked_count = math.ceil(mask_rate * window_length)
        # The rotation and each segment boundary can split a span, which adds a sentinel. Each segment also adds an EOS.
        special_count = self._count_spans(masked_count, window_length) + 2 * max_segments
        max_source_length = min(window_length - masked_count + 1 + special_count, window_length + 1)
        max_target_length = masked_count + min(special_count, masked_count + max_segments)
        self.source_length = round_up_to_multiple(max_source_length, LENGTH_MULTIPLE)
        self.target_length = round_up_to_multiple(max_target_length, LENGTH_MULTIPLE)

    def build_batch(self, ids: np.ndarray, keys: np.ndarray) -> Batch:
        """Build a batch from [rows, window_length] token ids and markers, and uint64 [rows] PRNG keys.

        Returns:
            int32 [rows, source_length] "source_tokens", "source_segments" and "source_positions"; [rows, target_length]
            "tokens", "targets", "segments" and "positions"; and [rows] "dropped" (all 0).
        """
        sources = np.full((len(ids), self.source_length), IGNORE_INDEX, np.int32)
        targets = np.full((len(ids), self.target_length), IGNORE_INDEX, np.int32)
        source_eos_mask, target_eos_mask = np.zeros(sources.shape, bool), np.zeros(targets.shape, bool)
        for row, uniforms in enumerate(generate_uniform(keys, ids.shape[1] + 2)):
            (source_ids, source_is_eos), (target_ids, target_is_eos) = self._corrupt_window(ids[row], uniforms)
            sources[row, : len(source_ids)], source_eos_mask[row, : len(source_ids)] = source_ids, source_is_eos
            targets[row, : len(target_ids)], target_eos_mask[row, : len(target_ids)] = target_ids, target_is_eos

        source_batch = compute_segments_and_positions(np.roll(source_eos_mask, 1, axis=1), sources >= 0)
        batch = compute_segments_and_positions(np.roll(target_eos_mask, 1, axis=1), targets >= 0) | {"targets": targets}
        batch["tokens"] = np.where(batch["positions"] > 0, np.roll(targets, 1, axis=1), self._pad_id)
        batch |= {f"source_{name}": array for name, array in source_batch.items()}
        return batch | {"source_tokens": sources.clip(0), "dropped": np.zeros(len(keys), np.int32)}

    def _corrupt_window(self, window_ids: np.ndarray, uniforms: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return (ids, is_eos) of the source and of the target."""
        text_offsets = np.flatnonzero(window_ids >= 0)
        is_segment_start = np.diff(text_offsets, prepend=-2) > 1
        is_segment_end = np.diff(text_offsets, append=len(window_ids) + 1) > 1
        is_masked = self._sample_span_mask(len(text_offsets), uniforms)
        is_span_start = is_masked & (is_segment_start | ~np.roll(is_masked, 1))
        span_indices = np.cumsum(is_span_start) - is_span_start
        span_indices -= np.maximum.accumulate(span_indices * is_segment_start)  # restart from 0 in each segment
        sentinel_ids = self._sentinel_ids[np.where(is_span_start, span_indices, 0)]
        # Each text token has three candidates: a sentinel, the token and an EOS. Source and target select subsets.
        candidates = np.stack([sentinel_ids, window_ids[text_offsets], np.full(len(is_masked), self._eos_id)], 1)
        selections = [np.stack([is_span_start, has_token, is_segment_end], 1) for has_token in (~is_masked, is_masked)]
        return [(candidates[selection], selection.nonzero()[1] == 2) for selection in selections]

    def _sample_span_mask(self, token_count: int, uniforms: np.ndarray) -> np.ndarray:
        """Return a bool [token_count] mask of the masked tokens, from at least token_count + 2 uniform numbers."""
        masked_count = int(self._mask_rate * token_count + uniforms[0])  # stochastic rounding keeps the mean rate exact
        if not 0 < masked_count < token_count:
            return np.full(token_count, masked_count > 0)
        span_count = self._count_spans(masked_count, token_count - masked_count)
        span_lengths = _sample_composition(masked_count, span_count, uniforms[2:])
        gap_lengths = _sample_composition(token_count - masked_count, span_count, uniforms[2 + masked_count :])
        is_masked = np.tile([True, False], span_count).repeat(np.stack([span_lengths, gap_lengths], 1).ravel())
        return np.roll(is_masked, int(uniforms[1] * token_count))

    def _count_spans(self, masked_count: int, max_spans: int) -> int:
        return max(min(round(masked_count / self._mean_span_length), max_spans, len(self._sentinel_ids) - 1), 1)


def _sample_composition(total: int, part_count: int, uniforms: np.ndarray) -> np.ndarray:
    """Return `part_count` positive integers that sum to `total`, uniformly among all such sequences."""
    return np.diff(np.sort(np.argsort(uniforms[: total - 1])[: part_count - 1] + 1), prepend=0, append=total)
