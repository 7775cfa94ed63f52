# A T5 that trains in seconds on a CPU.
extends: t5-base
steps: 200
batch_size: 16
seq_len: 128
eval_every: 100
eval_tokens: 100_000
model:
  encoder_layers: 2
  layers: 2
  width: 128
  heads: 4
tokenizer:
  kind: bpe
  vocab_size: 4096
  sample_mb: 5
optimizer:
  learning_rate: 3e-3
  warmup: 0.05
checkpoint:
  every: 100
