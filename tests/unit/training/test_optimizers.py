from functools import partial

import jax
import numpy as np
import optax
import pytest

from pretrain.config.training import OptimizerConfig
from pretrain.kernels.cpu.runtime import COMPILER_OPTIONS
from pretrain.models.params import ParamSpec
from pretrain.training.optimizers import Optimizer

MATRIX = ParamSpec((4, 6), ("embed", "mlp"), "hidden_matrix")
EMBEDDING = ParamSpec((4, 6), ("vocab", "vocab_embed"), "embedding")


def create_state(optimizer, params, moment_value=0.0, update_count=0):
    moments = jax.tree.map(lambda param: np.full_like(param, moment_value), params)
    return optimizer.build_abstract_state(moments, np.int32(update_count))._replace(params=params)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_optimizer_matches_stock_optax(name):
    specs = {"matrix": MATRIX, "embedding": EMBEDDING, "bias": ParamSpec((4,), (None,), "vector")}
    rng = np.random.default_rng(0)

    def generate_arrays():
        return {key: rng.normal(size=spec.shape).astype(np.float32) for key, spec in specs.items()}

    adamw = optax.adamw(0.01, 0.8, 0.95, 1e-6, weight_decay=0.1, mask=lambda tree: {key: key != "bias" for key in tree})
    muon = optax.contrib.muon(0.01, weight_decay=0.1, consistent_rms=0.2)
    labels = {"matrix": name, "embedding": "adamw", "bias": "adamw"}
    reference = optax.chain(optax.clip_by_global_norm(2), optax.partition({"adamw": adamw, "muon": muon}, labels))
    optimizer = Optimizer(OptimizerConfig(name=name, clip=2, beta1=0.8, eps=1e-6), specs)
    params = generate_arrays()
    state, reference_state = create_state(optimizer, params), reference.init(params)
    for _ in range(3):
        gradients = generate_arrays()
        state = jax.jit(optimizer.apply_gradients)(state, gradients, 0.01, True)
        updates, reference_state = jax.jit(reference.update)(gradients, reference_state, params)
        params = optax.apply_updates(params, updates)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), state.params, params)


def test_skipped_update_changes_nothing_and_token_embeddings_are_scaled():
    specs = {"matrix": MATRIX, "embedding": EMBEDDING, "tokens": ParamSpec((4, 6), EMBEDDING.axes, "token_embedding")}
    optimizer = Optimizer(OptimizerConfig(name="muon", weight_decay=0), specs, embedding_scale=10)
    ones = dict.fromkeys(specs, np.ones((4, 6), np.float32))
    state = create_state(optimizer, ones, 1.0, 3)
    nan_gradients = jax.tree.map(lambda array: array * np.nan, ones)
    np.testing.assert_equal(jax.device_get(optimizer.apply_gradients(state, nan_gradients, 0.1, False)), state)
    params = optimizer.apply_gradients(state, ones, 0.1, True).params
    np.testing.assert_allclose(1 - params["tokens"], 10 * (1 - params["embedding"]), rtol=1e-5)


def test_role_and_not_rank_selects_weight_decay_and_frozen_params_have_no_state():
    specs = {
        "matrix": MATRIX,
        "stacked_norm_scales": ParamSpec((4, 6), (None, None), "vector"),
        "frozen": ParamSpec((4, 6), MATRIX.axes, "hidden_matrix", trainable=False),
    }
    optimizer = Optimizer(OptimizerConfig(weight_decay=0.5), specs)
    state = create_state(optimizer, dict.fromkeys(specs, np.ones((4, 6), np.float32)))
    state = optimizer.apply_gradients(state, state.momentum, 0.1, True)  # the gradients are zero
    assert "frozen" not in state.momentum | state.variance
    means = {name: param.mean() for name, param in state.params.items()}
    assert means == pytest.approx({"matrix": 0.95, "stacked_norm_scales": 1, "frozen": 1})


def test_update_with_donated_state_allocates_no_copy_of_a_matrix():
    specs = {f"matrix{index}": ParamSpec((256, 256), MATRIX.axes, "hidden_matrix") for index in range(4)}
    optimizer = Optimizer(OptimizerConfig(), specs)
    params = dict.fromkeys(specs, np.ones((256, 256), np.float32))
    update = jax.jit(optimizer.apply_gradients, donate_argnums=0, compiler_options=COMPILER_OPTIONS)
    compiled = update.lower(create_state(optimizer, params), params, 0.1, True).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < params["matrix0"].nbytes
