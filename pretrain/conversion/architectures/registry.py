"""The supported architectures, by Hugging Face `model_type`."""

from pretrain.conversion.architectures import bert, gpt2, llama, modernbert, t5, vit
from pretrain.conversion.architectures.base import Architecture, HfConfig
from pretrain.errors import UserError

# The order matters: without `model.family`, export selects the first architecture that can represent the model.
_ENCODERS = (bert.Bert(), bert.DistilBert(), bert.Roberta(), bert.XlmRoberta(), modernbert.ModernBert())
_DECODERS = (gpt2.Gpt2(), llama.Llama(), llama.Qwen3())
ARCHITECTURES = {architecture.model_type: architecture for architecture in (*_ENCODERS, *_DECODERS, t5.T5(), vit.Vit())}


def get_architecture(hf_config: HfConfig) -> Architecture:
    """Return the architecture for the `model_type` of a `config.json`, or raise a UserError."""
    model_type = hf_config.get("model_type")
    if model_type not in ARCHITECTURES:
        raise UserError(f"The architecture '{model_type}' is not supported. Supported: {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[model_type]
