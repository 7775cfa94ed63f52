import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pretrain.data.finetuning.packing import EncodedSequence, collate_rows
from pretrain.data.finetuning.sampler import PackedBatchSampler


@given(st.lists(st.lists(st.integers(1, 70), min_size=1, max_size=3), min_size=1, max_size=60), st.integers(1, 20))
def test_sampler_epoch_contains_each_token_once(lengths_by_example, batch_size):
    examples = [
        [EncodedSequence([token_id] * length) for length in lengths]
        for token_id, lengths in enumerate(lengths_by_example, 1)
    ]
    sampler = PackedBatchSampler(examples, batch_size, seed=0, length_multiple=8)
    for epoch in range(2):
        steps = range(epoch * sampler.steps_per_epoch + 1, (epoch + 1) * sampler.steps_per_epoch + 1)
        assert all(len(sampler.get_example_indices(step)) == batch_size for step in steps[:-1])
        tokens = np.concatenate([collate_rows(*sampler.get_packed_batch(step))["tokens"].ravel() for step in steps])
        assert np.bincount(tokens)[1:].tolist() == list(map(sum, lengths_by_example))


def test_sampler_with_varied_lengths_pads_less_than_ten_percent():
    lengths = np.random.default_rng(0).gamma(4, 6, 2000).astype(int) + 3
    sampler = PackedBatchSampler([[EncodedSequence([1] * length)] for length in lengths], 32, seed=0, length_multiple=8)
    assert np.mean([collate_rows(*sampler.get_packed_batch(step))["tokens"].mean() for step in range(1, 60)]) > 0.9
