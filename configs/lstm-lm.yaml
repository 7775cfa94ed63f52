# An LSTM language model that trains in minutes on a CPU.
steps: 1000
batch_size: 32
seq_len: 128
eval_every: 250
eval_tokens: 100_000
model:
  backbone: lstm
  layers: 2
  width: 256
  positions: none
  embedding_scale: 2
tokenizer:
  vocab_size: 8192
optimizer:
  name: muon
  learning_rate: null  # derived from model.width
  warmup: 0.01
  decay: 0.6
checkpoint:
  every: 250
