"""The Python API: one module for each CLI command."""
