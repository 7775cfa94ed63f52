"""Builds the model for a config. Training, loading and planning all use this one entry point."""

from flax import nnx

from pretrain.config.model import LoraConfig, ResolvedModelConfig
from pretrain.models.abstract_model import AbstractModel
from pretrain.models.language_model import LanguageModel, MaskedLanguageModel
from pretrain.models.lora import add_lora
from pretrain.models.task_model import Readout, TaskModel
from pretrain.models.types import ComputeConfig

DEFAULT_COMPUTE_CONFIG = ComputeConfig()
DEFAULT_LORA_CONFIG = LoraConfig()


def build_abstract_model(
    config: ResolvedModelConfig,
    compute: ComputeConfig = DEFAULT_COMPUTE_CONFIG,
    *,
    next_sentence: bool = False,
    readout: Readout | None = None,
    lora: LoraConfig = DEFAULT_LORA_CONFIG,
) -> AbstractModel:
    """Combine a backbone with its output layers.

    Args:
        config: The architecture of the backbone.
        compute: The dtype, kernels and rematerialization of the forward pass.
        next_sentence: Whether a masked language model has the next-sentence prediction head.
        readout: The output layers of a `TaskModel`. None gives a causal or masked language model.
        lora: With a rank, adds adapters and freezes the backbone.
    """

    def build_model(rngs: nnx.Rngs) -> LanguageModel | TaskModel:
        if readout:
            return TaskModel(config, readout, compute, rngs)
        if config.causal:
            return LanguageModel(config, compute, rngs)
        return MaskedLanguageModel(config, compute, rngs, next_sentence)

    return AbstractModel(lambda rngs: add_lora(lora, build_model(rngs), rngs))
