# A small Vision Transformer with a text decoder, for image captioning with the seq2seq head.
model:
  image_size: 28
  patch_size: 7
  encoder_layers: 4
  layers: 2
  width: 128
  heads: 4
  mlp_width: 256
  activation: gelu
tokenizer:
  vocab_size: 4096
finetune:
  seq2seq:
    batch_size: 64
    seq_len: 128
    log_every: 100
    optimizer:
      name: muon
      learning_rate: 3e-3
