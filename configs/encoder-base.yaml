# The recommended encoder: 110M parameters, 10B training tokens. Hyperparameters are extrapolated.
# All sizes export as ModernBERT.
steps: 40_000
batch_size: 512
seq_len: 512
model:
  layers: 12
  width: 768
  heads: 12
  causal: false
  window: 65
  global_every: 3
  positions: rotary
  embedding_norm: true
  activation: gelu
  gated: true
  bias: false
  residual_init: zero
objective:
  name: masked
  mask_rate: 0.3
tokenizer:
  vocab_size: 32_768
optimizer:
  name: muon
  learning_rate: null  # derived from model.width
  warmup: 0.01
  decay: 0.6
  weight_decay: 0.05
  beta1: 0.8
