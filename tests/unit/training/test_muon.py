import jax
import numpy as np
import optax
import pytest

from pretrain.sharding.mesh import create_mesh
from pretrain.training.muon import ADAM_UPDATE_RMS, orthogonalize_matrices, scale_by_muon


def generate_matrices(pair_count, seed=0):
    """Return wide and tall matrices, and their logical axes."""
    rng, sizes = np.random.default_rng(seed), {"embed": 32, "mlp": 64}
    axes = {f"{pair[0]}{index}": pair for index in range(pair_count) for pair in [("embed", "mlp"), ("mlp", "embed")]}
    return {
        name: rng.normal(size=[sizes[axis] for axis in pair]).astype(np.float32) for name, pair in axes.items()
    }, axes


def test_scale_by_muon_matches_optax_up_to_its_scale():
    params, axes = generate_matrices(1)
    transform = scale_by_muon(0.9, axes, "float32")
    dimensions = dict.fromkeys(axes, optax.contrib.MuonDimensionNumbers())
    reference = optax.contrib.scale_by_muon(beta=0.9, weight_dimension_numbers=dimensions)
    state, reference_state = transform.init(params), reference.init(params)
    for seed in range(1, 4):
        gradients, _ = generate_matrices(1, seed)
        actual, state = jax.jit(transform.update)(gradients, state)
        expected, reference_state = jax.jit(reference.update)(gradients, reference_state)
        for name in axes:
            np.testing.assert_allclose(actual[name] / (ADAM_UPDATE_RMS * 64**0.5), expected[name], atol=1e-5)


@pytest.mark.parametrize("pair_count", [3, 8])
def test_orthogonalization_on_mesh_divides_flops_and_matches_one_device(pair_count):
    matrices, axes = generate_matrices(pair_count)
    results, flops = [], []
    for mesh_shape in [(1, 1, 1), (1, 2, 2, 2)]:
        with jax.set_mesh(create_mesh(mesh_shape)):
            compiled = jax.jit(lambda tree: orthogonalize_matrices(tree, axes, "float32")).lower(matrices).compile()
            results.append(jax.device_get(compiled(matrices)))
            flops.append(compiled.cost_analysis()["flops"])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5, rtol=2e-5), *results)
    assert flops[1] < 1.3 * flops[0] / pair_count
    assert all(abs(np.linalg.svd(matrix, compute_uv=False) - 1).max() < 0.35 for matrix in results[0].values())
