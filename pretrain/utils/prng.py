"""A counter-based PRNG (SplitMix64): each random number is a pure function of a key and an index.

These numbers determine every batch of a run. They are implemented here because a library's stream may change in an
upgrade, which would break exact resumption.
"""

import numpy as np

from pretrain.utils.hashing import compute_fingerprint

_UINT64_MASK = 2**64 - 1
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # the state increment of SplitMix64
_FEISTEL_ROUNDS = 6


def derive_key(*names: int | str) -> int:
    """Return the 64-bit key of a named random stream, as in `derive_key(seed, "dropout", step)`."""
    return int(compute_fingerprint(*names)[:16], 16)


def _mix_bits[Bits: (int, np.ndarray)](state: Bits) -> Bits:
    """Apply the output function of SplitMix64."""
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9 & _UINT64_MASK
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB & _UINT64_MASK
    return state ^ (state >> 31)


def generate_bits(key: int | np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the uint64 values at `indices` of the stream `key`. The two arguments are broadcast together.

    Each value can be used as the key of another stream.
    """
    return _mix_bits((indices.astype(np.uint64) + 1) * _GOLDEN_GAMMA + key)


def generate_uniform(keys: np.ndarray, count: int) -> np.ndarray:
    """Return float64 [len(keys), count] values that are uniform in [0, 1)."""
    return (generate_bits(keys[:, None], np.arange(count)) >> 11) * 2.0**-53


class RandomStream:
    """A stateful reader of the stream `key`, which draws one scalar at a time."""

    def __init__(self, key: int) -> None:
        self._state = key

    def draw_integer(self, limit: int) -> int:
        """Return a uniform integer in [0, limit)."""
        self._state = (self._state + _GOLDEN_GAMMA) & _UINT64_MASK
        return _mix_bits(self._state) * limit >> 64


def permute_indices(indices: np.ndarray, size: int, keys: np.ndarray, inverse: bool = False) -> np.ndarray:
    """Apply pseudorandom permutations of `range(size)` without materializing them.

    Args:
        indices: [count] integers in [0, size).
        size: The number of elements in each permutation.
        keys: uint64 [count]. `keys[i]` selects the permutation that is applied to `indices[i]`.
        inverse: Apply the inverse permutations.

    Returns:
        int64 [count] permuted indices.
    """
    half_bits = max((size - 1).bit_length() + 1, 2) // 2
    half_mask = (1 << half_bits) - 1
    permuted = indices.astype(np.uint64)
    pending = np.arange(len(indices))
    # A Feistel network permutes 2 * half_bits bits. Results of `size` or more are permuted again (cycle walking).
    while len(pending):
        left, right = permuted[pending] >> half_bits, permuted[pending] & half_mask
        round_keys = generate_bits(keys[pending], np.arange(_FEISTEL_ROUNDS)[:, None])
        if inverse:
            for round_key in round_keys[::-1]:
                left, right = right ^ (_mix_bits(left + round_key) & half_mask), left
        else:
            for round_key in round_keys:
                left, right = right, left ^ (_mix_bits(right + round_key) & half_mask)
        permuted[pending] = left << half_bits | right
        pending = pending[permuted[pending] >= size]
    return permuted.astype(np.int64)
