"""The run directory: metadata, checkpoints, metrics and reports."""
