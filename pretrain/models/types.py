"""The inputs, outputs, static descriptions and base class that the backbone and its layers share."""

from abc import abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pretrain.config.model import ModelConfig
from pretrain.kernels.matmul import Matmul, multiply_weight
from pretrain.kernels.rope.reference import RopeCosSin
from pretrain.kernels.types import PORTABLE_KERNELS, KernelSet

Cache = Any
"""The decoding state of one layer: a pytree of scalars, and of arrays whose first axis is the batch."""

AuxMetrics = dict[str, jax.Array]
"""Auxiliary scalars that layers report to the task, such as a router loss."""


@dataclass(frozen=True)
class ComputeConfig:
    """How a model is executed. No field changes the paths or shapes of its parameters.

    Attributes:
        dtype: The dtype of matmul operands.
        kernels: The implementation of each operation that can be fused.
        remat: Whether the backward pass recomputes the activations of each block.
        remat_policy: With `remat`, the `jax.checkpoint` policy. None saves only the input of each block.
        matmul: The implementation of `x @ weight + bias` in every `Linear` and LoRA adapter. A fused MLP kernel
            does its own matmuls.
    """

    dtype: str = "float32"
    kernels: KernelSet = PORTABLE_KERNELS
    remat: bool = False
    remat_policy: Callable[..., bool] | None = None
    matmul: Matmul = multiply_weight

    @property
    def activation_dtype(self) -> DTypeLike:
        """The dtype of the arrays between matmuls, which depends on the platform."""
        return self.kernels.get_activation_dtype(self.dtype)

    @property
    def residual_dtype(self) -> str:
        """The dtype of the residual stream. The fused norm adds and normalizes in fp32, but stores `dtype`."""
        return self.dtype if self.kernels.has_fused_norm else "float32"


@dataclass(frozen=True)
class LayerSpec:
    """The properties that can differ between the layers of a stack. Equal specs give blocks of equal structure."""

    window_size: int | None
    rope_theta: float | None  # None without RoPE
    has_mixer_norm: bool
    cross_attention_type: str | None  # a key of CROSS_ATTENTION_TYPES
    mlp_type: str | None  # a key of MLP_TYPES

    @classmethod
    def from_config(cls, config: ModelConfig, index: int) -> "LayerSpec":
        """Return the spec of layer `index`."""
        follows_embedding_norm = index == 0 and config.embedding_norm and not config.share_layers
        return cls(
            window_size=config.get_window_size(index),
            rope_theta=config.get_rope_theta(index) if config.positions == "rotary" else None,
            has_mixer_norm=not (follows_embedding_norm and config.norm_place == "pre"),
            cross_attention_type=config.cross_attention if index < config.num_cross_attention_layers else None,
            mlp_type="dense" if config.is_transformer else None,
        )


class ModelInputs(NamedTuple):
    """A batch of packed documents. Each array is int32 [batch, seq_len] unless its comment says otherwise."""

    tokens: jax.Array  # for images, uint8 patches [batch, seq_len, patch_pixels]
    positions: jax.Array  # restart at 0 in each document
    segments: jax.Array  # document numbers from 1, and 0 for padding; with a cache, [batch, cache_len]
    types: jax.Array | None = None  # token type ids
    source: "ModelInputs | None" = None  # encoder inputs; a document attends to the source with its segment id

    @classmethod
    def from_tokens(cls, tokens: jax.Array | np.ndarray, source: jax.Array | np.ndarray | None = None) -> "ModelInputs":
        """Build the inputs for rows that each hold one document and no padding."""
        segments = jnp.ones(tokens.shape[:2], int)
        positions = segments * jnp.arange(tokens.shape[1])
        return cls(jnp.asarray(tokens), positions, segments, source=None if source is None else cls.from_tokens(source))


class EncoderOutput(NamedTuple):
    """The encoder's hidden states, to which a decoder attends."""

    hidden: jax.Array  # [batch, source_len, width]
    segments: jax.Array  # [batch, source_len]
    cross_kv: Any = None  # during decoding, the keys and values of every layer; a block receives only its entry


class LayerInputs(NamedTuple):
    """The inputs of a block other than the residual stream."""

    positions: jax.Array
    segments: jax.Array
    rope_by_theta: dict[float, RopeCosSin] | None = None
    bucket_scores: jax.Array | None = None  # T5's relative attention bias, [buckets, heads]
    encoder_output: EncoderOutput | None = None
    output_positions: jax.Array | None = None  # [batch, slots]: the only sequence indices whose outputs are needed


class Workload(NamedTuple):
    """One sequence on one device, for which a layer estimates its activation memory."""

    seq_len: float
    source_len: float  # of the encoder output, for cross-attention
    value_bytes: int  # the item size of the compute dtype
    residual_value_bytes: int  # the item size of the residual stream
    tensor_shard_count: int
    fused_operations: Collection[str]  # the fields of `KernelSet` that have a fused kernel


class ActivationBytes(NamedTuple):
    saved_bytes: float  # held until the backward pass
    transient_bytes: float = 0  # held only while the layer runs


class Sublayer(nnx.Module):
    """A residual branch of a block: a token mixer, cross-attention or an MLP. It reports its cost to the planner."""

    @abstractmethod
    def count_flops(self, seq_len: float, source_len: float) -> float:
        """Return the matmul FLOPs of the forward pass over one sequence, whose encoder input has `source_len`."""

    @abstractmethod
    def estimate_activation_bytes(self, workload: Workload) -> ActivationBytes:
        """Estimate the activation memory for one sequence, without the layer's input, which the block counts."""
