"""Embeddings of ids and of image patches."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pretrain.config.model import ModelConfig
from pretrain.models.layers.linear import Linear
from pretrain.models.params import create_matrix_param, create_vector_param
from pretrain.models.types import ComputeConfig
from pretrain.sharding.logical_axes import constrain_sharding


class Embedding(nnx.Module):
    """An embedding matrix [size, width] for tokens, positions or token types."""

    def __init__(self, size: int, config: ModelConfig, rngs: nnx.Rngs, scale: float = 1.0) -> None:
        self.weight = create_matrix_param((size, config.width), ("vocab", "vocab_embed"), scale * config.init_std, rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        # An all-gather of the matrix is cheaper than resharding the result of the lookup.
        return constrain_sharding(constrain_sharding(self.weight[...], None, None)[ids], "batch", "sequence", None)


class PatchEmbedding(nnx.Module):
    """The input layer of a ViT. Position 0 of each image gets the learned class token, `first`."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        shape = (3 * config.patch_size**2, config.width)
        self.projection = Linear(shape, (None, "embed"), config.init_std, True, compute, rngs)
        self.first = create_vector_param(config.width, 0)

    def __call__(self, patches: jax.Array, positions: jax.Array) -> jax.Array:
        """Embed uint8 `patches` [batch, seq_len, 3 * patch_size**2]."""
        mean, std = np.repeat([self.config.image_mean, self.config.image_std], self.config.patch_size**2, axis=1)
        embeddings = self.projection((patches / 255 - mean) / std, self.projection.compute.dtype)
        embeddings = jnp.where(positions[..., None] == 0, self.first[...], embeddings)
        return constrain_sharding(embeddings, "batch", "sequence", None)
