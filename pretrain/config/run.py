"""The complete config of a pretraining or fine-tuning run."""

import os
from functools import cache
from typing import Annotated, Any, Self, get_args

import pydantic

from pretrain.config.base import BaseConfig, FlatConfig, Tag, build_config, flatten_config
from pretrain.config.checkpoint import CheckpointConfig, TrackingConfig
from pretrain.config.data import DataConfig, TableConfig, TokenizerConfig
from pretrain.config.loading import PRESET_DIRECTORY, Overrides, load_config_chain, merge_configs, parse_overrides
from pretrain.config.mesh import MeshConfig
from pretrain.config.model import LoraConfig, ModelConfig, ModelFamily, ResolvedModelConfig
from pretrain.config.objective import ObjectiveConfig
from pretrain.config.training import OptimizerConfig, TrainingConfig
from pretrain.errors import UserError

FINETUNE_PREFIX = "finetune."  # in a config file, `finetune.HEAD.KEY` is a default for fine-tuning with that head


class BaseRunConfig(TrainingConfig):
    """The keys that pretraining and fine-tuning share."""

    model: Annotated[ModelConfig, Tag.FIXED_ON_RESUME] = ModelConfig()
    optimizer: Annotated[OptimizerConfig, Tag.FIXED_ON_RESUME] = OptimizerConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    mesh: MeshConfig = MeshConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: TrackingConfig = TrackingConfig()

    @property
    def resolved_model(self) -> ResolvedModelConfig:
        """The `model` section, which requires `resolve_sizes` to have set its data-dependent sizes."""
        return ResolvedModelConfig(**dict(self.model))

    def to_flat_dict(self) -> FlatConfig:
        return flatten_config(self.model_dump(mode="json"))

    def apply_overrides(self, overrides: FlatConfig) -> Self:
        return build_config(type(self), self.to_flat_dict() | overrides)

    def resolve_learning_rate(self) -> Self:
        """Fill in the default learning rate, which depends on the final `model.width`."""
        # Both defaults change a layer's outputs by about the same amount at any width.
        rate = 0.1 / self.model.width**0.5 if self.optimizer.name == "muon" else min(0.46 / self.model.width, 3e-3)
        return self.apply_overrides({"optimizer.learning_rate": self.optimizer.learning_rate or float(f"{rate:.2g}")})

    def resolve_sizes(self, vocab_size: int) -> Self:
        """Fill in `model.vocab_size` and `model.max_positions`."""
        return self.model_copy(update={"model": self.model.resolve_sizes(vocab_size, self.seq_len)})

    def validate_seq_len(self) -> None:
        if self.model.has_text and self.seq_len > (self.model.max_positions or self.seq_len):
            raise UserError(f"seq_len={self.seq_len} exceeds model.max_positions={self.model.max_positions}. Lower it.")

    def validate_new_run(self) -> None:
        """Raise UserError for values that would spoil a run. A run that has started keeps its values."""
        learning_rate, weight_decay = self.optimizer.learning_rate or 0, self.optimizer.weight_decay
        if weight_decay > 1 and learning_rate * weight_decay >= 1:
            raise UserError(
                f"optimizer.weight_decay={weight_decay:g} x optimizer.learning_rate={learning_rate:g} is at least 1, "
                "so every step would erase the weights. Lower optimizer.weight_decay."
            )


class PretrainConfig(BaseRunConfig):
    """The config of `pretrain train`."""

    eval_tokens: pydantic.PositiveInt = 2_000_000
    """Approximate maximum size of the validation set, in tokens. Every evaluation uses the same tokens."""
    objective: Annotated[ObjectiveConfig, Tag.FIXED_ON_RESUME] = ObjectiveConfig()
    data: DataConfig = DataConfig()

    def validate_new_run(self) -> None:
        super().validate_new_run()
        if self.objective.mask_rate * (token_count := self.batch_size * self.seq_len) < 1:
            raise UserError(
                f"objective.mask_rate={self.objective.mask_rate:g} masks less than one of the {token_count:,} tokens "
                "of a step. Raise it."
            )


class FinetuneConfig(BaseRunConfig):
    """The config of `pretrain finetune`. `create_finetune_config_class` adds a head's `head.*` and `columns.*` keys."""

    patience: pydantic.PositiveInt | None = None
    """Early stopping: end the run after this many evaluations without a better validation metric."""
    data: Annotated[TableConfig, Tag.INFERENCE] = TableConfig()
    lora: Annotated[LoraConfig, Tag.FIXED_ON_RESUME] = LoraConfig()
    head: BaseConfig = BaseConfig()
    columns: BaseConfig = BaseConfig()

    def validate_new_run(self) -> None:
        super().validate_new_run()
        if self.lora.alpha and not self.lora.rank:
            raise UserError(f"lora.alpha={self.lora.alpha:g} does not enable LoRA. Set lora.rank, or omit lora.alpha.")


@cache
def create_finetune_config_class(head_config: type[BaseConfig], column_keys: tuple[str, ...]) -> type[FinetuneConfig]:
    """Return the FinetuneConfig subclass whose `head` is `head_config`, with a `columns.KEY` for each column key."""
    column_fields: dict[str, Any] = dict.fromkeys(column_keys, (str | None, None))
    options = pydantic.ConfigDict(coerce_numbers_to_str=True)
    columns_config = pydantic.create_model("ColumnsConfig", __base__=BaseConfig, __config__=options, **column_fields)
    head: Any = Annotated[head_config, Tag.FIXED_ON_RESUME, Tag.INFERENCE], head_config()
    columns: Any = Annotated[columns_config, Tag.INFERENCE], columns_config()
    return pydantic.create_model("FinetuneConfig", __base__=FinetuneConfig, head=head, columns=columns)


def load_config(name: str | os.PathLike[str], overrides: Overrides = ()) -> tuple[PretrainConfig, set[str]]:
    """Load a preset or YAML file, and apply `overrides`.

    Returns:
        The config, and the explicit keys: those that the user set, in a file or an override, and not a preset.
    """
    values: FlatConfig = {}
    explicit_keys = set()
    for path, file_values in load_config_chain(name):
        file_values = {key: value for key, value in file_values.items() if not key.startswith(FINETUNE_PREFIX)}
        values = merge_configs(values, file_values)
        if path.parent != PRESET_DIRECTORY:
            explicit_keys |= set(file_values)
    override_values = parse_overrides(overrides)
    return build_config(PretrainConfig, merge_configs(values, override_values)), explicit_keys | set(override_values)


def restore_config[C: BaseRunConfig](config_class: type[C], stored: dict[str, Any]) -> C:
    """Build the config that is stored in a run's metadata."""
    values = flatten_config(stored)
    if values.get("model.family") not in get_args(ModelFamily):  # format version 1 allows any text here
        values["model.family"] = None
    return build_config(config_class, values)
