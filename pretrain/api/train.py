"""`pretrain train`."""

import logging
from functools import partial
from pathlib import Path

from pretrain.config.loading import Overrides
from pretrain.config.run import PretrainConfig, load_config
from pretrain.conversion.huggingface.config import validate_family
from pretrain.conversion.source import ModelSource
from pretrain.data.token_store.corpus import Corpus, open_corpus
from pretrain.data.tokenization.loading import load_tokenizer
from pretrain.distributed.runtime import get_process_group, initialize_distributed
from pretrain.errors import UserError
from pretrain.inference.loading import ModelName, open_model
from pretrain.models.factory import build_abstract_model
from pretrain.planner.limits import validate_batch_memory
from pretrain.planner.strategy import create_execution_plan
from pretrain.runs.directory import Run
from pretrain.runs.metrics_writer import validate_tracking_config
from pretrain.tasks.objectives.registry import OBJECTIVES, create_objective, validate_objective
from pretrain.training import resume
from pretrain.training.builder import build_trainer
from pretrain.training.data_history import ORDER_KEY, format_data_history, load_data_history
from pretrain.training.data_loader import PretrainingDataLoader
from pretrain.training.initialization import (
    apply_source_config,
    apply_stored_config,
    load_initial_params,
    validate_source_tokenizer,
    validate_tokenizer_path,
)
from pretrain.training.session import lock_run_directory, run_training
from pretrain.utils.files import DataPaths
from pretrain.utils.progress import ProgressCallback, ignore_progress

log = logging.getLogger(__name__)


def train(
    config: str | Path,
    data: DataPaths,
    out: str | Path,
    overrides: Overrides = (),
    *,
    start_from: ModelName | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Run:
    """Pretrain a model. Repeating the call resumes the run, and a larger `steps` extends it.

    In a multi-process job, every process makes the same call.

    Args:
        config: A preset name or the path of a YAML file.
        data: One source or a list of sources: files, directories, globs, `tfds:NAME` or token stores.
        out: The run directory, which may be a `gs://` path.
        overrides: Config values, as a mapping or as `key=value` strings.
        start_from: A run, a Hugging Face directory or a Hub name, for continued pretraining. The text that a run
            and its ancestors trained on is read last.
        progress: Called with the progress of tokenization, and with each metrics record.

    Returns:
        The run directory.

    Raises:
        UserError: If the config or the data is invalid, or contradicts the run in `out`.
        Interrupted: On SIGTERM, after saving a checkpoint.
        PretrainError: If the loss diverges, or a checkpoint cannot be saved.
    """
    run_config, explicit_keys = load_config(config, overrides)
    validate_objective(run_config.objective, run_config.model)
    validate_tracking_config(run_config.tracking)
    initialize_distributed()
    process_group = get_process_group()
    run = Run(out)
    source = open_model(start_from, None, process_group, use_version_1=run.format_version == 1) if start_from else None
    run_config = _inherit_config(run, run_config, explicit_keys, source).resolve_learning_rate()
    _validate_shapes(run_config)

    with lock_run_directory(run, run_config, process_group):
        resume.validate_task(run, None)
        resume.validate_config(run, run_config)
        if run_config.steps:  # otherwise, the length of the run is known only after tokenization
            run_config = resume.resolve_warmup(run, run_config, run_config.steps)
        if run.format_version > 1:
            validate_family(run_config.model, run_config.objective.next_sentence)
        corpus, run_config = _open_run_corpus(run, data, run_config, explicit_keys, source, progress)
        objective = create_objective(run_config.objective, corpus.tokenizer, run_config.seq_len)
        if run.has_started:
            run_config = run_config.resolve_sizes(run.read_metadata()["config"]["model"]["vocab_size"])
        elif not source:  # an imported model may have more embeddings than its tokenizer has tokens
            run_config = run_config.resolve_sizes(objective.tokenizer.vocab_size)
        metadata = resume.compute_fingerprints(run, corpus.tokenizer, corpus.fingerprints, source, process_group)
        history = load_data_history(run, source, corpus)
        loader = PretrainingDataLoader(run_config, corpus, objective, history)
        if run.format_version > 1:
            metadata |= {ORDER_KEY: loader.order_spec._asdict()} | format_data_history(history)
        next_sentence = run_config.objective.next_sentence
        trainer = build_trainer(objective, run_config, loader, process_group, next_sentence=next_sentence)
        load_params = partial(load_initial_params, trainer.train_step, run_config.seed, source)
        counters = run_training(trainer, run, metadata, objective.tokenizer, load_params, progress)
    if counters.dropped_tokens:
        log.info(f"Trained on {counters.tokens:,} tokens; building sentence pairs dropped {counters.dropped_tokens:,}")
    return run


def _is_started_continuation(run: Run) -> bool:
    """Whether `run` is a pretraining run that has started from a trained model."""
    return run.has_started and bool((metadata := run.read_metadata())["origin"]) and "tuning" not in metadata


def _inherit_config(
    run: Run, config: PretrainConfig, explicit_keys: set[str], source: ModelSource | None
) -> PretrainConfig:
    """Apply the values that come from the `--from` model, which may be omitted once the run has a checkpoint."""
    if "tokenizer.path" in explicit_keys and run.format_version > 1:
        if _is_started_continuation(run):
            validate_tokenizer_path(config.tokenizer.path, load_tokenizer(run.tokenizer_directory), run)
        elif source:
            validate_source_tokenizer(config.tokenizer.path, source)
    if source:
        return apply_source_config(config, explicit_keys, source)
    if _is_started_continuation(run) and run.has_checkpoints:
        return apply_stored_config(config, explicit_keys, run)
    return config


def _open_run_corpus(
    run: Run,
    data: DataPaths,
    config: PretrainConfig,
    explicit_keys: set[str],
    source: ModelSource | None,
    progress: ProgressCallback,
) -> tuple[Corpus, PretrainConfig]:
    """Call `open_corpus` with the token store and the tokenizer of `run`."""
    original_path = {"tokenizer.path": config.tokenizer.path}
    if _is_started_continuation(run):  # the `--from` model may have been deleted
        directory = run.store_directory / "tokenizer"  # it lacks the special tokens that the objective adds
        config = config.apply_overrides(
            {"tokenizer.path": str(directory if directory.exists() else run.tokenizer_directory)}
        )
    corpus, config = open_corpus(
        data,
        config,
        explicit_keys,
        run.store_directory,
        progress,
        process_group=get_process_group(),
        on_stale=partial(resume.reject_if_started, run),  # until then, changed data just replaces the token store
        run_version=run.format_version,
        reference_store=Run(source.run_directory).store_directory if source and source.run_directory else None,
    )
    # A version 1 store may have loaded the same tokenizer files by other rules, and so have other ids.
    if source and not run.has_started and not source.tokenizer.is_derived_from(corpus.tokenizer):
        raise UserError(
            f"{corpus.stores[0].path} has other token ids than the model given to --from. Prepare it again."
        )
    return corpus, config.apply_overrides(original_path)


def _validate_shapes(config: PretrainConfig) -> None:
    """Reject sizes that are invalid, exceed the memory or are not divisible by the mesh, before tokenization."""
    config.validate_seq_len()
    validate_batch_memory(config)
    # The tokenizer can take hours to train and apply, so this plan assumes the requested vocabulary size.
    # For a word-level or an existing tokenizer, that value does not give the size.
    vocab_size = 1 if config.tokenizer.kind == "word" or config.tokenizer.path else config.tokenizer.vocab_size
    model = config.model.resolve_sizes(config.model.vocab_size or vocab_size, config.seq_len)
    target_fraction = OBJECTIVES[config.objective.name].get_target_fraction(config.objective)
    plan = create_execution_plan(config, build_abstract_model(model), target_fraction, None, get_process_group())
    plan.get_batch_layout(config)
