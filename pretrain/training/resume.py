"""Checks that resuming a run would not alter the steps that it has completed."""

from typing import Any

from pretrain.config.base import Tag, list_keys
from pretrain.config.run import BaseRunConfig, PretrainConfig, restore_config
from pretrain.conversion.source import ModelSource
from pretrain.data.tokenization.base import Tokenizer
from pretrain.distributed.process_group import ProcessGroup
from pretrain.errors import UserError
from pretrain.runs.directory import Run
from pretrain.training.data_history import format_data_history, load_data_history
from pretrain.utils.hashing import compute_fingerprint

FINGERPRINT_MISMATCHES = {  # by key in run.json
    "tokenizer": "the tokenizer is not the one that the run started with",
    "data": "the data is not what the run started with, or is read with different data.* keys",
    "origin": "--from does not give the parameters that the run started with",
}

# The preset transformer-base has the first `optimizer.warmup` in version 1 runs, and the second in later ones.
EQUIVALENT_WARMUPS = (4000, 0.04)


class ResumeError(UserError):
    def __init__(self, run: Run, change: str) -> None:
        super().__init__(f"Cannot resume {run.path}: {change}. Undo that change, or use another --out.")


def reject_if_started(run: Run, change: str) -> None:
    """Raise ResumeError for `change` if `run` has started."""
    if run.has_started:
        raise ResumeError(run, change)


def validate_task(run: Run, head_name: str | None) -> None:
    """Raise ResumeError if `run` has started with another head. `head_name` is None for pretraining."""
    if run.has_started and (stored_name := run.read_metadata().get("tuning", {}).get("head")) != head_name:
        raise ResumeError(run, f"it trains the {stored_name} head" if stored_name else "it is a pretraining run")


def validate_config(run: Run, config: BaseRunConfig) -> None:
    """Raise ResumeError if `run` has started with another value of a key that is fixed on resume.

    For a run that has not started, raise UserError if a value would spoil it.
    """
    if not run.has_started:
        config.validate_new_run()
        return
    stored = restore_config(type(config), run.read_metadata()["config"])
    # The tokenizer determines the vocabulary size, and has its own fingerprint.
    config = config.resolve_sizes(config.model.vocab_size or stored.resolved_model.vocab_size)
    config = _restore_preset_warmup(run, config)
    old, new = stored.to_flat_dict(), config.to_flat_dict()
    # In fine-tuning, model.family also selects the pooler of the head.
    exempt_keys = list_keys(PretrainConfig, Tag.EXPORT_ONLY) if isinstance(config, PretrainConfig) else []
    changes = [
        f"{key} was {old.get(key)} and is now {new.get(key)}"
        for key in list_keys(type(config), Tag.FIXED_ON_RESUME)
        if old.get(key) != new.get(key) and key not in exempt_keys
    ]
    if changes:
        raise ResumeError(run, "; ".join(changes))


def resolve_warmup[C: BaseRunConfig](run: Run, config: C, total_steps: int) -> C:
    """Return `config` with the `optimizer.warmup` that `run` uses.

    Raises:
        UserError: If the run has no checkpoint, and would end before its warmup does.
    """
    if (warmup := config.optimizer.warmup) > total_steps and run.format_version > 1 and not run.has_checkpoints:
        raise UserError(
            f"optimizer.warmup={warmup:.0f} exceeds the run's {total_steps:,} steps, so the learning rate would never "
            "reach its peak or decay. Lower it, or give a fraction of the run, such as optimizer.warmup=0.05."
        )
    return _restore_preset_warmup(run, config)


def _restore_preset_warmup[C: BaseRunConfig](run: Run, config: C) -> C:
    if run.format_version > 1:
        return config
    stored_warmup = run.read_metadata()["config"]["optimizer"]["warmup"]
    if (stored_warmup, config.optimizer.warmup) != EQUIVALENT_WARMUPS:
        return config
    return config.model_copy(update={"optimizer": config.optimizer.model_copy(update={"warmup": stored_warmup})})


def compute_fingerprints(
    run: Run, tokenizer: Tokenizer, data: list[str], source: ModelSource | None, process_group: ProcessGroup
) -> dict[str, Any]:
    """Return the fingerprints of a run's tokenizer, data and `--from` model, for its metadata.

    The result also has the entries that a run inherits from that model.

    `data` has the fingerprint of each corpus source or each split of the examples.

    Raises:
        UserError: If they differ between processes, or from those that `run` started with.
    """
    source_fingerprint = source and source.compute_fingerprint()
    fingerprints: dict[str, Any] = {"tokenizer": tokenizer.fingerprint, "data": data, "origin": source_fingerprint}
    process_group.assert_same_on_all({f"the {key}": compute_fingerprint(value) for key, value in fingerprints.items()})
    fingerprints |= format_data_history(load_data_history(run, source))
    if source:
        fingerprints["generation_config"] = source.inherited_generation_config
    if not run.has_started:
        return fingerprints
    metadata = run.read_metadata()
    if "generation_config" in metadata:
        fingerprints["generation_config"] = metadata["generation_config"]
    if not source and run.has_checkpoints:  # the checkpoints contain all that came from --from
        fingerprints["origin"] = metadata["origin"]
    for key, change in FINGERPRINT_MISMATCHES.items():
        if metadata[key] != fingerprints[key]:
            raise ResumeError(run, change)
    return fingerprints
