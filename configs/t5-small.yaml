# T5-small, with span corruption and a budget of 34B tokens.
extends: t5-base
model:
  encoder_layers: 6
  layers: 6
  width: 512
  heads: 8
optimizer:
  learning_rate: 9e-4
