"""One configurable stack of blocks, which implements BERT, GPT-2, Llama, T5, ViT, RNNs and convolutional networks."""
