"""Opening a model from a run directory, a Hugging Face directory or a Hub name."""

import re
from dataclasses import replace
from os import PathLike
from typing import Any

import jax

from pretrain.config.model import LoraConfig
from pretrain.config.run import FinetuneConfig, PretrainConfig, restore_config
from pretrain.conversion.head_metadata import HeadMetadata
from pretrain.conversion.huggingface.importer import HUB_FILE_PATTERNS, open_huggingface_model
from pretrain.conversion.source import AbstractParams, ModelSource
from pretrain.data.tokenization.chat_template import ChatTemplate
from pretrain.data.tokenization.loading import load_tokenizer
from pretrain.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from pretrain.distributed.runtime import configure_jax
from pretrain.errors import UserError
from pretrain.models.lora import get_abstract_adapters, merge_lora
from pretrain.models.params import Params
from pretrain.runs.checkpointing.checkpoint import (
    Checkpoint,
    CorruptCheckpointError,
    find_best_checkpoint,
    find_checkpoints,
)
from pretrain.runs.directory import METADATA_FILE, Run
from pretrain.runs.progress import find_steps_without_manifest, read_progress
from pretrain.utils.files import is_gcs_path, require_utf8_path
from pretrain.utils.hashing import compute_fingerprint
from pretrain.utils.hub import resolve_model_path
from pretrain.utils.metric_names import filter_aggregate_metrics

ModelName = str | PathLike[str]
RunConfig = PretrainConfig | FinetuneConfig


def open_model(
    name: ModelName,
    step: int | None = None,
    process_group: ProcessGroup = SINGLE_PROCESS,
    *,
    use_version_1: bool = False,
) -> ModelSource:
    """Open a model without reading its parameters.

    Args:
        name: A run directory, one of its `checkpoints/step-N` directories, a Hugging Face directory or a Hub name.
        step: The step of a run's checkpoint. Default: the latest, or the best for a fine-tuning run.
        process_group: The processes that will read the parameters together. With the default, no other process
            takes part, even in a multi-process job.
        use_version_1: Load the tokenizer of a Hugging Face directory as version 1 runs did.

    Raises:
        UserError: If `name` is not a model, has no checkpoint of `step`, or has lost its default checkpoint.
        CorruptCheckpointError: If the checkpoint's manifest cannot be read.
    """
    configure_jax()
    directory = require_utf8_path(resolve_model_path(name, HUB_FILE_PATTERNS))
    if (directory / METADATA_FILE).exists():
        return _open_run(Run(directory), step, process_group)
    if (match := re.fullmatch(r"step-([0-9]+)", directory.name)) and directory.absolute().parent.name == "checkpoints":
        run = Run(directory.absolute().parent.parent)
        if (run.path / METADATA_FILE).exists():
            if step not in (None, int(match[1])):
                raise UserError(f"--step {step} contradicts {name}. Remove --step.")
            return _open_run(run, int(match[1]), process_group)
    if not (directory / "config.json").exists():
        raise UserError(f"{name} is not a run or a Hugging Face directory: it has no {METADATA_FILE} or config.json.")
    if is_gcs_path(directory):
        raise UserError(f"A Hugging Face directory cannot be read from a bucket. Copy {name} to a local disk.")
    if step is not None:
        raise UserError(f"{name} is not a run directory, so it has no steps. Remove --step.")
    return open_huggingface_model(directory, use_version_1=use_version_1)


def _open_run(run: Run, step: int | None, process_group: ProcessGroup) -> ModelSource:
    run.validate_path()
    metadata = run.read_metadata()
    checkpoint = _select_checkpoint(run, metadata, step)
    if not (manifest := checkpoint.manifest):
        raise CorruptCheckpointError(checkpoint.path, "its manifest cannot be read")
    # The head's keys are omitted, so that a run with a plugin head opens without the plugin.
    values = {key: value for key, value in metadata["config"].items() if key not in ("head", "columns")}
    config: RunConfig
    config = restore_config(FinetuneConfig, values) if "tuning" in metadata else restore_config(PretrainConfig, values)
    tokenizer = load_tokenizer(run.tokenizer_directory)
    source = ModelSource(
        config.resolved_model,
        isinstance(config, PretrainConfig) and config.objective.next_sentence,
        tokenizer,
        run.tokenizer_directory,
        read_params=lambda abstract_params: checkpoint.load({"weights": abstract_params}, process_group)["weights"],
        compute_fingerprint=lambda: compute_fingerprint(manifest["checksums"]),
        training_seq_len=config.seq_len,
        training_summary=_summarize_training(config, metadata, manifest),
        eos_token_ids=(tokenizer.special_ids.eos,),
        generation_config=metadata.get("generation_config", {}),
        run_directory=run.path,
        step=checkpoint.step,
    )
    if isinstance(config, PretrainConfig):
        return source
    return _attach_head(source, HeadMetadata.from_dict(metadata["tuning"]), config.lora)


def _select_checkpoint(run: Run, metadata: dict[str, Any], step: int | None) -> Checkpoint:
    # Read before the listing, so that a concurrent save cannot make a checkpoint appear to be missing.
    progress = read_progress(run) if step is None else None
    checkpoints = find_checkpoints(run.checkpoint_directory, metadata["id"])
    steps = [checkpoint.step for checkpoint in checkpoints]
    if not checkpoints:
        if progress and progress.step:
            raise UserError(f"{run.path} reached step {progress.step:,}, but has no checkpoint. Restore a backup.")
        raise UserError(f"{run.path} has no checkpoint. Train it further first.")
    if progress is None:
        if step not in steps:
            raise UserError(f"{run.path} has no checkpoint of step {step}, only of {steps}.")
        return checkpoints[steps.index(step)]
    selected, missing_step = checkpoints[-1], progress.step if progress.step > steps[-1] else None
    if "tuning" in metadata:
        # A checkpoint with an unreadable manifest may be the best one, so it is reported, not skipped.
        if unreadable := next((checkpoint for checkpoint in checkpoints if not checkpoint.manifest), None):
            return unreadable
        selected = find_best_checkpoint(checkpoints) or selected
        if progress.best_step:
            missing_step = progress.best_step if progress.is_best_missing(checkpoints) else None
        else:
            missing_step = missing_step or max(find_steps_without_manifest(run), default=None)
    if missing_step:
        raise UserError(
            f"{run.path} reached step {missing_step:,}, but that checkpoint is missing or incomplete. Restore it, or "
            f"name one of the steps {steps}: pass --step {selected.step}, or {selected.path} as the model."
        )
    return selected


def _attach_head(source: ModelSource, head_metadata: HeadMetadata, lora: LoraConfig) -> ModelSource:
    """Return a fine-tuned source that folds LoRA adapters and the output scale and shift into what it reads."""
    readout = head_metadata.readout

    def read_params(abstract_params: AbstractParams) -> Params:
        specs = merged_source.abstract_model.param_specs
        adapters = get_abstract_adapters(lora, abstract_params, specs)
        params = merge_lora(lora, source.read_params(abstract_params | adapters), specs)
        params = readout.fold_output_scaling(params) if readout else params
        return {name: jax.device_put(params[name], array.sharding) for name, array in abstract_params.items()}

    eos_token_ids: tuple[int, ...] = ()
    if readout:
        head_metadata = replace(head_metadata, readout=readout.model_copy(update={"scale": 1.0, "shift": 0.0}))
    elif source.config.model_type == "decoder":
        tokenizer = source.tokenizer
        eos_token_ids = tuple(dict.fromkeys([*ChatTemplate(tokenizer).stop_token_ids, tokenizer.special_ids.eos]))
    merged_source = replace(source, read_params=read_params, head_metadata=head_metadata, eos_token_ids=eos_token_ids)
    return merged_source


def _summarize_training(config: RunConfig, metadata: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the rows of the model card. It may be published, so they contain no paths and no data source names."""
    optimizer, metrics = config.optimizer, filter_aggregate_metrics(manifest["scores"])
    steps = f"{manifest['step']:,}, each of {config.batch_size}"
    if isinstance(config, PretrainConfig):
        suffix = ", with next-sentence prediction" if config.objective.next_sentence else ""
        summary = {"Objective": config.objective.name + suffix, "Steps": f"{steps} rows x {config.seq_len} tokens"}
    else:
        suffix = f", with LoRA of rank {config.lora.rank}" if config.lora.rank else ""
        summary = {"Head": metadata["tuning"]["head"] + suffix, "Steps": f"{steps} examples"}
    return {
        **summary,
        "Started from": "a trained model" if metadata["origin"] else "random initialization",
        "Tokens trained on": f"{manifest['totals']['tokens']:,}",
        "Optimizer": f"{optimizer.name}, peak learning rate {optimizer.learning_rate:g}, {optimizer.schedule}",
        "Seed": config.seed,
        **{f"Validation {name}": f"{value:.4f}" for name, value in metrics.items()},
    }
