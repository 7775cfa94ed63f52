"""Data pipeline from input files to batches of token ids. Uses NumPy and Arrow, and never imports JAX."""
