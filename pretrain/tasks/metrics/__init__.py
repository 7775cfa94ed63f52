"""Evaluation metrics, computed on the host without JAX."""
