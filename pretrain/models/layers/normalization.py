"""Normalization layers."""

import jax
from flax import nnx

from pretrain.config.model import ModelConfig
from pretrain.kernels.normalization.reference import NormConfig, NormParams, normalize
from pretrain.models.params import create_vector_param


class Norm(nnx.Module):
    """LayerNorm or RMSNorm over the last axis. The computation and the result are fp32."""

    def __init__(self, size: int, config: ModelConfig) -> None:
        self.config = NormConfig(config.norm == "layer", config.norm_eps)
        self.scale = create_vector_param(size, 1)
        self.bias = create_vector_param(size, 0) if self.config.center and config.bias else None

    @property
    def params(self) -> NormParams:
        return NormParams(self.scale[...], None if self.bias is None else self.bias[...], self.config)

    def __call__(self, x: jax.Array) -> jax.Array:
        return normalize(x, self.params)
