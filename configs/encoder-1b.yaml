# The recommended encoder: 1.1B parameters, 42B training tokens. Hyperparameters are extrapolated.
extends: encoder-base
steps: 40_000
batch_size: 2048
seq_len: 512
model:
  layers: 20
  width: 2048
  heads: 16
