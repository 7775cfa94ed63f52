# The original Transformer: 63M parameters, for translation.
model:
  encoder_layers: 6
  layers: 6
  width: 512
  heads: 8
  positions: sinusoidal
  scale_inputs: true
  embedding_scale: 2
  norm_place: post
  activation: relu
  dropout: 0.1
objective:
  name: spans
tokenizer:
  vocab_size: 37_000
  sample_mb: 100
finetune:
  seq2seq:
    steps: 100_000
    batch_size: 1024
    seq_len: 256
    optimizer:  # the paper's peak learning rate and warmup, with linear instead of inverse square root decay
      learning_rate: 7e-4
      warmup: 0.04  # 4,000 steps
      weight_decay: 0
      beta2: 0.98
