"""Batches of sentence pairs for next-sentence prediction.

A pair is a span of a window, split at a sentence start. In half of the pairs, text from another document replaces the
second part. The lengths of both parts are fixed before the label is drawn, and the second part always starts at a
sentence start and stops at an arbitrary token. So the label cannot be inferred from lengths or boundaries.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

from pretrain.data.pretraining.packing import EncoderBatchBuilder, iter_text_spans
from pretrain.data.pretraining.sampler import Window, WindowSampler
from pretrain.data.token_store.shards import Shard
from pretrain.data.tokenization.base import SpecialTokenIds
from pretrain.utils.batch import IGNORE_INDEX, Batch
from pretrain.utils.prng import RandomStream

IS_NEXT, NOT_NEXT = 0, 1
SPECIAL_TOKENS_PER_PAIR = 3
MAX_SPLITS_PER_ROW = 3  # random splits, in addition to the segment boundaries
MAX_NEGATIVE_ATTEMPTS = 16
MAX_TRIM_LENGTH = 16


class SentencePairBuilder:
    """Builds rows of `[CLS] first [SEP] second [SEP]` pairs, with a row length of `sampler.stride + 3`."""

    def __init__(self, sampler: WindowSampler, special_ids: SpecialTokenIds) -> None:
        self._sampler, self._special_ids = sampler, special_ids
        self._length = sampler.stride + SPECIAL_TOKENS_PER_PAIR
        max_spans = sampler.max_segments_per_row + MAX_SPLITS_PER_ROW
        self.max_pairs_per_row = min(max_spans, self._length // SPECIAL_TOKENS_PER_PAIR)
        self._min_split_length = min(32, self._length // 4)
        self._sentence_offsets = np.cumsum([0, *(shard.sentence_count for shard in sampler.shards)]).tolist()
        # For each shard, the global indices of the sentences that can be negatives. They come from the same source if
        # possible, so that language or style does not reveal the label.
        self._negative_ranges: list[range] = []
        for source in sampler.sources:
            first_shard = len(self._negative_ranges)
            sentences = range(self._sentence_offsets[first_shard], self._sentence_offsets[first_shard + len(source)])
            if not (sentences and _has_multiple_documents(source)):
                sentences = range(self._sentence_offsets[-1])
            self._negative_ranges += [sentences] * len(source)

    def build_batch(self, windows: Sequence[Window], keys: np.ndarray) -> Batch:
        """Build one row from each window and its uint64 PRNG key.

        Returns:
            The arrays of `EncoderBatchBuilder.build_batch`, where "dropped" counts the window's text tokens that are
            not in the row. Also [rows, max_pairs_per_row] "pair_starts" (the position of each pair's [CLS]) and
            "pair_labels" (IS_NEXT, NOT_NEXT, or IGNORE_INDEX in unused slots).
        """
        builder = EncoderBatchBuilder(len(windows), self._length, self._special_ids)
        pair_starts = np.zeros((len(windows), self.max_pairs_per_row), np.int32)
        pair_labels = np.full((len(windows), self.max_pairs_per_row), IGNORE_INDEX, np.int32)
        dropped = np.zeros(len(windows), np.int32)
        # The extra token shows whether a segment ends where the window does.
        ids = self._sampler.read_windows(windows, self._sampler.stride + 1)
        for row, (window, key) in enumerate(zip(windows, keys.tolist(), strict=True)):
            pairs, dropped[row] = self._fill_row(builder, row, window, ids[row], RandomStream(key))
            for slot, pair in enumerate(pairs):
                pair_starts[row, slot], pair_labels[row, slot] = pair
        return builder.build_batch() | {"dropped": dropped, "pair_starts": pair_starts, "pair_labels": pair_labels}

    def _fill_row(
        self, builder: EncoderBatchBuilder, row: int, window: Window, ids: np.ndarray, rng: RandomStream
    ) -> tuple[list[tuple[int, int]], int]:
        """Fill one row. Return the (position, label) of each pair, and the number of dropped tokens."""
        shard = self._sampler.shards[window.shard_index]
        shard_sentences = shard.load_array("sentences")
        first, last = shard_sentences.searchsorted((window.start, window.start + len(ids)))
        sentence_starts = (shard_sentences[first:last] - window.start).tolist()
        pairs = []
        split_count = dropped_count = 0
        for start, span_end in iter_text_spans(ids[:-1]):
            dropped_count += span_end - start
            document_hash, _ = _find_segment(shard, window.start + start)
            while start < span_end and (budget := self._sampler.stride - builder.filled_lengths[row]) > 0:
                stop, next_start = min(span_end, start + budget), span_end
                boundaries = sentence_starts[bisect_right(sentence_starts, start) : bisect_left(sentence_starts, stop)]
                min_stop = max(start + self._min_split_length, boundaries[0] + 1) if boundaries else stop
                max_stop = stop - self._min_split_length
                # With probability 1/2 a pair uses the whole budget, so that the last positions are trained too.
                if split_count < MAX_SPLITS_PER_ROW and min_stop < max_stop and rng.draw_integer(2):
                    next_start = stop = min_stop + rng.draw_integer(max_stop - min_stop)
                    del boundaries[bisect_left(boundaries, stop) :]
                    split_count += 1

                middle = boundaries[rng.draw_integer(len(boundaries))] if boundaries else stop
                length = stop - middle
                # Trim a second part that stops at the end of its segment: only true continuations would stop there.
                if length and ids[stop] < 0:
                    length -= 1 + rng.draw_integer(min(length // 2 + 1, MAX_TRIM_LENGTH))
                second_ids = self._sample_negative(window, document_hash, length, rng) if length else ids[:0]
                if len(second_ids):
                    label = rng.draw_integer(2)
                    pairs.append((builder.filled_lengths[row], label))
                    stop = middle + len(second_ids) if label == IS_NEXT else middle  # the text after `stop` is dropped
                    builder.append_segment(row, ids[start:middle], ids[middle:stop] if label == IS_NEXT else second_ids)
                else:  # a span that forms no pair still contributes to the masked LM loss
                    builder.append_segment(row, ids[start:stop])
                dropped_count -= stop - start
                start = next_start
        return pairs, dropped_count

    def _sample_negative(self, window: Window, document_hash: int, length: int, rng: RandomStream) -> np.ndarray:
        """Return up to `length` token ids from a sentence start in another document. Empty if all attempts fail."""
        candidates = self._negative_ranges[window.shard_index]
        longest_tokens = self._sampler.shards[0].read_tokens(0, 0)
        for _ in range(MAX_NEGATIVE_ATTEMPTS):
            sentence_index = candidates[rng.draw_integer(len(candidates))]
            shard_index = bisect_right(self._sentence_offsets, sentence_index) - 1
            shard = self._sampler.shards[shard_index]
            start = int(shard.load_array("sentences")[sentence_index - self._sentence_offsets[shard_index]])
            candidate_hash, segment_end = _find_segment(shard, start)
            if candidate_hash != document_hash and segment_end - 1 - start > len(longest_tokens):
                longest_tokens = shard.read_tokens(start, min(length, segment_end - 1 - start))
            if len(longest_tokens) == length:
                break
        return self._sampler.shards[0].decode_tokens(longest_tokens)


def _find_segment(shard: Shard, offset: int) -> tuple[int, int]:
    """Return the document hash of the segment that contains `offset`, and the offset of that segment's end marker."""
    segment_starts = shard.load_array("segments")
    next_index = int(segment_starts.searchsorted(offset, side="right"))
    stop = int(segment_starts[next_index]) if next_index < len(segment_starts) else shard.token_count
    return int(shard.load_array("documents")[next_index - 1]), stop - 1


def _has_multiple_documents(shards: Sequence[Shard]) -> bool:
    return any((shard.load_array("documents")[:] != shards[0].load_array("documents")[0]).any() for shard in shards)
