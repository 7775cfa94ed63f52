import numpy as np

from pretrain.data.pretraining.mixture import Mixture


def test_assign_rows_with_weights_interleaves_sources_evenly():
    source_indices, _ = Mixture([5, 5, 5], [2, 1, 1], seed=0).assign_rows(np.arange(8))
    assert source_indices.tolist() == [2, 0, 1, 0, 2, 0, 1, 0]


def test_get_items_gives_each_source_independent_epochs():
    mixture = Mixture([3, 12], [1, 1], seed=0)
    source_indices, draws = mixture.assign_rows(np.arange(24))
    item_indices = mixture.get_items(source_indices, draws)
    assert np.sort(item_indices[source_indices == 0].reshape(4, 3)).tolist() == [[0, 1, 2]] * 4
    assert sorted(item_indices[source_indices == 1]) == list(range(12))
