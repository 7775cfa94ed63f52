"""The description of the devices that are present."""

from unittest import mock

from pretrain.distributed.process_group import ProcessGroup
from pretrain.sharding import hardware


def test_topology_with_a_weaker_host_has_its_memory_and_dtype():
    process_group = ProcessGroup(0, 2, lambda value: [value, False if isinstance(value, bool) else 30])
    with mock.patch.object(hardware, "get_local_memory_bytes", return_value=80):
        topology = hardware.detect_topology(process_group)
    assert (topology.memory_bytes, topology.has_bf16) == (30, False)
