"""Language models: the backbone with the output layers for pretraining."""

import jax
import jax.numpy as jnp
from flax import nnx

from pretrain.config.model import ResolvedModelConfig
from pretrain.kernels.matmul import einsum
from pretrain.kernels.mlp.reference import ACTIVATIONS
from pretrain.models.backbone import Backbone
from pretrain.models.layers.embeddings import Embedding
from pretrain.models.layers.linear import Linear, create_dense_layer
from pretrain.models.layers.normalization import Norm
from pretrain.models.params import create_vector_param
from pretrain.models.types import ComputeConfig
from pretrain.utils.batch import IGNORE_INDEX


class LanguageModel(nnx.Module):
    """A model that projects its hidden states directly to the vocabulary, as GPT-2, Llama and T5 do."""

    def __init__(self, config: ResolvedModelConfig, compute: ComputeConfig, rngs: nnx.Rngs) -> None:
        self.backbone = Backbone(config, compute, rngs)
        self.output = None if config.tie_embeddings else Embedding(config.vocab_size, config, rngs)

    def compute_logits(self, hidden: jax.Array) -> jax.Array:
        """Return fp32 logits [batch, slots, vocab_size]. Training uses `compute_loss`, which never holds them all."""
        features, embedding, bias = self._get_logit_operands(hidden)
        logits = einsum("btd,vd->btv", features, embedding.astype(features.dtype), jnp.float32)
        return logits if bias is None else logits + bias

    def compute_outputs(self, hidden: jax.Array, segments: jax.Array) -> jax.Array:
        """Return the logits, with the signature of `TaskModel.compute_outputs`."""
        return self.compute_logits(hidden)

    def compute_loss(
        self, hidden: jax.Array, targets: jax.Array, label_smoothing: float = 0.0
    ) -> tuple[jax.Array, jax.Array]:
        """Compute the cross-entropy loss.

        Args:
            hidden: [batch, slots, width], in the compute dtype.
            targets: [batch, slots] token ids, or IGNORE_INDEX.
            label_smoothing: The probability mass that is spread uniformly over the vocabulary.

        Returns:
            The summed loss, and the number of targets that have the highest logit.
        """
        features, embedding, bias = self._get_logit_operands(hidden)
        loss, correct_count = self.backbone.compute.kernels.cross_entropy(features, embedding, bias, targets)
        if label_smoothing:
            # Smoothing adds (target logit - mean logit), and the mean logit needs only the mean embedding.
            margins = (features * (embedding[targets] - embedding.mean(0))).sum(-1)
            margins += 0 if bias is None else bias[targets] - bias.mean()
            loss += label_smoothing * margins.sum(where=targets != IGNORE_INDEX)
        return loss, correct_count

    def _get_logit_operands(self, hidden: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """Return (features, embedding, bias), whose logits are `features @ embedding.T + bias`."""
        if self.backbone.config.scale_outputs:
            hidden *= hidden.shape[-1] ** -0.5
        return hidden, (self.output or self.backbone.tokens).weight[...], None


class MaskedLanguageModel(LanguageModel):
    """A model with BERT's heads: a dense layer before the vocabulary, and optional next-sentence prediction."""

    def __init__(
        self, config: ResolvedModelConfig, compute: ComputeConfig, rngs: nnx.Rngs, next_sentence: bool
    ) -> None:
        super().__init__(config, compute, rngs)
        self.transform = create_dense_layer(config, compute, rngs)
        self.transform_norm = Norm(config.width, config)
        self.output_bias = create_vector_param(config.vocab_size, 0)
        if next_sentence:
            self.pooler = create_dense_layer(config, compute, rngs)
            self.next_sentence = Linear((config.width, 2), ("embed", "vocab"), config.init_std, True, compute, rngs)

    def compute_next_sentence_logits(self, cls_hidden: jax.Array) -> jax.Array:
        """Return fp32 logits [batch, pairs, 2] from the hidden state of each [CLS]. Class 0 is a true successor."""
        return self.next_sentence(jnp.tanh(self.pooler(cls_hidden)).astype(jnp.float32))

    def _get_logit_operands(self, hidden: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        config = self.backbone.config
        activation = ACTIVATIONS[config.head_activation or config.activation]
        features = self.transform_norm(activation(self.transform(hidden))).astype(hidden.dtype)
        return *super()._get_logit_operands(features)[:2], self.output_bias[...]
