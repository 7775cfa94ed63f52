"""The assembly of a sharded global batch from the rows that each host builds."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from pretrain.errors import UserError
from pretrain.sharding.logical_axes import get_partition_spec, get_shard_count
from pretrain.utils.batch import Batch
from pretrain.utils.integers import round_up_to_multiple
from pretrain.utils.iterators import map_in_threads, prefetch_items

PREFETCH_BATCH_COUNT = 3

DeviceBatch = dict[str, jax.Array]


def get_batch_shard_count(mesh: Mesh) -> int:
    return get_shard_count("batch", mesh.shape)


def compute_rows_per_device(batch_size: int, shard_count: int, accumulation: int) -> int:
    """Return the number of rows that one device processes in a step, over all of its micro-batches.

    Raises:
        UserError: `batch_size` is not divisible by `shard_count * accumulation`.
    """
    row_count, remainder = divmod(batch_size, shard_count)
    if remainder:
        raise UserError(
            f"batch_size={batch_size} must be divisible by the {shard_count} devices that split a batch "
            f"(mesh.data x mesh.fsdp). Use a multiple of {shard_count}, such as "
            f"batch_size={round_up_to_multiple(batch_size, shard_count)}."
        )
    if row_count % accumulation:
        raise UserError(
            f"accumulation={accumulation} must divide the {row_count} rows that each device gets of "
            f"batch_size={batch_size}. Set it to a divisor of {row_count}, or leave it unset."
        )
    return row_count


class BatchLayout:
    """The layout of a step's rows: arrays of shape [micro-batches, rows, ...], sharded along `rows`.

    Attributes:
        local_rows: The indices, within a batch, of the rows that this process's devices hold.
    """

    def __init__(self, mesh: Mesh, batch_size: int, accumulation: int) -> None:
        compute_rows_per_device(batch_size, get_batch_shard_count(mesh), accumulation)  # validates the sizes
        self.batch_size, self.shape = batch_size, (accumulation, batch_size // accumulation)
        self.sharding = NamedSharding(mesh, get_partition_spec(None, "batch"))
        is_local = np.zeros(self.shape, bool)
        for index in self.sharding.addressable_devices_indices_map(self.shape).values():
            is_local[index] = True
        self.local_rows = np.flatnonzero(is_local)

    def build_host_batch(self, build_rows: Callable[[np.ndarray], Batch], batch_index: int) -> "HostBatch":
        """Build this host's rows of one batch. It uses no device, so any thread may call it."""
        return HostBatch(self, build_rows(batch_index * self.batch_size + self.local_rows))


class HostBatch(NamedTuple):
    layout: BatchLayout
    arrays: Batch  # each [local rows, ...]

    def to_device(self) -> DeviceBatch:
        """Return the global arrays. Call it only on the thread that runs the steps.

        A transfer from another thread can fall inside a CUDA stream capture by cuDNN or XLA, which then fails.
        """
        shape = self.layout.shape
        return {
            name: jax.make_array_from_process_local_data(
                self.layout.sharding, array.reshape(shape[0], -1, *array.shape[1:]), (*shape, *array.shape[1:])
            )
            for name, array in self.arrays.items()
        }


def prefetch_batches(build_batch: Callable[[int], HostBatch], indices: range) -> Generator[DeviceBatch, None, None]:
    """Build batches on a background thread, and transfer each one a step early on the calling thread."""
    with closing(map_in_threads(build_batch, indices, 1, PREFETCH_BATCH_COUNT)) as host_batches:
        yield from prefetch_items(map(HostBatch.to_device, host_batches), 1)
