"""The MLP of a Transformer block."""
