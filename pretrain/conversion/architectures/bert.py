"""BERT and its variants RoBERTa, XLM-RoBERTa and DistilBERT."""

from dataclasses import replace

from pretrain.config.model import ModelConfig
from pretrain.conversion.architectures import base
from pretrain.conversion.architectures.base import Architecture, ConfigValues, HfConfig, build_attention_modules
from pretrain.conversion.tensor_mapping import ModuleMap, TensorMapping

_BACKBONE_MODULES: ModuleMap = {
    "embeddings.word_embeddings": "backbone.tokens",
    "embeddings.position_embeddings": "backbone.positions",
    "embeddings.token_type_embeddings": "backbone.types",
    "embeddings.LayerNorm": "backbone.embedding_norm",
    **build_attention_modules("encoder.layer.{}.attention.", "self.query", "self.key", "self.value", "output.dense"),
    "encoder.layer.{}.attention.output.LayerNorm": "mixer_norm",
    "encoder.layer.{}.intermediate.dense": "mlp.up",
    "encoder.layer.{}.output.dense": "mlp.down",
    "encoder.layer.{}.output.LayerNorm": "mlp_norm",
}


class Bert(Architecture):
    model_type = "bert"
    class_name = "BertForMaskedLM"
    next_sentence_class_name: str | None = "BertForPreTraining"
    base_model_prefix = "bert"
    config_keys = {
        **base.build_size_keys(layers=12, width=768, heads=12, mlp_width=3072, vocab=30_522, positions=512),
        "tie_word_embeddings": ("tie_embeddings", True),
        "type_vocab_size": ("token_types", 2),
        "hidden_act": ("activation", "gelu"),
        "layer_norm_eps": ("norm_eps", 1e-12),
        "hidden_dropout_prob": ("dropout", 0.1),
        "attention_probs_dropout_prob": ("attention_dropout", 0.1),
    }
    fixed_config = {**base.ENCODER_CONFIG, "norm_place": "post"}
    required_hf_config = {"position_embedding_type": "absolute", "is_decoder": False}
    modules = {
        **{f"bert.{name}": path for name, path in _BACKBONE_MODULES.items()},
        "cls.predictions.transform.dense": "transform",
        "cls.predictions.transform.LayerNorm": "transform_norm",
        "cls.predictions.decoder": "output",
        **dict.fromkeys(["cls.predictions.bias", "cls.predictions.decoder.bias"], "output_bias"),
        "bert.pooler.dense": "pooler",
        "cls.seq_relationship": "next_sentence",
    }
    head_modules = {
        **base.TOKEN_HEADS,
        "sequence": {"bert.pooler.dense": "pooler", "classifier": "classifier"},
        "embedding": {"pooler.dense": "pooler"},
    }
    pooler_types = {"sequence": "tanh", "embedding": "tanh"}


class Roberta(Bert):
    """RoBERTa numbers positions from `pad_token_id + 1`, so its position embedding starts with unused rows."""

    model_type = "roberta"
    class_name = "RobertaForMaskedLM"
    next_sentence_class_name = None
    base_model_prefix = "roberta"
    config_keys = {**Bert.config_keys, "vocab_size": ("vocab_size", 50_265)}
    fixed_config = {**Bert.fixed_config, "head_activation": "gelu"}
    modules = {
        **{f"roberta.{name}": path for name, path in _BACKBONE_MODULES.items()},
        "lm_head.dense": "transform",
        "lm_head.layer_norm": "transform_norm",
        "lm_head.decoder": "output",
        **dict.fromkeys(["lm_head.bias", "lm_head.decoder.bias"], "output_bias"),
    }
    head_modules = Bert.head_modules | {"sequence": {"classifier.dense": "pooler", "classifier.out_proj": "classifier"}}

    def from_hf_config(self, hf_config: HfConfig) -> ConfigValues:
        values = super().from_hf_config(hf_config)
        return values | {"max_positions": values["max_positions"] - _get_position_offset(hf_config)}

    def to_hf_config(self, config: ModelConfig, pad_token_id: int) -> HfConfig:
        hf_config = super().to_hf_config(config, pad_token_id)
        hf_config["max_position_embeddings"] += _get_position_offset(hf_config)
        return hf_config

    def adjust_mapping(self, mapping: TensorMapping, hf_config: HfConfig) -> TensorMapping:
        is_position_embedding = mapping.param_names == ("backbone.positions.weight",)
        return replace(mapping, row_offset=_get_position_offset(hf_config)) if is_position_embedding else mapping


class XlmRoberta(Roberta):
    model_type = "xlm-roberta"
    class_name = "XLMRobertaForMaskedLM"
    config_keys = Bert.config_keys


class DistilBert(Architecture):
    model_type = "distilbert"
    class_name = "DistilBertForMaskedLM"
    base_model_prefix = "distilbert"
    config_keys = {
        "tie_word_embeddings": ("tie_embeddings", True),
        "n_layers": ("layers", 6),
        "dim": ("width", 768),
        "n_heads": ("heads", 12),
        "hidden_dim": ("mlp_width", 3072),
        "vocab_size": ("vocab_size", 30_522),
        "max_position_embeddings": ("max_positions", 512),
        "activation": ("activation", "gelu"),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
    }
    fixed_config = {**Bert.fixed_config, "norm_eps": 1e-12}
    modules = {
        "distilbert.embeddings.word_embeddings": "backbone.tokens",
        "distilbert.embeddings.position_embeddings": "backbone.positions",
        "distilbert.embeddings.LayerNorm": "backbone.embedding_norm",
        **build_attention_modules("distilbert.transformer.layer.{}.attention.", "q_lin", "k_lin", "v_lin", "out_lin"),
        "distilbert.transformer.layer.{}.sa_layer_norm": "mixer_norm",
        "distilbert.transformer.layer.{}.ffn.lin1": "mlp.up",
        "distilbert.transformer.layer.{}.ffn.lin2": "mlp.down",
        "distilbert.transformer.layer.{}.output_layer_norm": "mlp_norm",
        "vocab_transform": "transform",
        "vocab_layer_norm": "transform_norm",
        "vocab_projector": "output",
        "vocab_projector.bias": "output_bias",
    }
    head_modules = {**base.TOKEN_HEADS, "sequence": {"pre_classifier": "pooler", "classifier": "classifier"}}
    pooler_types = {"sequence": "relu"}


def _get_position_offset(hf_config: HfConfig) -> int:
    pad_token_id = hf_config.get("pad_token_id", 1)
    if not isinstance(pad_token_id, int):
        raise base.create_config_error("pad_token_id", pad_token_id, "expected an integer, to offset the positions")
    return pad_token_id + 1
