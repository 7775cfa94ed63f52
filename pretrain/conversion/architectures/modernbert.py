"""ModernBERT."""

from pretrain.config.model import ModelConfig
from pretrain.conversion.architectures import base, rope
from pretrain.conversion.architectures.base import Architecture, ConfigValues, HfConfig

_TRANSFORM_MODULES = {"head.dense": "transform", "head.norm": "transform_norm"}


class ModernBert(Architecture):
    model_type = "modernbert"
    class_name = "ModernBertForMaskedLM"
    config_keys = {
        **base.build_size_keys(layers=22, width=768, heads=12, mlp_width=1152, vocab=50_368, positions=8192),
        "tie_word_embeddings": ("tie_embeddings", True),
        **dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], ("bias", False)),
        "hidden_activation": ("activation", "gelu"),
        "classifier_activation": ("head_activation", "gelu"),
        "norm_eps": ("norm_eps", 1e-5),
        "embedding_dropout": ("dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
    }
    fixed_config = {**base.ENCODER_CONFIG, "positions": "rotary", "gated": True}
    required_hf_config = {"decoder_bias": True}
    pooling_key = "classifier_pooling"
    modules = {
        "model.embeddings.tok_embeddings": "backbone.tokens",
        "model.embeddings.norm": "backbone.embedding_norm",
        "model.layers.{}.attn_norm": "mixer_norm",
        "model.layers.{}.attn.Wqkv": ("mixer.query", "mixer.key", "mixer.value"),
        "model.layers.{}.attn.Wo": "mixer.output",
        "model.layers.{}.mlp_norm": "mlp_norm",
        "model.layers.{}.mlp.Wi": ("mlp.gate", "mlp.up"),
        "model.layers.{}.mlp.Wo": "mlp.down",
        "model.final_norm": "backbone.final_norm",
        **_TRANSFORM_MODULES,
        "decoder": "output",
        "decoder.bias": "output_bias",
    }
    head_modules = dict.fromkeys(base.HEAD_CLASS_SUFFIXES, _TRANSFORM_MODULES | {"classifier": "classifier"})
    pooler_types = {"sequence": "norm", "token": "norm", "span": "norm"}

    def from_hf_config(self, hf_config: HfConfig) -> ConfigValues:
        values = super().from_hf_config(hf_config)
        parameters = rope.get_rope_parameters(hf_config)
        global_theta = hf_config.get("global_rope_theta", 160_000)
        local_theta = hf_config.get("local_rope_theta", 10_000)
        values["rope_theta"] = rope.parse_rope_theta(parameters.get(rope.FULL_ATTENTION), global_theta)
        values["local_rope_theta"] = rope.parse_rope_theta(parameters.get(rope.SLIDING_ATTENTION), local_theta)
        is_sliding = [index % hf_config.get("global_attn_every_n_layers", 3) > 0 for index in range(values["layers"])]
        return values | rope.parse_sliding_window(hf_config, hf_config.get("local_attention", 128) // 2 + 1, is_sliding)

    def to_hf_config(self, config: ModelConfig, pad_token_id: int) -> HfConfig:
        """Write the RoPE keys of both `transformers` 4 and 5. Omit `layer_types`, which version 4 does not read."""
        local_theta = config.local_rope_theta or config.rope_theta
        return super().to_hf_config(config, pad_token_id) | {
            "global_rope_theta": config.rope_theta,
            "local_rope_theta": local_theta,
            "rope_parameters": {
                rope.FULL_ATTENTION: {"rope_type": "default", "rope_theta": config.rope_theta},
                rope.SLIDING_ATTENTION: {"rope_type": "default", "rope_theta": local_theta},
            },
            "local_attention": 2 * (config.window - 1) if config.window else 128,
            "global_attn_every_n_layers": (config.window and config.global_every) or 1,
        }
