"""The config of the device mesh."""

from pretrain.config.base import BaseConfig, Size


class MeshConfig(BaseConfig):
    data: Size | None = None
    """Data parallelism: the number of model replicas. Default: all devices that the other axes do not use."""
    fsdp: Size | None = None
    """Fully sharded data parallelism (FSDP, ZeRO-3): devices over which parameters and optimizer state are sharded.

    Default: the devices of one fast interconnect, or more if memory requires it.
    """
    tensor: Size = 1
    """Tensor parallelism: devices over which each matmul is sharded."""
    context: Size = 1
    """Context (sequence) parallelism: devices over which each row is sharded. Like `fsdp`, it shards parameters."""
