# A bidirectional LSTM, with a CRF for the ner head.
extends: lstm-lm
model:
  causal: false
  dropout: 0.3
objective:
  name: masked
tokenizer:
  vocab_size: 4096
finetune:
  ner:
    epochs: 8
    head.crf: true
    optimizer.learning_rate: 2e-3
