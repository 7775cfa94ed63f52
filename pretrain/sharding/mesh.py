"""The device mesh, with its `data`, `fsdp`, `tensor` and `context` axes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from pretrain.config.mesh import MeshConfig
from pretrain.errors import UserError
from pretrain.sharding.logical_axes import get_shard_count


class MeshShape(NamedTuple):
    """The size of each mesh axis. These fields are the only list of the axes."""

    data: int = 1
    fsdp: int = 1
    tensor: int = 1
    context: int = 1

    @property
    def axis_sizes(self) -> tuple[int, ...]:
        """The sizes in the order of `MESH_AXES`."""
        return tuple(getattr(self, axis) for axis in MESH_AXES)

    @property
    def batch_shard_count(self) -> int:
        return self.get_shard_count("batch")

    def get_shard_count(self, logical_axis: str) -> int:
        return get_shard_count(logical_axis, self._asdict())


MESH_AXES = (*(axis for axis in MeshShape._fields if axis != "tensor"), "tensor")
"""The axes of the device grid. `tensor` communicates the most, so it is last and gets adjacent devices."""


def resolve_mesh_shape(config: MeshConfig, device_count: int, max_fsdp: int) -> MeshShape:
    """Resolve the axes that `config` leaves unset.

    If neither `data` nor `fsdp` is set, `fsdp` gets the largest size that divides `max_fsdp`, and `data` the rest.

    Raises:
        UserError: The sizes cannot have `device_count` as their product.
    """
    shape = MeshShape(**config.model_dump(exclude_none=True))
    remaining = max(device_count // math.prod(shape), 1)
    if not config.fsdp:
        shape = shape._replace(fsdp=remaining if config.data else math.gcd(remaining, max_fsdp))
    if not config.data:
        shape = shape._replace(data=max(device_count // math.prod(shape), 1))
    if math.prod(shape) != device_count:
        sizes = " x ".join(f"mesh.{axis}={size}" for axis, size in shape._asdict().items())
        raise UserError(
            f"{sizes} does not match the {device_count} device(s) found. Choose sizes whose product is {device_count}."
        )
    return shape


def create_mesh(shape: Sequence[int], devices: Sequence[Any] | None = None) -> Mesh:
    """Create a mesh on the first of `devices`, by default those of the whole job. `shape` is ordered as `MeshShape`."""
    grid = build_device_grid(MeshShape(*shape).axis_sizes, (devices or jax.devices())[: math.prod(shape)])
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * grid.ndim)  # parts of Optax fail on explicit axes


def create_local_mesh() -> Mesh:
    """Create a mesh of this process's first device, so that work on it involves no other process."""
    return create_mesh(MeshShape(), jax.local_devices())


def get_interconnect_domain(device: Any) -> int:
    """Return the index of the TPU slice, NVLink domain or CPU process of `device`. Links within one are fast."""
    if device.platform == "cpu":
        return device.process_index
    return getattr(device, "slice_index", 0 if device.platform == "tpu" else device.process_index)


def build_device_grid(axis_sizes: tuple[int, ...], devices: Sequence[Any]) -> np.ndarray:
    """Arrange `devices` so that only the leading axes, and as few as possible, cross between interconnect domains."""
    if devices[0].platform != "tpu":
        ordered = sorted(devices, key=lambda device: (get_interconnect_domain(device), device.process_index, device.id))
        return np.array(ordered).reshape(axis_sizes)
    slice_count = len(set(map(get_interconnect_domain, devices)))
    if slice_count == 1:
        return mesh_utils.create_device_mesh(axis_sizes, devices, allow_split_physical_axes=True)
    dcn_sizes: list[int] = []  # across slices; `ici_sizes` are those within a slice
    for size in axis_sizes:
        dcn_sizes.append(math.gcd(size, slice_count // math.prod(dcn_sizes)))
    ici_sizes = [size // dcn_size for size, dcn_size in zip(axis_sizes, dcn_sizes, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(ici_sizes, dcn_sizes, devices, allow_split_physical_axes=True)
