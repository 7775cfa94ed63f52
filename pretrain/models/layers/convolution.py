"""A gated convolution as the token mixer."""

import jax
import jax.numpy as jnp
from flax import nnx

from pretrain.config.model import ModelConfig
from pretrain.kernels.dropout import DropoutKeys
from pretrain.kernels.mlp.reference import apply_activation
from pretrain.models.layers.linear import Linear, create_output_projection
from pretrain.models.params import count_matmul_params
from pretrain.models.types import ActivationBytes, ComputeConfig, LayerInputs, LayerSpec, Sublayer, Workload
from pretrain.sharding.logical_axes import constrain_sharding


class Convolution(Sublayer):
    """A 1-D convolution with a GLU. In a decoder the window ends at its token; in an encoder it is centered."""

    def __init__(self, config: ModelConfig, spec: LayerSpec, compute: ComputeConfig, rngs: nnx.Rngs) -> None:
        self.config, self.compute = config, compute
        self.right_padding = 0 if config.causal else (config.kernel_size - 1) // 2
        self.left_padding = config.kernel_size - 1 - self.right_padding
        shape = (config.kernel_size * config.width, config.mlp_dim)
        self.up = Linear(shape, ("embed", "mlp"), config.init_std, config.bias, compute, rngs)
        self.gate = Linear(shape, ("embed", "mlp"), config.init_std, config.bias, compute, rngs)
        self.output = create_output_projection(config, config.mlp_dim, "mlp", compute, rngs)

    def __call__(
        self, x: jax.Array, inputs: LayerInputs, dropout_keys: DropoutKeys | None, cache: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        batch_size, seq_len, width = x.shape
        prefix = self.init_cache(batch_size, 0) if cache is None else cache
        padded = jnp.concatenate([prefix, x, jnp.zeros_like(x, shape=(batch_size, self.right_padding, width))], axis=1)
        segments = jnp.pad(inputs.segments, ((0, 0), (0, self.right_padding)))

        def get_neighbors(offset: int) -> jax.Array:
            """Return the input at `offset` from each token, or zeros where that is outside the token's document."""
            mask = inputs.positions >= -offset if offset <= 0 else segments[:, offset:][:, :seq_len] == inputs.segments
            return jnp.where(mask[..., None], padded[:, self.left_padding + offset :][:, :seq_len], 0)

        neighbors = [get_neighbors(offset) for offset in range(-self.left_padding, self.right_padding + 1)]
        windows = constrain_sharding(jnp.concatenate(neighbors, axis=-1), "batch", "sequence", None)
        dtype = self.compute.dtype
        hidden = apply_activation("sigmoid", self.gate(windows, dtype), self.up(windows, dtype))
        output = self.output(constrain_sharding(hidden, "batch", "sequence", "mlp"), dtype)
        return output, None if cache is None else padded[:, seq_len:]

    def init_cache(self, batch_size: int, cache_len: int) -> jax.Array:
        """Return zeros for the `left_padding` inputs that precede the next token."""
        return jnp.zeros((batch_size, self.left_padding, self.config.width), self.compute.activation_dtype)

    def count_flops(self, seq_len: float, source_len: float) -> float:
        return 2 * seq_len * count_matmul_params(self)

    def estimate_activation_bytes(self, workload: Workload) -> ActivationBytes:
        # The gates or the windows, whichever are larger, in fp32.
        return ActivationBytes(4 * workload.seq_len * max(12 * self.config.mlp_dim, self.up.weight.shape[0]))
