# The recommended decoder: 370M parameters, 8B training tokens. Hyperparameters are extrapolated.
extends: decoder-base
steps: 16_000
batch_size: 256
seq_len: 2048
model:
  layers: 24
  width: 1024
  heads: 8
