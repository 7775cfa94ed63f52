# A small ConvS2S: gated convolutions, with attention in every decoder layer.
extends: transformer-small
model:
  backbone: conv
  heads: 1
  mlp_width: null  # derived from model.width
  positions: learned
  scale_inputs: false
  norm_place: pre
