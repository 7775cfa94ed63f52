import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pretrain.utils.prng import RandomStream, derive_key, generate_bits, permute_indices


def test_random_streams_match_pinned_values():
    """Resumed runs get the same batches only if these values hold. The first two are SplitMix64's test vector."""
    assert generate_bits(1234567, np.arange(2)).tolist() == [6457827717110365317, 3203168211198807973]
    assert RandomStream(1234567).draw_integer(2**64) == 6457827717110365317
    keys = np.full(8, derive_key(0, "shuffle"), np.uint64)
    assert permute_indices(np.arange(8), 8, keys).tolist() == [1, 3, 0, 2, 4, 5, 6, 7]


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_permute_indices_with_any_size_is_bijective(size, key):
    assert sorted(permute_indices(np.arange(size), size, np.full(size, key, np.uint64))) == list(range(size))
