# BERT-base, with masked language modeling and next-sentence prediction.
steps: 1_000_000
batch_size: 256
seq_len: 512
eval_every: 5000
model:
  layers: 12
  width: 768
  heads: 12
  causal: false
  token_types: 2
  norm_place: post
  norm_eps: 1e-12
  embedding_norm: true
  activation: gelu
  residual_init: plain
  # The paper also uses attention_dropout: 0.1, which the fused attention kernels do not support.
  dropout: 0.1
objective:
  name: masked
  next_sentence: true
tokenizer:
  vocab_size: 30_522
optimizer:
  learning_rate: 1e-4
  schedule: linear
  warmup: 0.01
  weight_decay: 0.01
  beta2: 0.999
  eps: 1e-6
checkpoint:
  every: 5000
