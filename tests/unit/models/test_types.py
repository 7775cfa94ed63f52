from pretrain.config.model import ModelConfig
from pretrain.models.types import LayerSpec


def test_layer_spec_with_alternating_windows_and_partial_cross_attention_differs_by_layer():
    local_attention = {"window": 8, "global_every": 3, "positions": "rotary", "local_rope_theta": 100}
    config = ModelConfig(layers=4, encoder_layers=1, cross_layers=1, embedding_norm=True, **local_attention)
    assert [LayerSpec.from_config(config, index) for index in range(4)] == [
        LayerSpec(None, 10_000, False, "dot", "dense"),
        LayerSpec(8, 100, True, None, "dense"),
        LayerSpec(8, 100, True, None, "dense"),
        LayerSpec(None, 10_000, True, None, "dense"),
    ]
