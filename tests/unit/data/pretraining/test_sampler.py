import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.data.pretraining.sampler import Window, WindowSampler
from pretrain.data.token_store.shards import PAD_MARKER, Shard


def create_shard(token_count, prefix="nonexistent"):
    return Shard(prefix, 50_000, token_count, sentence_count=0, segment_count=1, max_segment_density=1)


def test_locate_windows_gives_each_window_once_per_epoch_in_new_order():
    sampler = WindowSampler([[create_shard(1001), create_shard(35)], [create_shard(502)]], stride=10, seed=0)
    expected = [(index, start) for index, size in enumerate([1000, 34, 501]) for start in range(0, size, 10)]
    rows = np.arange(len(sampler))
    first_epoch = sampler.locate_windows(rows)
    second_epoch = sampler.locate_windows(rows + len(sampler))
    assert sorted(first_epoch) == sorted(second_epoch) == expected
    orders = [list(map(expected.index, windows)) for windows in (expected, first_epoch, second_epoch)]
    assert abs(np.corrcoef(orders)[[0, 1], [1, 2]]).max() < 0.2
    assert first_epoch != WindowSampler(sampler.sources, 10, seed=1).locate_windows(rows)


@given(st.lists(st.floats(0.01, 100), min_size=2, max_size=5), st.integers(0, 10**10))
def test_locate_windows_with_weights_matches_them_in_every_batch(weights, first_row):
    sampler = WindowSampler([[create_shard(71 + 100 * index)] for index in range(len(weights))], 10, 0, weights)
    counts = Counter(window.shard_index for window in sampler.locate_windows(first_row + np.arange(256)))
    for source_index, weight in enumerate(weights):
        assert abs(counts[source_index] - 256 * weight / sum(weights)) <= len(weights)


def test_locate_windows_with_weights_has_no_repeats_within_source_epoch():
    windows = WindowSampler([[create_shard(71)], [create_shard(1001)]], 10, 0, [3, 1]).locate_windows(np.arange(400))
    small_starts, large_starts = ([start for index, start in windows if index == source] for source in range(2))
    assert sorted(large_starts) == list(range(0, 1000, 10))
    assert all(sorted(small_starts[offset : offset + 7]) == list(range(0, 70, 10)) for offset in range(0, 294, 7))


@pytest.mark.parametrize("stride", [128, 8192])
def test_sampler_with_trillion_tokens_uses_little_memory(stride):
    shard_size = 32_768_000
    shard_count = 30_518
    tracemalloc.start()
    sampler = WindowSampler([[create_shard(shard_size + 1) for _ in range(shard_count)]], stride, seed=0)
    rows = np.concatenate([np.arange(2000), len(sampler) - 1 - np.arange(2000)])
    offsets = np.array([index * shard_size + start for index, start in sampler.locate_windows(rows)])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(sampler) * stride == shard_size * shard_count > 10**12
    assert peak_bytes < 10e6
    assert len(set(offsets)) == len(rows)
    assert not (offsets % stride).any()
    assert np.histogram(offsets, 10, (0, shard_size * shard_count))[0].min() > 330


def test_read_windows_past_32_bit_offset_returns_tokens(tmp_path):
    token_count = 2**32 + 100
    with (tmp_path / "train.tokens").open("wb") as file:  # a sparse file
        file.seek(2 * (token_count - 3))
        file.write(np.array([7, 8, 9], "<u2").tobytes())
    sampler = WindowSampler([[create_shard(token_count, str(tmp_path / "train"))]], 4, 0)
    assert sampler.read_windows([Window(0, token_count - 4)], 5).tolist() == [[0, 7, 8, 9, PAD_MARKER]]
