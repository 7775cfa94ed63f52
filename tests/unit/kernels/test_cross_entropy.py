"""The chunked cross-entropy and per-token log-probabilities."""

import jax
import jax.numpy as jnp
import optax
import pytest

from pretrain.kernels.cross_entropy import chunked
from pretrain.kernels.cross_entropy.chunked import compute_cross_entropy, compute_token_log_probs
from pretrain.sharding.mesh import MeshShape, create_mesh
from tests.support.kernels import assert_trees_close, draw_normal, evaluate_with_gradients

MESH_SHAPES = [MeshShape(), MeshShape(fsdp=2, tensor=2)]
TARGETS = jnp.array([[0, 100, -1, 5, 5, 17, -1], [3, -1, -1, 99, 0, 1, 2]])


@pytest.fixture
def arrays(monkeypatch):
    """Hidden states, an embedding matrix and a bias, with chunks so small that every device has several."""
    monkeypatch.setitem(chunked.LOGITS_PER_CHUNK, "cpu", 300)
    return draw_normal((2, 7, 8), (101, 8), (101,))


def compute_log_softmax_targets(hidden, embedding, bias=None):
    log_probs = jax.nn.log_softmax(hidden @ embedding.T + (0 if bias is None else bias))
    return jnp.where(TARGETS >= 0, jnp.take_along_axis(log_probs, TARGETS[..., None], -1)[..., 0], 0)


@pytest.mark.parametrize("mesh_shape", MESH_SHAPES)
def test_cross_entropy_in_chunks_matches_optax(arrays, mesh_shape):
    def compute_in_optax(hidden, embedding, bias):
        losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ embedding.T + bias, TARGETS.clip(0))
        return losses.sum(where=TARGETS >= 0) / 10

    expected = evaluate_with_gradients(compute_in_optax, *arrays)
    with jax.set_mesh(create_mesh(mesh_shape)):
        actual = evaluate_with_gradients(lambda *xs: compute_cross_entropy(*xs, TARGETS)[0] / 10, *arrays)
        assert_trees_close(actual, expected)
        predictions = jnp.where(TARGETS >= 0, (arrays[0] @ arrays[1].T + arrays[2]).argmax(-1), -1)
        assert jax.jit(compute_cross_entropy)(*arrays, predictions.at[0, 0].add(1))[1] == 9


@pytest.mark.parametrize("mesh_shape", [*MESH_SHAPES, MeshShape(data=2, tensor=2, context=2)])
def test_token_log_probs_in_chunks_match_log_softmax(arrays, mesh_shape):
    expected = evaluate_with_gradients(compute_log_softmax_targets, *arrays)
    with jax.set_mesh(create_mesh(mesh_shape)):
        assert_trees_close(
            evaluate_with_gradients(lambda *xs: compute_token_log_probs(*xs, TARGETS), *arrays), expected
        )


def test_token_log_probs_with_a_padded_vocabulary_match_log_softmax(arrays, monkeypatch):
    monkeypatch.setattr(chunked, "is_cpu_backend", lambda: False)
    actual = evaluate_with_gradients(lambda *xs: compute_token_log_probs(*xs, None, TARGETS), *arrays[:2])
    assert_trees_close(actual, evaluate_with_gradients(compute_log_softmax_targets, *arrays[:2]))


def test_token_log_probs_in_bf16_are_close_to_log_softmax(arrays):
    def compute_in_bf16(hidden, *params):
        return compute_token_log_probs(hidden.astype(jnp.bfloat16), *params, TARGETS)

    arrays = [array.astype(jnp.bfloat16).astype(jnp.float32) for array in arrays]
    expected = evaluate_with_gradients(compute_log_softmax_targets, *arrays)
    assert_trees_close(evaluate_with_gradients(compute_in_bf16, *arrays), expected, tolerance=0.02)


@pytest.mark.parametrize(
    "compute_scalar",
    [lambda *xs: compute_cross_entropy(*xs)[0], lambda *xs: jnp.sin(compute_token_log_probs(*xs)).sum()],
    ids=["cross_entropy", "token_log_probs"],
)
def test_gradient_with_a_large_vocabulary_never_holds_all_logits(compute_scalar):
    targets = jnp.zeros((64, 1024), int)
    hidden = jax.ShapeDtypeStruct((*targets.shape, 16), "float32")
    embedding = jax.ShapeDtypeStruct((50_000, 16), "float32")
    compiled = jax.jit(jax.grad(compute_scalar, (0, 1))).lower(hidden, embedding, None, targets).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < targets.size * embedding.shape[0] * 4 / 10
