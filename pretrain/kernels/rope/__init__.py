"""Rotary position embeddings (RoPE), with the optional QK-norm before them."""
