"""Causal language modeling: predict each token from the preceding tokens of its document."""

from typing import ClassVar

from pretrain.config.model import ModelType
from pretrain.data.pretraining.packing import build_causal_batch
from pretrain.data.pretraining.sampler import WindowSampler
from pretrain.kernels.dropout import DropoutKeys
from pretrain.models.language_model import LanguageModel
from pretrain.sharding.global_batch import DeviceBatch
from pretrain.tasks.base import Metrics, get_model_inputs
from pretrain.tasks.objectives.base import Objective, RowBuilder
from pretrain.utils.batch import IGNORE_INDEX


class CausalLM(Objective):
    """Causal language modeling (next-token prediction), as in GPT and Llama."""

    model_type: ClassVar[ModelType] = "decoder"
    losses = ("lm_loss",)

    def create_row_builder(self, sampler: WindowSampler) -> RowBuilder:
        special_ids = self.tokenizer.special_ids
        return lambda windows, _: build_causal_batch(sampler.read_windows(windows, self.seq_len + 1), special_ids)

    def compute_metric_counts(self, batch: DeviceBatch) -> Metrics:
        return {"lm_loss": (batch["targets"] != IGNORE_INDEX).sum()}

    def compute_metric_sums(
        self, model: LanguageModel, batch: DeviceBatch, dropout_keys: DropoutKeys | None
    ) -> Metrics:
        hidden = model.backbone(get_model_inputs(batch), dropout_keys).hidden
        return {"lm_loss": model.compute_loss(hidden, batch["targets"])[0]}
