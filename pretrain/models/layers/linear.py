"""Linear layers and their LoRA adapters."""

import jax
from flax import nnx
from jax.typing import DTypeLike

from pretrain.config.model import ModelConfig
from pretrain.kernels.matmul import LinearParams, apply_linear
from pretrain.models.params import create_matrix_param, create_vector_param, update_param_specs
from pretrain.models.types import ComputeConfig
from pretrain.sharding.logical_axes import LogicalAxes


class LoraAdapter(nnx.Module):
    """A low-rank update to a linear layer. Its output is zero at initialization."""

    def __init__(self, layer: "Linear", rank: int, scale: float, rngs: nnx.Rngs) -> None:
        (input_dim, output_dim), (input_axis, output_axis) = layer.weight.shape, layer.weight.spec.axes
        self.down = create_matrix_param((input_dim, rank), (input_axis, None), (3 * input_dim) ** -0.5, rngs)
        self.up = create_matrix_param((rank, output_dim), (None, output_axis), 0.0, rngs)
        self.scale, self.compute = scale, layer.compute
        update_param_specs(self, is_adapter=True)

    def __call__(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        hidden = self.compute.matmul(x, self.down[...], None, dtype) * self.scale
        return self.compute.matmul(hidden, self.up[...], None, dtype)


class Linear(nnx.Module):
    """A linear layer with a weight of `shape` [inputs, outputs], which multiplies through `compute.matmul`."""

    def __init__(
        self, shape: tuple[int, int], axes: LogicalAxes, std: float, bias: bool, compute: ComputeConfig, rngs: nnx.Rngs
    ) -> None:
        self.weight = create_matrix_param(shape, axes, std, rngs)
        self.bias = create_vector_param(shape[1], 0) if bias else None
        self.adapter: LoraAdapter | None = nnx.data(None)
        self.compute = compute

    @property
    def params(self) -> LinearParams:
        bias = None if self.bias is None else self.bias[...]
        return LinearParams(self.weight.get_value(), bias, self.adapter, jax.tree_util.Partial(self.compute.matmul))

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        """Apply the layer with its matmul in `dtype`, which defaults to the dtype of `x`."""
        return apply_linear(x, self.params, dtype or x.dtype)


def create_input_projection(
    config: ModelConfig, size: int, axis: str | None, compute: ComputeConfig, rngs: nnx.Rngs, scale: float = 1.0
) -> Linear:
    """Create a projection from the residual stream to `size` features, with `scale` times `config.init_std`."""
    return Linear((config.width, size), ("embed", axis), scale * config.init_std, config.bias, compute, rngs)


def create_output_projection(
    config: ModelConfig, size: int, axis: str, compute: ComputeConfig, rngs: nnx.Rngs
) -> Linear:
    """Create a projection from `size` features to the residual stream, initialized by `config.residual_init`."""
    scale = {"plain": 1, "scaled": (2 * config.layers) ** -0.5, "zero": 0}[config.residual_init]
    return Linear((size, config.width), (axis, "embed"), scale * config.init_std, config.bias, compute, rngs)


def create_dense_layer(config: ModelConfig, compute: ComputeConfig, rngs: nnx.Rngs) -> Linear:
    """Create a [width, width] layer for an output head."""
    return create_input_projection(config, config.width, None, compute, rngs)


def list_linear_layers(module: nnx.Module) -> list[Linear]:
    return [layer for _, layer in nnx.iter_modules(module) if isinstance(layer, Linear)]
