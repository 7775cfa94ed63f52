"""Estimates the peak memory of a training step on one device. `benchmarks/memory.py` compares it with XLA's."""

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from pretrain.config.run import BaseRunConfig
from pretrain.kernels.cross_entropy.chunked import FUSED_LOGITS_PER_CHUNK, LOGITS_PER_CHUNK
from pretrain.kernels.registry import list_fused_operations
from pretrain.models.abstract_model import AbstractModel
from pretrain.models.kernel_specs import build_kernel_specs
from pretrain.models.params import count_matmul_params
from pretrain.models.types import Workload
from pretrain.planner.flops import list_layer_lengths
from pretrain.sharding.hardware import DeviceTopology
from pretrain.sharding.logical_axes import LogicalAxes
from pretrain.sharding.mesh import MeshShape


class MemoryEstimate(NamedTuple):
    """Bytes on one device at the peak of a step. The field names are keys of `PlanReport.memory_gib`."""

    state: float  # parameters and optimizer moments
    gradients: float
    gathered: float  # all-gathered and cast copies of parameters
    activations: float

    @property
    def total(self) -> float:
        return sum(self)


class MemoryModel:
    """The memory of a training step as a function of the mesh, the micro-batch size and rematerialization.

    The constructor traverses the model once, so that `estimate` is cheap enough for a search.

    Args:
        config: Provides `seq_len`, the mesh, the dtype and the optimizer.
        abstract_model: Provides the parameter specs and the activation memory of each layer.
        topology: Determines the dtype if `config.dtype` is `auto`.
        target_fraction: The number of positions that need vocabulary logits, divided by `seq_len`.
        fused_operations: The fields of `KernelSet` that have a fused kernel. Default: all that `topology` supports.
    """

    def __init__(
        self,
        config: BaseRunConfig,
        abstract_model: AbstractModel,
        topology: DeviceTopology,
        target_fraction: float,
        fused_operations: Collection[str] | None = None,
    ) -> None:
        backbone = abstract_model.module.backbone
        self.model_config = backbone.config
        default_dtype = "bfloat16" if topology.has_bf16 else "float32"
        self.dtype = default_dtype if config.dtype == "auto" else config.dtype
        if fused_operations is None and config.attention == "auto":
            specs = build_kernel_specs(backbone.config, config.mesh, config.seq_len, documents_per_row=1)
            fused_operations = list_fused_operations(specs, self.dtype, topology.platform)
        self._fused_operations = fused_operations or ()
        self._logits_per_row = config.seq_len * target_fraction * backbone.config.vocab_size

        self._state_bytes, self._gradient_bytes = Counter[LogicalAxes](), Counter[LogicalAxes]()
        for spec in abstract_model.param_specs.values():
            self._state_bytes[spec.axes] += 4 * spec.size
            if spec.trainable:
                moment_count = 1 if config.optimizer.name == "muon" and spec.role == "hidden_matrix" else 2
                self._state_bytes[spec.axes] += 4 * moment_count * spec.size
                self._gradient_bytes[spec.axes] += 4 * spec.size

        value_bytes = 2 if self.dtype == "bfloat16" else 4
        residual_bytes = value_bytes if "norm" in self._fused_operations else 4
        workload = Workload(0, config.seq_len, value_bytes, residual_bytes, config.mesh.tensor, self._fused_operations)
        layers = list_layer_lengths(backbone, config.seq_len, target_fraction)
        self._activations = [block.estimate_activation_bytes(workload._replace(seq_len=size)) for block, size in layers]
        self._layer_input_bytes = residual_bytes * backbone.config.width * sum(size for _, size in layers)
        self._block_weight_bytes = [value_bytes * count_matmul_params(block) for block in dict(layers)]

    def estimate(self, mesh_shape: MeshShape, micro_batch_size: int, remat: bool) -> MemoryEstimate:
        """Estimate the peak memory with `micro_batch_size` rows on each batch shard."""
        state = _count_bytes_per_device(self._state_bytes, mesh_shape)
        gradients = _count_bytes_per_device(self._gradient_bytes, mesh_shape)
        rows = micro_batch_size / mesh_shape.context
        # The loss holds the whole embedding matrix, its gradient and one chunk of logits on every device.
        embedding_size = self.model_config.vocab_size * self.model_config.width
        is_fused = "cross_entropy" in self._fused_operations
        bytes_per_logit, chunk_size = (2, FUSED_LOGITS_PER_CHUNK) if is_fused else (6, LOGITS_PER_CHUNK["gpu"])
        logits = bytes_per_logit * min(chunk_size, rows * self._logits_per_row / mesh_shape.tensor)
        if remat:  # saves only the input of each layer, then recomputes one layer at a time with its weight gradients
            inputs = rows * self._layer_input_bytes
            layer_activations = rows * max(map(sum, self._activations), default=0)
            layer_weights = 3 * max(self._block_weight_bytes, default=0) / mesh_shape.tensor
            weight_shard_bytes = sum(self._block_weight_bytes) / mesh_shape.get_shard_count("vocab_embed")
            cast_weights = weight_shard_bytes if "norm" in self._fused_operations else 0
            peaks = [
                (9 * embedding_size + cast_weights, inputs + logits),
                (4 * embedding_size + cast_weights + layer_weights, inputs + layer_activations),
            ]
        else:
            saved = rows * sum(layer.saved_bytes for layer in self._activations)
            transient = rows * max((layer.transient_bytes for layer in self._activations), default=0)
            weights = sum(self._block_weight_bytes) / mesh_shape.tensor
            peaks = [(9 * embedding_size + weights, saved + max(logits, transient))]
        candidates = [MemoryEstimate(state, gradients, *peak) for peak in peaks]
        # After the backward pass, the gradient of the micro-batch and the accumulated gradient both exist.
        return max(*candidates, MemoryEstimate(state, 2 * gradients, 4 * embedding_size, 0), key=sum)


def _count_bytes_per_device(sizes: Counter[LogicalAxes], mesh_shape: MeshShape) -> float:
    return sum(size / math.prod(map(mesh_shape.get_shard_count, filter(None, axes))) for axes, size in sizes.items())
