"""Compares the outputs and gradients of the recurrent and convolutional mixers with PyTorch's layers."""

from operator import attrgetter

import jax
import numpy as np
import pytest
from flax import nnx

from pretrain.config.model import ModelConfig
from pretrain.models.block import MIXERS
from pretrain.models.types import ComputeConfig, LayerInputs, LayerSpec

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

X = np.random.default_rng(0).normal(size=(1, 12, 8)).astype(np.float32)
TWO_DOCUMENTS = LayerInputs(np.array([[*range(5), *range(7)]]), np.array([[1] * 5 + [2] * 7]))


def to_torch_weight(param):
    return torch.tensor(np.array(param[...]).T.copy(), requires_grad=True)


def build_mixer(backbone, causal):
    config = ModelConfig(
        backbone=backbone, causal=causal, width=8, mlp_width=6, init_std=0.5, bias=False, kernel_size=3
    )
    return MIXERS[backbone](config, LayerSpec.from_config(config, 0), ComputeConfig(), nnx.Rngs(0))


def assert_matches_torch(mixer, torch_layer, torch_weights):
    """Compare a loss and its gradients. `torch_layer` takes one document; `torch_weights` are by parameter path."""

    def compute_loss(mixer, x):
        return jax.numpy.sin(mixer(x, TWO_DOCUMENTS, None, None)[0]).sum()

    loss, (d_mixer, d_x) = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))(mixer, X)

    x = torch.tensor(X, requires_grad=True)
    output_weight = to_torch_weight(mixer.output.weight)
    expected = sum((torch_layer(document) @ output_weight.T).sin().sum() for document in x.split([5, 7], 1))
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), abs=1e-5)
    np.testing.assert_allclose(d_x, x.grad, atol=1e-5)
    for path, weight in torch_weights.items():
        np.testing.assert_allclose(attrgetter(path)(d_mixer)[...].T, weight.grad, atol=1e-5)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("backbone", ["lstm", "gru"])
def test_recurrent_layer_with_packed_documents_resets_its_state(backbone, causal):
    mixer = build_mixer(backbone, causal)
    state_dim = 6 if causal else 3
    network = getattr(torch.nn, backbone.upper())(8, state_dim, batch_first=True, bidirectional=not causal)
    suffixes = {"forwards": "l0"} if causal else {"forwards": "l0", "backwards": "l0_reverse"}
    torch_weights = {}
    for direction, suffix in suffixes.items():
        for torch_name, path in {"ih": f"{direction}.input.weight", "hh": f"{direction}.feedback"}.items():
            torch_weights[path] = getattr(network, f"weight_{torch_name}_{suffix}")
            torch_weights[path].data = to_torch_weight(attrgetter(path)(mixer))
            bias = getattr(network, f"bias_{torch_name}_{suffix}").data.zero_()
            if backbone == "lstm" and torch_name == "ih":
                bias[state_dim : 2 * state_dim] = 1  # the forget gate
    assert_matches_torch(mixer, lambda x: network(x)[0], torch_weights)


@pytest.mark.parametrize("causal", [True, False])
def test_convolution_with_packed_documents_pads_each_document(causal):
    mixer = build_mixer("conv", causal)
    torch_weights = {"up.weight": to_torch_weight(mixer.up.weight), "gate.weight": to_torch_weight(mixer.gate.weight)}

    def apply_convolution(x):
        kernel = torch.cat(list(torch_weights.values())).reshape(12, 3, 8).mT
        padded = torch.nn.functional.pad(x.mT, (2, 0) if causal else (1, 1))
        return torch.nn.functional.glu(torch.nn.functional.conv1d(padded, kernel).mT)

    assert_matches_torch(mixer, apply_convolution, torch_weights)
