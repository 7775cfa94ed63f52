"""The rule table that maps the logical axes of arrays to the axes of the mesh, and the helpers that apply it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import PartitionSpec

LOGICAL_AXIS_RULES: dict[str, tuple[str, ...]] = {
    # Activations
    "batch": ("data", "fsdp"),
    "sequence": ("context",),
    "attention_heads": ("tensor", "context"),  # attention needs whole sequences, so `context` shards its heads instead
    "targets": ("context", "tensor"),
    # Parameters
    "embed": ("fsdp", "context"),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    # Embedding matrices are sharded along their width, so that a vocabulary can have any size.
    "vocab_embed": ("fsdp", "context", "tensor"),
    "vocab": (),
}

LogicalAxes = tuple[str | None, ...]


def get_partition_spec(*axes: str | None) -> PartitionSpec:
    """Return the sharding of an array with these logical axes. None marks a replicated axis."""
    return PartitionSpec(*((LOGICAL_AXIS_RULES[axis] or None) if axis else None for axis in axes))


def get_shard_count(axis: str, mesh_sizes: Mapping[str, int] | None = None) -> int:
    """Return the number of shards of a logical axis, for `mesh_sizes` by mesh axis or else for the current mesh."""
    mesh_sizes = mesh_sizes or jax.sharding.get_abstract_mesh().shape
    return math.prod(mesh_sizes.get(name, 1) for name in LOGICAL_AXIS_RULES[axis])


def is_single_device() -> bool:
    return jax.sharding.get_abstract_mesh().size <= 1


def constrain_sharding(array: jax.Array, *axes: str | None) -> jax.Array:
    return array if is_single_device() else jax.lax.with_sharding_constraint(array, get_partition_spec(*axes))


def apply_shard_map(function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any) -> Callable[..., Any]:
    """Wrap `function` so that it runs on each device's shard of its arguments, in the current mesh."""
    if is_single_device():
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)
