"""An LSTM or a GRU as the token mixer."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from pretrain.config.model import ModelConfig
from pretrain.kernels.dropout import DropoutKeys
from pretrain.kernels.rnn import RNN_CELLS, RnnState, run_rnn
from pretrain.models.layers.linear import create_input_projection, create_output_projection
from pretrain.models.params import count_matmul_params, create_matrix_param
from pretrain.models.types import ActivationBytes, ComputeConfig, LayerInputs, LayerSpec, Sublayer, Workload
from pretrain.sharding.logical_axes import apply_shard_map, constrain_sharding, get_partition_spec


class UnidirectionalRNN(nnx.Module):
    """One direction of a recurrent layer. A bidirectional layer gives each direction half of `config.mlp_dim`."""

    def __init__(self, config: ModelConfig, reverse: bool, compute: ComputeConfig, rngs: nnx.Rngs) -> None:
        self.cell = nnx.static(RNN_CELLS[config.backbone])
        self.state_dim = config.mlp_dim // (1 if config.causal else 2)
        self.reverse, self.dtype = reverse, compute.dtype
        gate_dim = self.cell.gate_count * self.state_dim
        self.input = create_input_projection(config, gate_dim, "mlp", compute, rngs)
        self.feedback = create_matrix_param((self.state_dim, gate_dim), ("embed", "mlp"), config.init_std, rngs)

    def __call__(self, x: jax.Array, continue_mask: jax.Array, state: RnnState | None) -> tuple[jax.Array, RnnState]:
        """Return the outputs and the final state. The state resets where `continue_mask` [batch, seq_len] is false."""
        inputs = self.input(x, self.dtype).astype(jnp.float32).swapaxes(0, 1)
        batch_major, time_major = get_partition_spec("batch"), get_partition_spec(None, "batch")
        # Each device gets whole sequences and the whole weight, so that no time step needs communication.
        in_specs, out_specs = (time_major, get_partition_spec(), time_major, batch_major), (time_major, batch_major)
        run = apply_shard_map(partial(run_rnn, self.cell, self.dtype, self.reverse), in_specs, out_specs)
        state = state or self.init_state(x.shape[0])
        outputs, state = run(inputs, self.feedback[...], continue_mask.T[:, :, None], state)
        return outputs.swapaxes(0, 1), state

    def init_state(self, batch_size: int) -> RnnState:
        return tuple(jnp.zeros((batch_size, self.state_dim)) for _ in range(self.cell.state_count))


class RecurrentLayer(Sublayer):
    """A recurrent layer that restarts at each document. It is bidirectional in an encoder."""

    def __init__(self, config: ModelConfig, spec: LayerSpec, compute: ComputeConfig, rngs: nnx.Rngs) -> None:
        self.dtype = compute.dtype
        self.forwards = UnidirectionalRNN(config, False, compute, rngs)
        self.backwards = None if config.causal else UnidirectionalRNN(config, True, compute, rngs)
        self.output = create_output_projection(config, config.mlp_dim, "mlp", compute, rngs)

    def __call__(
        self, x: jax.Array, inputs: LayerInputs, dropout_keys: DropoutKeys | None, cache: RnnState | None
    ) -> tuple[jax.Array, RnnState | None]:
        outputs, state = self.forwards(x, inputs.positions > 0, cache)
        if self.backwards:
            next_segments = jnp.pad(inputs.segments, ((0, 0), (0, 1)), constant_values=-1)[:, 1:]
            outputs = jnp.concatenate([outputs, self.backwards(x, inputs.segments == next_segments, None)[0]], axis=-1)
        return self.output(constrain_sharding(outputs, "batch", "sequence", "mlp"), self.dtype), cache and state

    def init_cache(self, batch_size: int, cache_len: int) -> RnnState:
        return self.forwards.init_state(batch_size)

    def count_flops(self, seq_len: float, source_len: float) -> float:
        return 2 * seq_len * count_matmul_params(self)

    def estimate_activation_bytes(self, workload: Workload) -> ActivationBytes:
        # About 12 fp32 gate and state values for each state feature.
        return ActivationBytes(4 * 12 * workload.seq_len * self.output.weight.shape[0])
