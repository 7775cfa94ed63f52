"""Refuses runs that cannot fit in memory, before anything is allocated.

The kernel kills a process that exhausts the host's memory, so that failure cannot be reported afterwards.
"""

import logging
import os

import jax

from pretrain.config.run import BaseRunConfig
from pretrain.errors import UserError
from pretrain.planner.memory import MemoryModel
from pretrain.sharding.global_batch import PREFETCH_BATCH_COUNT
from pretrain.sharding.hardware import GIB, DeviceTopology
from pretrain.sharding.mesh import MeshShape

log = logging.getLogger(__name__)

BATCH_BYTES_PER_TOKEN = 16  # int32 tokens, targets, segments and positions
MAX_CPU_OVERESTIMATE = 2  # `MemoryModel` is fitted on GPUs, so its total is not a lower bound on a CPU


def get_host_memory_bytes() -> int:
    """Return the size of this host's physical memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def validate_batch_memory(config: BaseRunConfig) -> None:
    """Raise UserError if this host cannot hold its part of the prefetched batches of full rows."""
    token_count = config.batch_size * config.seq_len
    required_bytes = (PREFETCH_BATCH_COUNT + 2) * BATCH_BYTES_PER_TOKEN * token_count / jax.process_count()
    if required_bytes > (available_bytes := get_host_memory_bytes()):
        raise UserError(
            f"batch_size={config.batch_size} x seq_len={config.seq_len} needs {required_bytes / GIB:,.0f} GiB for the "
            f"batches on each host, which has {available_bytes / GIB:,.0f} GiB. batch_size counts rows. Lower it."
        )


def validate_model_memory(
    config: BaseRunConfig, memory_model: MemoryModel, mesh_shape: MeshShape, topology: DeviceTopology
) -> None:
    """Raise UserError if a device cannot hold the state and the gradients, or one row far exceeds a CPU's memory."""
    estimate = memory_model.estimate(mesh_shape, 1, bool(config.remat))
    available_bytes = topology.memory_bytes or get_host_memory_bytes()
    available = f"on each device, which has {available_bytes / GIB:,.1f} GiB"
    if (required_bytes := estimate.state + estimate.gradients) > available_bytes:
        model = memory_model.model_config
        raise UserError(
            f"The model (layers={model.layers}, width={model.width}, vocab_size={model.vocab_size}) needs at least "
            f"{required_bytes / GIB:,.1f} GiB {available}. Lower its model.* sizes, or shard it over more devices "
            "with mesh.fsdp."
        )
    if not topology.memory_bytes and estimate.total > available_bytes:
        fix = "Lower seq_len" if config.remat else "Lower seq_len, or set remat=true"
        message = f"One row of seq_len={config.seq_len} needs about {estimate.total / GIB:,.1f} GiB {available}. {fix}."
        if estimate.total > MAX_CPU_OVERESTIMATE * available_bytes:
            raise UserError(message)
        log.warning(message)
