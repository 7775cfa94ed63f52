"""Llama, which also covers models such as SmolLM2, and its variant Qwen3."""

from pretrain.config.model import ModelConfig
from pretrain.conversion.architectures import base, rope
from pretrain.conversion.architectures.base import Architecture, ConfigValues, HfConfig

_COMMON_CONFIG_KEYS = {
    "tie_word_embeddings": ("tie_embeddings", False),
    "hidden_act": ("activation", "silu"),
    "rms_norm_eps": ("norm_eps", 1e-6),
    "attention_dropout": ("attention_dropout", 0.0),
}


class Llama(Architecture):
    model_type = "llama"
    class_name = "LlamaForCausalLM"
    span_prefix = "transformer."
    config_keys = {
        **base.build_size_keys(layers=32, width=4096, heads=32, mlp_width=11_008, vocab=32_000, positions=2048),
        **_COMMON_CONFIG_KEYS,
        **dict.fromkeys(["attention_bias", "mlp_bias"], ("bias", False)),
        "num_key_value_heads": ("kv_heads", None),
        "head_dim": ("head_width", None),
    }
    fixed_config = {"positions": "rotary", "norm": "rms", "gated": True}
    required_hf_config = {"rope_interleaved": False}
    modules = {
        "model.embed_tokens": "backbone.tokens",
        "model.layers.{}.input_layernorm": "mixer_norm",
        **base.build_attention_modules("model.layers.{}.self_attn.", "q_proj", "k_proj", "v_proj", "o_proj"),
        "model.layers.{}.self_attn.q_norm": "mixer.query_norm",  # only Qwen3 has these two norms
        "model.layers.{}.self_attn.k_norm": "mixer.key_norm",
        "model.layers.{}.post_attention_layernorm": "mlp_norm",
        "model.layers.{}.mlp.gate_proj": "mlp.gate",
        "model.layers.{}.mlp.up_proj": "mlp.up",
        "model.layers.{}.mlp.down_proj": "mlp.down",
        "model.norm": "backbone.final_norm",
        "lm_head": "output",
    }
    head_modules = {**base.TOKEN_HEADS, "sequence": {"score": "classifier"}, "token": {"score": "classifier"}}
    gguf_modules = {
        **base.GGUF_DECODER_MODULES,
        **base.build_attention_modules("blk.{}.attn_", "q", "k", "v", "output"),
        "blk.{}.attn_q_norm": "mixer.query_norm",
        "blk.{}.attn_k_norm": "mixer.key_norm",
        "blk.{}.ffn_gate": "mlp.gate",
    }
    gguf_required_config = {"activation": "silu", "window": None, "bias": False}
    gguf_interleaves_rope = True

    def from_hf_config(self, hf_config: HfConfig) -> ConfigValues:
        theta = rope.parse_rope_theta(rope.get_rope_parameters(hf_config), hf_config.get("rope_theta", 10_000))
        return super().from_hf_config(hf_config) | {"rope_theta": theta}

    def to_hf_config(self, config: ModelConfig, pad_token_id: int) -> HfConfig:
        """Write the RoPE keys of both `transformers` 4 and 5: each silently uses its default if its key is missing."""
        parameters = {"rope_type": "default", "rope_theta": config.rope_theta}
        rope_keys = {"rope_theta": config.rope_theta, "rope_parameters": parameters}
        return super().to_hf_config(config, pad_token_id) | rope_keys


class Qwen3(Llama):
    """Llama with query and key normalization, and optional sliding-window attention."""

    model_type = "qwen3"
    class_name = "Qwen3ForCausalLM"
    requires_divisible_width = False
    config_keys = {
        **base.build_size_keys(layers=32, width=4096, heads=32, mlp_width=22_016, vocab=151_936, positions=32_768),
        **_COMMON_CONFIG_KEYS,
        "num_key_value_heads": ("kv_heads", 32),
        "head_dim": ("head_width", 128),
    }
    fixed_config = {**Llama.fixed_config, "qk_norm": True, "bias": False}
    required_hf_config = {"attention_bias": False}
    gguf_interleaves_rope = False

    def from_hf_config(self, hf_config: HfConfig) -> ConfigValues:
        values = super().from_hf_config(hf_config)
        window = hf_config.get("sliding_window", 4096) if hf_config.get("use_sliding_window") else None
        is_sliding = [index >= hf_config.get("max_window_layers", 28) for index in range(values["layers"])]
        return values | rope.parse_sliding_window(hf_config, window, is_sliding)

    def to_hf_config(self, config: ModelConfig, pad_token_id: int) -> HfConfig:
        windows = [config.get_window_size(index) for index in range(config.layers)]
        return super().to_hf_config(config, pad_token_id) | {
            "use_sliding_window": any(windows),
            "sliding_window": config.window,
            "layer_types": [rope.SLIDING_ATTENTION if window else rope.FULL_ATTENTION for window in windows],
        }
