"""Dropout whose mask depends on the seed, the global row and the site, and never on the sharding."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


def _mix_bits(x: jax.Array) -> jax.Array:
    """Apply MurmurHash3's 32-bit finalizer. XLA fuses it into its consumer, where threefry needs a separate pass."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


class DropoutKeys(NamedTuple):
    keys: jax.Array  # uint32 [batch, 2]

    def fold_in(self, site: int) -> "DropoutKeys":
        """Derive independent keys for the layer, or the dropout within a layer, that has the index `site`."""
        return DropoutKeys(_mix_bits(self.keys ^ _mix_bits(jnp.uint32(site + 1))))


def apply_dropout(x: jax.Array, rate: float, dropout_keys: DropoutKeys | None, site: int | None = None) -> jax.Array:
    """Zero a random fraction of `x`, and scale up the rest. `normalization/triton.py` generates the same mask.

    Args:
        x: [batch, ...].
        rate: The probability of zeroing an element.
        dropout_keys: The keys of each row. None disables dropout, as in evaluation.
        site: The index to fold into the keys, or None if they already include it.
    """
    if dropout_keys is None or not rate:
        return x
    site_keys = dropout_keys if site is None else dropout_keys.fold_in(site)
    first_key, second_key = site_keys.keys.T.reshape(2, -1, *[1] * (x.ndim - 1))
    index = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32).reshape(x.shape[1:])
    bits = _mix_bits((index ^ first_key) * np.uint32(0x9E3779B1) + second_key)
    return jnp.where(bits >= np.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)
