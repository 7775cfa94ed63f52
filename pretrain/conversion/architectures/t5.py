"""T5, including the gated and untied variants (T5 v1.1, Flan-T5)."""

from collections.abc import Collection
from dataclasses import replace

from pretrain.config.model import ModelConfig
from pretrain.conversion.architectures import base
from pretrain.conversion.architectures.base import Architecture, ConfigValues, HfConfig
from pretrain.conversion.tensor_mapping import ModuleMap, TensorMapping

_ATTENTION_MODULES = {"q": "query", "k": "key", "v": "value", "o": "output"}
_SUBLAYERS = {
    "mixer": ("SelfAttention", _ATTENTION_MODULES),
    "cross": ("EncDecAttention", _ATTENTION_MODULES),
    "mlp": ("DenseReluDense", {"wi_0": "gate", "wi": "up", "wo": "down"}),
}


def _build_stack_modules(hf_stack: str, stack: str, sublayers: list[str]) -> ModuleMap:
    """Return the modules of the encoder or decoder. T5 numbers the sublayers of a block, each with its norm."""
    modules = {
        f"{hf_stack}.embed_tokens": "backbone.tokens",
        f"{hf_stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight": f"{stack}.bucket_scores",
        f"{hf_stack}.final_layer_norm": f"{stack}.final_norm",
    }
    for index, sublayer in enumerate(sublayers):
        hf_sublayer, projections = _SUBLAYERS[sublayer]
        hf_prefix = f"{hf_stack}.block.{{}}.layer.{index}"
        for hf_name, name in projections.items():
            modules[f"{hf_prefix}.{hf_sublayer}.{hf_name}"] = f"{stack}.blocks.{{}}.{sublayer}.{name}"
        modules[f"{hf_prefix}.layer_norm"] = f"{stack}.blocks.{{}}.{sublayer}_norm"
    return modules


class T5(Architecture):
    model_type = "t5"
    class_name = "T5ForConditionalGeneration"
    is_encoder_decoder = True
    requires_divisible_width = False
    config_keys = {
        "tie_word_embeddings": ("tie_embeddings", True),
        "num_layers": ("encoder_layers", 6),
        "num_decoder_layers": ("layers", None),
        "d_model": ("width", 512),
        "num_heads": ("heads", 8),
        "d_kv": ("head_width", 64),
        "d_ff": ("mlp_width", 2048),
        "vocab_size": ("vocab_size", 32_128),
        "n_positions": ("max_positions", 512),
        "relative_attention_num_buckets": ("relative_buckets", 32),
        "relative_attention_max_distance": ("relative_reach", 128),
        "layer_norm_epsilon": ("norm_eps", 1e-6),
        "dropout_rate": ("dropout", 0.1),
    }
    fixed_config = {"positions": "buckets", "norm": "rms", "bias": False, "scale_attention": False}
    modules = {
        "shared": "backbone.tokens",
        **_build_stack_modules("encoder", "backbone.encoder", ["mixer", "mlp"]),
        **_build_stack_modules("decoder", "backbone", ["mixer", "cross", "mlp"]),
        "lm_head": "output",
    }

    def from_hf_config(self, hf_config: HfConfig) -> ConfigValues:
        values = super().from_hf_config(hf_config)
        mlp_type = hf_config.get("feed_forward_proj", "relu")
        activation = "gelu_new" if mlp_type == "gated-gelu" else mlp_type.removeprefix("gated-")
        if activation not in base.ACTIVATIONS:
            raise base.create_config_error("feed_forward_proj", mlp_type, f"unknown activation {activation}")
        return values | {
            "layers": values["layers"] or values["encoder_layers"],
            "gated": mlp_type.startswith("gated-"),
            "activation": base.ACTIVATIONS[activation],
            "scale_outputs": hf_config.get("scale_decoder_outputs", values["tie_embeddings"]),
            # Version 5, which has that key, ignores `tie_word_embeddings`. See `has_untied_output`.
            "tie_embeddings": values["tie_embeddings"] or "scale_decoder_outputs" in hf_config,
        }

    def to_hf_config(self, config: ModelConfig, pad_token_id: int) -> HfConfig:
        mlp_type = base.HF_ACTIVATION_NAMES[config.activation]
        if config.gated:  # "gated-gelu" means the tanh approximation, so the exact gated GELU has no name
            mlp_type = "gated-gelu" if mlp_type == "gelu_new" else f"gated-{mlp_type}"
        hf_config = super().to_hf_config(config, pad_token_id)
        if config.tie_embeddings and not config.scale_outputs:
            # `transformers` 4 scales every tied output, so the export stores a copy of the embedding as `lm_head`.
            hf_config |= {"tie_word_embeddings": False, "scale_decoder_outputs": False}
        return hf_config | {"feed_forward_proj": mlp_type, "decoder_start_token_id": pad_token_id}

    def adjust_mapping(self, mapping: TensorMapping, hf_config: HfConfig) -> TensorMapping:
        """Rename `wi` to `wi_1` in a gated MLP, whose gate is `wi_0`."""
        is_gated = hf_config.get("feed_forward_proj", "relu").startswith("gated-")
        return replace(mapping, name=mapping.name.replace(".wi.", ".wi_1.")) if is_gated else mapping

    def has_untied_output(self, hf_config: HfConfig, tensor_names: Collection[str]) -> bool:
        """Detect an untied T5 from `transformers` 5, which saves every T5 with `tie_word_embeddings=true`."""
        return "scale_decoder_outputs" in hf_config and "lm_head.weight" in tensor_names
