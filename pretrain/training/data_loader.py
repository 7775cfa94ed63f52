"""Maps a step number to this host's part of the global batch, for pretraining and for fine-tuning."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from pretrain.config.run import PretrainConfig
from pretrain.data.finetuning.packing import MAX_SEQUENCES_PER_ROW
from pretrain.data.pretraining.order import OrderSpec, WindowOrder
from pretrain.data.pretraining.sampler import create_order_spec
from pretrain.data.token_store.corpus import Corpus
from pretrain.data.token_store.store import TRAIN_SPLIT, VALIDATION_SPLIT
from pretrain.errors import UserError
from pretrain.evaluation.heads import evaluate_head
from pretrain.evaluation.loss import LossEvaluator
from pretrain.inference.predictor import Predictor
from pretrain.models.abstract_model import AbstractModel
from pretrain.planner.strategy import ExecutionPlan
from pretrain.sharding.global_batch import BatchLayout, HostBatch, get_batch_shard_count
from pretrain.tasks.objectives.base import EVALUATION_SEED, Objective
from pretrain.training.finetune_setup import FinetuneSetup
from pretrain.training.trainer import VALIDATION, Evaluator
from pretrain.utils.batch import Batch
from pretrain.utils.integers import ceil_div, round_up_to_multiple
from pretrain.utils.prng import derive_key, generate_bits

log = logging.getLogger(__name__)

BuildRows = Callable[[np.ndarray], Batch]


class DataLoader(Protocol):
    """The training and validation data of a run. It has no iterator state: a batch is a function of the step."""

    total_steps: int
    row_length: int
    """The tokens per row in a typical step."""
    max_row_length: int
    max_segments_per_row: int
    source_length_ratio: int
    """Above 1 if each row has an encoder input of that many times its length."""
    target_fraction: float
    """The fraction of positions that need vocabulary logits."""

    def sample_segments(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the segment ids of typical rows, on which kernels are timed."""

    def build_batch(self, plan: ExecutionPlan, step: int) -> HostBatch:
        """Return the batch of `step`, counted from 1. It uses no device, so any thread may call it."""

    def create_evaluators(self, abstract_model: AbstractModel, plan: ExecutionPlan) -> dict[str, Evaluator]: ...

    def describe_steps(self, accumulation_steps: int) -> str: ...


class PretrainingDataLoader:
    """Each step has `batch_size` full rows of a corpus. `history` is what the runs that it continues trained on."""

    def __init__(
        self, config: PretrainConfig, corpus: Corpus, objective: Objective, history: Sequence[OrderSpec] = ()
    ) -> None:
        self._config, self._objective = config, objective
        train_sources = corpus.get_shards(TRAIN_SPLIT)
        self._dataset = objective.create_dataset(train_sources, config.seed, config.data.weights, history)
        self.order_spec = create_order_spec(train_sources, objective.stride, config.seed, config.data.weights)
        self._order = WindowOrder(self.order_spec, history)
        self._source_names = [source["name"] for store in corpus.stores for source in store.sources]
        objective.validate_dataset(self._dataset)
        self.total_steps = config.steps or math.ceil((config.epochs or 1) * self._dataset.row_count / config.batch_size)
        self.row_length = self.max_row_length = config.seq_len
        self.max_segments_per_row = self._dataset.max_segments_per_row
        self.source_length_ratio, self.target_fraction = 1, objective.get_target_fraction(config.objective)
        self._validation_dataset = None
        if any(sources := corpus.get_shards(VALIDATION_SPLIT)):
            dataset = objective.create_validation_objective().create_dataset(sources, EVALUATION_SEED)
            row_count = min(dataset.row_count, ceil_div(config.eval_tokens, config.seq_len))
            self._validation_dataset = replace(dataset, row_count=row_count)
            self.max_segments_per_row = max(self.max_segments_per_row, dataset.max_segments_per_row)
        elif config.data.holdout:
            log.warning("The corpus has too little distinct text for a validation set, so the run is not evaluated")

    def sample_segments(self, row_indices: np.ndarray) -> np.ndarray:
        return self._dataset.build_rows(row_indices)["segments"]

    def build_batch(self, plan: ExecutionPlan, step: int) -> HostBatch:
        build_rows = add_dropout_keys(self._dataset.build_rows, derive_key(self._config.seed, "dropout"))
        return plan.get_batch_layout(self._config).build_host_batch(build_rows, step - 1)

    def create_evaluators(self, abstract_model: AbstractModel, plan: ExecutionPlan) -> dict[str, Evaluator]:
        if not self._validation_dataset:
            return {}
        layout = plan.get_batch_layout(self._config)
        return {VALIDATION: LossEvaluator(self._objective, abstract_model, self._validation_dataset, layout).evaluate}

    def describe_steps(self, accumulation_steps: int) -> str:
        row_count = self.total_steps * self._config.batch_size
        descriptions = []
        for index, name in enumerate(self._source_names):
            epochs, prior_epochs = self._order.estimate_epochs(index, row_count)
            suffix = f" of {name}" if len(self._source_names) > 1 else ""
            suffix += (
                f" (after {prior_epochs:.3g} in earlier runs; the least seen text is first)" if prior_epochs else ""
            )
            descriptions.append(f"{epochs:.3g} epochs{suffix}")
        shape = f"{self._config.batch_size} rows x {self.row_length} tokens"
        return f"{self.total_steps:,} of {shape} in {accumulation_steps} micro-batch(es), {', '.join(descriptions)}"


class FinetuningDataLoader:
    """Each step has `batch_size` examples, packed into as many rows as they need."""

    def __init__(self, setup: FinetuneSetup) -> None:
        config = setup.config
        if config.patience and not setup.validation_dataset.examples:
            raise UserError(f"patience={config.patience} needs a validation set. Give --eval, or raise data.holdout.")
        sampler = setup.create_sampler()
        self._setup, self._sampler = setup, sampler
        self.total_steps = config.steps or math.ceil((config.epochs or 1) * sampler.steps_per_epoch)
        self.row_length, self.max_row_length = sampler.row_length, sampler.max_length
        self.max_segments_per_row = MAX_SEQUENCES_PER_ROW
        self.source_length_ratio = sampler.source_length_ratio
        self.target_fraction = 0 if setup.head_metadata.readout else 1 / sampler.source_length_ratio

    def sample_segments(self, row_indices: np.ndarray) -> np.ndarray:
        packed = self._sampler.get_packed_batch(1)
        return packed.collate_rows(row_indices % len(packed.rows))["segments"]

    def build_batch(self, plan: ExecutionPlan, step: int) -> HostBatch:
        config, packed = self._setup.config, self._sampler.get_packed_batch(step)
        shard_count = get_batch_shard_count(plan.mesh)
        rows_per_device = ceil_div(len(packed.rows), shard_count)
        max_rows = plan.strategy.get_max_micro_batch_size(packed.length * self.source_length_ratio)
        accumulation_steps = min(config.accumulation or ceil_div(rows_per_device, max_rows), rows_per_device)
        padded_row_count = shard_count * round_up_to_multiple(rows_per_device, accumulation_steps)
        build_rows = add_dropout_keys(packed.collate_rows, derive_key(config.seed, "dropout", step))
        return BatchLayout(plan.mesh, padded_row_count, accumulation_steps).build_host_batch(build_rows, 0)

    def create_evaluators(self, abstract_model: AbstractModel, plan: ExecutionPlan) -> dict[str, Evaluator]:
        readout, dataset = self._setup.head_metadata.readout, self._setup.validation_dataset
        predictor = Predictor(self._setup.head, abstract_model, plan, bool(readout and readout.is_per_token))
        return {VALIDATION: partial(evaluate_head, predictor, dataset)} if dataset.examples else {}

    def describe_steps(self, accumulation_steps: int) -> str:
        config, epochs = self._setup.config, self.total_steps / self._sampler.steps_per_epoch
        shape = f"{config.batch_size} examples, packed into {self._sampler.row_count} row(s) x {self.row_length} tokens"
        rate = config.optimizer.learning_rate
        return f"{self.total_steps:,} of {shape}; {epochs:.3g} epochs at a peak learning rate of {rate:g}"


def add_dropout_keys(build_rows: BuildRows, key: int) -> BuildRows:
    """Add `dropout_keys`, uint32 [rows, 2]. They depend on the global row index, and so not on the mesh."""
    return lambda rows: build_rows(rows) | {"dropout_keys": generate_bits(key, rows).view(np.uint32).reshape(-1, 2)}
