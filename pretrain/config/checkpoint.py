"""Configs of checkpointing and experiment tracking."""

from pydantic import PositiveInt

from pretrain.config.base import BaseConfig


class CheckpointConfig(BaseConfig):
    every: PositiveInt = 500
    """Steps between checkpoints. The last step is always saved."""
    keep: PositiveInt = 2
    """Number of latest checkpoints to keep; at least 2 are kept. So is the one with the best validation metric."""


class TrackingConfig(BaseConfig):
    tensorboard: bool = True
    """Write TensorBoard events to `RUN/tensorboard`."""
    wandb: str | None = None
    """Weights & Biases project to log to. Requires the `wandb` extra."""
