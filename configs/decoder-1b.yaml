# The recommended decoder: 1.2B parameters, 22B training tokens. Hyperparameters are extrapolated.
extends: decoder-base
steps: 21_000
batch_size: 512
seq_len: 2048
model:
  layers: 22
  width: 2048
  heads: 16
  kv_heads: 8
