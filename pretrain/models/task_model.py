"""Task models: the backbone with the output layers for fine-tuning."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pretrain.config.base import BaseConfig
from pretrain.config.model import ResolvedModelConfig
from pretrain.kernels.dropout import DropoutKeys, apply_dropout
from pretrain.kernels.matmul import einsum
from pretrain.kernels.mlp.reference import ACTIVATIONS
from pretrain.models.backbone import Backbone
from pretrain.models.layers.linear import Linear, create_dense_layer
from pretrain.models.layers.normalization import Norm
from pretrain.models.params import Params, create_vector_param, update_param_specs
from pretrain.models.types import AuxMetrics, ComputeConfig, ModelInputs

OutputType = Literal["sequence", "token", "span", "embedding"]
PoolerType = Literal["tanh", "relu", "norm"]
Pooling = Literal["first", "last", "mean", "max"]

CRF_TRANSITION_SCALE = 100  # transitions start at zero, and must change more than a pretrained weight does


class Readout(BaseConfig):
    """The output layers of a fine-tuned model. Runs and exports store these fields under their names."""

    kind: OutputType
    """What each output describes. Each type corresponds to a model class in `transformers`."""
    labels: tuple[str, ...] = ()
    """The name of each output."""
    problem_type: str | None = None
    """How a `transformers` pipeline converts the outputs of a sequence to scores."""
    pooling: Pooling | None = None
    """Default: `last` for a decoder, `first` for a Transformer encoder, and `max` for any other encoder."""
    neck: PoolerType | None = None
    """The pooler layer before the classifier, which the model's architecture determines."""
    crf: bool = False
    """Whether the model has the transition scores of a conditional random field."""
    unit_length: bool = False
    """Whether embeddings are L2-normalized."""
    scale: float = 1.0
    """Multiplies the outputs of the classifier."""
    shift: float | tuple[float, ...] = 0.0
    """Added to the scaled outputs, so that an untrained model is correct on average."""

    @property
    def is_per_token(self) -> bool:
        return self.kind in ("token", "span")

    @property
    def shift_array(self) -> np.ndarray:
        return np.array(self.shift, np.float32)

    def fold_output_scaling(self, params: Params) -> Params:
        """Fold `scale` and `shift` into the classifier parameters, if `params` includes them."""
        shifts: dict[str, Any] = {"classifier.weight": 0.0, "classifier.bias": self.shift_array}
        return {name: value * self.scale + shifts[name] if name in shifts else value for name, value in params.items()}


class TaskModel(nnx.Module):
    """A backbone with the pooler and classifier that a `Readout` describes."""

    def __init__(self, config: ResolvedModelConfig, readout: Readout, compute: ComputeConfig, rngs: nnx.Rngs) -> None:
        self.readout = readout
        encoder_pooling: Pooling = "first" if config.is_transformer else "max"
        self.pooling: Pooling = readout.pooling or ("last" if config.causal else encoder_pooling)
        self.backbone = Backbone(config, compute, rngs)
        if readout.neck == "norm":  # the same paths as in MaskedLanguageModel, whose parameters initialize them
            self.transform = create_dense_layer(config, compute, rngs)
            self.transform_norm = Norm(config.width, config)
        elif readout.neck:
            self.pooler = create_dense_layer(config, compute, rngs)
        if readout.kind != "embedding":
            shape = (config.width, len(readout.labels))
            has_bias = readout.is_per_token or not config.causal
            self.classifier = Linear(shape, ("embed", "vocab"), config.init_std, has_bias, compute, rngs)
            update_param_specs(self.classifier, depends_on_labels=True)
        if readout.crf:
            self.transitions = create_vector_param((len(readout.labels) + 1) ** 2, 0)
            update_param_specs([self.transitions], depends_on_labels=True)

    def __call__(
        self, inputs: ModelInputs, slot_count: int, dropout_keys: DropoutKeys | None
    ) -> tuple[jax.Array, AuxMetrics]:
        """Run the backbone and the output layers.

        Args:
            inputs: The packed batch.
            slot_count: The maximum number of sequences in a row.
            dropout_keys: The PRNG keys of each row. None disables dropout.

        Returns:
            The fp32 outputs, [batch, seq_len, outputs] if `readout.is_per_token` and otherwise
            [batch, slot_count, outputs]; and the auxiliary metrics of the backbone.
        """
        if self.readout.is_per_token or self.pooling in ("mean", "max"):
            hidden, _, aux_metrics = self.backbone(inputs, dropout_keys)
            return self.compute_outputs(hidden, inputs.segments, slot_count, dropout_keys), aux_metrics
        output_positions = _find_pooled_indices(inputs.segments, slot_count, self.pooling)
        hidden, _, aux_metrics = self.backbone(inputs, dropout_keys, output_positions)
        return self._apply_output_layers(hidden.astype(jnp.float32), dropout_keys), aux_metrics

    def compute_outputs(
        self, hidden: jax.Array, segments: jax.Array, slot_count: int = 1, dropout_keys: DropoutKeys | None = None
    ) -> jax.Array:
        """Return the outputs of `__call__` from the hidden states [batch, seq_len, width]."""
        features = hidden if self.readout.is_per_token else pool_sequences(hidden, segments, slot_count, self.pooling)
        return self._apply_output_layers(features, dropout_keys)

    def get_transition_scores(self) -> jax.Array:
        """Return the CRF scores [from, to]. The index after the last label is the sequence boundary."""
        return CRF_TRANSITION_SCALE * self.transitions[...].reshape(len(self.readout.labels) + 1, -1)

    def _apply_output_layers(self, x: jax.Array, dropout_keys: DropoutKeys | None) -> jax.Array:
        config = self.backbone.config
        if self.readout.kind == "embedding":  # its pooler exists only because the exported class requires one
            return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-24) if self.readout.unit_length else x
        if self.readout.neck == "norm":
            x = self.transform_norm(ACTIVATIONS[config.head_activation or config.activation](self.transform(x)))
        elif self.readout.neck:
            x = (jnp.tanh if self.readout.neck == "tanh" else jax.nn.relu)(self.pooler(x))
        if self.readout.kind != "span":
            x = apply_dropout(x, config.dropout, dropout_keys, site=config.layers + 1)
        return self.classifier(x.astype(jnp.float32)) * self.readout.scale + self.readout.shift_array


def build_segment_mask(segments: jax.Array, slot_count: int) -> jax.Array:
    """Return the mask [batch, slot_count, seq_len] of the tokens that belong to each packed sequence."""
    return segments[:, None, :] == jnp.arange(1, slot_count + 1)[:, None]


def _find_pooled_indices(segments: jax.Array, slot_count: int, pooling: Pooling) -> jax.Array:
    """Return the index [batch, slot_count] of the first or the last token of each packed sequence."""
    mask = build_segment_mask(segments, slot_count)
    return mask.argmax(-1) if pooling == "first" else mask.cumsum(-1).argmax(-1)


def pool_sequences(hidden: jax.Array, segments: jax.Array, slot_count: int, pooling: Pooling) -> jax.Array:
    """Pool `hidden` [batch, seq_len, width] over each packed sequence, to fp32 [batch, slot_count, width]."""
    if pooling in ("first", "last"):
        indices = _find_pooled_indices(segments, slot_count, pooling)
        return jnp.take_along_axis(hidden, indices[..., None], axis=1).astype(jnp.float32)
    mask = build_segment_mask(segments, slot_count)
    token_counts = mask.sum(-1, keepdims=True)
    if pooling == "mean":
        return einsum("bst,btd->bsd", mask.astype(hidden.dtype), hidden, jnp.float32) / jnp.maximum(token_counts, 1)
    maxima = jax.vmap(partial(jax.ops.segment_max, num_segments=slot_count + 1))(hidden.astype(jnp.float32), segments)
    return jnp.where(token_counts > 0, maxima[:, 1:], 0)
