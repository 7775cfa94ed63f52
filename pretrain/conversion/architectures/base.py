"""The base class that describes one Hugging Face architecture for both import and export."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from pretrain.config.base import Tag, list_keys
from pretrain.config.model import ModelConfig
from pretrain.conversion.tensor_mapping import ModuleMap, TensorMapping, expand_module_map
from pretrain.errors import UserError
from pretrain.models.abstract_model import AbstractModel
from pretrain.models.task_model import OutputType, PoolerType, Readout

HfConfig = dict[str, Any]
"""The contents of a `config.json`, from `transformers` 4 or 5."""
ConfigValues = dict[str, Any]
"""`ModelConfig` values by key."""
ConfigKeyMap = Mapping[str, tuple[str, Any]]
"""Hugging Face config key -> (`ModelConfig` key, Hugging Face default)."""
HeadModuleMap = Mapping[OutputType, ModuleMap]

HEAD_CLASS_SUFFIXES: dict[OutputType, str] = {
    "sequence": "ForSequenceClassification",
    "token": "ForTokenClassification",
    "span": "ForQuestionAnswering",
    "embedding": "Model",
}
TOKEN_HEADS: HeadModuleMap = {"token": {"classifier": "classifier"}, "span": {"qa_outputs": "classifier"}}
ENCODER_CONFIG = {"causal": False, "embedding_norm": True, "residual_init": "plain"}
GGUF_DECODER_MODULES = {
    "token_embd": "backbone.tokens",
    "output_norm": "backbone.final_norm",
    "output": "output",
    "blk.{}.attn_norm": "mixer_norm",
    "blk.{}.attn_output": "mixer.output",
    "blk.{}.ffn_norm": "mlp_norm",
    "blk.{}.ffn_up": "mlp.up",
    "blk.{}.ffn_down": "mlp.down",
}
# Hugging Face name -> `model.activation`. Export writes the first name that is listed for each activation.
ACTIVATIONS = {
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], "gelu_tanh"),
    **dict.fromkeys(["silu", "swish"], "silu"),
    "gelu": "gelu",
    "relu": "relu",
}
HF_ACTIVATION_NAMES = {activation: hf_name for hf_name, activation in reversed(ACTIVATIONS.items())}
UNSUPPORTED_KEYS = ("quantization_config", "auto_map", "pruned_heads", "add_cross_attention")


class Architecture:
    """The mapping between a `transformers` model class and pretrain's backbone.

    A subclass sets the attributes, and extends `from_hf_config`, `to_hf_config` or `adjust_mapping` for what a
    table cannot express. Add it to `registry.ARCHITECTURES`, and its `model_type` to `config.model.ModelFamily`.
    """

    model_type: str
    """The `model_type` in `config.json`, which is also the architecture's name in GGUF."""
    class_name: str
    """The `transformers` class of a pretrained model."""
    next_sentence_class_name: str | None = None
    """The class that also has a next-sentence prediction head, if there is one."""
    base_model_prefix = "model"
    """The backbone's prefix in tensor names. A checkpoint of the bare backbone omits it."""
    span_prefix: str | None = None
    """The backbone's prefix in the question answering class, including the dot, if it differs."""
    is_encoder_decoder = False
    is_vision = False
    requires_divisible_width = True
    """Whether `transformers` requires the hidden size to be divisible by the number of heads."""

    config_keys: ConfigKeyMap
    fixed_config: Mapping[str, Any] = {}
    """`ModelConfig` values that the class hard-codes, where they differ from the `ModelConfig` defaults."""
    required_hf_config: Mapping[str, Any] = {}
    """Hugging Face keys of which only one value, the default, is supported."""
    pooling_key: str | None = None
    """The Hugging Face key that selects "cls" or "mean" pooling for sequence classification, if there is one."""

    modules: ModuleMap
    """The modules of the pretraining class."""
    head_modules: HeadModuleMap = {}
    """The modules that each fine-tuning class has in addition to the backbone."""
    pooler_types: Mapping[OutputType, PoolerType] = {}
    """The layer between the backbone and the output layer in each fine-tuning class."""
    transposes_block_weights = True
    """Whether matrices inside blocks are stored as [outputs, inputs], as `torch.nn.Linear` stores them."""

    gguf_modules: ModuleMap = {}
    """The modules by their GGUF names. Empty if GGUF export is not supported."""
    gguf_required_config: Mapping[str, Any] = {}
    """`ModelConfig` values that llama.cpp hard-codes."""
    gguf_interleaves_rope = False
    """Whether llama.cpp rotates adjacent features, whereas pretrain pairs the two halves of a head."""

    def from_hf_config(self, hf_config: HfConfig) -> ConfigValues:
        """Translate a `config.json` into `ModelConfig` values.

        Raises:
            UserError: If a key has a value that the backbone does not implement.
        """
        for hf_key in UNSUPPORTED_KEYS:
            if hf_config.get(hf_key):
                raise create_config_error(hf_key, hf_config[hf_key], "the key must be unset")
        for hf_key, expected in self.required_hf_config.items():
            if hf_config.get(hf_key, expected) != expected:
                raise create_config_error(hf_key, hf_config[hf_key], f"expected {expected}")
        values: ConfigValues = {}
        for hf_key, (key, default) in self.config_keys.items():
            value = hf_config.get(hf_key, default)
            if key.endswith("activation"):
                if value not in ACTIVATIONS:
                    raise create_config_error(hf_key, value, f"expected one of {', '.join(ACTIVATIONS)}")
                value = ACTIVATIONS[value]
            if values.setdefault(key, value) != value and key not in list_keys(ModelConfig, Tag.TRAINING_ONLY):
                linked_keys = [name for name, (target_key, _) in self.config_keys.items() if target_key == key]
                raise create_config_error(hf_key, value, f"{', '.join(linked_keys)} must be equal")
        return {**values, **self.fixed_config, "family": self.model_type}

    def to_hf_config(self, config: ModelConfig, pad_token_id: int) -> HfConfig:
        """Translate a model config into a `config.json`, omitting the values that this class cannot represent."""
        values = config.model_dump() | config.describe_architecture()
        hf_config: HfConfig = {"model_type": self.model_type, "pad_token_id": pad_token_id}
        for hf_key, (key, _) in self.config_keys.items():
            is_activation = key.endswith("activation")
            hf_config[hf_key] = HF_ACTIVATION_NAMES[values[key] or config.activation] if is_activation else values[key]
        return hf_config

    def list_mappings(self, hf_config: HfConfig, model: AbstractModel, readout: Readout | None) -> list[TensorMapping]:
        """Return the mappings of all Hugging Face tensors, for the fine-tuning class of `readout` if it is given."""
        modules = self._get_finetuning_modules(readout.kind) if readout else self.modules
        if "output.weight" not in model.param_specs:  # a tied output matrix is an alias of the embedding
            modules = {name: "backbone.tokens" if path == "output" else path for name, path in modules.items()}
        mappings = expand_module_map(modules, model, self.transposes_block_weights)
        return [self.adjust_mapping(mapping, hf_config) for mapping in mappings]

    def adjust_mapping(self, mapping: TensorMapping, hf_config: HfConfig) -> TensorMapping:
        """Return `mapping` with any change to its name or layout that `modules` cannot express."""
        return mapping

    def get_head_class_name(self, output_type: OutputType) -> str:
        """Return the name of the `transformers` fine-tuning class for `output_type`."""
        return re.sub("(For.*LM|LMHeadModel)$", HEAD_CLASS_SUFFIXES[output_type], self.class_name)

    def has_untied_output(self, hf_config: HfConfig, tensor_names: Collection[str]) -> bool:
        """Return whether a checkpoint has a separate output matrix, regardless of `tie_word_embeddings`."""
        return False

    def _get_finetuning_modules(self, output_type: OutputType) -> ModuleMap:
        backbone = {name: paths for name, paths in self.modules.items() if "{}" in name or "backbone." in paths}
        prefix = {"embedding": "", "span": self.span_prefix}.get(output_type)
        if prefix is not None:
            backbone = {prefix + name.partition(".")[2]: paths for name, paths in backbone.items()}
        return {**backbone, **self.head_modules.get(output_type, {})}


def build_size_keys(layers: int, width: int, heads: int, mlp_width: int, vocab: int, positions: int) -> ConfigKeyMap:
    """Return the size keys that most architectures share, with the given Hugging Face defaults."""
    return {
        "num_hidden_layers": ("layers", layers),
        "hidden_size": ("width", width),
        "num_attention_heads": ("heads", heads),
        "intermediate_size": ("mlp_width", mlp_width),
        "vocab_size": ("vocab_size", vocab),
        "max_position_embeddings": ("max_positions", positions),
    }


def build_attention_modules(prefix: str, *names: str) -> ModuleMap:
    """Return the entries of the query, key, value and output projections, whose external `names` follow `prefix`."""
    paths = ("mixer.query", "mixer.key", "mixer.value", "mixer.output")
    return {prefix + name: path for name, path in zip(names, paths, strict=True)}


def create_config_error(hf_key: str, value: object, requirement: str) -> UserError:
    return UserError(f"The model's config.json sets {hf_key}={value}, which is not supported: {requirement}.")
