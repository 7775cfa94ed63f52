"""JAX's splash attention for TPUs. It runs on one device's rows and heads, and applies no dropout."""

from dataclasses import dataclass

import jax
from jax import Array

from pretrain.kernels.attention.reference import AttentionConfig


@dataclass(frozen=True)
class SplashAttention:
    interpret: bool = False  # runs on any device, slowly

    def __call__(self, q: Array, k: Array, v: Array, segments: Array, config: AttentionConfig) -> Array:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        _, seq_len, num_heads, head_dim = q.shape
        shape = (seq_len, seq_len)
        mask: splash.Mask = splash.CausalMask(shape) if config.causal else splash.FullMask(shape)
        if config.window:
            mask = splash.LocalMask(shape, (config.window - 1, 0 if config.causal else config.window - 1), offset=0)
        block = next(size for size in (512, 256, 128) if seq_len % size == 0)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * num_heads),
            block_sizes=splash.BlockSizes(block, block, block, block, block, block, block, block),
            interpret=self.interpret,
        )
        q, k, v = (x.swapaxes(1, 2) for x in (q * head_dim**-0.5, k, v))  # [batch, heads, seq_len, head_dim]
        return jax.vmap(kernel)(q, k, v, splash.SegmentIds(segments, segments)).swapaxes(1, 2)
