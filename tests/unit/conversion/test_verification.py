"""The layer-by-layer forward pass that verifies exports."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from pretrain import PretrainError
from pretrain.config.model import ResolvedModelConfig
from pretrain.conversion.source import ModelSource
from pretrain.conversion.verification import assert_logits_close, compute_logits_by_layer
from pretrain.models.factory import build_abstract_model
from pretrain.models.types import ModelInputs
from pretrain.sharding.mesh import create_local_mesh


@pytest.mark.parametrize(
    "overrides", [{"encoder_layers": 2, "positions": "buckets"}, {"share_layers": True}], ids=["encoder", "shared"]
)
def test_logits_by_layer_match_the_full_model_and_load_one_block_at_a_time(overrides, tokenizer):
    config = ResolvedModelConfig(
        layers=2, width=16, heads=2, vocab_size=401, max_positions=8, init_std=0.3, **overrides
    )
    abstract_model = build_abstract_model(config)
    params = abstract_model.init_params(0, create_local_mesh())
    read_params = mock.Mock(side_effect=lambda names: {name: params[name] for name in names})
    source = ModelSource(config, False, tokenizer, Path(), read_params, compute_fingerprint=str)
    token_ids = np.array([[7, 400, 23, 9]], np.int32)
    inputs = ModelInputs.from_tokens(token_ids, source=token_ids if config.encoder_layers else None)
    model = abstract_model.bind(params)
    expected = model.compute_logits(model.backbone(inputs).hidden)
    np.testing.assert_allclose(compute_logits_by_layer(source, token_ids), expected, atol=1e-5)
    for call in read_params.call_args_list:
        assert len(set(re.findall(r"\S+\.blocks\.\d+", " ".join(call.args[0])))) <= 1


@pytest.mark.parametrize("value", [2.001, np.nan])
def test_assert_logits_close_with_a_large_or_nan_error_raises(value):
    assert_logits_close(np.array([1, 2.0001]), np.array([1, 2]))
    with pytest.raises(PretrainError, match="Export verification failed"):
        assert_logits_close(np.array([1, value]), np.array([1, 2]))
