"""Prediction with a fine-tuned model, from files or lists of examples to results."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike, fspath
from typing import Any

from jax.sharding import Mesh

from pretrain.config.base import FlatConfig, Tag, build_config, flatten_config, list_keys, validate_keys
from pretrain.config.run import FinetuneConfig
from pretrain.conversion.source import ModelSource
from pretrain.data.finetuning.columns import ColumnSpec
from pretrain.data.finetuning.examples import Dataset, Example, add_table
from pretrain.data.finetuning.schema import SchemaResolver, add_id_field
from pretrain.data.readers.table import Table
from pretrain.errors import UserError
from pretrain.inference.predictor import Predictor
from pretrain.inference.text_generator import read_format_version
from pretrain.kernels.cpu.runtime import disable_malloc_trim
from pretrain.models.params import Params
from pretrain.models.types import ComputeConfig
from pretrain.planner.strategy import create_inference_plan
from pretrain.sharding.hardware import select_fastest_dtype
from pretrain.tasks.heads.base import Head, HeadContext, Outputs, Prediction
from pretrain.tasks.heads.encoding import encode_examples
from pretrain.tasks.heads.registry import Plugins, build_config_class, load_heads, validate_model_type
from pretrain.utils.files import DataPaths, to_path_strings
from pretrain.utils.progress import ProgressCallback

log = logging.getLogger(__name__)

PredictionInputs = str | PathLike[str] | Sequence[Any]
"""A path, or a list of texts, of images, or of dicts keyed by field name."""

FIXED_KEYS = ("head.crf", "head.pooling", "data.holdout")  # Training fixes these, although their sections may change.
MAX_EXAMPLES_PER_CHUNK = 16_384  # Bounds the memory that the outputs of a large file take.
MAX_OUTPUTS_PER_CHUNK = 2**23  # Examples times labels.


class HeadPipeline:
    """A fine-tuned model with one set of config overrides: its head, its data schema and its compiled step.

    Args:
        source: The model's config, tokenizer and head metadata.
        params: The model's parameters, sharded over `mesh`.
        mesh: The devices to run on.
        overrides: Values for the keys tagged `Tag.INFERENCE`, except FIXED_KEYS.
        plugins: Python files that register heads.

    Raises:
        UserError: If the model has no head, if its head is not registered, or if an override is invalid.
    """

    def __init__(
        self, source: ModelSource, params: Params, mesh: Mesh, overrides: FlatConfig, plugins: Plugins
    ) -> None:
        if not (metadata := source.head_metadata):
            raise UserError("This model has no head to predict with. Train one with 'pretrain finetune'.")
        if (head_name := metadata.head_name) not in (heads := load_heads(plugins)):
            raise UserError(f"This model's head '{head_name}' is not registered. Pass its Python file as --plugin.")
        validate_model_type(head_name, source.config)
        config = _build_inference_config(source, heads[head_name], metadata.head_config, overrides)
        context = HeadContext(
            source.config,
            source.tokenizer,
            source.template,
            config.seq_len,
            config.batch_size,
            source.stop_token_ids,
            format_version=read_format_version(source),
        )
        self.head, self.params = heads[head_name](config.head, context), params
        fields = metadata.schema.resolve_fields(self.head.get_fields(source.config))
        columns = config.columns.model_dump(exclude_none=True)
        labels = getattr(config.head, "labels", None)
        self._resolver = SchemaResolver(fields, self.head.default_format, metadata.schema, columns, config.data, labels)
        self._chunk_size = max(min(MAX_EXAMPLES_PER_CHUNK, MAX_OUTPUTS_PER_CHUNK // len(labels or [None])), 1)
        dtype = select_fastest_dtype() if config.dtype == "auto" else config.dtype
        plan = create_inference_plan(mesh, dtype, config.batch_size * config.seq_len)
        per_token = bool(source.readout and source.readout.is_per_token)
        self.predictor = Predictor(self.head, source.build_abstract_model(ComputeConfig(dtype)), plan, per_token)

    def predict(self, data: PredictionInputs, progress: ProgressCallback) -> Iterator[Prediction]:
        """Yield the prediction for each example, in order, with its `id` if it has one.

        A text that was generated from a truncated input has `"truncated": True`.
        """
        examples = self._read_unlabeled_examples(data)
        for start in range(0, len(examples), self._chunk_size):
            chunk = examples[start : start + self._chunk_size]
            for example, outputs in zip(chunk, self._compute_outputs(chunk, progress), strict=True):
                prediction = ({"id": example["id"]} if "id" in example else {}) | self.head.predict(example, outputs)
                if self.head.generation_config and any(sequence.truncated_token_count for sequence, _ in outputs):
                    prediction["truncated"] = True
                yield prediction

    def read_labeled_examples(self, data: DataPaths) -> list[Example]:
        """Read examples with their targets, in the schema of the training data or in the default one."""
        return _log_summaries(self._resolver.read_labeled(to_path_strings(data))).examples

    def _read_unlabeled_examples(self, data: PredictionInputs) -> list[Example]:
        if isinstance(data, str | PathLike):
            return _log_summaries(self._resolver.read_unlabeled([fspath(data)], self.head.encode)).examples
        default_key = "image" if self.head.context.model.image_size else "text"
        records = [dict(item) if isinstance(item, Mapping) else {default_key: item} for item in data]
        input_fields = {key: field for key, field in self._resolver.fields.items() if not field.is_target}
        dataset = Dataset()
        if records:
            table = Table.from_records("The list", ((f"item {index}", record) for index, record in enumerate(records)))
            add_table(dataset, table, ColumnSpec(add_id_field(input_fields), self._resolver.columns))
        return dataset.examples

    def _compute_outputs(self, examples: list[Example], progress: ProgressCallback) -> list[Outputs]:
        with disable_malloc_trim():
            inputs = encode_examples(self.head, examples, "Prediction", progress, inputs_only=True).sequences
            if (generation_config := self.head.generation_config) is None:
                return self.predictor.run_forward(self.params, inputs, progress, with_loss=False)[0]
            outputs = self.predictor.generate(self.params, [prompt.ids for [prompt] in inputs], progress)
        limit = min(generation_config.max_tokens, self.head.context.model.max_positions)
        if truncated_count := sum(len(token_ids) >= limit for [(_, token_ids)] in outputs):
            log.warning(f"Prediction: {truncated_count:,} text(s) are truncated at {limit} tokens; see head.max_tokens")
        return outputs


def _build_inference_config(
    source: ModelSource, head_class: type[Head], head_config: dict[str, Any], overrides: FlatConfig
) -> FinetuneConfig:
    """Apply `overrides` to the config that the head was trained with."""
    config_class = build_config_class(head_class)
    valid_keys = [key for key in list_keys(config_class, Tag.INFERENCE) if key not in FIXED_KEYS]
    validate_keys(overrides, valid_keys, "a trained model")
    max_positions = source.config.max_positions
    seq_len = min(source.training_seq_len or head_class.defaults.get("seq_len", max_positions), max_positions)
    defaults = head_class.defaults | {"seq_len": seq_len, "dtype": "float32"} | flatten_config({"head": head_config})
    config = build_config(config_class, defaults | overrides)
    config.model_copy(update={"model": source.config}).validate_seq_len()
    if "head.labels" in overrides:
        _validate_label_override(head_config["labels"], config.head.model_dump()["labels"])
    return config


def _validate_label_override(labels: Sequence[str], new_labels: Sequence[str] | None) -> None:
    """Allow only placeholder labels such as `LABEL_0` to be renamed. Reordering would make every prediction wrong."""
    has_placeholders = all(re.fullmatch(f"(LABEL_)?{index}", name) for index, name in enumerate(labels))
    is_renaming = new_labels and len(new_labels) == len(labels) and set(new_labels).isdisjoint(labels)
    if tuple(labels) != new_labels and not (has_placeholders and is_renaming):
        names = ", ".join(name[:40] for name in labels[:12]) + (", ..." if len(labels) > 12 else "")
        raise UserError(f"The model's labels are {names}, in that order. Remove the head.labels override.")


def _log_summaries(dataset: Dataset) -> Dataset:
    for summary in dataset.summaries:
        log.info(summary)
    return dataset
