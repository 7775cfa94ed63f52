"""Translates a fine-tuned model's head to and from `config.json`."""

from collections import Counter
from pathlib import Path
from typing import Any

from pretrain.config.model import ModelConfig
from pretrain.conversion.architectures.base import HEAD_CLASS_SUFFIXES, HfConfig
from pretrain.conversion.architectures.registry import get_architecture
from pretrain.conversion.head_metadata import HeadMetadata, get_default_template
from pretrain.conversion.huggingface.config import build_hf_config
from pretrain.conversion.huggingface.sentence_transformers import read_embedding_readout
from pretrain.conversion.source import ModelSource
from pretrain.data.tokenization.base import Tokenizer
from pretrain.errors import UserError
from pretrain.models.task_model import OutputType, PoolerType, Readout

HEAD_KEY = "pretrain_head"
"""The `config.json` key for what `transformers` does not store: the head's name, config and sequence length."""


def get_pooler_type(config: ModelConfig, output_type: OutputType) -> PoolerType | None:
    """Return the pooler of the `transformers` class that the model would be exported as, if there is one."""
    try:
        hf_config = build_hf_config(config, next_sentence=False, pad_token_id=0)
    except UserError:  # no class can represent the model
        return None
    return get_architecture(hf_config).pooler_types.get(output_type)


def read_head_metadata(
    directory: Path, hf_config: HfConfig, config: ModelConfig, tokenizer: Tokenizer, has_pooler: bool
) -> HeadMetadata | None:
    """Infer the head from the model's class and labels. Return None for a language model without a head."""
    architecture = get_architecture(hf_config)
    stored_head = hf_config.get(HEAD_KEY, {})
    template = get_default_template(config, tokenizer, next_sentence=False)
    if config.encoder_layers:
        return HeadMetadata(stored_head.get("name", "seq2seq"), stored_head.get("settings", {}), None, template)
    class_names = hf_config.get("architectures") or ()
    kind = next((kind for kind in HEAD_CLASS_SUFFIXES if architecture.get_head_class_name(kind) in class_names), None)
    if not kind:
        is_instruct = stored_head.get("name") == "instruct"
        return HeadMetadata("instruct", stored_head["settings"], None, template) if is_instruct else None

    neck = architecture.pooler_types.get(kind)
    readout = Readout(kind=kind, neck=neck, labels=_parse_labels(hf_config), problem_type=hf_config.get("problem_type"))
    head_name = "ner" if kind == "token" else "classification"
    head_config: dict[str, Any] = {"labels": readout.labels, "label_ids": True}
    if kind == "embedding":
        readout = read_embedding_readout(directory, config, neck if has_pooler else None)
        head_name, head_config = "embedding", {"pooling": readout.pooling}
    elif kind == "span":
        readout = readout.model_copy(update={"labels": ("start", "end")})
        head_name, head_config = "qa", {}
    elif readout.problem_type == "multi_label_classification":
        head_name = "multilabel"
    elif kind == "sequence" and len(readout.labels) == 1:
        head_name, head_config = "regression", {}
    elif readout.problem_type == "regression" and not stored_head:
        raise UserError(f"{directory} has {len(readout.labels)} regression outputs. The regression head supports one.")
    if kind == "sequence" and architecture.pooling_key and hf_config.get(architecture.pooling_key) == "mean":
        readout = readout.model_copy(update={"pooling": "mean"})
    if stored_head:  # the standard keys take precedence, because labels may have been renamed since the export
        head_name = stored_head["name"]
        shared_keys = {"labels", "pooling"} & set(stored_head["settings"]) & set(head_config)
        head_config = stored_head["settings"] | {key: head_config[key] for key in shared_keys}
    if tokenizer_template := tokenizer.get_special_token_template():
        template = tokenizer_template.limit_token_types(config.token_types)
    return HeadMetadata(head_name, head_config, readout, template)


def build_head_hf_config(source: ModelSource, hf_config: HfConfig) -> HfConfig:
    """Return the keys that a fine-tuned model adds to `hf_config`, the `config.json` of its backbone."""
    metadata, readout = source.head_metadata, source.readout
    if not metadata:
        return {}
    stored_head = {"name": metadata.head_name, "settings": metadata.head_config, "seq_len": source.training_seq_len}
    if not readout:
        return {HEAD_KEY: stored_head}
    if readout.crf:
        raise UserError("No transformers class has a CRF. Use --format stablehlo, or train with head.crf=false.")
    architecture = get_architecture(hf_config)
    class_name = architecture.get_head_class_name(readout.kind)
    head_keys: HfConfig = {HEAD_KEY: stored_head, "architectures": [class_name]}
    if readout.kind == "sequence" and architecture.pooling_key and readout.pooling in ("mean", "first", None):
        head_keys[architecture.pooling_key] = "mean" if readout.pooling == "mean" else "cls"
    elif readout.kind == "sequence" and readout.pooling not in (None, "last" if source.config.causal else "first"):
        raise UserError(f"{class_name} has no {readout.pooling} pooling. Use --format stablehlo.")
    if readout.kind in ("sequence", "token"):
        head_keys["label2id"] = {label: index for index, label in enumerate(readout.labels)}
        head_keys |= {"id2label": dict(enumerate(readout.labels)), "problem_type": readout.problem_type}
    return head_keys


def _parse_labels(hf_config: HfConfig) -> tuple[str, ...]:
    """Return the label names in id order. Duplicates get their id appended: ImageNet has two classes named "crane"."""
    if not (id2label := hf_config.get("id2label")):
        return tuple(f"LABEL_{index}" for index in range(hf_config.get("num_labels", 2)))
    if set(id2label) != {str(index) for index in range(len(id2label))}:
        raise UserError(f"The keys of id2label in the model's config.json must be 0 to {len(id2label) - 1}.")
    labels = [str(id2label[str(index)]) for index in range(len(id2label))]
    label_counts = Counter(labels)
    return tuple(f"{label} ({index})" if label_counts[label] > 1 else label for index, label in enumerate(labels))
