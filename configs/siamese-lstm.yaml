# A bidirectional LSTM, with max pooling for the embedding head.
extends: lstm-lm
model:
  causal: false
  layers: 1
  dropout: 0.1
objective:
  name: masked
tokenizer:
  vocab_size: 4096
finetune:
  embedding:
    epochs: 5
    head.pooling: max
    optimizer.learning_rate: 2e-3
