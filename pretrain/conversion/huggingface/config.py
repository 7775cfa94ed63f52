"""Selects the Hugging Face architecture that can represent a model, and builds its `config.json`."""

from pretrain.config.base import build_config
from pretrain.config.model import ModelConfig
from pretrain.conversion.architectures.base import Architecture, HfConfig
from pretrain.conversion.architectures.registry import ARCHITECTURES
from pretrain.errors import UserError


def build_hf_config(config: ModelConfig, next_sentence: bool, pad_token_id: int) -> HfConfig:
    """Build a `config.json` for `model.family`, or for the first architecture that represents the model exactly.

    Args:
        config: A config whose `vocab_size` and `max_positions` are set.
        next_sentence: Whether the model has a next-sentence prediction head.
        pad_token_id: The tokenizer's padding token.

    Raises:
        UserError: If no architecture can represent the model. The message names the keys that prevent it.
    """
    if not config.layers:
        raise UserError("transformers has no class for word embedding models (model.layers=0). Use --format word2vec.")
    if not config.is_transformer:
        raise UserError(f"transformers has no class for model.backbone={config.backbone}. Use --format stablehlo.")
    if config.image_size and config.encoder_layers:
        raise UserError("No single transformers class combines a ViT with a decoder. Use --format stablehlo.")
    unsupported_keys = {}
    for architecture in _list_candidates(config):
        hf_config = architecture.to_hf_config(config, pad_token_id)
        keys = _find_unsupported_keys(architecture, config, next_sentence, hf_config)
        if not keys:
            class_name = architecture.next_sentence_class_name if next_sentence else architecture.class_name
            return hf_config | {"architectures": [class_name]}
        unsupported_keys[architecture.class_name] = keys
    closest_class = min(unsupported_keys, key=lambda name: len(unsupported_keys[name]))
    raise UserError(
        f"No transformers class can represent this model: the closest, {closest_class}, does not support its "
        f"{', '.join(unsupported_keys[closest_class])}. Use --format stablehlo."
    )


def validate_family(config: ModelConfig, next_sentence: bool = False) -> None:
    """Raise a UserError if `model.family` is set to an architecture that cannot represent the model.

    Args:
        config: A config whose `vocab_size` and `max_positions` may be unset.
        next_sentence: Whether the model has a next-sentence prediction head.
    """
    if not config.family:
        return
    # Every architecture can represent any value of these two sizes.
    config = config.resolve_sizes(config.vocab_size or 1, config.max_positions or 1)
    keys_by_family = {
        architecture.model_type: _find_unsupported_keys(
            architecture, config, next_sentence, architecture.to_hf_config(config, pad_token_id=0)
        )
        for architecture in _list_candidates(config.model_copy(update={"family": None}))
        if config.layers and config.is_transformer
    }
    if keys_by_family.get(str(config.family)) == []:
        return
    unsupported = ", ".join(keys_by_family.get(str(config.family), ["type or backbone"]))
    alternatives = [f"model.family={family}" for family, keys in keys_by_family.items() if not keys]
    fix = f"Set {' or '.join(alternatives)}" if alternatives else "Set model.family=null, and export as stablehlo"
    raise UserError(f"model.family={config.family} cannot represent this model's {unsupported}. {fix}.")


def _list_candidates(config: ModelConfig) -> list[Architecture]:
    if config.family:
        return [ARCHITECTURES[config.family]]
    features = (bool(config.encoder_layers), bool(config.image_size))
    return [entry for entry in ARCHITECTURES.values() if (entry.is_encoder_decoder, entry.is_vision) == features]


def _find_unsupported_keys(
    architecture: Architecture, config: ModelConfig, next_sentence: bool, hf_config: HfConfig
) -> list[str]:
    """Return the config keys whose values do not survive a round trip through `hf_config`."""
    if architecture.requires_divisible_width and config.width % config.heads:
        return ["model.head_width"]
    try:
        actual = build_config(ModelConfig, architecture.from_hf_config(hf_config)).describe_architecture()
    except UserError:  # the head dimensions are invalid for this architecture
        return ["model.heads", "model.head_width"]
    keys = [f"model.{key}" for key, value in config.describe_architecture().items() if value != actual[key]]
    if hf_config.get("type_vocab_size") == 0:
        keys.append("model.token_types")
    if next_sentence and not architecture.next_sentence_class_name:
        keys.append("objective.next_sentence")
    return keys
