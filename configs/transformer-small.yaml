# The original Transformer, at a size that learns to translate in minutes on a CPU.
model:
  encoder_layers: 3
  layers: 3
  width: 256
  heads: 4
  mlp_width: 512
  positions: sinusoidal
  scale_inputs: true
  embedding_scale: 2
  norm_place: post
  activation: relu
  dropout: 0.15
objective:
  name: spans
tokenizer:
  vocab_size: 6000
finetune:
  seq2seq:
    epochs: 6
    batch_size: 128
    seq_len: 256
    eval_every: 1000
    log_every: 100
    head.split_rate: 0.03
    optimizer:
      name: muon
      learning_rate: 3e-3
      warmup: 0.04
      weight_decay: 0.1
      beta2: 0.98
