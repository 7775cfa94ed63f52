"""The backbone maps tokens to hidden states: embeddings, a stack of blocks and an optional encoder."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from pretrain.config.model import ResolvedModelConfig
from pretrain.kernels.dropout import DropoutKeys, apply_dropout
from pretrain.models.block import Block, BlockOutput, ResidualStream, apply_block
from pretrain.models.layers.embeddings import Embedding, PatchEmbedding
from pretrain.models.layers.normalization import Norm
from pretrain.models.layers.position_encodings import compute_rope, compute_sinusoidal_embeddings
from pretrain.models.params import Params, create_matrix_param, get_named_params, update_param_specs
from pretrain.models.types import AuxMetrics, Cache, ComputeConfig, EncoderOutput, LayerInputs, LayerSpec, ModelInputs
from pretrain.sharding.logical_axes import constrain_sharding

TOKEN_EMBEDDING_PATH = "backbone.tokens.weight"
ENCODER_DROPOUT_SITE = 2**16  # larger than any layer index


class BackboneOutput(NamedTuple):
    hidden: jax.Array  # [batch, seq_len or slots, width], in the compute dtype
    caches: list[Cache]  # one for each layer
    aux_metrics: AuxMetrics  # summed over all layers, including the encoder's


class LayerStack(nnx.Module):
    """Position embeddings, blocks and a final norm.

    The forward pass is `embed`, `apply_layer` for each layer, and `apply_final_norm`. A caller that runs these steps
    itself needs the parameters of only one block at a time.
    """

    def __init__(self, config: ResolvedModelConfig, compute: ComputeConfig, rngs: nnx.Rngs) -> None:
        self.config, self.compute = config, compute
        self.positions = Embedding(config.max_positions, config, rngs) if config.positions == "learned" else None
        self.types = Embedding(config.token_types, config, rngs) if config.token_types else None
        if config.positions == "buckets":
            shape = (config.relative_buckets, config.heads)
            self.bucket_scores = create_matrix_param(shape, ("vocab", None), config.init_std, rngs)
        self.embedding_norm = Norm(config.width, config) if config.embedding_norm else None
        self.layer_specs = tuple(LayerSpec.from_config(config, index) for index in range(config.num_distinct_layers))
        self.blocks = nnx.List(Block(config, spec, compute, rngs) for spec in self.layer_specs)
        self.final_norm = Norm(config.width, config) if config.norm_place == "pre" else None

    @property
    def layers(self) -> list[Block]:
        """The block of each layer. With `config.share_layers`, every entry is the same block."""
        return [self.blocks[index % len(self.blocks)] for index in range(self.config.layers)]

    def embed(self, x: jax.Array, inputs: ModelInputs, dropout_keys: DropoutKeys | None = None) -> ResidualStream:
        """Add position and token type embeddings to the token embeddings `x` [batch, seq_len, width]."""
        config = self.config
        x = x.astype(jnp.float32) * (config.width**0.5 if config.scale_inputs else 1)
        if self.positions:
            x += self.positions(inputs.positions)
        if config.positions == "sinusoidal":
            x += compute_sinusoidal_embeddings(inputs.positions, config.width)
        if self.types:
            x += self.types(jnp.zeros_like(inputs.positions) if inputs.types is None else inputs.types)
        if self.embedding_norm:
            x = self.embedding_norm(x)
        x = apply_dropout(x, config.dropout, dropout_keys, site=config.layers)
        return ResidualStream(x.astype(self.compute.residual_dtype))

    def build_layer_inputs(self, inputs: ModelInputs, encoder_output: EncoderOutput | None = None) -> LayerInputs:
        """Compute the inputs that all layers share."""
        thetas = sorted({spec.rope_theta for spec in self.layer_specs if spec.rope_theta})
        rope_by_theta = {theta: compute_rope(inputs.positions, self.config.head_dim, theta) for theta in thetas}
        bucket_scores = self.bucket_scores[...] if self.config.positions == "buckets" else None
        return LayerInputs(inputs.positions, inputs.segments, rope_by_theta, bucket_scores, encoder_output)

    def apply_layer(
        self,
        index: int,
        stream: ResidualStream,
        inputs: LayerInputs,
        dropout_keys: DropoutKeys | None = None,
        cache: Cache = None,
    ) -> BlockOutput:
        """Apply layer `index`, and return the residual stream, the layer's cache and its auxiliary metrics."""
        source = inputs.encoder_output
        if source and source.cross_kv:
            inputs = inputs._replace(encoder_output=source._replace(cross_kv=source.cross_kv[index]))
        if index < self.config.layers - 1:  # later layers attend to every position
            inputs = inputs._replace(output_positions=None)
        return apply_block(self.layers[index], stream, inputs, dropout_keys and dropout_keys.fold_in(index), cache)

    def apply_final_norm(self, stream: ResidualStream) -> jax.Array:
        """Return the final hidden states in `compute.residual_dtype`."""
        return stream.normalize(self.final_norm, self.compute.kernels, self.compute.residual_dtype)[1]

    def apply_layers(
        self, stream: ResidualStream, inputs: LayerInputs, dropout_keys: DropoutKeys | None, caches: Sequence[Cache]
    ) -> BackboneOutput:
        """Apply every layer and the final norm. `caches` is empty, or has one entry for each layer."""
        new_caches, total_metrics = [], AuxMetrics()
        for index, cache in enumerate(caches or [None] * self.config.layers):
            stream, cache, aux_metrics = self.apply_layer(index, stream, inputs, dropout_keys, cache)
            new_caches.append(cache)
            total_metrics = _add_metrics(total_metrics, aux_metrics)
        return BackboneOutput(self.apply_final_norm(stream), new_caches, total_metrics)


class Backbone(LayerStack):
    """An encoder, a decoder, or a decoder with an `encoder` that shares its token embeddings."""

    def __init__(self, config: ResolvedModelConfig, compute: ComputeConfig, rngs: nnx.Rngs) -> None:
        if config.has_text:
            self.tokens = Embedding(config.vocab_size, config, rngs, config.embedding_scale)
            update_param_specs(self.tokens, role="token_embedding")
        self.patches = PatchEmbedding(config, compute, rngs) if config.image_size else None
        super().__init__(config, compute, rngs)
        self.encoder = LayerStack(config.encoder_config, compute, rngs) if config.encoder_config else None

    def __call__(
        self, inputs: ModelInputs, dropout_keys: DropoutKeys | None = None, output_positions: jax.Array | None = None
    ) -> BackboneOutput:
        """Run the forward pass without a cache.

        Args:
            inputs: The packed batch. An encoder-decoder requires `inputs.source`.
            dropout_keys: The PRNG keys of each row. None disables dropout.
            output_positions: [batch, slots] sequence indices. If set, the last layer computes only their outputs.

        Returns:
            The hidden states [batch, seq_len or slots, width] in the compute dtype, and the sum of the auxiliary
            metrics of all layers.
        """
        encoder_output, encoder_metrics = self.encode(inputs.source, dropout_keys)
        stream = self.embed(self.embed_tokens(inputs), inputs, dropout_keys)
        layer_inputs = self.build_layer_inputs(inputs, encoder_output)._replace(output_positions=output_positions)
        hidden, caches, aux_metrics = self.apply_layers(stream, layer_inputs, dropout_keys, ())
        return BackboneOutput(hidden.astype(self.compute.dtype), caches, _add_metrics(aux_metrics, encoder_metrics))

    def embed_tokens(self, inputs: ModelInputs) -> jax.Array:
        """Return the embeddings [batch, seq_len, width] of token ids or image patches."""
        if self.patches and inputs.tokens.ndim == 3:
            return self.patches(inputs.tokens, inputs.positions)
        return self.tokens(inputs.tokens)

    def encode(
        self, source: ModelInputs | None, dropout_keys: DropoutKeys | None = None
    ) -> tuple[EncoderOutput | None, AuxMetrics]:
        """Run the encoder. The output is None if the model has no encoder or `source` is None."""
        if not (self.encoder and source):
            return None, {}
        dropout_keys = dropout_keys and dropout_keys.fold_in(ENCODER_DROPOUT_SITE)
        stream = self.encoder.embed(self.embed_tokens(source), source, dropout_keys)
        output = self.encoder.apply_layers(stream, self.encoder.build_layer_inputs(source), dropout_keys, ())
        return EncoderOutput(output.hidden.astype(self.compute.activation_dtype), source.segments), output.aux_metrics

    def decode(self, inputs: ModelInputs, caches: Sequence[Cache], source: EncoderOutput | None) -> BackboneOutput:
        """Run the decoder on the tokens that follow those in `caches`, and return the updated caches too."""
        stream = self.embed(self.embed_tokens(inputs), inputs)
        output = self.apply_layers(stream, self.build_layer_inputs(inputs, source), None, caches)
        return output._replace(hidden=output.hidden.astype(self.compute.dtype))

    def precompute_cross_kv(self, source: ModelInputs) -> EncoderOutput:
        """Run the encoder, and project the cross-attention keys and values once for all decoding steps."""
        output, _ = self.encode(source)
        assert output, "only an encoder-decoder has cross-attention"
        cross_kv = [block.cross and block.cross.precompute_kv(output.hidden) for block in self.layers]
        return output._replace(cross_kv=cross_kv)

    def init_caches(self, batch_size: int, cache_len: int) -> list[Cache]:
        return [block.mixer.init_cache(batch_size, cache_len) for block in self.layers]


def _add_metrics(first: AuxMetrics, second: AuxMetrics) -> AuxMetrics:
    return first | {name: first.get(name, 0) + value for name, value in second.items()}


def cast_block_weights(model: Any) -> Params:
    """Return the weights of the blocks' linear layers in the compute dtype, by path, if `casts_weights_once`."""
    compute = model.backbone.compute
    params = get_named_params(model) if compute.kernels.casts_weights_once else {}
    # Without the constraint, FSDP would gather the fp32 weights and cast them afterwards.
    return {
        name: constrain_sharding(param[...].astype(compute.dtype), *param.spec.axes)
        for name, param in params.items()
        if param.spec.is_block_weight
    }
