"""Evaluation of a pretraining objective's loss and metrics on a fixed dataset."""

from collections import Counter
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from pretrain.kernels.cpu.runtime import COMPILER_OPTIONS
from pretrain.models.abstract_model import AbstractModel
from pretrain.models.params import Params
from pretrain.sharding.global_batch import BatchLayout, DeviceBatch, prefetch_batches
from pretrain.tasks.base import Metrics, RowDataset, accumulate_microbatches, compute_mean_metrics
from pretrain.tasks.objectives.base import Objective
from pretrain.utils.batch import IGNORE_INDEX, Batch
from pretrain.utils.integers import ceil_div
from pretrain.utils.iterators import prefetch_items
from pretrain.utils.progress import ProgressCallback, ProgressUpdate, ignore_progress


class LossEvaluator:
    """Computes an objective's metrics on a dataset, independently of the batch size and the number of hosts."""

    def __init__(self, objective: Objective, model: AbstractModel, dataset: RowDataset, layout: BatchLayout) -> None:
        self.objective, self.abstract_model, self.dataset, self.layout = objective, model, dataset, layout
        replicated = NamedSharding(layout.sharding.mesh, PartitionSpec())
        self._step = jax.jit(self._evaluate_batch, out_shardings=replicated, compiler_options=COMPILER_OPTIONS)

    def evaluate(self, params: Params, progress: ProgressCallback = ignore_progress) -> dict[str, float]:
        """Return the mean of each metric, or an empty dict if the dataset has no targets."""
        sums, counts = self.compute_totals(params, progress)
        return compute_mean_metrics(self.objective, sums, counts) if counts.total() else {}

    def compute_totals(self, params: Params, progress: ProgressCallback) -> tuple[Counter[str], Counter[str]]:
        """Return the sum and the count of each metric over the dataset."""
        sums, counts = Counter[str](), Counter[str]()
        for batch_sums, batch_counts in map(jax.device_get, prefetch_items(self._dispatch_steps(params, progress), 1)):
            sums.update({name: value.item() for name, value in batch_sums.items()})
            counts.update({name: value.item() for name, value in batch_counts.items()})
        return sums, counts

    def _dispatch_steps(self, params: Params, progress: ProgressCallback) -> Iterator[tuple[Metrics, Metrics]]:
        """Yield each batch's sums and counts, which the devices compute asynchronously."""
        batch_indices = range(ceil_div(self.dataset.row_count, self.layout.batch_size))
        batches = prefetch_batches(lambda index: self.layout.build_host_batch(self._build_rows, index), batch_indices)
        for index, batch in enumerate(batches):
            progress(ProgressUpdate("Evaluating", index * self.layout.batch_size, self.dataset.row_count))
            yield self._step(params, self.objective.frozen_params, batch)

    def _build_rows(self, row_indices: np.ndarray) -> Batch:
        """Build rows. Unlabeled rows pad the last batch, so that all hosts run the same number of steps."""
        batch = self.dataset.build_rows(row_indices)
        for key in self.objective.label_keys:
            batch[key][row_indices >= self.dataset.row_count] = IGNORE_INDEX
        return batch

    def _evaluate_batch(self, params: Params, frozen_params: Params, batch: DeviceBatch) -> tuple[Metrics, Metrics]:
        model, counts = self.abstract_model.bind(params), self.objective.compute_metric_counts(batch)

        def compute_sums(micro_batch: DeviceBatch) -> Metrics:
            micro_batch = self.objective.apply_frozen_model(frozen_params, micro_batch)
            return self.objective.compute_metric_sums(model, micro_batch, None)

        return accumulate_microbatches(compute_sums, batch, counts), counts
