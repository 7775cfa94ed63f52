# The layer sizes of Llama 3 8B, with a budget of 168B tokens.
extends: llama-1b
steps: 40_000
batch_size: 512
seq_len: 8192
model:
  layers: 32
  width: 4096
  mlp_width: 14_336
  tie_embeddings: false
optimizer:
  learning_rate: 3e-4
