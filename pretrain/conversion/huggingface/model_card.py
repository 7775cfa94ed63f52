"""The `README.md` of a Hugging Face export. It may be published, so it contains no path and no data source."""

import re

from pretrain.conversion.architectures.base import HfConfig
from pretrain.conversion.source import ModelSource

# Model type or output type -> (pipeline tag, suffix of the Auto class).
PIPELINES = {
    "decoder": ("text-generation", "ForCausalLM"),
    "encoder": ("fill-mask", "ForMaskedLM"),
    "encoder-decoder": ("text-generation", "ForSeq2SeqLM"),
    "sequence": ("text-classification", "ForSequenceClassification"),
    "token": ("token-classification", "ForTokenClassification"),
    "span": ("question-answering", "ForQuestionAnswering"),
    "embedding": ("sentence-similarity", ""),
}


def render_model_card(source: ModelSource, hf_config: HfConfig) -> str:
    config = source.config
    tag, suffix = PIPELINES[source.readout.kind if source.readout else config.model_type]
    inputs = {"Vocabulary": f"{config.vocab_size:,}", "Maximum input length": f"{source.max_input_length:,} tokens"}
    if config.image_size:
        tag, suffix = ("image-classification", "ForImageClassification") if suffix else ("image-feature-extraction", "")
        inputs = {"Images": f"{config.image_size} x {config.image_size} pixels"}
    properties = {
        "Class": hf_config["architectures"][0],
        "Parameters": f"{source.abstract_model.param_count:,}",
        "Layers x width": f"{config.layers} x {config.width}",
        **inputs,
        "Weights": hf_config["dtype"],
    } | source.training_summary
    if prefix := source.head_metadata and source.head_metadata.head_config.get("prefix"):
        properties["Input prefix"] = '"' + re.sub(r"[^\w :]|_", lambda match: f"&#{ord(match[0])};", prefix) + '"'
    rows = "".join(f"| {name} | {value} |\n" for name, value in properties.items())
    processor_class = "AutoImageProcessor" if config.image_size else "AutoTokenizer"
    return (
        f"---\nlibrary_name: transformers\npipeline_tag: {tag}\n---\n\n# Model card\n\n"
        f"Exported by pretrain. Load this model with `{processor_class}` and `AutoModel{suffix}`.\n\n"
        f"| Property | Value |\n|---|---|\n{rows}"
    )
