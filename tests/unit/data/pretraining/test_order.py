"""Compares the order of a continuation with a count, for every token, of how often it was trained on."""

from unittest import mock

import numpy as np
import pytest

from pretrain.data.pretraining.order import OrderSpec, WindowOrder

TOKEN_COUNTS = {"a": [2001, 358], "b": [1202], "c": [777, 2, 90]}


def create_spec(names, stride, seed=0, weights=None, row_count=0):
    return OrderSpec(list(names), [TOKEN_COUNTS[name] for name in names], stride, seed, weights, row_count)


def list_spans(spec, history, rows):
    """Return the (source name, shard index) and the token slice of each row."""
    shards = [(name, index) for name in spec.fingerprints for index in range(len(TOKEN_COUNTS[name]))]
    located = zip(*WindowOrder(spec, history).locate_rows(rows), strict=True)
    return [(shards[shard], slice(start, start + spec.stride)) for shard, start in located]


def count_visits(history):
    visits = {
        (name, index): np.zeros(count - 1, int)
        for name, counts in TOKEN_COUNTS.items()
        for index, count in enumerate(counts)
    }
    for index, spec in enumerate(history):
        for shard, span in list_spans(spec, history[:index], np.arange(spec.row_count)):
            visits[shard][span] += 1
    return visits


def draw_spec(generator, stride, max_row_count):
    names = generator.choice(list(TOKEN_COUNTS), generator.integers(1, 4)).tolist()
    weights = generator.integers(1, 5, len(names)).tolist() if generator.random() < 0.5 else None
    return create_spec(names, stride, int(generator.integers(2)), weights, int(generator.integers(1, max_row_count)))


@pytest.mark.parametrize("seed", range(30))
def test_locate_rows_with_equal_strides_sorts_first_epoch_by_visits(seed):
    generator = np.random.default_rng(seed)
    history = [draw_spec(generator, 16, 250) for _ in range(generator.integers(1, 5))]
    spec, visits = create_spec("cab", 16), count_visits(history)
    spans = list_spans(spec, history, np.arange(row_count := len(WindowOrder(spec))))
    assert len({(shard, span.start) for shard, span in spans}) == row_count
    visit_counts = [visits[shard][span].mean() for shard, span in spans]
    assert visit_counts == sorted(visit_counts)


@pytest.mark.parametrize("stride", [5, 8, 16, 29, 64])
@pytest.mark.parametrize("weights", [None, [1, 3]])
def test_locate_rows_with_other_stride_and_weights_reads_all_unseen_windows_first(stride, weights):
    history = [create_spec("ab", 16, weights=[2, 1], row_count=50)]
    visits = count_visits(history)
    spans = list_spans(create_spec("ba", stride, 1, weights), history, np.arange(4000))
    for names in ["a", "b"] if weights else ["ab"]:
        first_epoch = [item for item in spans if item[0][0] in names][: len(WindowOrder(create_spec(names, stride)))]
        is_seen = [visits[shard][span].any() for shard, span in first_epoch]
        assert is_seen == sorted(is_seen) and not is_seen[0]


@pytest.mark.parametrize("seed", range(20))
def test_locate_rows_in_chain_with_changing_strides_repeats_no_token(seed):
    generator = np.random.default_rng(seed)
    specs = [create_spec("abc", int(generator.integers(4, 40)), row_count=8) for _ in range(5)]
    assert max(counts.max() for counts in count_visits(specs).values()) == 1


def test_locate_rows_in_any_order_and_across_chunks_is_pure():
    history, spec, rows = [create_spec("ab", 8, row_count=200)], create_spec("ab", 8), np.arange(1000)
    expected = list_spans(spec, history, rows)
    with mock.patch("pretrain.data.pretraining.least_seen.CHUNK_SIZE", 64):
        assert list_spans(spec, history, rows[::-1]) == expected[::-1]
        assert list_spans(spec, history, rows[300:302]) == expected[300:302]


def test_locate_rows_after_whole_epoch_or_on_unknown_source_uses_another_shuffle():
    spec, rows = create_spec("a", 16), np.arange(20)
    for earlier in (spec._replace(row_count=len(WindowOrder(spec))), create_spec("b", 16, row_count=5)):
        assert list_spans(spec, [earlier], rows) != list_spans(spec, [], rows)


def test_estimate_epochs_counts_each_source():
    # The sources have 148 and 76 windows.
    order = WindowOrder(create_spec("ab", 16, weights=[1, 1]))
    assert [order.estimate_epochs(index, 304) for index in (0, 1)] == [(152 / 148, 0), (2, 0)]
    order = WindowOrder(create_spec("ab", 16), [create_spec("a", 16, row_count=148)])
    assert [order.estimate_epochs(index, 76) for index in (0, 1)] == [(0, 1), (1, 0)]
