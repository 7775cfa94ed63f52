"""One module per model architecture, with its Hugging Face and GGUF config keys and tensor names."""
