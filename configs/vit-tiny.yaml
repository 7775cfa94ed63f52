# A Vision Transformer for 28x28 images that trains in minutes on a CPU.
model:
  causal: false
  image_size: 28
  patch_size: 7
  layers: 4
  width: 128
  heads: 4
  mlp_width: 256
  activation: gelu
finetune:
  classification:
    batch_size: 128
    log_every: 100
    optimizer:
      name: muon
      learning_rate: 3e-3
