"""The base classes of fine-tuning heads."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from pretrain.config.base import BaseConfig, FlatConfig
from pretrain.config.generation import GenerationConfig
from pretrain.config.model import ModelConfig, ModelType, ResolvedModelConfig
from pretrain.data.finetuning.examples import Dataset, Example
from pretrain.data.finetuning.fields import Field
from pretrain.data.finetuning.labels import LabelEncoder
from pretrain.data.finetuning.packing import EncodedSequence
from pretrain.data.readers.images import ImagePatches, PatchGrid, parse_image
from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.template import SpecialTokenTemplate
from pretrain.errors import UserError
from pretrain.kernels.dropout import DropoutKeys
from pretrain.models.task_model import Readout
from pretrain.runs.directory import FORMAT_VERSION
from pretrain.sharding.global_batch import DeviceBatch
from pretrain.tasks.base import Metrics, Task, get_model_inputs
from pretrain.tasks.formatting import escape_text, format_by_position
from pretrain.utils.batch import IGNORE_INDEX
from pretrain.utils.integers import ceil_div

Prediction = dict[str, Any]
Scores = dict[str, float]
Outputs = list[tuple[EncodedSequence, np.ndarray]]
"""The sequences of one example, each with the model's output for it."""

IMAGE_FIELD = Field(parse_image, ("img", "path", "image_path", "file", "file_name", "filename"))


@dataclass(frozen=True)
class HeadContext:
    """The model config, tokenizer and batch shape that a head is used with."""

    model: ResolvedModelConfig
    tokenizer: Tokenizer
    template: SpecialTokenTemplate
    seq_len: int
    batch_size: int
    stop_token_ids: tuple[int, ...] = ()
    """Token ids that end generation. Default: the tokenizer's EOS."""
    format_version: int = FORMAT_VERSION
    """The format version of the run. A started run keeps the encoding and the examples of its version."""
    start_time: datetime | None = None
    """When the run in training started, which is the date that a chat template prints. Default: the current time."""


def get_max_text_length(token_count: int) -> int:
    """Return the number of characters worth tokenizing to get `token_count` tokens.

    A tokenizer needs about 100 bytes of memory per character. The limit is far above the length of any token.
    """
    return 100_000 + 100 * token_count


def has_scored_target(sequences: Sequence[EncodedSequence]) -> bool:
    """Return whether the loss applies to any part of an example's sequences."""
    return any(np.any((sequence.per_token | sequence.per_sequence).get("scored", True)) for sequence in sequences)


class Head(Task):
    """A fine-tuning task, which also defines how examples are encoded and how outputs become predictions.

    A subclass sets `fields` and `goal`, and implements `encode`, `readout`, `compute_loss_sum`, `predict` and
    `score`. The first line of its docstring is its entry in `pretrain list heads`.
    """

    fields: ClassVar[dict[str, Field]]
    """The fields of an example. Each one gets a `columns.*` key."""
    Config: ClassVar[type[BaseConfig]] = BaseConfig
    """The schema of the `head.*` keys."""
    defaults: ClassVar[FlatConfig] = {}
    """Defaults for other config keys, such as `seq_len`."""
    model_types: ClassVar[tuple[ModelType, ...]] = ("encoder", "decoder")
    """The types of model that the head supports."""
    supports_images: ClassVar[bool] = False
    """Whether an `image` field replaces the input fields on an image model."""
    default_format: ClassVar[str] = "tsv"
    """The format of a data file whose name implies none."""
    scores_generated_text: ClassVar[bool] = False
    """Whether `score` gets token ids generated from each example's `source`, instead of a forward pass's outputs."""

    def __init__(self, config: Any, context: HeadContext) -> None:
        self.config, self.context, self.tokenizer = config, context, context.tokenizer
        self.warning_counts: Counter[str] = Counter()
        """What `encode` corrected or skipped. Each key is a phrase that is logged after its count."""

    @cached_property
    def labels(self) -> LabelEncoder:
        """The mapping between label names and ids, for a head whose `Config` is a LabelConfig."""
        return LabelEncoder(self.config, self.warning_counts)

    @classmethod
    def get_versioned_class(cls, format_version: int) -> "type[Head]":
        """Return the class that reads and encodes the examples of a run of `format_version`."""
        return cls

    def prepare_training(self) -> None:
        """Adjust the head or its tokenizer for a fine-tuning run. It is not called for inference."""

    @classmethod
    def get_fields(cls, model_config: ModelConfig) -> dict[str, Field]:
        """Return `fields`, with the inputs replaced by `image` for an image model."""
        target_fields = {key: field for key, field in cls.fields.items() if field.is_target}
        return {"image": IMAGE_FIELD, **target_fields} if model_config.image_size else cls.fields

    @classmethod
    def resolve_config(cls, config: Any, dataset: Dataset) -> Any:
        """Return `config` with the values that depend on the training data, such as the labels, filled in."""
        return config

    @classmethod
    def get_split_key(cls, example: Example) -> Any:
        """Return a key such that examples with equal keys are never divided between training and validation."""
        return example.get("image") or [example.get(key) for key, field in cls.fields.items() if not field.is_target]

    @classmethod
    def get_overlap_key(cls, example: Example) -> Any:
        """Return a key such that training on an example reveals the targets of every example with an equal key."""
        return cls.get_split_key(example)

    def get_labels(self, example: Example) -> Iterable[str]:
        """Return the example's label names, which are counted in the dataset summary."""
        return ()

    @abstractmethod
    def encode(self, example: Example) -> list[EncodedSequence]:
        """Tokenize an example, whose target fields may be absent, into one or more sequences.

        If the targets are present, each sequence has `scored` in `per_token` or `per_sequence`, which is true
        wherever the loss applies.
        """

    def encode_input(self, example: Example) -> list[EncodedSequence]:
        """Tokenize an example for prediction. A generative head returns its prompt."""
        return self.encode(example)

    def tokenize_prefix(self, text: str) -> tuple[list[int], int]:
        """Tokenize a text of which at most `seq_len` tokens are used.

        Returns:
            The token ids of a prefix that is long enough, and an estimate of the number of tokens after it.
        """
        max_length = get_max_text_length(self.context.seq_len)
        ids = self.tokenizer.encode(text[:max_length])
        return ids, ceil_div(max(len(text) - max_length, 0) * max(len(ids), 1), max_length)

    def encode_texts(self, *texts: str) -> EncodedSequence:
        """Return the sequence of a text or a pair of texts, with special tokens, truncated to `seq_len`."""
        id_lists, remaining_counts = zip(*map(self.tokenize_prefix, texts), strict=True)
        sequence = self.context.template.build_sequence(self.context.seq_len, *id_lists)
        sequence.truncated_token_count += sum(remaining_counts)
        return sequence

    def encode_image(self, example: Example) -> list[int]:
        """Return the patches of the example's image, for use as a sequence's `ids` or `source`."""
        grid = PatchGrid(self.context.model.image_size or 0, self.context.model.patch_size)
        try:
            return cast(list[int], ImagePatches(example["image"], grid))
        except ValueError as error:
            raise example.error(f"{error}. Replace it, or remove it.") from error

    def get_skip_reason(self, example: Example, sequences: Sequence[EncodedSequence]) -> str | None:
        """Return why training must skip the example, as a phrase that follows "3 examples", or None to use it."""
        return None if has_scored_target(sequences) else f"have no target within seq_len={self.context.seq_len}"

    def validate_training_data(self, examples: Sequence[Example], sequences: Sequence[EncodedSequence]) -> None:
        """Raise UserError if nothing can be learned from the training examples, whose sequences are `sequences`."""
        if not self.readout() or "targets" not in sequences[0].per_token | sequences[0].per_sequence:
            return
        targets = (target for sequence in sequences for target in _get_scored_targets(sequence))
        first_target = next(targets, 0)
        if all(np.array_equal(target, first_target) for target in targets):
            raise UserError(
                f"All {len(examples):,} training example(s) have the same label. Check the label column, or add "
                "examples with other labels."
            )

    def is_goal_informative(self, examples: Sequence[Example]) -> bool:
        """Return False if `goal` has the same value on these validation examples for every model."""
        return True

    def resolve_lengths(self, sequences: Sequence[EncodedSequence]) -> Any:
        """Return the config with the values that depend on the encoded training sequences filled in."""
        return self.config

    def augment_sequence(self, sequence: EncodedSequence, key: int) -> EncodedSequence:
        """Return the sequence to use in one training step. It must be a pure function of `sequence` and `key`."""
        return sequence

    def format_targets(self, example: Example, sequence: EncodedSequence) -> str:
        """Format the targets of one of the example's sequences for `pretrain preview`."""
        if "targets" not in sequence.per_token:
            return escape_text(", ".join(self.get_labels(example)) or str(example.get("label", "")))
        positions = np.flatnonzero(sequence.per_token["scored"])
        names = readout.labels if (readout := self.readout()) else self.tokenizer.pieces
        return format_by_position(positions, np.asarray(sequence.per_token["targets"])[positions], names)

    @abstractmethod
    def readout(self) -> Readout | None:
        """Describe the output layers on top of the backbone, or return None to keep the language model's."""

    def forward(self, model: Any, batch: DeviceBatch, dropout_keys: DropoutKeys | None) -> jax.Array:
        """Return the outputs for a micro-batch: [rows, length, ...] per token, or [rows, slots, ...] per sequence."""
        return model(get_model_inputs(batch), batch["example"].shape[-1], dropout_keys)[0]

    @abstractmethod
    def compute_loss_sum(self, model: Any, outputs: jax.Array, batch: DeviceBatch) -> jax.Array:
        """Return the loss of the outputs of `forward`, summed where `batch["scored"]` is true."""

    def postprocess_outputs(self, model: Any, outputs: jax.Array, batch: DeviceBatch) -> jax.Array | None:
        """Transform the outputs of `forward`, on the device, into those that `predict` and `score` get."""
        return outputs

    def compute_metric_counts(self, batch: DeviceBatch) -> Metrics:
        return {"loss": batch["scored"].sum()}

    def compute_metric_sums(self, model: Any, batch: DeviceBatch, dropout_keys: DropoutKeys | None) -> Metrics:
        return {"loss": jnp.float32(self.compute_loss_sum(model, self.forward(model, batch, dropout_keys), batch))}

    @property
    def generation_config(self) -> GenerationConfig | None:
        """How `predict`'s outputs are generated, or None if they come from a forward pass.

        It must not sample, so that a result is independent of the other prompts in the batch.
        """
        return None

    @abstractmethod
    def predict(self, example: Example, outputs: Outputs) -> Prediction:
        """Return the JSON object that `pretrain predict` prints for one example."""

    @abstractmethod
    def score(self, examples: Sequence[Example], outputs: Sequence[Outputs]) -> Scores:
        """Return the evaluation metrics of a labeled dataset, given the outputs for each example."""


def _get_scored_targets(sequence: EncodedSequence) -> Iterable[Any]:
    if "targets" in sequence.per_sequence:
        return [sequence.per_sequence["targets"]]
    targets = np.asarray(sequence.per_token["targets"])
    return targets[np.asarray(sequence.per_token.get("scored", np.ones(len(targets))), bool)]


class GenerativeHead(Head):
    """A head that generates text with the language model's output layer.

    Its sequences have per-token `targets`, and its `predict` gets generated token ids.
    """

    @abstractmethod
    def encode_input(self, example: Example) -> list[EncodedSequence]:
        """Return one sequence: the prompt of a decoder, or the source of an encoder-decoder."""

    @property
    @abstractmethod
    def generation_config(self) -> GenerationConfig: ...

    def readout(self) -> None:
        return None

    def forward(self, model: Any, batch: DeviceBatch, dropout_keys: DropoutKeys | None) -> jax.Array:
        return model.backbone(get_model_inputs(batch), dropout_keys).hidden

    def compute_loss_sum(self, model: Any, outputs: jax.Array, batch: DeviceBatch, smoothing: float = 0.0) -> jax.Array:
        return model.compute_loss(outputs, jnp.where(batch["scored"], batch["targets"], IGNORE_INDEX), smoothing)[0]

    def postprocess_outputs(self, model: Any, outputs: jax.Array, batch: DeviceBatch) -> None:
        return None
