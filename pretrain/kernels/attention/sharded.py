"""The wrapper that runs a fused attention kernel on each device's shard of the rows and heads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from jax import Array

from pretrain.kernels.attention.reference import NO_EXTRA_INPUTS, AttentionConfig, AttentionExtraInputs
from pretrain.kernels.dropout import DropoutKeys
from pretrain.sharding.logical_axes import apply_shard_map, get_partition_spec


@dataclass(frozen=True)
class ShardedAttention:
    """Compute `reference.compute_attention` by calling `local_kernel(q, k, v, segments, config)` on each device."""

    local_kernel: Callable[..., Array]

    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        segments: Array,
        config: AttentionConfig,
        dropout_keys: DropoutKeys | None = None,
        extra_inputs: AttentionExtraInputs = NO_EXTRA_INPUTS,
    ) -> Array:
        assert all(array is None for array in extra_inputs), "a fused kernel requires supports_fused_attention"
        head_spec = get_partition_spec("batch", None, "attention_heads", None)
        in_specs = (head_spec, head_spec, head_spec, get_partition_spec("batch"))
        return apply_shard_map(partial(self.local_kernel, config=config), in_specs, head_spec)(q, k, v, segments)
