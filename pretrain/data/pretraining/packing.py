"""Convert token store windows to packed rows, in which each document has a separate segment id and positions."""

from collections.abc import Iterator

import numpy as np

from pretrain.data.token_store.shards import END_MARKER, PAD_MARKER, START_MARKER
from pretrain.data.tokenization.base import SpecialTokenIds
from pretrain.utils.batch import IGNORE_INDEX, Batch


def compute_segments_and_positions(is_segment_start: np.ndarray, is_token: np.ndarray) -> Batch:
    """Number the segments of each row from 1, and the positions in each segment from 0.

    Args:
        is_segment_start: bool [rows, length]. Column 0 always starts a segment, whatever its value.
        is_token: bool [rows, length], false on padding.

    Returns:
        int32 [rows, length] "segments" and "positions", both 0 on padding.
    """
    columns = np.arange(is_token.shape[1], dtype=np.int32)
    flat_starts = np.flatnonzero(is_segment_start | (columns == 0))
    start_rows, start_columns = np.divmod(flat_starts, len(columns))
    lengths = np.diff(flat_starts, append=is_token.size)
    segment_ids = np.arange(len(flat_starts)) - np.searchsorted(start_rows, start_rows) + 1
    segments = segment_ids.astype(np.int32).repeat(lengths).reshape(is_token.shape)
    positions = (-start_columns).astype(np.int32).repeat(lengths).reshape(is_token.shape)
    positions += columns
    segments[~is_token] = positions[~is_token] = 0
    return {"segments": segments, "positions": positions}


def build_causal_batch(ids: np.ndarray, special_ids: SpecialTokenIds) -> Batch:
    """Build next-token prediction rows, in which each document is `BOS text EOS`.

    Every text token is a target exactly once. EOS is a target only where the document ends, not where it was split.

    Args:
        ids: [rows, length + 1] token ids and markers.
        special_ids: The ids that replace the markers.

    Returns:
        int32 [rows, length] "tokens", "targets", "segments" and "positions", and [rows] "dropped" (all 0).
    """
    input_ids, target_ids = ids[:, :-1], ids[:, 1:]
    is_segment_start, is_token = input_ids == START_MARKER, input_ids != PAD_MARKER
    tokens, targets = input_ids.astype(np.int32), np.maximum(target_ids, IGNORE_INDEX)
    tokens[input_ids < 0] = special_ids.eos
    tokens[is_segment_start] = special_ids.bos
    tokens[~is_token] = special_ids.pad
    targets[target_ids == END_MARKER] = special_ids.eos
    batch = compute_segments_and_positions(is_segment_start, is_token)
    return batch | {"tokens": tokens, "targets": targets, "dropped": np.zeros(len(ids), np.int32)}


def iter_text_spans(window_ids: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the (start, stop) offsets of each run of token ids between the markers of one window."""
    start = 0
    for stop in [*np.flatnonzero(window_ids < 0).tolist(), len(window_ids)]:
        if stop > start:
            yield start, stop
        start = stop + 1


class EncoderBatchBuilder:
    """Fills rows with segments of the form `[CLS] text [SEP]` or `[CLS] first [SEP] second [SEP]`."""

    def __init__(self, row_count: int, length: int, special_ids: SpecialTokenIds) -> None:
        self._special_ids = special_ids
        self._tokens = np.full((row_count, length), special_ids.pad, np.int32)
        self._types = np.zeros((row_count, length), np.int32)
        self._is_segment_start = np.zeros((row_count, length), bool)
        self.filled_lengths = [0] * row_count

    def append_segment(self, row: int, *texts: np.ndarray) -> None:
        """Append one segment to `row`. `texts` are one or two arrays of token ids, and must fit."""
        tokens, position = self._tokens[row], self.filled_lengths[row]
        self._is_segment_start[row, position] = True
        tokens[position] = self._special_ids.cls
        for token_type, text in enumerate(texts):
            start, position = position + 1, position + 1 + len(text)
            tokens[start:position], tokens[position] = text, self._special_ids.sep
            if token_type:
                self._types[row, start : position + 1] = token_type
        self.filled_lengths[row] = position + 1

    def build_batch(self) -> Batch:
        """Return int32 [rows, length] "tokens", "types", "segments" and "positions", and [rows] "dropped" (all 0)."""
        is_token = np.arange(self._tokens.shape[1]) < np.array(self.filled_lengths)[:, None]
        batch = compute_segments_and_positions(self._is_segment_start, is_token)
        return batch | {"tokens": self._tokens, "types": self._types, "dropped": np.zeros(len(is_token), np.int32)}


def build_encoder_batch(ids: np.ndarray, special_ids: SpecialTokenIds) -> Batch:
    """Build `[CLS] text [SEP]` rows from [rows, length - 2] token ids and markers.

    [CLS] and [SEP] replace the markers, so no text is dropped. See `EncoderBatchBuilder.build_batch` for the result.
    """
    builder = EncoderBatchBuilder(len(ids), ids.shape[1] + 2, special_ids)
    for row, window_ids in enumerate(ids):
        for start, stop in iter_text_spans(window_ids):
            builder.append_segment(row, window_ids[start:stop])
    return builder.build_batch()
