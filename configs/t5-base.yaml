# T5-base, with span corruption and a budget of 34B tokens.
steps: 524_288
batch_size: 128
seq_len: 512
eval_every: 5000
model:
  encoder_layers: 12
  layers: 12
  width: 768
  heads: 12
  positions: buckets
  scale_attention: false
  scale_outputs: true
  embedding_scale: 50
  norm: rms
  norm_eps: 1e-6
  activation: relu
  bias: false
objective:
  name: spans
tokenizer:
  kind: unigram
  vocab_size: 32_000  # 100 sentinel tokens are added to this
optimizer:  # the paper uses Adafactor and dropout
  learning_rate: 6e-4
  warmup: 0.01
  weight_decay: 0
checkpoint:
  every: 5000
