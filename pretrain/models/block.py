"""The residual block: a token mixer, optional cross-attention and an optional MLP."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pretrain.config.model import ModelConfig
from pretrain.kernels.dropout import DropoutKeys
from pretrain.kernels.normalization.reference import Branch, DropoutRate, add_branch
from pretrain.kernels.types import KernelSet
from pretrain.models.layers.attention import AdditiveAttention, Attention, CrossAttention
from pretrain.models.layers.convolution import Convolution
from pretrain.models.layers.linear import list_linear_layers
from pretrain.models.layers.mlp import Mlp
from pretrain.models.layers.normalization import Norm
from pretrain.models.layers.recurrent import RecurrentLayer
from pretrain.models.params import update_param_specs
from pretrain.models.types import ActivationBytes, AuxMetrics, Cache, ComputeConfig, LayerInputs, LayerSpec, Workload

MIXERS: dict[str, Any] = {"transformer": Attention, "lstm": RecurrentLayer, "gru": RecurrentLayer, "conv": Convolution}
"""Token mixers by `model.backbone`. Each maps (x, inputs, dropout_keys, cache) to (y, cache), and has `init_cache`."""

CROSS_ATTENTION_TYPES = {"dot": CrossAttention, "additive": AdditiveAttention}

MLP_TYPES = {"dense": Mlp}
"""Feed-forward sublayers by `LayerSpec.mlp_type`. Each maps x to (y, aux_metrics)."""


class ResidualStream(NamedTuple):
    """The residual stream. It can defer the addition of a branch to the next norm, so that one kernel does both."""

    hidden: jax.Array  # [batch, seq_len, width]
    pending: Branch | None = None  # not yet added to `hidden`

    def resolve(self) -> jax.Array:
        """Return the hidden states with the pending branch added."""
        return add_branch(self.hidden, self.pending) if self.pending else self.hidden

    def normalize(self, norm: Norm | None, kernels: KernelSet, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
        """Return the resolved stream, and its normalized value in `dtype`."""
        if norm and self.pending:
            return kernels.norm(self.hidden, self.pending, norm.params, dtype, True)  # type: ignore[return-value]
        hidden = self.resolve()
        return hidden, (norm(hidden) if norm else hidden).astype(dtype)


BlockOutput = tuple[ResidualStream, Cache, AuxMetrics]


class Block(nnx.Module):
    """One layer of a stack. Matmuls run in `compute.dtype`, and the residual stream has `compute.residual_dtype`."""

    def __init__(self, config: ModelConfig, spec: LayerSpec, compute: ComputeConfig, rngs: nnx.Rngs) -> None:
        self.config, self.compute = config, compute
        self.mixer = MIXERS[config.backbone](config, spec, compute, rngs)
        self.mixer_norm = Norm(config.width, config) if spec.has_mixer_norm else None
        cross_type = spec.cross_attention_type
        self.cross = CROSS_ATTENTION_TYPES[cross_type](config, compute, rngs) if cross_type else None
        self.cross_norm = Norm(config.width, config) if cross_type else None
        self.mlp = MLP_TYPES[spec.mlp_type](config, compute, rngs) if spec.mlp_type else None
        self.mlp_norm = Norm(config.width, config) if spec.mlp_type else None
        update_param_specs([layer.weight for layer in list_linear_layers(self)], is_block_weight=True)

    def __call__(
        self, stream: ResidualStream, inputs: LayerInputs, dropout_keys: DropoutKeys | None, cache: Cache
    ) -> BlockOutput:
        """Return the updated residual stream, the updated cache and the auxiliary metrics of the MLP."""
        aux_metrics: AuxMetrics = {}
        residual, x = self._begin_branch(stream, self.mixer_norm)
        output, cache = self.mixer(x, inputs, dropout_keys, cache)
        stream = self._end_branch(residual, output, self.mixer_norm, dropout_keys, site=1)
        if self.cross:
            residual, x = self._begin_branch(stream, self.cross_norm)
            output = self.cross(x, inputs, dropout_keys and dropout_keys.fold_in(3))
            stream = self._end_branch(residual, output, self.cross_norm, dropout_keys, site=4)
        if inputs.output_positions is not None:  # the remaining operations are position-wise
            indices = inputs.output_positions[:, :, None]
            stream = ResidualStream(jnp.take_along_axis(stream.resolve(), indices, axis=1, mode="promise_in_bounds"))
        if self.mlp:
            residual, x = self._begin_branch(stream, self.mlp_norm)
            output, aux_metrics = self.mlp(x)
            stream = self._end_branch(residual, output, self.mlp_norm, dropout_keys, site=2)
        if self.compute.remat or not self.compute.kernels.has_fused_norm:  # remat would also save a pending branch
            stream = ResidualStream(stream.resolve())
        return stream, cache, aux_metrics

    def count_flops(self, seq_len: float, source_len: float) -> float:
        """Return the matmul FLOPs of the forward pass over one sequence."""
        return sum(sublayer.count_flops(seq_len, source_len) for sublayer in self._list_sublayers())

    def estimate_activation_bytes(self, workload: Workload) -> ActivationBytes:
        """Estimate the activation memory for one sequence."""
        estimates = [sublayer.estimate_activation_bytes(workload) for sublayer in self._list_sublayers()]
        # Each branch also saves the residual stream and its normalized input.
        input_bytes = workload.seq_len * self.config.width * (workload.residual_value_bytes + workload.value_bytes)
        saved_bytes = sum(estimate.saved_bytes + input_bytes for estimate in estimates)
        return ActivationBytes(saved_bytes, sum(estimate.transient_bytes for estimate in estimates))

    def _list_sublayers(self) -> list[Any]:
        """Return every child module but the norms, so that one without cost methods raises an error."""
        return [child for _, child in nnx.iter_children(self) if not isinstance(child, Norm)]

    def _begin_branch(self, stream: ResidualStream, norm: Norm | None) -> tuple[jax.Array, jax.Array]:
        """Return the residual, and the input of the next branch."""
        pre_norm = norm if self.config.norm_place == "pre" else None
        return stream.normalize(pre_norm, self.compute.kernels, self.compute.activation_dtype)

    def _end_branch(
        self, residual: jax.Array, output: jax.Array, norm: Norm | None, dropout_keys: DropoutKeys | None, site: int
    ) -> ResidualStream:
        rate = self.config.dropout
        branch = Branch(output, dropout_keys.fold_in(site) if dropout_keys and rate else None, DropoutRate(rate))
        if norm and self.config.norm_place == "post":
            return ResidualStream(self.compute.kernels.norm(residual, branch, norm.params, residual.dtype, False)[1])
        return ResidualStream(residual, branch)


@jax.custom_vjp
def _apply_gradient_barrier(values: Any) -> Any:
    """Return `values`. In the backward pass, all their gradients are computed before any is used."""
    return values


_apply_gradient_barrier.defvjp(lambda values: (values, None), lambda _, grads: (jax.lax.optimization_barrier(grads),))


@jax.jit  # blocks of equal structure are then traced and differentiated once, whatever the depth
def apply_block(block: Block, stream: ResidualStream, *arguments: Any) -> BlockOutput:
    """Call `block`, with rematerialization if `block.compute.remat` is set."""
    if not block.compute.remat:
        return block(stream, *arguments)
    # Without the barrier, XLA defers the weight gradients, and so keeps much of what each layer has recomputed.
    block, stream = _apply_gradient_barrier((block, stream))
    return jax.checkpoint(Block.__call__, policy=block.compute.remat_policy)(block, stream, *arguments)
