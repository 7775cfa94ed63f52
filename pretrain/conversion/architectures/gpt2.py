"""GPT-2."""

from pretrain.conversion.architectures.base import GGUF_DECODER_MODULES, TOKEN_HEADS, Architecture


class Gpt2(Architecture):
    model_type = "gpt2"
    class_name = "GPT2LMHeadModel"
    base_model_prefix = "transformer"
    config_keys = {
        "tie_word_embeddings": ("tie_embeddings", True),
        "n_layer": ("layers", 12),
        "n_embd": ("width", 768),
        "n_head": ("heads", 12),
        "n_inner": ("mlp_width", None),
        "vocab_size": ("vocab_size", 50_257),
        "n_positions": ("max_positions", 1024),
        "activation_function": ("activation", "gelu_new"),
        "layer_norm_epsilon": ("norm_eps", 1e-5),
        **dict.fromkeys(["resid_pdrop", "embd_pdrop"], ("dropout", 0.1)),
        "attn_pdrop": ("attention_dropout", 0.1),
    }
    required_hf_config = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
    modules = {
        "transformer.wte": "backbone.tokens",
        "transformer.wpe": "backbone.positions",
        "transformer.h.{}.ln_1": "mixer_norm",
        "transformer.h.{}.attn.c_attn": ("mixer.query", "mixer.key", "mixer.value"),
        "transformer.h.{}.attn.c_proj": "mixer.output",
        "transformer.h.{}.ln_2": "mlp_norm",
        "transformer.h.{}.mlp.c_fc": "mlp.up",
        "transformer.h.{}.mlp.c_proj": "mlp.down",
        "transformer.ln_f": "backbone.final_norm",
        "lm_head": "output",
    }
    head_modules = {**TOKEN_HEADS, "sequence": {"score": "classifier"}}
    transposes_block_weights = False  # its Conv1D layers store [inputs, outputs]
    gguf_modules = {
        **GGUF_DECODER_MODULES,
        "position_embd": "backbone.positions",
        "blk.{}.attn_qkv": ("mixer.query", "mixer.key", "mixer.value"),
    }
    gguf_required_config = {"activation": "gelu_tanh", "window": None}
