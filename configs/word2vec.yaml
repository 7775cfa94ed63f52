# Word2Vec skip-gram, with gensim's default hyperparameters.
epochs: 5
batch_size: 128
seq_len: 128
dtype: float32
log_every: 100
eval_every: 2000
model:
  layers: 0
  width: 100
  positions: none
  norm_place: post  # with no layers, post-norm means that the model has no norm
  tie_embeddings: false
  init_std: 0.01
objective:
  name: skip_gram
tokenizer:
  kind: word
  vocab_size: 200_000
  sample_mb: 200
optimizer:
  learning_rate: 0.01
  schedule: linear
  warmup: 0
  weight_decay: 0
  beta2: 0.999
  clip: 0
checkpoint:
  every: 2000
