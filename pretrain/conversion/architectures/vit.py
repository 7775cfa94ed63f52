"""The Vision Transformer (ViT)."""

from dataclasses import replace

from pretrain.conversion.architectures import base
from pretrain.conversion.architectures.base import Architecture, ConfigValues, HfConfig
from pretrain.conversion.tensor_mapping import TensorMapping
from pretrain.data.tokenization.word_level import SPECIAL_TOKENS
from pretrain.models.task_model import OutputType

_ATTENTION_NAMES = ("attention.query", "attention.key", "attention.value", "output.dense")


class Vit(Architecture):
    model_type = "vit"
    class_name = "ViTForImageClassification"
    base_model_prefix = "vit"
    is_vision = True
    config_keys = {
        "num_hidden_layers": ("layers", 12),
        "hidden_size": ("width", 768),
        "num_attention_heads": ("heads", 12),
        "intermediate_size": ("mlp_width", 3072),
        "image_size": ("image_size", 224),
        "patch_size": ("patch_size", 16),
        "image_mean": ("image_mean", (0.5, 0.5, 0.5)),
        "image_std": ("image_std", (0.5, 0.5, 0.5)),
        "hidden_act": ("activation", "gelu"),
        "layer_norm_eps": ("norm_eps", 1e-12),
        "hidden_dropout_prob": ("dropout", 0.0),
        "attention_probs_dropout_prob": ("attention_dropout", 0.0),
    }
    fixed_config = {"causal": False, "residual_init": "plain", "vocab_size": len(SPECIAL_TOKENS)}
    required_hf_config = {"num_channels": 3, "qkv_bias": True}
    modules = {
        "vit.embeddings.patch_embeddings.projection": "backbone.patches.projection",
        "vit.embeddings.cls_token": "backbone.patches.first",
        "vit.embeddings.position_embeddings": "backbone.positions.weight",
        "vit.encoder.layer.{}.layernorm_before": "mixer_norm",
        **base.build_attention_modules("vit.encoder.layer.{}.attention.", *_ATTENTION_NAMES),
        "vit.encoder.layer.{}.layernorm_after": "mlp_norm",
        "vit.encoder.layer.{}.intermediate.dense": "mlp.up",
        "vit.encoder.layer.{}.output.dense": "mlp.down",
        "vit.layernorm": "backbone.final_norm",
    }
    head_modules = {"sequence": {"classifier": "classifier"}}

    def from_hf_config(self, hf_config: HfConfig) -> ConfigValues:
        values = super().from_hf_config(hf_config)
        for key in ("image_size", "patch_size"):
            if not isinstance(values[key], int):
                raise base.create_config_error(key, values[key], "images and patches must be square")
        return values | {"max_positions": 1 + (values["image_size"] // values["patch_size"]) ** 2}

    def adjust_mapping(self, mapping: TensorMapping, hf_config: HfConfig) -> TensorMapping:
        patch_size = hf_config.get("patch_size", 16)
        shapes = {
            "backbone.patches.projection.weight": (mapping.shape[0], 3, patch_size, patch_size),  # a convolution
            "backbone.patches.first": (1, 1, *mapping.shape),
            "backbone.positions.weight": (1, *mapping.shape),
        }
        return replace(mapping, unflattened_shape=shapes.get(mapping.param_names[0], ()))

    def get_head_class_name(self, output_type: OutputType) -> str:
        return self.class_name if output_type == "sequence" else f"ViT{base.HEAD_CLASS_SUFFIXES[output_type]}"
