"""Random inputs for each operation, on which its kernels are verified and timed."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pretrain.kernels.attention.reference import compute_attention
from pretrain.kernels.cross_entropy.reference import compute_cross_entropy
from pretrain.kernels.dropout import DropoutKeys
from pretrain.kernels.matmul import LinearParams
from pretrain.kernels.mlp.reference import MlpParams, apply_mlp
from pretrain.kernels.normalization.reference import Branch, DropoutRate, NormParams, add_and_normalize
from pretrain.kernels.qkv import unpack_qkv
from pretrain.kernels.rope.reference import apply_rope
from pretrain.kernels.types import AttentionSpec, CrossEntropySpec, MlpSpec, NormSpec, OperationSpec, RopeSpec

RANDOM_POOL_SIZE = 100_003  # a prime, so that rows of a typical size do not repeat
CROSS_ENTROPY_WIDTH = 16  # no kernel depends on it

Sampler = Callable[..., Any]
"""Returns normally distributed fp32 values of the shape that its arguments give."""


class Sample(NamedTuple):
    """One call of an operation."""

    reference: Callable[..., Any]
    call_kernel: Callable[..., Any]  # (kernel, activations, params) -> outputs
    activations: Any  # in the compute dtype
    params: Any = None  # fp32

    def differentiate(self, kernel: Callable[..., Any], activations: Any, params: Any) -> list[jax.Array]:
        """Return the outputs of `kernel`, and its gradients for random cotangents."""
        outputs, backward = jax.vjp(partial(self.call_kernel, kernel), activations, params)
        cotangents = jax.tree.map(lambda y: jnp.resize(_get_random_pool(), y.shape).astype(y.dtype), outputs)
        return jax.tree.leaves((outputs, backward(cotangents)))


def build_sample(spec: OperationSpec, dtype: str, segments: np.ndarray) -> Sample:
    """Build the inputs of an operation for rows with the segment ids `segments` [batch, seq_len]."""
    random = np.random.default_rng(0)

    def draw(*shape: int) -> np.ndarray:
        return np.resize(np.roll(_get_random_pool(), random.integers(RANDOM_POOL_SIZE)), shape)

    sample = _SAMPLE_BUILDERS[type(spec)](spec, segments, draw)
    return sample._replace(activations=jax.tree.map(lambda x: x.astype(jnp.dtype(dtype)), sample.activations))


@cache
def _get_random_pool() -> np.ndarray:
    """Return values that bf16 holds exactly, so that a kernel and its fp32 reference get the same inputs."""
    return np.random.default_rng(0).standard_normal(RANDOM_POOL_SIZE).astype(jnp.bfloat16).astype(np.float32)


def _draw_packed_qkv(spec: AttentionSpec | RopeSpec, segments: np.ndarray, draw: Sampler) -> np.ndarray:
    return draw(*segments.shape, spec.num_kv_heads, (spec.num_heads // spec.num_kv_heads + 2) * spec.head_dim)


def _build_attention_sample(spec: AttentionSpec, segments: np.ndarray, draw: Sampler) -> Sample:
    def call_kernel(kernel: Any, qkv: jax.Array, _: None) -> list[jax.Array]:
        segment_ids = jax.lax.optimization_barrier(jnp.asarray(segments))  # prevents slow constant folding
        return [kernel(*unpack_qkv(qkv, spec.head_dim), segment_ids, config, None) for config in spec.configs]

    return Sample(compute_attention, call_kernel, _draw_packed_qkv(spec, segments, draw))


def _build_rope_sample(spec: RopeSpec, segments: np.ndarray, draw: Sampler) -> Sample:
    angles = 3 * draw(*segments.shape, 1, spec.head_dim // 2)

    def call_kernel(kernel: Any, qkv: jax.Array, norms: Any) -> Any:
        return kernel(unpack_qkv(qkv, spec.head_dim), (jnp.cos(angles), jnp.sin(angles)), norms)

    norms = spec.qk_norm and tuple(NormParams(draw(spec.head_dim), None, spec.qk_norm) for _ in "qk")
    return Sample(apply_rope, call_kernel, _draw_packed_qkv(spec, segments, draw), norms)


def _build_norm_sample(spec: NormSpec, segments: np.ndarray, draw: Sampler) -> Sample:
    def call_kernel(kernel: Any, activations: Any, params: NormParams) -> Any:
        residual, output = activations
        keys = DropoutKeys(jnp.arange(2 * len(segments), dtype=jnp.uint32).reshape(-1, 2))
        branch = Branch(output, keys if spec.dropout_rate else None, DropoutRate(spec.dropout_rate))
        return kernel(residual, branch, params, output.dtype, spec.pre_norm)

    params = NormParams(draw(spec.width), draw(spec.width) if spec.has_bias else None, spec.config)
    return Sample(add_and_normalize, call_kernel, [1 + draw(*segments.shape, spec.width) for _ in range(2)], params)


def _build_mlp_sample(spec: MlpSpec, segments: np.ndarray, draw: Sampler) -> Sample:
    def draw_layer(inputs: int, outputs: int) -> LinearParams:
        scale = 0.5 ** round(math.log2(inputs) / 2)  # a power of two, which bf16 applies exactly
        return LinearParams(scale * draw(inputs, outputs), draw(outputs) if spec.has_bias else None)

    def call_kernel(kernel: Any, x: jax.Array, params: MlpParams) -> jax.Array:
        return kernel(x, params, spec.activation, x.dtype)

    gate = draw_layer(spec.width, spec.mlp_dim) if spec.gated else None
    params = MlpParams(draw_layer(spec.width, spec.mlp_dim), gate, draw_layer(spec.mlp_dim, spec.width))
    return Sample(apply_mlp, call_kernel, draw(*segments.shape, spec.width), params)


def _build_cross_entropy_sample(spec: CrossEntropySpec, segments: np.ndarray, draw: Sampler) -> Sample:
    targets = np.linspace(-1, spec.vocab_size - 1, segments.size).astype(np.int32).reshape(segments.shape)

    def call_kernel(kernel: Any, hidden: jax.Array, params: Any) -> jax.Array:
        return kernel(hidden, *params, jnp.asarray(targets))[0]

    params = draw(spec.vocab_size, CROSS_ENTROPY_WIDTH) / 2, draw(spec.vocab_size) if spec.has_bias else None
    return Sample(compute_cross_entropy, call_kernel, draw(*segments.shape, CROSS_ENTROPY_WIDTH), params)


_SAMPLE_BUILDERS: dict[type, Callable[[Any, np.ndarray, Sampler], Sample]] = {
    AttentionSpec: _build_attention_sample,
    RopeSpec: _build_rope_sample,
    NormSpec: _build_norm_sample,
    MlpSpec: _build_mlp_sample,
    CrossEntropySpec: _build_cross_entropy_sample,
}
