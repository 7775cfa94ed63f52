"""Word2Vec with negative sampling. The model has no layers, only an input and an output embedding matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pretrain.config.objective import ObjectiveConfig, Word2VecConfig
from pretrain.data.pretraining.sampler import WindowSampler
from pretrain.data.pretraining.word2vec import SHARED_NEGATIVE_COUNT, Word2VecBatchBuilder
from pretrain.errors import UserError
from pretrain.kernels.dropout import DropoutKeys
from pretrain.kernels.matmul import einsum
from pretrain.models.language_model import LanguageModel
from pretrain.sharding.global_batch import DeviceBatch
from pretrain.tasks.base import Metrics, RowDataset
from pretrain.tasks.objectives.base import Objective, RowBuilder
from pretrain.utils.batch import IGNORE_INDEX


class _Word2Vec(Objective):
    model_type = "word-embedding"
    Config = Word2VecConfig
    losses = ("word_loss",)

    @staticmethod
    def get_target_fraction(config: ObjectiveConfig) -> float:
        return 0.01  # Each word is scored against a few hundred words, not against the vocabulary.

    def create_row_builder(self, sampler: WindowSampler) -> RowBuilder:
        builder = Word2VecBatchBuilder(self.tokenizer, sampler, self.config.window, self.config.subsample)
        return lambda windows, keys: builder.build_batch(sampler.read_windows(windows, self.stride), keys)

    def validate_dataset(self, dataset: RowDataset) -> None:
        if not dataset.build_rows(np.arange(256))["ahead"].any():  # A sample is enough.
            raise UserError(
                "No word has a context word, so the loss would be 0. Check that data.document gives documents of "
                f"several known words, and that objective.subsample={self.config.subsample:g} is not too small."
            )

    def _embed_words(self, model: LanguageModel, batch: DeviceBatch) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the words' input and output embeddings and the negatives' output embeddings, [rows, words, width]."""
        word_ids = batch["targets"].clip(0)
        outputs = (model.output or model.backbone.tokens)(jnp.concatenate([word_ids, batch["negatives"]], axis=1))
        return model.backbone.tokens(word_ids), outputs[:, : self.seq_len], outputs[:, self.seq_len :]

    def _compute_negative_loss(self, inputs: jax.Array, negatives: jax.Array) -> jax.Array:
        """Return the loss [rows, length] of a row's shared negatives, rescaled to `objective.negatives` samples."""
        losses = jax.nn.softplus(einsum("btd,bnd->btn", inputs, negatives, jnp.float32))
        return losses.sum(-1) * (self.config.negatives / SHARED_NEGATIVE_COUNT)


class SkipGram(_Word2Vec):
    """Word2Vec skip-gram: predict each word's context words, with negative sampling."""

    def compute_metric_counts(self, batch: DeviceBatch) -> Metrics:
        return {"word_loss": _get_context_sizes(batch).sum()}

    def compute_metric_sums(self, model: Any, batch: DeviceBatch, dropout_keys: DropoutKeys | None) -> Metrics:
        inputs, outputs, negatives = self._embed_words(model, batch)
        logits = einsum("btd,bsd->bts", inputs, outputs, jnp.float32)
        positive_loss = jax.nn.softplus(-logits).sum(where=_build_context_mask(batch))
        negative_loss = (_get_context_sizes(batch) * self._compute_negative_loss(inputs, negatives)).sum()
        return {"word_loss": positive_loss + negative_loss}


class Cbow(_Word2Vec):
    """Word2Vec continuous bag of words: predict each word from the mean of its context, with negative sampling."""

    def compute_metric_counts(self, batch: DeviceBatch) -> Metrics:
        return {"word_loss": (_get_context_sizes(batch) > 0).sum()}

    def compute_metric_sums(self, model: Any, batch: DeviceBatch, dropout_keys: DropoutKeys | None) -> Metrics:
        inputs, outputs, negatives = self._embed_words(model, batch)
        context_sizes = _get_context_sizes(batch)
        context_sums = einsum("bts,bsd->btd", _build_context_mask(batch).astype(jnp.float32), inputs, jnp.float32)
        contexts = context_sums / context_sizes.clip(1)[..., None]
        losses = jax.nn.softplus(-(contexts * outputs).sum(-1)) + self._compute_negative_loss(contexts, negatives)
        return {"word_loss": losses.sum(where=context_sizes > 0)}


def _get_context_sizes(batch: DeviceBatch) -> jax.Array:
    """Return the number of context words at each position, [..., length]."""
    return jnp.where(batch["targets"] == IGNORE_INDEX, 0, batch["behind"] + batch["ahead"])


def _build_context_mask(batch: DeviceBatch) -> jax.Array:
    """Return a mask [rows, length, length] that is true at [r, t, s] if word s is in the context of word t."""
    positions = jnp.arange(batch["targets"].shape[1])
    offsets = positions - positions[:, None]
    in_window = (-batch["behind"][..., None] <= offsets) & (offsets <= batch["ahead"][..., None])
    return (offsets != 0) & in_window & (batch["targets"] != IGNORE_INDEX)[..., None]
