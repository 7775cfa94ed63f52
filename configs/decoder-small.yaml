# The recommended decoder, at a size that trains in minutes on a CPU.
extends: decoder-tiny
steps: 1000
seq_len: 256
eval_every: 250
model:
  layers: 4
  width: 256
tokenizer:
  vocab_size: 8192
  sample_mb: 20
checkpoint:
  every: 250
