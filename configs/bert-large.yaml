# BERT-large, with masked language modeling and next-sentence prediction.
extends: bert-base
model:
  layers: 24
  width: 1024
  heads: 16
