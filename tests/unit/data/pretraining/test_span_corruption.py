from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.config.objective import ObjectiveConfig
from pretrain.data.pretraining.packing import iter_text_spans
from pretrain.data.pretraining.span_corruption import SpanCorruptor
from pretrain.data.token_store.shards import END_MARKER, PAD_MARKER, START_MARKER
from pretrain.tasks.objectives.span_corruption import SpanCorruption
from pretrain.utils.prng import generate_bits
from tests.support.corpus import read_segments


@pytest.fixture(scope="module")
def sentinel_tokenizer(tokenizer):
    return tokenizer.with_sentinel_tokens()


def reconstruct_documents(batch, row, tokenizer):
    """Return the ids of each document of a row, by replacing each sentinel of its source with the target's span."""
    documents = []
    special_ids = tokenizer.special_ids
    assert batch["segments"][row].max() == batch["source_segments"][row].max()
    for segment in range(1, batch["segments"][row].max() + 1):
        in_source = batch["source_segments"][row] == segment
        in_target = batch["segments"][row] == segment
        source = batch["source_tokens"][row, in_source].tolist()
        target = batch["targets"][row, in_target].tolist()
        assert batch["tokens"][row, in_target].tolist() == [special_ids.pad, *target[:-1]]
        assert batch["source_positions"][row, in_source].tolist() == list(range(len(source)))
        assert source[-1] == target[-1] == special_ids.eos
        spans = {}
        for token_id in target[:-1]:
            if token_id in tokenizer.sentinel_ids:
                assert token_id not in spans
                span = spans[token_id] = []
            else:
                span.append(token_id)
        assert list(spans) == tokenizer.sentinel_ids[: len(spans)]
        assert all(spans.values())
        documents.append([token_id for source_id in source[:-1] for token_id in spans.pop(source_id, [source_id])])
        assert not spans
    return documents


def test_with_sentinel_tokens_uses_t5_id_order_and_does_not_change_encoding(tokenizer, sentinel_tokenizer):
    assert sentinel_tokenizer.sentinel_ids == list(range(500, 400, -1))
    assert sentinel_tokenizer.with_sentinel_tokens() is sentinel_tokenizer
    assert sentinel_tokenizer.encode("a <extra_id_0>") == tokenizer.encode("a <extra_id_0>")


@given(
    document_lengths=st.lists(st.integers(1, 9) | st.integers(1, 700), min_size=1),
    window_length=st.integers(7, 700),
    mask_rate=st.floats(0.01, 0.95),
    span_length=st.floats(1, 9),
)
def test_source_and_target_reconstruct_any_window(
    sentinel_tokenizer, document_lengths, window_length, mask_rate, span_length
):
    stream = []
    for length in document_lengths:
        stream += [*np.arange(length) % 300 + 7, END_MARKER, START_MARKER]
    window = np.array((stream + [PAD_MARKER] * window_length)[:window_length])
    expected = [window[start:stop].tolist() for start, stop in iter_text_spans(window)]
    corruptor = SpanCorruptor(sentinel_tokenizer, window_length, len(expected), mask_rate, span_length)
    batch = corruptor.build_batch(np.tile(window, (8, 1)), generate_bits(0, np.arange(8)))
    assert all(reconstruct_documents(batch, row, sentinel_tokenizer) == expected for row in range(8))


@pytest.mark.parametrize("length", [3, 10, 100])
def test_span_corruptor_masks_all_positions_at_same_rate(sentinel_tokenizer, length):
    windows = np.tile(np.arange(7, 7 + length), (4000, 1))
    corruptor = SpanCorruptor(sentinel_tokenizer, length, max_segments=1, mask_rate=0.15, mean_span_length=3)
    targets = corruptor.build_batch(windows, generate_bits(0, np.arange(4000)))["targets"]
    np.testing.assert_allclose([(targets == token_id).sum() / 4000 for token_id in windows[0]], 0.15, atol=0.02)
    if length == 100:
        assert 15 / np.isin(targets, sentinel_tokenizer.sentinel_ids).sum(1).mean() == pytest.approx(3, abs=0.1)


def test_span_corruption_epoch_contains_each_stored_token_once(store):
    objective = SpanCorruption(ObjectiveConfig(name="spans"), store.tokenizer, 64)
    dataset = objective.create_dataset(store.get_shards("train"), 0)
    batch = dataset.build_rows(np.arange(dataset.row_count))
    counts = Counter()
    for row in range(dataset.row_count):
        for ids in reconstruct_documents(batch, row, objective.tokenizer):
            counts.update(ids)
    assert counts == Counter(token_id for ids, _ in read_segments(store, "train") for token_id in ids)
