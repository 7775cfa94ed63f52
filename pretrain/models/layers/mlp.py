"""The feed-forward sublayer of a Transformer block."""

import jax
from flax import nnx

from pretrain.config.model import ModelConfig
from pretrain.kernels.mlp.reference import MlpParams
from pretrain.models.layers.linear import create_input_projection, create_output_projection
from pretrain.models.params import count_matmul_params
from pretrain.models.types import ActivationBytes, AuxMetrics, ComputeConfig, Sublayer, Workload


class Mlp(Sublayer):
    """A dense MLP, optionally gated."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig, rngs: nnx.Rngs) -> None:
        self.config, self.compute = config, compute
        self.up = create_input_projection(config, config.mlp_dim, "mlp", compute, rngs)
        self.gate = create_input_projection(config, config.mlp_dim, "mlp", compute, rngs) if config.gated else None
        self.down = create_output_projection(config, config.mlp_dim, "mlp", compute, rngs)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, AuxMetrics]:
        params = MlpParams(self.up.params, self.gate.params if self.gate else None, self.down.params)
        return self.compute.kernels.mlp(x, params, self.config.activation, self.compute.dtype), {}

    def count_flops(self, seq_len: float, source_len: float) -> float:
        return 2 * seq_len * count_matmul_params(self)

    def estimate_activation_bytes(self, workload: Workload) -> ActivationBytes:
        array_count = 2 if "mlp" in workload.fused_operations and not self.gate else 3
        value_count = array_count * workload.seq_len * self.config.mlp_dim / workload.tensor_shard_count
        return ActivationBytes(workload.value_bytes * value_count)
