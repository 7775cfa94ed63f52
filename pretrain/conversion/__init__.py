"""Import and export of models: Hugging Face, GGUF, StableHLO and word2vec."""
