"""Utilities that depend on no other package of pretrain and do not import JAX."""
