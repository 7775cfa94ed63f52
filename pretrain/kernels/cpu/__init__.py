"""Workarounds for the XLA:CPU compiler and runtime."""
