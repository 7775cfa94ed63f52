# Gated convolutions with max pooling, for the classification head.
extends: lstm-lm
model:
  backbone: conv
  causal: false
  dropout: 0.3
objective:
  name: masked
finetune:
  classification:
    epochs: 4
    optimizer.learning_rate: 1e-3
