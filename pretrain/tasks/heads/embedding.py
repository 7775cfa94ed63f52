"""Sentence embeddings from a bi-encoder whose parameters both texts of a pair share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import PositiveFloat

from pretrain.config.base import BaseConfig
from pretrain.data.finetuning.examples import Dataset, Example
from pretrain.data.finetuning.fields import Field, parse_number, parse_text
from pretrain.data.finetuning.packing import EncodedSequence
from pretrain.errors import UserError
from pretrain.kernels.dropout import DropoutKeys
from pretrain.kernels.matmul import einsum
from pretrain.models.task_model import Pooling, Readout
from pretrain.sharding.global_batch import DeviceBatch
from pretrain.tasks.base import Metrics
from pretrain.tasks.heads.base import Head, Outputs, Prediction, Scores
from pretrain.tasks.heads.registry import register_head
from pretrain.tasks.heads.sequence import PAIR_ALIASES, TEXT_ALIASES
from pretrain.tasks.metrics.similarity import compute_correlations, l2_normalize
from pretrain.utils.prng import derive_key

RANKING_BATCH_SIZE = 256


class EmbeddingConfig(BaseConfig):
    pooling: Pooling | None = None
    """Pooling of token vectors. Default: that of an embedding model given to `--from`, or else `mean` for an encoder
    and `last` for a decoder."""
    sharpness: PositiveFloat = 20
    """Inverse temperature (`scale` in sentence-transformers): the loss multiplies cosine similarities by it."""
    scored: bool | None = None
    """Whether pairs have similarity scores (CoSENT loss) or are all positives (InfoNCE loss with in-batch negatives).
    Default: whether the data has a `label`."""


@register_head("embedding")
class Embedding(Head):
    """Sentence embeddings (a siamese bi-encoder), from scored pairs or from positive pairs with in-batch negatives."""

    fields = {
        "text": Field(parse_text, (*TEXT_ALIASES, "anchor", "query", "question")),
        "text_pair": Field(parse_text, (*PAIR_ALIASES, "positive", "passage", "answer"), optional=True),
        "label": Field(parse_number, ("score",), optional=True, is_target=True),
    }
    Config = EmbeddingConfig
    requires_global_batch = True

    @property
    def goal(self) -> str:  # type: ignore[override]
        return "spearman" if self.config.scored else "mrr"

    @classmethod
    def resolve_config(cls, config: EmbeddingConfig, dataset: Dataset) -> EmbeddingConfig:
        _require_pair(dataset.examples[0])
        is_scored = "label" in dataset.examples[0] if config.scored is None else config.scored
        if is_scored and len({example.get("label") for example in dataset.examples}) < 2:
            raise UserError("The pairs have no scores that differ. If they are all positives, set head.scored=false.")
        return config.model_copy(update={"scored": is_scored})

    @classmethod
    def get_split_key(cls, example: Example) -> Any:
        return example["text"]

    @classmethod
    def get_overlap_key(cls, example: Example) -> Any:
        # Published sets of scored pairs, such as SICK, reuse sentences across splits. Similarity is symmetric.
        return sorted([example["text"], example.get("text_pair", "")]) if "label" in example else example["text"]

    def get_skip_reason(self, example: Example, sequences: Sequence[EncodedSequence]) -> str | None:
        return None if example["text"].strip() and example["text_pair"].strip() else "have an empty text"

    def validate_training_data(self, examples: Sequence[Example], sequences: Sequence[EncodedSequence]) -> None:
        if self.context.batch_size < 2:
            raise UserError("The embedding loss compares the pairs of a batch, so batch_size=1 must be at least 2.")
        for key in ("label",) if self.config.scored else ("text", "text_pair"):
            if len({example[key] for example in examples}) < 2:
                raise UserError(f"All training pairs have the same {key}, so the loss is 0. Check columns.{key}.")

    def is_goal_informative(self, examples: Sequence[Example]) -> bool:
        _require_pair(examples[0])
        keys = ("label",) if self.config.scored else ("text", "text_pair")
        return all(len({example.get(key) for example in examples}) > 1 for key in keys)

    def readout(self) -> Readout:
        pooling = self.config.pooling or ("last" if self.context.model.causal else "mean")
        return Readout(kind="embedding", pooling=pooling, unit_length=True)

    def encode(self, example: Example) -> list[EncodedSequence]:
        sequences = []
        for text_index, text in enumerate(example[key] for key in ("text", "text_pair") if key in example):
            sequence = self.encode_texts(text)
            text_hash = derive_key(sequence.ids) >> 33  # type: ignore[arg-type]  # 31 bits fit in an int32.
            sequence.per_sequence = {"side": text_index, "identity": text_hash, "label": example.get("label", 0.0)}
            sequence.per_sequence["scored"] = text_index == 0
            sequences.append(sequence)
        return sequences

    def compute_metric_sums(self, model: Any, batch: DeviceBatch, dropout_keys: DropoutKeys | None) -> Metrics:
        """Return the loss over all micro-batches. Each is rematerialized, so only one's activations are in memory."""

        def embed_micro_batch(micro_batch: DeviceBatch) -> jax.Array:
            return self.forward(model, micro_batch, dropout_keys and DropoutKeys(micro_batch["dropout_keys"]))

        if len(batch["tokens"]) == 1:
            embeddings = embed_micro_batch({name: array[0] for name, array in batch.items()})[None]
        else:
            embeddings = jax.lax.map(jax.checkpoint(embed_micro_batch), batch)
        return {"loss": self.compute_loss_sum(model, embeddings, batch)}

    def compute_loss_sum(self, model: Any, outputs: jax.Array, batch: DeviceBatch) -> jax.Array:
        batch_size = self.context.batch_size

        def unpack_pairs(values: jax.Array) -> jax.Array:
            """Rearrange [micro-batches, rows, slots, ...] as [2, examples, ...]. Index -1 drops an empty slot."""
            indices = jnp.where(batch["example"] < 0, -1, batch["side"] * batch_size + batch["example"]).ravel()
            shape = values.shape[batch["example"].ndim :]
            return jax.ops.segment_sum(values.reshape(-1, *shape), indices, 2 * batch_size).reshape(2, -1, *shape)

        anchors, positives = unpack_pairs(outputs)
        is_valid = unpack_pairs(batch["scored"].astype(int))[0] > 0
        if self.config.scored:  # CoSENT: each pair should be more similar than every pair with a lower label.
            logits = self.config.sharpness * (anchors * positives).sum(-1)
            labels = unpack_pairs(batch["label"])[0]
            has_lower_label = (labels[:, None] < labels) & is_valid[:, None] & is_valid
            differences = jnp.where(has_lower_label, logits[:, None] - logits, -1e9)
            return jnp.logaddexp(0, jax.nn.logsumexp(differences)) * is_valid.sum()
        # Another pair that has the same anchor or the same positive would be a false negative.
        text_hashes = unpack_pairs(batch["identity"])
        is_duplicate = (text_hashes[:, :, None] == text_hashes[:, None]).any(0)
        logits = self.config.sharpness * einsum("id,jd->ij", anchors, positives, jnp.float32)
        logits = jnp.where(jnp.eye(batch_size, dtype=bool) | (is_valid & ~is_duplicate), logits, -1e9)
        return -jnp.diagonal(jax.nn.log_softmax(logits)).sum(where=is_valid)

    def predict(self, example: Example, outputs: Outputs) -> Prediction:
        if len(outputs) == 1:
            return {"embedding": outputs[0][1].tolist()}
        anchor, positive = l2_normalize(np.array([embedding for _, embedding in outputs]))
        return {"score": float(anchor @ positive)}

    def score(self, examples: Sequence[Example], outputs: Sequence[Outputs]) -> Scores:
        _require_pair(examples[0])
        anchors, positives = l2_normalize(np.array([[vector for _, vector in pair] for pair in outputs])).swapaxes(0, 1)
        scores: Scores = {}
        if "label" in examples[0]:
            labels = np.array([example["label"] for example in examples])
            scores = compute_correlations(labels, (anchors * positives).sum(-1))
        if self.config.scored is False or not scores:
            ranks = _compute_ranks(examples, anchors, positives)
            scores |= {f"recall@{cutoff}": float((ranks <= cutoff).mean()) for cutoff in (1, 5, 10)}
            scores["mrr"] = float((1 / ranks).mean())
        return scores


def _require_pair(example: Example) -> None:
    if "text_pair" not in example:
        raise example.error("there is no second text. Set columns.text_pair.")


def _compute_ranks(examples: Sequence[Example], anchors: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """Return the 1-based rank of each positive among all distinct positives, ignoring its anchor's other positives."""
    example_indices = {example["text_pair"]: index for index, example in enumerate(examples)}
    candidates = positives[list(example_indices.values())]
    candidate_indices = {text: index for index, text in enumerate(example_indices)}
    relevant_indices: dict[str, list[int]] = {}
    for example in examples:
        relevant_indices.setdefault(example["text"], []).append(candidate_indices[example["text_pair"]])
    ranks = []
    for start in range(0, len(examples), RANKING_BATCH_SIZE):
        batch = slice(start, start + RANKING_BATCH_SIZE)
        for example, similarities in zip(examples[batch], anchors[batch] @ candidates.T, strict=True):
            is_ranked_higher = similarities >= similarities[candidate_indices[example["text_pair"]]]
            is_ranked_higher[relevant_indices[example["text"]]] = False
            ranks.append(1 + is_ranked_higher.sum())
    return np.array(ranks)
