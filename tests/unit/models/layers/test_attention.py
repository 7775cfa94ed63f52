import jax
import numpy as np

from pretrain.models.types import LayerInputs, ModelInputs
from tests.support.models import TOKENS, UNIVERSAL_TRANSFORMER, build_model


def test_attention_with_shaw_positions_adds_a_key_for_each_clipped_offset():
    attention = build_model("gpt2-tiny", UNIVERSAL_TRANSFORMER | {"model.heads": 1}).backbone.blocks[0].mixer
    x = np.random.default_rng(0).normal(size=(1, 20, 32)).astype("float32")
    inputs = ModelInputs.from_tokens(TOKENS)
    q, k, v = (np.asarray(projection(x))[0] for projection in (attention.query, attention.key, attention.value))
    offset_keys = np.asarray(attention.offset_keys[...])
    scores = [
        [q[i] @ (k[j] + offset_keys[max(j - i, -3) + 3]) / 32**0.5 if j <= i else -np.inf for j in range(20)]
        for i in range(20)
    ]
    actual, _ = attention(x, LayerInputs(inputs.positions, inputs.segments), None, None)
    np.testing.assert_allclose(actual[0], attention.output(jax.nn.softmax(np.array(scores)) @ v), atol=1e-4)
