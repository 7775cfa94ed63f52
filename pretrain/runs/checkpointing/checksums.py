"""On-device checksums of global arrays. They are integer sums, so they do not depend on the sharding."""

from typing import Any

import jax
import jax.numpy as jnp


@jax.jit
def _compute_checksum(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the uint32 checksum of a 32-bit array, and a flag that is nonzero if any value is NaN or infinite."""
    bits = jax.lax.bitcast_convert_type(array, jnp.uint32)
    flat_index = jnp.uint32(0)
    for axis, size in enumerate(array.shape):
        flat_index = flat_index * size + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    # Odd multipliers make every single-element change visible; the shift keeps two sign flips from canceling.
    terms = (bits ^ (bits >> 15)) * (2 * flat_index + 1), (~jnp.isfinite(array)).astype(jnp.uint32)
    # With one variadic reduction, XLA:CPU reads the array once and allocates no intermediate.
    return jax.lax.reduce(terms, (jnp.uint32(0),) * 2, lambda a, b: (a[0] + b[0], a[1] | b[1]), range(array.ndim))


def compute_checksums(tree: Any) -> tuple[dict[str, int], list[str]]:
    """Return the checksum of each array by its slash-separated path, and the paths of the non-finite arrays."""
    # One array at a time: on CPU devices, many concurrent collectives can exhaust the thread pool and deadlock.
    results = {
        jax.tree_util.keystr(path, simple=True, separator="/"): jax.device_get(_compute_checksum(array))
        for path, array in jax.tree.leaves_with_path(tree)
    }
    checksums = {name: int(checksum) for name, (checksum, _) in results.items()}
    return checksums, [name for name, (_, is_non_finite) in results.items() if is_non_finite]
