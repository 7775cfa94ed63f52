"""The logits and the attention weights of a model for a single input."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pretrain.conversion.source import ModelSource
from pretrain.data.readers.images import ImagePatches, PatchGrid, parse_image
from pretrain.errors import UserError
from pretrain.generation.generate import compute_padded_logits
from pretrain.inference.text_generator import require_language_model, validate_token_ids
from pretrain.kernels.attention.reference import compute_attention, compute_attention_weights
from pretrain.kernels.types import KernelSet
from pretrain.models.params import Params
from pretrain.models.types import ComputeConfig, ModelInputs


def compute_logits(source: ModelSource, model: Any, inputs: Any, target: str | Sequence[int]) -> np.ndarray:
    """Run `model` on a text, token ids or an image. `Model.logits` documents the arguments and the shapes."""
    config = source.config
    if source.readout and config.image_size:
        try:
            patches = np.asarray(ImagePatches(parse_image(inputs), PatchGrid(config.image_size, config.patch_size)))
        except ValueError as error:
            raise UserError(f"Cannot use that image: {error}.") from error
        logits, _ = model(ModelInputs.from_tokens(patches[None]), 1, None)
        return np.asarray(logits)[0, 0]
    require_language_model(source)
    ids = validate_token_ids(config, source.encode_text(inputs) if isinstance(inputs, str) else list(inputs))
    if not config.encoder_config:
        if len(target):
            raise UserError("Only an encoder-decoder takes a target. Remove that argument.")
        return compute_padded_logits(model, ids)
    target_ids = source.tokenizer.encode(target) if isinstance(target, str) else target
    decoder_ids = validate_token_ids(config, [source.tokenizer.special_ids.pad, *target_ids])
    return compute_padded_logits(model, decoder_ids, source_ids=ids)


def compute_attention_maps(source: ModelSource, params: Params, ids: list[int]) -> np.ndarray:
    """Return the attention weights [layers, heads, length, length], recorded during an uncompiled forward pass."""
    config = source.config
    if not config.is_transformer or config.model_type not in ("encoder", "decoder") or config.image_size:
        raise UserError("Attention maps require an encoder-only or decoder-only Transformer for text.")
    attention_maps = []

    def record_attention(q: Any, k: Any, v: Any, segments: Any, config: Any, keys: Any, extra_inputs: Any) -> jax.Array:
        weights = compute_attention_weights(config, q, k.swapaxes(1, 2), segments, 0, extra_inputs)
        attention_maps.append(weights.reshape(-1, len(ids), len(ids)))
        return compute_attention(q, k, v, segments, config, keys, extra_inputs)

    model = source.build_abstract_model(ComputeConfig(kernels=KernelSet(attention=record_attention))).bind(params)
    with jax.disable_jit():
        model.backbone(ModelInputs.from_tokens(np.array([ids])))
    return np.array(attention_maps)
