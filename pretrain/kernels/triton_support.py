"""Helpers that launch a Triton kernel and shard its operands."""

from collections.abc import Mapping
from typing import Any

import jax
import jax_triton
from jax.interpreters import partial_eval
from jax.sharding import PartitionSpec

from pretrain.sharding.logical_axes import get_partition_spec, get_shard_count

# jax-triton 0.4.1 registers a dead-code rule with the signature from before jax 0.12. JAX's default rule suffices.
partial_eval.dce_rules.pop(jax_triton.triton_lib.triton_kernel_call_p, None)

BACKEND_OPTIONS = {
    "ptx_version": 90,  # every CUDA 13 toolkit assembles it; Triton's default may be newer than JAX's toolkit
    "enable_fp_fusion": True,
}


def launch_kernel(
    kernel: Any,
    grid: tuple[int, ...],
    outputs: Mapping[str, Any],
    in_place: Mapping[str, jax.Array] | None = None,
    max_registers: int | None = None,
    **arguments: Any,
) -> list[Any]:
    """Run a Triton kernel on one device's arrays.

    Args:
        kernel: A `triton.jit` function.
        grid: The number of programs along each axis.
        outputs: The shape and dtype of each output, by parameter name and in the kernel's order. None omits an output.
        in_place: The operands that the kernel overwrites, by parameter name.
        max_registers: The limit for each thread.
        **arguments: The kernel's other arguments, and options of `jax_triton.triton_call`.

    Returns:
        The outputs, followed by the new values of the `in_place` operands.
    """
    refs = {name: jax.new_ref(array) for name, array in (in_place or {}).items()}
    arguments |= refs | {name: None for name, output in outputs.items() if output is None}
    arguments["backend_options"] = {"maxnreg": max_registers} | BACKEND_OPTIONS
    name = kernel.__name__.strip("_")
    with jax.named_scope(name):
        results = jax_triton.triton_call(kernel=kernel, grid=grid, name=name, out_type=[*outputs.values()], **arguments)
    return [*results, *map(jax.freeze, refs.values())]


def get_token_spec(x: jax.Array, *feature_axes: str | None) -> PartitionSpec:
    """Return the sharding of `x` [batch, seq_len, ...], replicating a token axis that the mesh does not divide."""
    token_sizes = zip(("batch", "sequence"), x.shape, strict=False)
    token_axes = (None if size % get_shard_count(axis) else axis for axis, size in token_sizes)
    return get_partition_spec(*token_axes, *feature_axes)
