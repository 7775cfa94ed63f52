"""Tiny language models with random parameters, and packed inputs for them."""

from functools import cache

import jax
import numpy as np
from flax import nnx

from pretrain.config.run import load_config
from pretrain.models.block import MIXERS
from pretrain.models.language_model import LanguageModel
from pretrain.models.types import ComputeConfig, ModelInputs
from tests.support.runs import get_backbone_overrides

LOCAL_ATTENTION = {"model.window": 4, "model.global_every": 2, "model.qk_norm": True}
UNIVERSAL_TRANSFORMER = {"model.positions": "relative", "model.relative_reach": 3, "model.share_layers": True}
MODELS = {
    **{
        f"{name} {preset}": (preset, get_backbone_overrides(name))
        for name in MIXERS
        for preset in ("gpt2-tiny", "t5-tiny")
    },
    "conv of even size": ("bert-tiny", get_backbone_overrides("conv") | {"model.kernel_size": 4}),
    "local llama": ("llama-tiny", LOCAL_ATTENTION),
    "universal llama": ("llama-tiny", UNIVERSAL_TRANSFORMER),
    "original transformer": ("transformer-small", {"model.layers": 1, "model.encoder_layers": 1}),
    "bert": ("bert-tiny", {}),
    "local bert": ("bert-tiny", LOCAL_ATTENTION | {"model.positions": "rotary"}),
}
GENERATIVE_MODELS = [name for name, (preset, _) in MODELS.items() if preset != "bert-tiny"]
TOKENS, SOURCE = np.random.default_rng(0).integers(1, 50, (2, 1, 20))


def load_model_config(preset, overrides):
    """Return a config with a width of 32, a vocabulary of 50 and 128 positions."""
    defaults = {"model.width": 32, "model.init_std": 0.3, "model.embedding_scale": 1}
    return load_config(preset, defaults | overrides)[0].model.resolve_sizes(50, 128)


def build_model(preset, overrides, compute=ComputeConfig()):  # noqa: B008
    return LanguageModel(load_model_config(preset, overrides), compute, nnx.Rngs(0))


@cache
def get_model(name):
    return build_model(*MODELS[name])


@jax.jit
def compute_logits(model, inputs, dropout_keys=None):
    return model.compute_logits(model.backbone(inputs, dropout_keys).hidden)


def pack_row(*documents, source=None):
    """Pack `documents` into one row of 20 tokens. The fixed length lets each model compile once."""
    columns = [
        (token, position, segment) for segment, ids in enumerate(documents, 1) for position, token in enumerate(ids)
    ]
    arrays = np.array(columns + [(7, 0, 0)] * (20 - len(columns))).T[:, None]
    return ModelInputs(*arrays, source=source and pack_row(*source))
