# The recommended encoder: 340M parameters, 21B training tokens. Hyperparameters are extrapolated.
extends: encoder-base
steps: 40_000
batch_size: 1024
seq_len: 512
model:
  layers: 24
  width: 1024
  heads: 16
