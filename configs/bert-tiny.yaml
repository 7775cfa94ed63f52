# A BERT that trains in seconds on a CPU.
extends: bert-base
steps: 200
batch_size: 16
seq_len: 128
eval_every: 100
eval_tokens: 100_000
model:
  layers: 2
  width: 128
  heads: 4
  dropout: 0
tokenizer:
  vocab_size: 4096
  sample_mb: 5
optimizer:
  learning_rate: 2e-3
  schedule: stable_decay
  warmup: 0.05
  beta2: 0.98
checkpoint:
  every: 100
