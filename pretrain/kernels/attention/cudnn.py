"""cuDNN's packed flash attention. It runs on one device's rows and heads, and applies no dropout."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from pretrain.kernels.attention.reference import AttentionConfig


def compute_document_spans(segments: Array, capacity: int) -> tuple[Array, Array]:
    """Return the documents' lengths [batch, capacity] and offsets [batch, capacity + 1], padded with -1 for cuDNN.

    Padding counts as one more document, so that every output is written.
    """
    seq_len = segments.shape[1]
    is_start = jnp.diff(segments, axis=1, prepend=-1) != 0
    offsets = jax.vmap(lambda row: jnp.flatnonzero(row, size=capacity + 1, fill_value=seq_len))(is_start)
    is_used = offsets < seq_len
    return jnp.where(is_used[:, :-1], jnp.diff(offsets, axis=1), -1), jnp.where(is_used, offsets, -1)


@dataclass(frozen=True)
class CudnnAttention:
    """Attention for Hopper or newer GPUs. Its time grows with `documents_per_row`, even if rows hold fewer."""

    documents_per_row: int

    def __call__(self, q: Array, k: Array, v: Array, segments: Array, config: AttentionConfig) -> Array:
        from jax._src.cudnn import fused_attention_stablehlo as cudnn  # packing has no public API

        lengths, offsets = compute_document_spans(segments, self.documents_per_row + 1)
        return cudnn.dot_product_attention(
            *(q, k, v),
            q_seqlen=lengths,
            kv_seqlen=lengths,
            q_offsets=offsets,
            kv_offsets=offsets,
            scale=q.shape[-1] ** -0.5,
            mask_type=cudnn.MaskType.PADDING_CAUSAL if config.causal else cudnn.MaskType.PADDING,
            sliding_window_length=config.window,
        )
