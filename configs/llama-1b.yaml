# The layer sizes of Llama 3.2 1B, with a budget of 26B tokens.
steps: 25_000
batch_size: 256
seq_len: 4096
model:
  layers: 16
  width: 2048
  heads: 32
  kv_heads: 8
  mlp_width: 8192
  positions: rotary
  rope_theta: 500_000
  norm: rms
  activation: silu
  gated: true
  bias: false
tokenizer:
  vocab_size: 128_256
  sample_mb: 200
optimizer:
  learning_rate: 6e-4
