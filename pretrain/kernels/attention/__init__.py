"""Attention over packed rows: the reference, a portable kernel, and fused kernels for GPUs and TPUs."""
