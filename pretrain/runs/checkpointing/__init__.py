"""Atomic, checksummed checkpoints on top of Orbax."""
