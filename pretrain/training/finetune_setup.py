"""Prepares a fine-tuning run: reads and encodes the examples, and resolves the head and the config's defaults."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from pretrain.config.base import FlatConfig, build_config, flatten_config
from pretrain.config.loading import has_duration, is_preset, load_config_chain, merge_configs
from pretrain.config.model import ModelConfig
from pretrain.config.parsing import normalize_key
from pretrain.config.run import FINETUNE_PREFIX, FinetuneConfig, load_config
from pretrain.conversion.head_metadata import HeadMetadata, get_default_template
from pretrain.conversion.huggingface.config import validate_family
from pretrain.conversion.huggingface.heads import get_pooler_type
from pretrain.conversion.source import ModelSource
from pretrain.data.finetuning.columns import ColumnSpec
from pretrain.data.finetuning.examples import Dataset, Example, read_dataset, split_train_validation
from pretrain.data.finetuning.packing import flatten_examples
from pretrain.data.finetuning.sampler import PackedBatchSampler
from pretrain.data.finetuning.schema import TableSchema
from pretrain.data.readers.images import LazyImage
from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.loading import load_tokenizer, train_tokenizer
from pretrain.data.tokenization.word_level import create_empty_tokenizer
from pretrain.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from pretrain.errors import UserError
from pretrain.inference.loading import ModelName, open_model
from pretrain.runs.directory import FORMAT_VERSION
from pretrain.runs.metrics_writer import validate_tracking_config
from pretrain.sharding.hardware import get_length_multiple
from pretrain.tasks.heads.base import Head, HeadContext
from pretrain.tasks.heads.encoding import EncodedDataset, encode_examples, log_dataset_summary
from pretrain.tasks.heads.registry import Plugins, build_config_class, load_heads, validate_model_type
from pretrain.training.example_selection import select_examples
from pretrain.training.initialization import (
    build_captioner_config,
    convert_to_captioner,
    inherit_model_config,
    validate_source_tokenizer,
)
from pretrain.utils.files import DataPaths, to_path_strings
from pretrain.utils.hashing import compute_fingerprint
from pretrain.utils.integers import ceil_div, round_up_to_multiple
from pretrain.utils.progress import ProgressCallback

log = logging.getLogger(__name__)

FINETUNE_DEFAULTS = {
    "optimizer.schedule": "linear",
    "optimizer.warmup": 0.1,
    "optimizer.weight_decay": 0.01,
    "optimizer.beta2": 0.999,
}
DEFAULT_EPOCHS, MAX_EPOCHS = 3, 20
MIN_STEPS = 300  # a new output layer needs about this many steps, however small the dataset
MIN_EVAL_INTERVAL = 20  # more frequent evaluations and saves would take longer than the training
MAX_EVAL_INTERVAL = 1000


@dataclass(frozen=True)
class FinetuneSetup:
    config: FinetuneConfig
    source_model: ModelSource | None
    head: Head
    head_metadata: HeadMetadata
    train_dataset: EncodedDataset
    validation_dataset: EncodedDataset

    def create_sampler(self) -> PackedBatchSampler:
        sequences, config, augment = self.train_dataset.sequences, self.config, self.head.augment_sequence
        return PackedBatchSampler(sequences, config.batch_size, config.seed, get_length_multiple(), augment)


def build_finetune_setup(
    head_name: str,
    start_from: ModelName,
    train_data: DataPaths,
    eval_data: DataPaths | None,
    overrides: FlatConfig,
    plugins: Plugins,
    progress: ProgressCallback,
    process_group: ProcessGroup = SINGLE_PROCESS,
    format_version: int = FORMAT_VERSION,
    start_time: datetime | None = None,
) -> FinetuneSetup:
    """Do all that precedes training, without writing a file.

    The arguments are those of `pretrain.finetune`, and the run's `format_version` and `start_time`. A version 1 run
    keeps its tokenizer and all its examples, so that it resumes on the same batches.
    """
    head_class = load_heads(plugins)[head_name].get_versioned_class(format_version)
    use_version_1 = format_version == 1
    source = None if is_preset(start_from) else open_model(start_from, None, process_group, use_version_1=use_version_1)
    is_captioning_head = head_class.supports_images and "encoder" not in head_class.model_types
    adds_decoder = source and not source.config.has_text and is_captioning_head  # a ViT has none
    if not source:
        overrides = merge_configs(load_head_overrides(head_name, start_from), overrides)
        config = build_finetune_config(head_class, start_from, overrides)
    elif adds_decoder:
        config = build_finetune_config(head_class, build_captioner_config(source.config, overrides), overrides)
    else:
        config = build_finetune_config(head_class, source.config, overrides, source.training_seq_len)
    validate_model_type(head_name, config.model)
    if format_version > 1:
        validate_family(config.model)
    validate_tracking_config(config.tracking)

    dataset, schema, train_examples, validation_examples = _read_examples(
        head_class, config, train_data, eval_data, format_version
    )
    if source and not adds_decoder:
        if format_version > 1:
            validate_source_tokenizer(config.tokenizer.path, source)
        tokenizer = source.tokenizer
    else:
        tokenizer = _create_tokenizer(config, train_examples, format_version)
        config = config.resolve_sizes(tokenizer.vocab_size)
        source = source and convert_to_captioner(source, config.resolved_model, tokenizer)

    head_config = head_class.resolve_config(config.head, dataset)
    if source and source.head_metadata and source.head_metadata.head_name == head_name:
        head_config = _inherit_head_config(head_config, source.head_metadata.head_config, overrides)
    model = config.resolved_model
    template = source.template if source else get_default_template(model, tokenizer, False)
    context = HeadContext(model, tokenizer, template, config.seq_len, config.batch_size, (), format_version, start_time)
    head = head_class(head_config, context)
    head.prepare_training()
    if readout := head.readout():
        readout = readout.model_copy(update={"neck": get_pooler_type(config.model, readout.kind)})

    train_dataset = encode_examples(head, train_examples, "Training", progress)
    validation_dataset = encode_examples(head, validation_examples, "Validation", progress)
    if format_version > 1:
        train_dataset, validation_dataset = select_examples(head, train_dataset, validation_dataset, not eval_data)
        validation_dataset = _replace_constant_goal(head, validation_dataset)
    config = _apply_schedule_defaults(config, overrides, len(train_dataset.examples), is_pretrained=bool(source))
    log_dataset_summary(head, train_dataset, "Training")
    if validation_dataset.examples:
        log_dataset_summary(head, validation_dataset, "Validation")
    head.config = head.resolve_lengths(flatten_examples(train_dataset.sequences)[0])
    head_metadata = HeadMetadata(head_name, head.config.model_dump(mode="json"), readout, template, schema)
    config = config.model_copy(update={"head": head.config})
    return FinetuneSetup(config, source, head, head_metadata, train_dataset, validation_dataset)


def load_head_overrides(head_name: str, preset: ModelName) -> FlatConfig:
    """Return the `finetune.HEAD.KEY` values of a preset or config file for one head, by KEY."""
    overrides: FlatConfig = {}
    for path, values in load_config_chain(preset):
        by_head: dict[str, FlatConfig] = {normalize_key(name): {} for name in load_heads()}
        for key in (key for key in values if key.startswith(FINETUNE_PREFIX)):
            name, _, head_key = key.removeprefix(FINETUNE_PREFIX).partition(".")
            if not head_key or name not in by_head:
                raise UserError(f"{path}: {key} is not finetune.HEAD.KEY for any head. Correct it.")
            by_head[name][head_key] = values[key]
        overrides = merge_configs(overrides, by_head[normalize_key(head_name)])
    return overrides


def build_finetune_config(
    head_class: type[Head], model: ModelConfig | ModelName, overrides: FlatConfig, training_seq_len: int | None = None
) -> FinetuneConfig:
    """Return the part of the config that does not depend on the examples.

    Args:
        head_class: Provides the `head.*` and `columns.*` keys, and its own defaults.
        model: The config of a trained model; or a preset, of which only the model and the tokenizer are used.
        overrides: The explicit values.
        training_seq_len: The `seq_len` that the model was trained with, which limits the default.
    """
    if isinstance(model, ModelConfig):
        values = flatten_config(model.model_dump(), "model.")
    else:
        values = flatten_config(load_config(model)[0].model_dump(mode="json", include={"model", "tokenizer"}))
    config = build_config(build_config_class(head_class), FINETUNE_DEFAULTS | head_class.defaults | values | overrides)
    if isinstance(model, ModelConfig):
        config = config.apply_overrides(inherit_model_config(config, set(overrides), model))
    if "seq_len" not in overrides:
        limits = config.seq_len, config.model.max_positions, training_seq_len
        config = config.apply_overrides({"seq_len": min(filter(None, limits))})
    config.validate_seq_len()
    return config


def _apply_schedule_defaults(
    config: FinetuneConfig, overrides: FlatConfig, example_count: int, is_pretrained: bool
) -> FinetuneConfig:
    """Set the learning rate, the number of epochs and the evaluation interval, unless they are overridden."""
    learning_rate = 3e-5 * (768 / config.model.width) ** 1.5  # the standard value for BERT-base; higher if narrower
    learning_rate *= 5 if config.model.encoder_layers else 1  # T5's weights are large, and a captioner's decoder is new
    multiplier, max_learning_rate = (10, 1e-3) if config.lora.rank else (1, 5e-4)
    learning_rate = min(max(learning_rate, 1e-5) * multiplier, max_learning_rate) if is_pretrained else 5e-4
    steps_per_epoch = ceil_div(example_count, config.batch_size)
    defaults: FlatConfig = {
        "optimizer.learning_rate": float(f"{learning_rate:.1e}"),
        "eval_every": min(round_up_to_multiple(MIN_EVAL_INTERVAL, steps_per_epoch), MAX_EVAL_INTERVAL),
    }
    if not has_duration(overrides):
        defaults["epochs"] = min(max(DEFAULT_EPOCHS, ceil_div(MIN_STEPS, steps_per_epoch)), MAX_EPOCHS)
    return config.apply_overrides({key: value for key, value in defaults.items() if overrides.get(key) is None})


def _replace_constant_goal(head: Head, validation: EncodedDataset) -> EncodedDataset:
    """Prevent a goal that cannot vary from selecting the first checkpoint. Return the validation set to use."""
    if not validation.examples or head.is_goal_informative(validation.examples):
        return validation
    problem = f"Validation: {head.goal} is the same for every model on these {len(validation.examples):,} example(s)"
    if head.requires_global_batch:  # It has no validation loss.
        log.warning(f"{problem}, so the run is not evaluated, and its last checkpoint is used")
        return EncodedDataset([], [])
    log.warning(f"{problem}, so the loss selects the best checkpoint")
    head.goal, head.greater_is_better = "loss", False
    return validation


def _inherit_head_config(config: Any, source_values: dict[str, Any], overrides: FlatConfig) -> Any:
    """Keep the pooling, prefix and label order of a model that has the same head, unless they are overridden."""
    values = {key: source_values[key] for key in ("pooling", "prefix") if source_values.get(key)}
    if source_values.get("labels") and set(source_values["labels"]) == set(config.labels):
        values["labels"] = tuple(source_values["labels"])
    return config.model_copy(update={key: values[key] for key in values if overrides.get(f"head.{key}") is None})


def _read_examples(
    head_class: type[Head],
    config: FinetuneConfig,
    train_data: DataPaths,
    eval_data: DataPaths | None,
    format_version: int,
) -> tuple[Dataset, TableSchema, list[Example], list[Example]]:
    """Return the contents and the schema of the training files, then the training and validation examples."""
    fields, columns = head_class.get_fields(config.model), config.columns.model_dump(exclude_none=True)
    train_paths, eval_dataset = to_path_strings(train_data), Dataset()
    labels = getattr(config.head, "labels", None)
    column_spec = ColumnSpec(fields, columns, labels=labels, format_version=format_version)
    dataset = read_dataset(train_paths, column_spec, config.data, head_class.default_format)
    schema = TableSchema.from_dataset(train_paths[0], dataset, config.data)
    if eval_data:
        column_spec = replace(column_spec, fields=schema.resolve_fields(fields))
        eval_dataset = read_dataset(to_path_strings(eval_data), column_spec, config.data, head_class.default_format)
    for summary in dataset.summaries + eval_dataset.summaries:
        log.info(summary)
    if not eval_data:
        return dataset, schema, *split_train_validation(dataset.examples, config.data.holdout, head_class.get_split_key)
    if format_version == 1:
        train_keys = {compute_fingerprint(head_class.get_split_key(example)) for example in dataset.examples}
        eval_keys = [compute_fingerprint(head_class.get_split_key(example)) for example in eval_dataset.examples]
        if count := sum(key in train_keys for key in eval_keys):
            log.warning(f"{count:,} of the {len(eval_keys):,} examples in --eval have their text in --train too")
    return dataset, schema, dataset.examples, eval_dataset.examples


def _create_tokenizer(config: FinetuneConfig, examples: list[Example], format_version: int) -> Tokenizer:
    """Load `tokenizer.path`, or train a tokenizer on an evenly spaced sample of the examples."""
    if not config.model.has_text:
        return create_empty_tokenizer()
    if config.tokenizer.path:
        return load_tokenizer(config.tokenizer.path, use_version_1=format_version == 1)
    texts = [text for example in examples for text in _iterate_texts(example)]
    stride = math.ceil(sum(map(len, texts)) / (config.tokenizer.sample_mb * 1e6)) or 1
    return train_tokenizer(texts[::stride], config.tokenizer)


def _iterate_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and not isinstance(value, LazyImage):
        yield value
    elif isinstance(value, list) and all(isinstance(word, str) for word in value):
        yield " ".join(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_texts(item)
