"""The specs of the operations that can be fused, and the set of kernels that a model calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from pretrain.kernels.attention.blockwise import compute_attention
from pretrain.kernels.attention.reference import AttentionConfig
from pretrain.kernels.cpu.ops import get_activation_dtype
from pretrain.kernels.cross_entropy.chunked import LossSums, compute_cross_entropy
from pretrain.kernels.mlp.reference import apply_mlp
from pretrain.kernels.normalization.reference import NormConfig, add_and_normalize
from pretrain.kernels.qkv import QKV
from pretrain.kernels.rope.reference import apply_rope

Kernel = Callable[..., Any]
Kernels = dict[str, Kernel]


@dataclass(frozen=True)
class AttentionSpec:
    configs: tuple[AttentionConfig, ...]
    seq_len: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    documents_per_row: int  # at most


@dataclass(frozen=True)
class RopeSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    qk_norm: NormConfig | None


@dataclass(frozen=True)
class NormSpec:
    width: int
    config: NormConfig
    has_bias: bool
    pre_norm: bool
    dropout_rate: float


@dataclass(frozen=True)
class MlpSpec:
    width: int
    mlp_dim: int
    activation: str
    gated: bool
    has_bias: bool


@dataclass(frozen=True)
class CrossEntropySpec:
    vocab_size: int
    has_bias: bool


OperationSpec = AttentionSpec | RopeSpec | NormSpec | MlpSpec | CrossEntropySpec
"""The static shape of one operation. Sizes are those on one device."""


@dataclass(frozen=True)
class KernelSet:
    """One implementation of each operation. The defaults are portable."""

    attention: Callable[..., jax.Array] = compute_attention
    rope: Callable[..., QKV] = apply_rope
    norm: Callable[..., tuple[jax.Array | None, jax.Array]] = add_and_normalize
    mlp: Callable[..., jax.Array] = apply_mlp
    cross_entropy: Callable[..., LossSums] = compute_cross_entropy
    packs_qkv: bool = False
    """Whether Q, K and V are one matmul, in the layout of `kernels/qkv.py`."""
    casts_weights_once: bool = False
    """Whether a step casts the blocks' weights to the compute dtype before its first micro-batch."""

    get_activation_dtype = staticmethod(get_activation_dtype)

    @property
    def has_fused_norm(self) -> bool:
        return self.norm is not add_and_normalize


PORTABLE_KERNELS = KernelSet()
