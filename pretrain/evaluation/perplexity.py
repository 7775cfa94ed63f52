"""Evaluation of a pretrained language model on raw text: loss, perplexity and bits per byte."""

import logging
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from pretrain.config.base import build_config, validate_keys
from pretrain.config.loading import Overrides, parse_overrides
from pretrain.config.model import MODEL_TYPES
from pretrain.config.run import PretrainConfig
from pretrain.conversion.source import ModelSource
from pretrain.data.readers.discovery import find_evaluation_sources
from pretrain.data.token_store.corpus import get_source_names
from pretrain.data.token_store.prepare import prepare_store
from pretrain.data.token_store.store import TRAIN_SPLIT, is_token_store
from pretrain.errors import UserError
from pretrain.evaluation.loss import LossEvaluator
from pretrain.kernels.cpu.runtime import disable_malloc_trim
from pretrain.models.params import Params
from pretrain.sharding.global_batch import BatchLayout, get_batch_shard_count
from pretrain.tasks.base import compute_mean_metrics
from pretrain.tasks.objectives.base import EVALUATION_SEED
from pretrain.tasks.objectives.registry import create_objective
from pretrain.utils.batch import IGNORE_INDEX, Batch
from pretrain.utils.files import DataPaths
from pretrain.utils.integers import round_up_to_multiple
from pretrain.utils.progress import ProgressCallback

log = logging.getLogger(__name__)

OBJECTIVE_KEYS = [f"objective.{key}" for key in ("mask_rate", "whole_word", "next_sentence", "span_length")]
DATA_KEYS = [f"data.{key}" for key in ("format", "column", "document", "encoding", "bad_bytes", "quotes", "tfds_split")]
MAX_DEFAULT_SEQ_LEN = 1024
DEFAULT_BATCH_TOKENS = 2048


def evaluate_text(
    source: ModelSource, params: Params, mesh: Mesh, data: DataPaths, overrides: Overrides, progress: ProgressCallback
) -> dict[str, float]:
    """Tokenize text into a temporary store, and evaluate the pretraining objective of the model's type on it.

    Args:
        source: The model's config and tokenizer.
        params: The model's parameters, sharded over `mesh`.
        mesh: Devices of this process.
        data: Text files, directories, globs or `tfds:` names.
        overrides: Values for `seq_len`, `batch_size`, OBJECTIVE_KEYS and DATA_KEYS.
        progress: Receives progress updates.

    Returns:
        The objective's metrics, the numbers of `tokens` and `examples` (documents) and, for a decoder, `perplexity`
        and `bits_per_byte`.

    Raises:
        UserError: If `data` is a token store or has no targets, or if an override is invalid.
    """
    config, names = _build_evaluation_config(source, overrides), get_source_names(data)
    if is_token_store(names[0]):
        raise UserError(f"{names[0]} is a token store, but evaluation requires raw text.")
    objective = create_objective(config.objective, source.tokenizer, config.seq_len)
    dropped_counts: list[int] = []
    with tempfile.TemporaryDirectory(prefix="pretrain-") as directory, disable_malloc_trim():
        text_sources = find_evaluation_sources(names, config.data)
        store = prepare_store(text_sources, Path(directory), config.data, config.tokenizer, progress, quiet=True)
        dataset = objective.create_dataset(store.get_shards(TRAIN_SPLIT), EVALUATION_SEED)

        def build_rows(row_indices: np.ndarray) -> Batch:
            batch = dataset.build_rows(row_indices)
            # A document's EOS is not part of its text, so it is not a target.
            batch["targets"][batch["targets"] == source.tokenizer.special_ids.eos] = IGNORE_INDEX
            dropped_counts.append(int(batch["dropped"][row_indices < dataset.row_count].sum()))
            return batch

        batch_size = round_up_to_multiple(min(config.batch_size, dataset.row_count), get_batch_shard_count(mesh))
        layout = BatchLayout(mesh, batch_size, 1)
        evaluator = LossEvaluator(objective, source.abstract_model, replace(dataset, build_rows=build_rows), layout)
        sums, counts = evaluator.compute_totals(params, progress)

    if not (token_count := counts[objective.losses[0]]):
        raise UserError("The text is too short: it has no token to predict. Provide more text.")
    metrics = compute_mean_metrics(objective, sums, counts)
    if source.config.model_type == "decoder":
        byte_count = sum(entry["counts"]["bytes"] for entry in store.sources)
        metrics["perplexity"] = math.exp(metrics["loss"])
        metrics["bits_per_byte"] = metrics["loss"] * token_count / byte_count / math.log(2)
    elif source.config.model_type == "encoder":
        metrics["mlm_loss"] = sums["mlm_loss"] / token_count
    if config.objective.next_sentence and not counts["nsp_loss"]:
        log.warning("NSP is not evaluated: the text forms no sentence pairs, which requires several documents")
    if dropped_count := sum(dropped_counts):
        log.warning(f"Sentence pairs displaced {dropped_count:,} tokens; objective.next_sentence=false keeps them all")
    return metrics | {"tokens": token_count, "examples": sum(entry["counts"]["documents"] for entry in store.sources)}


def _build_evaluation_config(source: ModelSource, overrides: Overrides) -> PretrainConfig:
    values = parse_overrides(overrides)
    validate_keys(values, ["seq_len", "batch_size", *OBJECTIVE_KEYS, *DATA_KEYS], "evaluation")
    max_positions = source.config.max_positions
    defaults = {
        "seq_len": source.training_seq_len or min(max_positions, MAX_DEFAULT_SEQ_LEN),
        "objective.name": MODEL_TYPES[source.config.model_type].objective,
        "objective.next_sentence": source.has_next_sentence_head,
        "tokenizer.path": str(source.tokenizer_directory),
        "data.holdout": 0,
    }
    config = build_config(PretrainConfig, defaults | values)
    if config.seq_len > max_positions:
        raise UserError(f"seq_len={config.seq_len} exceeds the model's {max_positions} positions. Lower it.")
    if config.objective.next_sentence and not source.has_next_sentence_head:
        raise UserError("This model has no head for objective.next_sentence=true. Remove that override.")
    default_batch_size = max(DEFAULT_BATCH_TOKENS // config.seq_len, 1)
    return config if "batch_size" in values else config.apply_overrides({"batch_size": default_batch_size})
