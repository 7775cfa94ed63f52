"""Compiler options and allocator settings for running compiled steps."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pretrain.kernels.cpu.ops import is_cpu_backend

COMPILER_OPTIONS: dict[str, Any] = {  # each platform ignores the others' options
    "xla_cpu_prefer_vector_width": 512,  # or the widest that the CPU supports
    "xla_gpu_enable_triton_gemm": False,  # matmuls go to cuBLAS, so that no Triton matmul is autotuned at start-up
}
M_TRIM_THRESHOLD = -1  # mallopt parameters, from malloc.h
M_MMAP_MAX = -4


@contextmanager
def disable_malloc_trim() -> Iterator[None]:
    """Make glibc keep freed memory on the CPU backend. Otherwise each step page-faults its whole scratch buffer."""
    if not is_cpu_backend() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    libc.mallopt(M_MMAP_MAX, 0)
    try:
        yield
    finally:
        libc.mallopt(M_TRIM_THRESHOLD, 2**26)
        libc.mallopt(M_MMAP_MAX, 2**16)
        libc.malloc_trim(0)
