"""`--from`: the architecture, tokenizer and initial parameters that a run inherits from a trained model."""

import logging
from dataclasses import replace

from pretrain.config.base import FlatConfig, Tag, build_config, flatten_config, list_keys
from pretrain.config.model import MODEL_TYPES, ModelConfig, ResolvedModelConfig
from pretrain.config.run import BaseRunConfig, PretrainConfig, restore_config
from pretrain.conversion.source import AbstractParams, ModelSource
from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.loading import load_tokenizer
from pretrain.errors import UserError
from pretrain.models.params import Params
from pretrain.models.task_model import Readout
from pretrain.runs.directory import Run
from pretrain.training.train_step import TrainStep

log = logging.getLogger(__name__)

DEFAULT_DECODER_LAYERS = 2  # of a captioner
ENCODER_PREFIX = "backbone.encoder."
MAX_LOGGED_PARAMS = 8


def inherit_model_config(config: BaseRunConfig, explicit_keys: set[str], source_config: ModelConfig) -> FlatConfig:
    """Return the `model.*` values that `source_config` determines.

    Raises:
        UserError: If one of them contradicts an explicit key. The values of a preset are replaced silently.
    """
    # No parameter depends on these keys, and context extension changes the last two.
    overridable = ["family"] if source_config.positions == "learned" else ["family", "max_positions", "rope_theta"]
    overridden = [name for name in overridable if f"model.{name}" in explicit_keys]
    inherited = source_config.model_dump(exclude={*overridden, *list_keys(ModelConfig, Tag.TRAINING_ONLY)})
    for name, value in inherited.items():
        equivalent_values = value, source_config.describe_architecture().get(name)  # None and its resolved default
        if f"model.{name}" in explicit_keys and getattr(config.model, name) not in equivalent_values:
            raise UserError(f"model.{name} is {value} in the model given to --from, and cannot change. Omit it.")
    return flatten_config(inherited, "model.")


def validate_source_tokenizer(tokenizer_path: str | None, source: ModelSource) -> None:
    """Raise UserError if `tokenizer_path` is set to another tokenizer than that of `source`."""
    validate_tokenizer_path(
        tokenizer_path, source.tokenizer, Run(source.run_directory) if source.run_directory else None
    )


def validate_tokenizer_path(tokenizer_path: str | None, expected: Tokenizer, run: Run | None) -> None:
    """Raise UserError if `tokenizer_path` is set to another tokenizer than `expected`, which `run` may store."""
    # A run's config.yaml has the path from which it copied its tokenizer, which need not exist any more.
    if not tokenizer_path or (run and tokenizer_path == run.read_metadata()["config"]["tokenizer"]["path"]):
        return
    tokenizers = (load_tokenizer(tokenizer_path, use_version_1=use_version_1) for use_version_1 in (False, True))
    if not any(map(expected.is_derived_from, tokenizers)):
        raise UserError(
            f"tokenizer.path={tokenizer_path} is not the tokenizer of the model given to --from, whose embeddings "
            "are valid only for its own. Omit tokenizer.path."
        )


def apply_source_config(config: PretrainConfig, explicit_keys: set[str], source_model: ModelSource) -> PretrainConfig:
    """Return the config for continued pretraining of `source_model`."""
    if source_model.config.image_size:
        raise UserError("The model given to --from reads images, and cannot be pretrained on text. Use 'finetune'.")
    config = _apply_model_config(config, explicit_keys, source_model.config, source_model.has_next_sentence_head)
    return config.apply_overrides({"tokenizer.path": str(source_model.tokenizer_directory.absolute())})


def apply_stored_config(config: PretrainConfig, explicit_keys: set[str], run: Run) -> PretrainConfig:
    """Return the config for resuming a continued pretraining run without its `--from` model."""
    stored = restore_config(PretrainConfig, run.read_metadata()["config"])
    config = _apply_model_config(config, explicit_keys, stored.model, stored.objective.next_sentence)
    return config.apply_overrides({"tokenizer.path": stored.tokenizer.path})


def _apply_model_config(
    config: PretrainConfig, explicit_keys: set[str], model: ModelConfig, has_next_sentence_head: bool
) -> PretrainConfig:
    overrides = inherit_model_config(config, explicit_keys, model)
    if config.model.model_type != model.model_type:
        expected = MODEL_TYPES[model.model_type]
        raise UserError(f"The model given to --from is {expected.description}. Use a config like {expected.preset}.")
    if not has_next_sentence_head and "objective.next_sentence" not in explicit_keys:
        overrides["objective.next_sentence"] = False
    if "seq_len" not in explicit_keys:
        overrides["seq_len"] = min(config.seq_len, overrides.get("model.max_positions") or config.seq_len)
    return config.apply_overrides(overrides)


def build_captioner_config(vit_config: ModelConfig, overrides: FlatConfig) -> ModelConfig:
    """Return the config of an encoder-decoder that has the ViT as its encoder. The captions determine its sizes."""
    if overrides.get("lora.rank"):
        raise UserError("lora.rank would freeze the new, randomly initialized decoder. Omit it.")
    values = vit_config.model_dump(exclude={"family", "vocab_size", "max_positions"})
    layers = overrides.get("model.layers") or DEFAULT_DECODER_LAYERS
    return build_config(ModelConfig, values | {"layers": layers, "causal": True, "encoder_layers": vit_config.layers})


def convert_to_captioner(vit: ModelSource, config: ResolvedModelConfig, tokenizer: Tokenizer) -> ModelSource:
    """Return a source that provides the parameters of `vit` under the paths of a captioner's encoder."""

    def read_params(abstract_params: AbstractParams) -> Params:
        vit_names = {name: name.replace(ENCODER_PREFIX, "backbone.") for name in abstract_params}
        params = vit.read_params({vit_names[name]: abstract for name, abstract in abstract_params.items()})
        return {name: params[vit_name] for name, vit_name in vit_names.items()}

    source = replace(vit, config=config, tokenizer=tokenizer, head_metadata=None, training_seq_len=None)
    return replace(source, read_params=read_params, param_prefixes=(ENCODER_PREFIX, "backbone.patches."))


def load_initial_params(
    train_step: TrainStep, seed: int, source: ModelSource | None, readout: Readout | None = None
) -> Params:
    """Read the parameters that `source` has, and initialize the others: adapters and new output layers."""
    model, mesh = train_step.abstract_model, train_step.mesh
    if not source:
        return model.init_params(seed, mesh)
    reusable = {name for name in source.abstract_model.param_specs if name.startswith(source.param_prefixes)}
    if not _has_same_outputs(readout, source.readout):
        reusable -= {name for name, spec in model.param_specs.items() if spec.depends_on_labels}
    new_names = [name for name in model.param_specs if name not in reusable]
    if names := [name for name in new_names if not model.param_specs[name].is_adapter]:
        suffix = ", ..." if len(names) > MAX_LOGGED_PARAMS else ""
        log.info(f"Randomly initialized: {', '.join(names[:MAX_LOGGED_PARAMS])}{suffix}")
    abstract_params = model.get_abstract_params(mesh)
    params = source.read_params({name: value for name, value in abstract_params.items() if name in reusable})
    if readout and "classifier.bias" in params:
        params["classifier.bias"] -= readout.shift_array  # the source has its output shift folded into the bias
    return params | (model.init_param_subset(new_names, seed, mesh) if new_names else {})


def _has_same_outputs(readout: Readout | None, source_readout: Readout | None) -> bool:
    """Whether an output layer that was trained for `source_readout` is valid for `readout`."""
    if not readout or not source_readout or readout.scale != 1:
        return False
    return all(getattr(readout, name) == getattr(source_readout, name) for name in ("kind", "labels", "pooling"))
