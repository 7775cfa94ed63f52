"""Selects the mesh, the micro-batch size and rematerialization for a model and a set of devices."""

import bisect
import logging
import math
from collections.abc import Collection
from typing import NamedTuple

from jax.sharding import Mesh

from pretrain.config.model import ModelConfig
from pretrain.config.run import BaseRunConfig
from pretrain.config.training import TrainingConfig
from pretrain.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from pretrain.errors import UserError
from pretrain.kernels.rnn import RNN_CELLS
from pretrain.models.abstract_model import AbstractModel
from pretrain.planner.limits import validate_model_memory
from pretrain.planner.memory import MemoryModel
from pretrain.sharding import hardware
from pretrain.sharding.global_batch import BatchLayout, compute_rows_per_device
from pretrain.sharding.hardware import DeviceTopology
from pretrain.sharding.mesh import MeshShape, create_mesh, resolve_mesh_shape

log = logging.getLogger(__name__)

MEMORY_HEADROOM = 0.15  # the fraction of usable memory that is reserved for estimation error and fragmentation
CPU_MICRO_BATCH_TOKENS = 2048  # larger micro-batches are no faster, and use more memory
ACCELERATOR_INFERENCE_TOKENS = 16_384


class ExecutionStrategy(NamedTuple):
    """How to execute a step. It is computed from a `DeviceTopology`, so the devices need not be present."""

    mesh_shape: MeshShape
    dtype: str
    remat: bool
    max_micro_batch_tokens: int
    """The limit for one batch shard. It is 0 if not even one row fits in memory."""

    def get_max_micro_batch_size(self, seq_len: int) -> int:
        return max(self.max_micro_batch_tokens // seq_len, 1)

    def get_accumulation_steps(self, config: TrainingConfig) -> int:
        """Return `config.accumulation`, or else the fewest equal micro-batches of full-length rows that fit."""
        rows = compute_rows_per_device(config.batch_size, self.mesh_shape.batch_shard_count, config.accumulation or 1)
        max_size = min(rows, self.get_max_micro_batch_size(config.seq_len))
        return config.accumulation or rows // max(size for size in range(1, max_size + 1) if rows % size == 0)

    def get_oom_hint(self, accumulation_steps: int, micro_batch_size: int) -> str:
        """Return the config change to suggest if a step runs out of memory with this size on each batch shard."""
        if micro_batch_size > 1:
            factor = next(factor for factor in range(2, micro_batch_size + 1) if micro_batch_size % factor == 0)
            return f"Set accumulation={accumulation_steps * factor} for smaller micro-batches."
        if not self.remat:
            return "Set remat=true to recompute activations."
        changes = f"mesh.context={2 * self.mesh_shape.context} to shard each sequence"
        if self.mesh_shape.data > 1:
            changes = f"mesh.fsdp={self.mesh_shape.batch_shard_count} to shard the parameters, or {changes}"
        return f"Set {changes}; or lower seq_len, or add devices."


class ExecutionPlan(NamedTuple):
    """A strategy, with the mesh of the devices that execute it."""

    mesh: Mesh
    strategy: ExecutionStrategy

    def get_batch_layout(self, config: TrainingConfig) -> BatchLayout:
        return BatchLayout(self.mesh, config.batch_size, self.strategy.get_accumulation_steps(config))

    def get_oom_hint(self, accumulation_steps: int, global_micro_batch_size: int) -> str:
        micro_batch_size = global_micro_batch_size // self.strategy.mesh_shape.batch_shard_count
        return self.strategy.get_oom_hint(accumulation_steps, micro_batch_size)


def create_execution_plan(
    config: BaseRunConfig,
    abstract_model: AbstractModel,
    target_fraction: float,
    fused_operations: Collection[str] | None = None,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> ExecutionPlan:
    """Plan a training run on the devices that are present. Call it on every process of `process_group`.

    Args:
        config: The run config.
        abstract_model: The model with the run's output layers and adapters. Its `ComputeConfig` is ignored.
        target_fraction: The number of positions that need vocabulary logits, divided by `config.seq_len`.
        fused_operations: The fields of `KernelSet` that have a fused kernel. Default: all that the platform supports.
        process_group: The processes of the job, which agree on the memory limit and the dtype.

    Raises:
        UserError: If the mesh does not match the devices, a model dimension is not divisible by its mesh axes, or
            the model cannot fit in memory.
    """
    topology = hardware.detect_topology(process_group)
    memory_model = MemoryModel(config, abstract_model, topology, target_fraction, fused_operations)
    strategy = select_strategy(config, memory_model, topology)
    validate_model_memory(config, memory_model, strategy.mesh_shape, topology)
    if not strategy.max_micro_batch_tokens:
        log.warning(f"One row is not expected to fit in device memory. If it does not: {strategy.get_oom_hint(1, 1)}")
    return ExecutionPlan(create_mesh(strategy.mesh_shape), strategy)


def create_inference_plan(mesh: Mesh, dtype: str, max_tokens: int) -> ExecutionPlan:
    """Plan inference on `mesh`, with at most `max_tokens` in a micro-batch."""
    limit = CPU_MICRO_BATCH_TOKENS if hardware.get_local_memory_bytes() is None else ACCELERATOR_INFERENCE_TOKENS
    return ExecutionPlan(mesh, ExecutionStrategy(MeshShape(**mesh.shape), dtype, False, min(limit, max_tokens)))


def select_strategy(config: BaseRunConfig, memory_model: MemoryModel, topology: DeviceTopology) -> ExecutionStrategy:
    """Select the first strategy in which one row fits, with the largest micro-batch that fits.

    The state is sharded within an interconnect domain. If no row fits, the search enables rematerialization, and
    only then shards the state across domains. If nothing fits, `max_micro_batch_tokens` is 0.
    """
    inner_size = config.mesh.tensor * config.mesh.context
    max_fsdp = max(memory_model.model_config.width // inner_size, 1)
    domain_fsdp = math.gcd(max_fsdp, max(topology.interconnect_domain_size // inner_size, 1))
    shapes = [resolve_mesh_shape(config.mesh, topology.device_count, domain_fsdp)]
    _validate_divisibility(memory_model.model_config, shapes[0])
    if topology.memory_bytes is None:
        return ExecutionStrategy(shapes[0], memory_model.dtype, bool(config.remat), CPU_MICRO_BATCH_TOKENS)

    if not (config.mesh.data or config.mesh.fsdp):
        data, fsdp = shapes[0][:2]
        factors = [factor for factor in range(2, data + 1) if data % factor == 0 and max_fsdp % (fsdp * factor) == 0]
        shapes += [shapes[0]._replace(data=data // factor, fsdp=fsdp * factor) for factor in factors]
    budget = (1 - MEMORY_HEADROOM) * topology.memory_bytes
    for shape in shapes:
        for remat in (False, True) if config.remat is None else (config.remat,):
            rows = bisect.bisect(range(1, 2**16), budget, key=lambda n: memory_model.estimate(shape, n, remat).total)
            if rows:
                return ExecutionStrategy(shape, memory_model.dtype, remat, rows * config.seq_len)
    return ExecutionStrategy(shape, memory_model.dtype, remat, 0)


def _validate_divisibility(model: ModelConfig, mesh_shape: MeshShape) -> None:
    state_dim = model.mlp_dim // (1 if model.model_type == "decoder" else 2)
    for key, size, axes, is_used in (
        ("heads", model.heads, ("tensor", "context"), model.has_attention),
        ("kv_heads", model.num_kv_heads, ("tensor", "context"), model.has_attention),
        ("mlp_width", model.mlp_dim, ("tensor",), True),
        ("width", model.width, ("fsdp", "tensor", "context"), True),
        ("mlp_width / directions", state_dim, ("fsdp", "tensor", "context"), model.backbone in RNN_CELLS),
    ):
        shard_count = math.prod(getattr(mesh_shape, axis) for axis in axes)
        if is_used and size % shard_count:
            names = " x ".join(f"mesh.{axis}" for axis in axes if getattr(mesh_shape, axis) > 1)
            raise UserError(f"model.{key}={size} must be divisible by {names} = {shard_count}. Change one of them.")
