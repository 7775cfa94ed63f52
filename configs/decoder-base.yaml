# The recommended decoder: 135M parameters, 3B training tokens. Hyperparameters are extrapolated.
# All sizes export as Qwen3.
steps: 12_000
batch_size: 256
seq_len: 1024
model:
  layers: 12
  width: 768
  heads: 6
  positions: rotary
  norm: rms
  norm_eps: 1e-6
  qk_norm: true
  activation: silu
  gated: true
  bias: false
  tie_embeddings: false
  residual_init: zero
  embedding_scale: 10
tokenizer:
  vocab_size: 32_768
optimizer:
  name: muon
  learning_rate: null  # derived from model.width
  warmup: 0.01
  decay: 0.6
  weight_decay: 0.05
  beta1: 0.8
