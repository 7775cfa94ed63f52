import math

import jax
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import jaxprs_in_params

from pretrain.models.block import MLP_TYPES
from pretrain.models.factory import build_abstract_model
from pretrain.models.types import ModelInputs
from pretrain.planner.flops import count_flops_per_token
from tests.support.models import MODELS, load_model_config


def count_jaxpr_flops(jaxpr):
    flops = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            contracted_size = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
            flops += 2 * equation.outvars[0].aval.size * contracted_size
        repeat_count = equation.params["length"] if equation.primitive.name == "scan" else 1
        flops += repeat_count * sum(map(count_jaxpr_flops, jaxprs_in_params(equation.params)))
    return flops


@pytest.mark.parametrize("name", ["lstm gpt2-tiny", "gru t5-tiny", "conv t5-tiny", "original transformer"])
def test_count_flops_per_token_equals_the_matmuls_of_the_traced_model(name):
    config = load_model_config(*MODELS[name])
    abstract_model = build_abstract_model(config)
    target_len = 8 if config.encoder_layers else 32
    inputs = ModelInputs.from_tokens(np.ones((1, target_len), int), np.ones((1, 32), int))
    jaxpr = jax.make_jaxpr(lambda model: model.compute_logits(model.backbone(inputs).hidden))(abstract_model.module)
    forward_flops = count_jaxpr_flops(jaxpr.jaxpr)
    if config.is_transformer:  # MFU does not count the masked half of causal attention
        forward_flops -= config.layers * 2 * target_len**2 * config.heads * config.head_dim
    token_count = 32 + target_len if config.encoder_layers else 32
    assert count_flops_per_token(abstract_model, 32, target_len / 32) == pytest.approx(3 * forward_flops / token_count)


def test_count_flops_per_token_with_a_layer_that_reports_no_cost_raises(monkeypatch):
    class LayerWithoutCost(nnx.Module):
        def __init__(self, config, compute, rngs):
            pass

    monkeypatch.setitem(MLP_TYPES, "dense", LayerWithoutCost)
    with pytest.raises(AttributeError, match="count_flops"):
        count_flops_per_token(build_abstract_model(load_model_config("gpt2-tiny", {})), 32, 1.0)
