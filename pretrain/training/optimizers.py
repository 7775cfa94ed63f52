"""AdamW and Muon as one Optax chain."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from pretrain.config.training import OptimizerConfig
from pretrain.models.params import Params, ParamSpec
from pretrain.training.muon import scale_by_muon
from pretrain.training.state import TrainState


class Optimizer:
    """Updates a TrainState. Optax's nested state exists only inside a step, so checkpoints do not depend on its layout.

    Args:
        config: The `optimizer.*` keys.
        specs: A parameter's role selects its optimizer and weight decay. Frozen parameters get no state.
        dtype: Matmul dtype of Muon.
        embedding_scale: Multiplier of the token embeddings' updates.
    """

    def __init__(
        self, config: OptimizerConfig, specs: dict[str, ParamSpec], dtype: str = "float32", embedding_scale: float = 1
    ) -> None:
        self._config, self._dtype, self._embedding_scale = config, dtype, embedding_scale
        self._roles = {name: spec.role for name, spec in specs.items() if spec.trainable}
        self._labels = {name: config.name if role == "hidden_matrix" else "adamw" for name, role in self._roles.items()}
        self._muon_axes = {name: specs[name].axes for name, label in self._labels.items() if label == "muon"}

    def select_trainable(self, params: dict[str, Any]) -> dict[str, Any]:
        return {name: params[name] for name in self._roles}

    def build_abstract_state(self, abstract_params: dict[str, Any], abstract_count: Any) -> TrainState:
        """Return a TrainState in which each moment has the shape and sharding of its parameter."""
        variance = {name: abstract_params[name] for name, label in self._labels.items() if label == "adamw"}
        return TrainState(abstract_params, self.select_trainable(abstract_params), variance, abstract_count)

    def apply_gradients(
        self, state: TrainState, gradients: Params, learning_rate: jax.Array, is_finite: jax.Array
    ) -> TrainState:
        """Return the state after one update, or the unchanged state unless `is_finite`."""
        params, transform = self.select_trainable(state.params), self._build_transform(is_finite)
        updates, optax_state = transform.update(gradients, _to_optax_state(transform, state), params)
        params = optax.tree.where(is_finite, optax.tree.add_scale(params, -learning_rate, updates), params)
        momentum, variance = _get_moments(optax_state, "mu"), _get_moments(optax_state, "nu")
        return TrainState(state.params | params, momentum, variance, state.update_count + is_finite)

    def _build_transform(self, is_finite: jax.Array) -> optax.GradientTransformation:
        config, roles = self._config, self._roles
        # In a skipped step, zero gradients and decay rates of 1 preserve the moments. Selecting between old and new
        # moments afterwards would make XLA read or copy each of them once more.
        beta1, beta2, momentum = (
            jnp.where(is_finite, beta, 1) for beta in (config.beta1, config.beta2, config.momentum)
        )
        adamw, muon = (
            optax.scale_by_adam(beta1, beta2, config.eps),
            scale_by_muon(momentum, self._muon_axes, self._dtype),
        )
        is_token_embedding = {name: role == "token_embedding" for name, role in roles.items()}
        return optax.chain(
            optax.stateless(lambda gradients, _: _clip_gradients(gradients, config.clip, is_finite)),
            optax.partition({"adamw": adamw, "muon": muon}, self._labels),
            optax.masked(optax.scale(self._embedding_scale), is_token_embedding),
            optax.add_decayed_weights(config.weight_decay, {name: role != "vector" for name, role in roles.items()}),
        )


def _clip_gradients(gradients: Any, max_norm: float, is_finite: jax.Array) -> Params:
    """Clip the global norm to `max_norm`, unless that is 0. Return zeros unless `is_finite`."""
    # `optax.clip_by_global_norm` divides elementwise, which makes XLA store a copy of every gradient.
    scale = max_norm / jnp.maximum(optax.tree.norm(gradients), max_norm) if max_norm else 1
    return {name: jnp.where(is_finite, gradient * scale, 0) for name, gradient in gradients.items()}


def _to_optax_state(transform: optax.GradientTransformation, state: TrainState) -> optax.OptState:
    """Arrange the arrays of `state` in the structure that `transform` expects."""

    def get_leaf(path: Any, _: Any) -> jax.Array:
        if path[-1] == jax.tree_util.GetAttrKey("count"):
            return state.update_count
        return {"mu": state.momentum, "nu": state.variance}[path[-2].name][path[-1].key]

    return jax.tree.map_with_path(get_leaf, jax.eval_shape(transform.init, state.momentum))


def _get_moments(optax_state: optax.OptState, field_name: str) -> Params:
    """Collect the leaves at `...field_name[parameter_path]` from all transformations."""
    field_key = jax.tree_util.GetAttrKey(field_name)
    return {path[-1].key: leaf for path, leaf in jax.tree.leaves_with_path(optax_state) if path[-2] == field_key}
