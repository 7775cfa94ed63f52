"""The capabilities of devices: their memory, their peak FLOPS, their interconnect and their support for bf16."""

import timeit
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pretrain.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from pretrain.distributed.runtime import GPU_MEMORY_FRACTION
from pretrain.sharding.mesh import get_interconnect_domain

GIB = 2**30
TPU_MEMORY_FRACTION = 0.96


class DeviceSpec(NamedTuple):
    """One JAX device, from its vendor's data sheet."""

    kind: str  # a substring of its `device_kind`
    teraflops: float  # dense bf16
    memory_gib: float
    interconnect_domain_size: int  # the maximum number of devices with fast links between them


# A device uses the first entry that matches.
DEVICE_SPECS = {
    "h100-pcie": DeviceSpec("H100 PCIe", 756, 79.6, 8),
    "h100-nvl": DeviceSpec("H100 NVL", 835, 93.6, 8),
    "h100": DeviceSpec("H100", 989, 79.6, 8),
    "h200": DeviceSpec("H200", 989, 140.4, 8),
    "a100-40gb": DeviceSpec("A100-SXM4-40GB", 312, 40, 8),
    "a100": DeviceSpec("A100", 312, 80, 8),
    "v4": DeviceSpec("TPU v4", 275, 32, 4096),
    "v5e": DeviceSpec("TPU v5 lite", 197, 16, 256),
    "v5p": DeviceSpec("TPU v5", 459, 95, 8960),
    "v6e": DeviceSpec("TPU v6", 918, 32, 256),
}


class DeviceTopology(NamedTuple):
    """All the devices of a job."""

    device_count: int
    interconnect_domain_size: int
    memory_bytes: float | None  # that JAX may use on each device; None on CPUs
    has_bf16: bool
    platform: str


def build_topology(name: str, device_count: int) -> DeviceTopology:
    """Describe `device_count` devices of the kind `DEVICE_SPECS[name]`, which need not be present."""
    spec = DEVICE_SPECS[name]
    platform = "tpu" if spec.kind.startswith("TPU") else "gpu"
    memory_bytes = (TPU_MEMORY_FRACTION if platform == "tpu" else GPU_MEMORY_FRACTION) * spec.memory_gib * GIB
    return DeviceTopology(device_count, min(device_count, spec.interconnect_domain_size), memory_bytes, True, platform)


def detect_topology(process_group: ProcessGroup = SINGLE_PROCESS) -> DeviceTopology:
    """Describe the devices of the job. Call it on every process of `process_group`; all get the same result."""
    memory_bytes = min(process_group.all_gather_json(get_local_memory_bytes() or 0)) or None
    has_bf16 = select_fastest_dtype(process_group) == "bfloat16"
    return DeviceTopology(*get_device_counts(), memory_bytes, has_bf16, jax.default_backend())


def get_device_counts() -> tuple[int, int]:
    """Return the number of devices in the whole job, and in its smallest interconnect domain."""
    return jax.device_count(), min(Counter(map(get_interconnect_domain, jax.devices())).values())


def select_fastest_dtype(process_group: ProcessGroup = SINGLE_PROCESS) -> str:
    """Return "bfloat16" if the devices of every process support it natively, and otherwise "float32"."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        cpu_info = Path("/proc/cpuinfo")
        has_bf16 = cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    else:
        has_bf16 = device.platform == "tpu" or float(getattr(device, "compute_capability", "8")) >= 8
    return "bfloat16" if all(process_group.all_gather_json(has_bf16)) else "float32"


def get_length_multiple() -> int:
    """Return the number by which a row's length must be divisible, for the fused attention kernels."""
    return {"cpu": 8, "tpu": 128}.get(jax.default_backend(), 64)


def get_local_memory_bytes() -> int | None:
    """Return the memory that JAX may use on this process's first accelerator, or None on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def get_peak_flops(dtype: str) -> float:
    """Return the peak FLOPS of the whole job: from `DEVICE_SPECS`, or else measured on one large matmul in `dtype`."""
    device = jax.local_devices()[0]
    for spec in DEVICE_SPECS.values():
        if spec.kind in device.device_kind:
            return spec.teraflops * 1e12 * jax.device_count()
    is_cpu = device.platform == "cpu"
    size = 1024 if is_cpu else 8192
    x = jax.device_put(np.ones((size, size), jnp.dtype(dtype)))
    multiply = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=jnp.float32))
    seconds = min(timeit.repeat(lambda: multiply(x).block_until_ready(), number=1, repeat=5))
    # All the CPU devices of a process share its cores.
    return 2 * size**3 / seconds * (jax.process_count() if is_cpu else jax.device_count())
