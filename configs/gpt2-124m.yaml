# GPT-2 small, with a budget of 10B tokens.
steps: 20_000
batch_size: 512
seq_len: 1024
model:  # the other model keys default to GPT-2's values
  layers: 12
  width: 768
  heads: 12
tokenizer:
  vocab_size: 50_257
optimizer:
  learning_rate: 6e-4
  warmup: 0.035
