"""Masked language modeling (MLM), with optional next-sentence prediction (NSP)."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import optax

from pretrain.config.objective import MaskedLMConfig, ObjectiveConfig
from pretrain.data.pretraining.masking import TokenMasker
from pretrain.data.pretraining.packing import build_encoder_batch
from pretrain.data.pretraining.sampler import Window, WindowSampler
from pretrain.data.pretraining.sentence_pairs import SentencePairBuilder
from pretrain.data.tokenization.base import Tokenizer
from pretrain.errors import UserError
from pretrain.kernels.dropout import DropoutKeys
from pretrain.models.language_model import MaskedLanguageModel
from pretrain.sharding.global_batch import DeviceBatch
from pretrain.tasks.base import Metrics, RowDataset, get_model_inputs
from pretrain.tasks.objectives.base import Objective, RowBuilder
from pretrain.utils.batch import IGNORE_INDEX, Batch
from pretrain.utils.prng import generate_bits

MIN_PAIRED_FRACTION = 0.25  # With a smaller fraction of its segments in pairs, a corpus cannot train NSP.


class MaskedLM(Objective):
    """Masked language modeling, as in BERT. objective.next_sentence adds next-sentence prediction."""

    model_type = "encoder"
    Config = MaskedLMConfig

    def __init__(self, config: ObjectiveConfig, tokenizer: Tokenizer, seq_len: int) -> None:
        super().__init__(config, tokenizer.with_mask_token(), seq_len)
        self.losses = ("mlm_loss", "nsp_loss") if config.next_sentence else ("mlm_loss",)
        self.label_keys = ("targets", "pair_labels") if config.next_sentence else ("targets",)
        self.stride = seq_len - (3 if config.next_sentence else 2)  # Reserve positions for [CLS] and [SEP].

    @staticmethod
    def get_target_fraction(config: ObjectiveConfig) -> float:
        return config.mask_rate

    def create_row_builder(self, sampler: WindowSampler) -> RowBuilder:
        special_ids = self.tokenizer.special_ids
        masker = TokenMasker(self.tokenizer, self.seq_len, self.config.mask_rate, self.config.whole_word)
        pair_builder = SentencePairBuilder(sampler, special_ids) if self.config.next_sentence else None

        def build_rows(windows: Sequence[Window], keys: np.ndarray) -> Batch:
            pair_keys, mask_keys = generate_bits(keys, np.arange(2)[:, None])
            if pair_builder:
                return masker.mask_batch(pair_builder.build_batch(windows, pair_keys), mask_keys)
            batch = build_encoder_batch(sampler.read_windows(windows, self.stride), special_ids)
            return masker.mask_batch(batch, mask_keys)

        return build_rows

    def get_max_segments(self, sampler: WindowSampler) -> int:
        if self.config.next_sentence:
            return SentencePairBuilder(sampler, self.tokenizer.special_ids).max_pairs_per_row
        return sampler.max_segments_per_row

    def validate_dataset(self, dataset: RowDataset) -> None:
        if not self.config.next_sentence:
            return
        batch = dataset.build_rows(np.arange(256))  # A sample is enough to estimate the fraction.
        paired_fraction = (batch["pair_labels"] != IGNORE_INDEX).sum() / max(batch["segments"].max(axis=1).sum(), 1)
        if paired_fraction < MIN_PAIRED_FRACTION:
            raise UserError(
                f"Only {paired_fraction:.0%} of this text forms sentence pairs, and next-sentence prediction needs "
                f"{MIN_PAIRED_FRACTION:.0%}: several documents, each with several sentences shorter than seq_len="
                f"{self.seq_len}. Check data.document (file, paragraph or line), or set objective.next_sentence=false."
            )

    def compute_metric_counts(self, batch: DeviceBatch) -> Metrics:
        counts = dict.fromkeys(["mlm_loss", "mlm_accuracy"], (batch["targets"] != IGNORE_INDEX).sum())
        if self.config.next_sentence:
            counts |= dict.fromkeys(["nsp_loss", "nsp_accuracy"], (batch["pair_labels"] != IGNORE_INDEX).sum())
        return counts

    def compute_metric_sums(
        self, model: MaskedLanguageModel, batch: DeviceBatch, dropout_keys: DropoutKeys | None
    ) -> Metrics:
        positions = jnp.concatenate([batch[key] for key in ("target_positions", "pair_starts") if key in batch], axis=1)
        hidden = model.backbone(get_model_inputs(batch), dropout_keys, output_positions=positions).hidden
        target_hidden, cls_hidden = jnp.split(hidden, [batch["target_positions"].shape[1]], axis=1)
        loss_sum, correct_count = model.compute_loss(target_hidden, batch["targets"])
        sums = {"mlm_loss": loss_sum, "mlm_accuracy": correct_count}
        if self.config.next_sentence:
            logits, labels = model.compute_next_sentence_logits(cls_hidden), batch["pair_labels"]
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
            sums["nsp_loss"] = losses.sum(where=labels != IGNORE_INDEX)
            sums["nsp_accuracy"] = (logits.argmax(-1) == labels).sum(dtype=jnp.float32)
        return sums
