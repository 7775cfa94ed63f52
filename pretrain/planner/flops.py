"""Counts the FLOPs of a training step, for MFU and for time estimates."""

from pretrain.models.abstract_model import AbstractModel
from pretrain.models.backbone import Backbone
from pretrain.models.block import Block


def list_layer_lengths(backbone: Backbone, seq_len: float, target_fraction: float) -> list[tuple[Block, float]]:
    """Return the block of each layer with its sequence length. In an encoder-decoder, `seq_len` is the encoder's."""
    if not backbone.encoder:
        return [(block, seq_len) for block in backbone.layers]
    encoder_layers = [(block, seq_len) for block in backbone.encoder.layers]
    return encoder_layers + [(block, target_fraction * seq_len) for block in backbone.layers]


def count_flops_per_token(abstract_model: AbstractModel, seq_len: float, target_fraction: float) -> float:
    """Count the forward and backward matmul FLOPs for one token. As usual for MFU, recomputation is excluded.

    Args:
        abstract_model: The model.
        seq_len: The length of a row. In an encoder-decoder, the length of the source.
        target_fraction: The number of positions that need vocabulary logits, divided by `seq_len`.

    Returns:
        The mean FLOPs per token. In an encoder-decoder, both source and target tokens are counted.
    """
    backbone = abstract_model.module.backbone
    layers = list_layer_lengths(backbone, seq_len, target_fraction)
    layer_flops = sum(block.count_flops(length, seq_len) for block, length in layers)
    logit_flops = 2 * target_fraction * seq_len * backbone.config.width * backbone.config.vocab_size
    token_count = seq_len * (1 + target_fraction) if backbone.encoder else seq_len
    return 3 * (layer_flops + logit_flops) / token_count  # the backward pass costs twice the forward pass
