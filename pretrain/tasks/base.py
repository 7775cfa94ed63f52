"""The `Task` base class of objectives and heads, and the reduction of its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pretrain.kernels.dropout import DropoutKeys
from pretrain.models.params import Params
from pretrain.models.types import ModelInputs
from pretrain.sharding.global_batch import DeviceBatch
from pretrain.utils.batch import Batch

Metrics = dict[str, jax.Array]


@dataclass(frozen=True)
class RowDataset:
    """A random-access dataset of fixed-length rows."""

    row_count: int
    """Number of rows in one epoch."""
    build_rows: Callable[[np.ndarray], Batch]
    """Pure function from global row indices to a batch.

    Besides the task's arrays, the batch has `segments` [rows, length], which is 0 on padding, and `dropped` [rows],
    the number of tokens that did not fit in each row.
    """
    max_segments_per_row: int


class Task(ABC):
    """The interface through which the train and evaluation steps compute losses and metrics.

    Each metric is reported as a sum and a count, which are divided once, over the global batch. The result is
    therefore independent of gradient accumulation and of sharding.
    """

    losses: tuple[str, ...] = ("loss",)
    """Names of the metrics whose means add up to the loss."""
    requires_global_batch = False
    """Whether the loss compares examples with one another. If so, `compute_metric_sums` gets all micro-batches."""
    goal: str = "loss"
    """Name of the validation metric that selects the best checkpoint."""
    frozen_params: Params = {}  # noqa: RUF012
    """Parameters of a teacher or reference model. They are an argument of the jitted step, and get no gradient."""

    @cached_property
    def greater_is_better(self) -> bool:
        """Whether `goal` is maximized. If a head does not set it, `finetune` measures it before training."""
        return self.goal != "loss"

    def apply_frozen_model(self, frozen_params: Params, batch: DeviceBatch) -> DeviceBatch:
        """Return a micro-batch with the outputs of the teacher or reference model added. The default adds none."""
        return batch

    @abstractmethod
    def compute_metric_counts(self, batch: DeviceBatch) -> Metrics:
        """Return the denominator of each metric. The arrays of `batch` may have any number of leading axes."""

    @abstractmethod
    def compute_metric_sums(self, model: Any, batch: DeviceBatch, dropout_keys: DropoutKeys | None) -> Metrics:
        """Return the numerator of each metric.

        Args:
            model: The model, bound to its parameters.
            batch: One micro-batch of arrays [rows, ...], or [micro-batches, rows, ...] if `requires_global_batch`.
            dropout_keys: One key per row, or None to disable dropout.
        """


def get_model_inputs(batch: DeviceBatch, prefix: str = "") -> ModelInputs:
    """Collect the model's inputs from the batch keys that start with `prefix`, including an encoder's `source_*`."""
    source = get_model_inputs(batch, "source_") if f"source_{prefix}tokens" in batch else None
    tokens, positions, segments = (batch[prefix + name] for name in ("tokens", "positions", "segments"))
    return ModelInputs(tokens, positions, segments, batch.get(f"{prefix}types"), source)


def accumulate_microbatches(function: Callable[[DeviceBatch], Any], batch: DeviceBatch, abstract_result: Any) -> Any:
    """Sum the results of `function` over the micro-batches, in fp32.

    Args:
        function: Maps one micro-batch to a pytree of arrays.
        batch: Arrays [micro-batches, rows, ...].
        abstract_result: A pytree with the structure and shapes of the result of `function`.
    """
    if len(batch["segments"]) == 1:  # A single micro-batch needs no accumulator.
        return function({name: array[0] for name, array in batch.items()})

    def add_micro_batch(total: Any, micro_batch: DeviceBatch) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, function(micro_batch)), None

    zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.float32), abstract_result)
    return jax.lax.scan(add_micro_batch, zeros, batch)[0]


def compute_mean_metrics(task: Task, sums: Mapping[str, Any], counts: Mapping[str, Any]) -> dict[str, float]:
    """Return the total `loss` and the mean of each metric with a nonzero count. A sole loss term is not repeated."""
    means = {name: float(sums[name]) / int(counts[name]) for name in sums if counts[name]}
    loss = sum(means.get(name, 0.0) for name in task.losses)
    if len(task.losses) == 1:
        means.pop(task.losses[0], None)
    return {"loss": loss} | means
