# A Llama that trains in seconds on a CPU.
extends: llama-1b
steps: 200
batch_size: 16
seq_len: 128
eval_every: 100
eval_tokens: 100_000
model:
  layers: 2
  width: 128
  heads: 4
  kv_heads: 2
  mlp_width: null  # derived from model.width
  rope_theta: 10_000
tokenizer:
  vocab_size: 4096
  sample_mb: 5
optimizer:
  learning_rate: 3e-3
checkpoint:
  every: 100
