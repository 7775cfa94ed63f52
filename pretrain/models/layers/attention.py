"""Self-attention, the token mixer of a Transformer, and cross-attention from a decoder to its encoder."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from pretrain.config.model import ModelConfig
from pretrain.kernels.attention.blockwise import MAX_SAVED_SCORES_LENGTH
from pretrain.kernels.attention.reference import MASK_VALUE, AttentionConfig, AttentionExtraInputs, attend_to_cache
from pretrain.kernels.dropout import DropoutKeys, apply_dropout
from pretrain.kernels.matmul import einsum
from pretrain.kernels.qkv import QKV, project_qkv
from pretrain.models.layers.linear import create_input_projection, create_output_projection
from pretrain.models.layers.normalization import Norm
from pretrain.models.layers.position_encodings import compute_relative_buckets
from pretrain.models.params import count_matmul_params, create_matrix_param, create_vector_param
from pretrain.models.types import ActivationBytes, ComputeConfig, LayerInputs, LayerSpec, Sublayer, Workload
from pretrain.sharding.logical_axes import constrain_sharding

SEQUENCE_SHARDED_AXES = ("batch", "sequence", "heads", None)
HEAD_SHARDED_AXES = ("batch", None, "attention_heads", None)


class KVCache(NamedTuple):
    keys: Array  # [batch, kv_heads, cache_len, head_dim]
    values: Array
    length: Array  # the number of filled positions


def shard_by_heads(x: Array) -> Array:
    """Reshard by all-to-all over the `context` mesh axis, so that each device has whole sequences of fewer heads."""
    return constrain_sharding(constrain_sharding(x, *SEQUENCE_SHARDED_AXES), *HEAD_SHARDED_AXES)


def shard_by_sequence(x: Array) -> Array:
    """Invert `shard_by_heads`."""
    return constrain_sharding(constrain_sharding(x, *HEAD_SHARDED_AXES), *SEQUENCE_SHARDED_AXES)


class AttentionProjections(Sublayer):
    """The query, key, value and output projections, which self-attention and cross-attention share.

    `kernel_config` is non-causal and has no window unless a subclass replaces it.
    """

    def __init__(self, config: ModelConfig, compute: ComputeConfig, rngs: nnx.Rngs) -> None:
        self.config, self.compute = config, compute
        self.kernel_config = AttentionConfig(False, None, config.attention_dropout, compute.dtype)
        # Kernels always divide scores by sqrt(head_dim). Without `scale_attention`, the queries compensate.
        self.query_scale = 1.0 if config.scale_attention else config.head_dim**0.5
        self.query_dim, self.kv_dim = config.heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.query = create_input_projection(config, self.query_dim, "heads", compute, rngs, 1 / self.query_scale)
        self.key = create_input_projection(config, self.kv_dim, "heads", compute, rngs)
        self.value = create_input_projection(config, self.kv_dim, "heads", compute, rngs)
        self.output = create_output_projection(config, self.query_dim, "heads", compute, rngs)

    def project_queries(self, x: Array) -> Array:
        """Return the queries [batch, seq_len, heads, head_dim]."""
        return self._split_heads(self.query(x, self.compute.dtype)) * self.query_scale

    def project_kv(self, x: Array) -> tuple[Array, Array]:
        """Return the keys and the values, each [batch, seq_len, kv_heads, head_dim]."""
        return self._split_heads(self.key(x, self.compute.dtype)), self._split_heads(self.value(x, self.compute.dtype))

    def _split_heads(self, x: Array) -> Array:
        return constrain_sharding(x, "batch", "sequence", "heads").reshape(*x.shape[:2], -1, self.config.head_dim)

    def _estimate_bytes(self, workload: Workload, value_count: float, key_len: float) -> ActivationBytes:
        """Estimate the memory for `value_count` projected values, and for the scores against `key_len` keys."""
        projection_bytes = workload.value_bytes * value_count / workload.tensor_shard_count
        if "attention" in workload.fused_operations:
            return ActivationBytes(projection_bytes)
        score_count = self.config.heads * workload.seq_len * key_len / (2 if self.kernel_config.causal else 1)
        score_bytes = 8 * score_count / workload.tensor_shard_count
        if max(workload.seq_len, key_len) <= MAX_SAVED_SCORES_LENGTH:
            return ActivationBytes(projection_bytes + score_bytes)
        return ActivationBytes(projection_bytes, score_bytes)


class Attention(AttentionProjections):
    """Multi-head or grouped-query self-attention within each packed document."""

    def __init__(self, config: ModelConfig, spec: LayerSpec, compute: ComputeConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, compute, rngs)
        self.query_norm = Norm(config.head_dim, config) if config.qk_norm else None
        self.key_norm = Norm(config.head_dim, config) if config.qk_norm else None
        if config.positions == "relative":
            shape = (2 * config.relative_reach + 1, config.head_dim)
            self.offset_keys = create_matrix_param(shape, ("vocab", None), config.init_std, rngs)
        self.rope_theta = spec.rope_theta or 0
        self.kernel_config = AttentionConfig(config.causal, spec.window_size, config.attention_dropout, compute.dtype)

    def __call__(
        self, x: Array, inputs: LayerInputs, dropout_keys: DropoutKeys | None, cache: KVCache | None
    ) -> tuple[Array, KVCache | None]:
        kernels = self.compute.kernels
        norms = (self.query_norm.params, self.key_norm.params) if self.query_norm and self.key_norm else None
        rope = inputs.rope_by_theta[self.rope_theta] if inputs.rope_by_theta else None
        q, k, v = kernels.rope(self._project_qkv(x), rope, norms)
        extra_inputs = AttentionExtraInputs(bias=self._compute_position_bias(q, inputs, cache.length if cache else 0))
        if cache:
            k = jax.lax.dynamic_update_slice_in_dim(cache.keys, k.swapaxes(1, 2), cache.length, axis=2)
            v = jax.lax.dynamic_update_slice_in_dim(cache.values, v.swapaxes(1, 2), cache.length, axis=2)
            output = attend_to_cache(self.kernel_config, q, k, v, inputs.segments, cache.length, extra_inputs)
            cache = KVCache(k, v, cache.length + x.shape[1])
        else:
            q, k, v = map(shard_by_heads, (q, k, v))
            output = kernels.attention(q, k, v, inputs.segments, self.kernel_config, dropout_keys, extra_inputs)
            output = shard_by_sequence(output)
        return self.output(output.reshape(*x.shape[:2], -1), self.compute.dtype), cache

    def init_cache(self, batch_size: int, cache_len: int) -> KVCache:
        shape = (batch_size, self.config.num_kv_heads, cache_len, self.config.head_dim)
        dtype = self.compute.activation_dtype
        return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.int32(0))

    def count_flops(self, seq_len: float, source_len: float) -> float:
        window_size = self.kernel_config.window or seq_len
        keys_per_query = min(seq_len / 2, window_size) if self.config.causal else min(seq_len, 2 * window_size)
        return 2 * seq_len * (count_matmul_params(self) + 2 * self.query_dim * keys_per_query)

    def estimate_activation_bytes(self, workload: Workload) -> ActivationBytes:
        values_per_token = (4 if self.config.qk_norm else 2) * (self.query_dim + self.kv_dim)
        return self._estimate_bytes(workload, workload.seq_len * values_per_token, workload.seq_len)

    def _project_qkv(self, x: Array) -> QKV:
        if not self.compute.kernels.packs_qkv or self.query.adapter:
            return self.project_queries(x), *self.project_kv(x)
        projections = [self.query.params, self.key.params, self.value.params]
        q, k, v = project_qkv(x, projections, self.config.head_dim, self.compute.dtype)
        return q * self.query_scale, k, v

    def _compute_position_bias(self, q: Array, inputs: LayerInputs, start: Array | int) -> Array | None:
        """Return the relative position bias [batch or 1, heads, queries, keys] of the queries from index `start`."""
        # Within a document, the difference of two sequence indices equals that of their positions.
        offsets = jnp.arange(inputs.segments.shape[1]) - (start + jnp.arange(q.shape[1]))[:, None]
        max_distance = self.config.relative_reach
        if self.config.positions == "relative":
            keys = self.offset_keys[...][offsets.clip(-max_distance, max_distance) + max_distance]
            return einsum("bqhd,qkd->bhqk", q.astype(jnp.float32), keys, jnp.float32) * self.config.head_dim**-0.5
        if inputs.bucket_scores is not None:
            buckets = compute_relative_buckets(offsets, self.config.relative_buckets, max_distance, self.config.causal)
            one_hot = jax.nn.one_hot(buckets, self.config.relative_buckets)
            return einsum("qkn,nh->hqk", one_hot, inputs.bucket_scores.astype(jnp.float32), jnp.float32)[None]
        return None


class CrossAttention(AttentionProjections):
    """Dot-product cross-attention."""

    def __call__(self, x: Array, inputs: LayerInputs, dropout_keys: DropoutKeys | None) -> Array:
        source = inputs.encoder_output
        assert source, "an encoder-decoder requires ModelInputs.source"
        q = self.project_queries(x)
        if source.cross_kv:
            # The beams of one source share its keys, so they are treated as queries of one sequence.
            q = q.reshape(len(source.segments), -1, *q.shape[2:])
            k, v = source.cross_kv
            output = self._attend_to_cache((q, k, v), jnp.ones(q.shape[:2], int), source.segments)
        else:
            q, k, v = map(shard_by_heads, (q, *self.project_kv(source.hidden)))
            output = shard_by_sequence(self._attend((q, k, v), inputs.segments, source.segments, dropout_keys))
        return self.output(output.reshape(*x.shape[:2], -1), self.compute.dtype)

    def precompute_kv(self, encoder_hidden: Array) -> tuple[Array, Array]:
        """Return the keys and values [batch, kv_heads, source_len, head_dim] that every decoding step uses."""
        k, v = self.project_kv(encoder_hidden)
        return k.swapaxes(1, 2), v.swapaxes(1, 2)

    def count_flops(self, seq_len: float, source_len: float) -> float:
        target_flops = 2 * seq_len * (count_matmul_params([self.query, self.output]) + 2 * self.query_dim * source_len)
        return target_flops + 2 * source_len * count_matmul_params([self.key, self.value])

    def estimate_activation_bytes(self, workload: Workload) -> ActivationBytes:
        value_count = 2 * (workload.seq_len * self.query_dim + workload.source_len * self.kv_dim)
        return self._estimate_bytes(workload, value_count, workload.source_len)

    def _attend(self, qkv: QKV, segments: Array, key_segments: Array, dropout_keys: DropoutKeys | None) -> Array:
        extra_inputs = AttentionExtraInputs(key_segments)
        return self.compute.kernels.attention(*qkv, segments, self.kernel_config, dropout_keys, extra_inputs)

    def _attend_to_cache(self, qkv: QKV, segments: Array, key_segments: Array) -> Array:
        """Attend to keys and values in the layout of `precompute_kv`."""
        return attend_to_cache(self.kernel_config, *qkv, segments, 0, AttentionExtraInputs(key_segments))


class AdditiveAttention(CrossAttention):
    """Bahdanau attention: a score is a weighted sum of tanh(query + key) instead of a dot product."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, compute, rngs)
        self.importance = create_vector_param(self.query_dim, 1)

    def estimate_activation_bytes(self, workload: Workload) -> ActivationBytes:
        saved_bytes, transient_bytes = super().estimate_activation_bytes(workload)
        term_count = workload.seq_len * workload.source_len * self.query_dim / workload.tensor_shard_count
        return ActivationBytes(saved_bytes, transient_bytes + 8 * term_count)

    def _attend(self, qkv: QKV, segments: Array, key_segments: Array, dropout_keys: DropoutKeys | None) -> Array:
        q, k, v = qkv
        return self._attend_to_cache((q, k.swapaxes(1, 2), v.swapaxes(1, 2)), segments, key_segments, dropout_keys)

    def _attend_to_cache(
        self, qkv: QKV, segments: Array, key_segments: Array, dropout_keys: DropoutKeys | None = None
    ) -> Array:
        q, k, v = qkv
        scores = _compute_additive_scores(q.swapaxes(1, 2), k, self.importance[...].reshape(q.shape[2], 1, 1, -1))
        mask = self.kernel_config.build_mask(segments, 0, q.shape[1], key_segments)[:, None]
        weights = jax.nn.softmax(jnp.where(mask, scores, MASK_VALUE))
        weights = apply_dropout(weights, self.kernel_config.dropout, dropout_keys, site=0)
        return einsum("bhqk,bhkd->bqhd", weights.astype(v.dtype), v, q.dtype)


@jax.checkpoint  # the terms are `head_dim` times as large as the scores, so they are not saved for the backward pass
def _compute_additive_scores(q: Array, k: Array, importance: Array) -> Array:
    return (jnp.tanh(q[:, :, :, None].astype(jnp.float32) + k[:, :, None]) * importance).sum(-1)
