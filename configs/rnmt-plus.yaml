# A small RNMT+: a bidirectional LSTM encoder, an LSTM decoder and multi-head additive attention.
extends: transformer-small
model:
  backbone: lstm
  encoder_layers: 2
  layers: 3
  mlp_width: null  # derived from model.width
  cross_attention: additive
  cross_layers: 1
  head_width: 32
  positions: none
  norm_place: pre
