"""The mesh's shape, and the arrangement of devices that are not present."""

from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.config.mesh import MeshConfig
from pretrain.sharding.global_batch import get_batch_shard_count
from pretrain.sharding.logical_axes import LOGICAL_AXIS_RULES
from pretrain.sharding.mesh import MESH_AXES, MeshShape, build_device_grid, create_local_mesh, create_mesh


def test_mesh_axes_cover_the_config_and_the_rule_table():
    assert MESH_AXES == ("data", "fsdp", "context", "tensor")
    assert set(MESH_AXES) == set(MeshConfig.model_fields) == set().union(*LOGICAL_AXIS_RULES.values())
    assert MeshShape(data=2, fsdp=3, tensor=5, context=7).axis_sizes == (2, 3, 7, 5)


def test_shard_counts_follow_the_rule_table(monkeypatch):
    shape = MeshShape(data=2, fsdp=3, tensor=5, context=7)
    assert (shape.batch_shard_count, shape.get_shard_count("embed"), shape.get_shard_count("vocab")) == (6, 21, 1)
    monkeypatch.setitem(LOGICAL_AXIS_RULES, "batch", ("data", "tensor"))
    assert shape.batch_shard_count == 10
    assert get_batch_shard_count(create_mesh(MeshShape(fsdp=4, tensor=2))) == 2


def test_local_mesh_on_a_later_process_uses_its_first_device():
    devices = jax.devices()
    with mock.patch("jax.local_devices", return_value=devices[4:]):
        mesh = create_local_mesh()
    assert list(mesh.devices.flat) == [devices[4]] and mesh.axis_names == MESH_AXES


@given(st.permutations(range(32)))
def test_device_grid_on_gpus_crosses_hosts_only_on_the_data_axis(device_ids):
    devices = [
        SimpleNamespace(platform="gpu", id=device_id, process_index=device_id, slice_index=index // 8)
        for index, device_id in enumerate(device_ids)
    ]
    grid = build_device_grid(MeshShape(4, 2, 2, 2).axis_sizes, devices)
    assert all(len({device.slice_index for device in replica.flat}) == 1 for replica in grid)


@pytest.mark.parametrize("shape", [MeshShape(2, 8, 2), MeshShape(1, 16, 2)])
def test_device_grid_on_two_tpu_slices_has_adjacent_tensor_groups(shape):
    locations = [(slice_index, x, y) for slice_index in range(2) for x in range(4) for y in range(4)]
    attributes = {"platform": "tpu", "device_kind": "TPU v5 lite", "core_on_chip": 0}
    devices = [
        mock.NonCallableMock(
            id=index, process_index=index // 4, slice_index=slice_index, coords=(x, y, 0), **attributes
        )
        for index, (slice_index, x, y) in enumerate(locations)
    ]
    grid = build_device_grid(shape.axis_sizes, devices)
    assert sorted(device.id for device in grid.flat) == list(range(32))
    for first, second in grid.reshape(-1, 2):
        assert first.slice_index == second.slice_index and abs(np.subtract(first.coords, second.coords)).sum() == 1
    assert all(len({device.slice_index for device in half}) == 1 for half in grid.reshape(2, -1))
