"""One jitted training step: gradients over all micro-batches, and the optimizer update."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pretrain.kernels.cpu.runtime import COMPILER_OPTIONS
from pretrain.kernels.dropout import DropoutKeys
from pretrain.kernels.matmul import CastWeight
from pretrain.models.abstract_model import AbstractModel
from pretrain.models.backbone import cast_block_weights
from pretrain.models.params import Params
from pretrain.sharding.global_batch import DeviceBatch
from pretrain.tasks.base import Metrics, Task, accumulate_microbatches
from pretrain.training.optimizers import Optimizer
from pretrain.training.state import TrainState


class StepMetrics(NamedTuple):
    sums: Metrics
    counts: Metrics
    gradient_norm: jax.Array  # before clipping
    is_finite: jax.Array  # if false, the update was skipped
    token_count: jax.Array
    dropped_token_count: jax.Array


class TrainStep:
    """Compiles and runs the step under `jax.set_mesh(mesh)`. Batch arrays are [micro-batches, rows, ...]."""

    def __init__(self, task: Task, abstract_model: AbstractModel, optimizer: Optimizer, mesh: Mesh) -> None:
        self.task, self.abstract_model, self.optimizer, self.mesh = task, abstract_model, optimizer, mesh
        replicated = NamedSharding(mesh, PartitionSpec())
        abstract_count = jax.ShapeDtypeStruct((), "int32", sharding=replicated)
        self.abstract_state = optimizer.build_abstract_state(abstract_model.get_abstract_params(mesh), abstract_count)
        self._shardings = jax.tree.map(lambda array: array.sharding, self.abstract_state)
        out_shardings = self._shardings, replicated
        self.jitted = jax.jit(
            self._train_step, donate_argnums=0, out_shardings=out_shardings, compiler_options=COMPILER_OPTIONS
        )
        self._compiled_steps: dict[tuple[int, ...], Any] = {}

    def __call__(self, state: TrainState, batch: DeviceBatch, learning_rate: float) -> tuple[TrainState, StepMetrics]:
        """Dispatch one step without waiting for it. The buffers of `state` are donated."""
        return self.get_compiled_step(batch)(state, self.task.frozen_params, batch, np.float32(learning_rate))

    def get_compiled_step(self, batch: DeviceBatch) -> Callable[..., tuple[TrainState, StepMetrics]]:
        """Compile the step for the shape of `batch`, once per shape."""
        if (shape := batch["segments"].shape) not in self._compiled_steps:
            lowered = self.jitted.lower(self.abstract_state, self.task.frozen_params, batch, np.float32(0))
            self._compiled_steps[shape] = lowered.compile()
        return self._compiled_steps[shape]

    def init_state(self, params: Params) -> TrainState:
        """Return `params` with zero moments, which are created directly in their shards."""

        def create_zeros(leaf: jax.ShapeDtypeStruct) -> jax.Array:
            shard_shape = leaf.sharding.shard_shape(leaf.shape)
            return jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda _: np.zeros(shard_shape, leaf.dtype))

        return jax.tree.map(create_zeros, self.abstract_state._replace(params={}))._replace(params=params)

    def compute_gradients(self, params: Params, frozen_params: Params, batch: DeviceBatch) -> tuple[Params, Metrics]:
        """Return the gradients of the mean loss over the global batch, and the sum of each metric."""
        task, trainable_params = self.task, self.optimizer.select_trainable(params)
        # Dividing by global counts makes the result independent of the number of micro-batches and devices.
        counts = task.compute_metric_counts(batch)
        cast_values = cast_block_weights(self.abstract_model.bind(params))

        def compute_loss(trainable_params: Params, micro_batch: DeviceBatch) -> tuple[jax.Array, Metrics]:
            all_params: dict[str, Any] = params | trainable_params
            all_params |= {name: CastWeight(all_params[name], value) for name, value in cast_values.items()}
            model = self.abstract_model.bind(all_params)
            sums = task.compute_metric_sums(model, micro_batch, DropoutKeys(micro_batch["dropout_keys"]))
            return jnp.stack([sums[name] / jnp.maximum(counts[name], 1) for name in task.losses]).sum(), sums

        def differentiate_loss(micro_batch: DeviceBatch) -> tuple[Params, Metrics]:
            micro_batch = task.apply_frozen_model(frozen_params, micro_batch)
            gradients, sums = jax.grad(compute_loss, has_aux=True)(trainable_params, micro_batch)
            return jax.lax.with_sharding_constraint(gradients, self._shardings.momentum), sums

        if task.requires_global_batch:
            return differentiate_loss(batch)
        return accumulate_microbatches(differentiate_loss, batch, (trainable_params, counts))

    def _train_step(
        self, state: TrainState, frozen_params: Params, batch: DeviceBatch, learning_rate: jax.Array
    ) -> tuple[TrainState, StepMetrics]:
        gradients, sums = self.compute_gradients(state.params, frozen_params, batch)
        gradient_norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(gradient_norm + sum(sums.values()))
        state = self.optimizer.apply_gradients(state, gradients, learning_rate, is_finite)
        counts = self.task.compute_metric_counts(batch)
        token_count = jnp.stack([(batch[key] > 0).sum() for key in batch if key.endswith("segments")]).sum()
        return state, StepMetrics(sums, counts, gradient_norm, is_finite, token_count, batch["dropped"].sum())
