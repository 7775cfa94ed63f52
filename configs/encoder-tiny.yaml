# The recommended encoder, at a size that trains in seconds on a CPU.
extends: encoder-base
steps: 200
batch_size: 16
seq_len: 128
eval_every: 100
eval_tokens: 100_000
model:
  layers: 2
  width: 128
  heads: 4
  # Without a sliding window, a small encoder needs thousands of steps to learn to attend to neighboring tokens.
  window: 8
  global_every: 2
tokenizer:
  vocab_size: 4096
  sample_mb: 5
checkpoint:
  every: 100
