"""Configs of the training loop and the optimizer."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from pretrain.config.base import BaseConfig, Fraction, Seed, Size, Tag
from pretrain.errors import UserError

Beta = Annotated[float, Field(ge=0, lt=1)]


def _parse_step_range(text: str) -> range:
    match = re.fullmatch(r"([1-9]\d{0,15})(?:-(\d{1,16}))?", text)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


class TrainingConfig(BaseConfig):
    """The top-level keys of a run."""

    steps: Annotated[int, Field(gt=0, le=2**53)] | None = None
    """Number of optimizer steps."""
    epochs: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """Number of passes over the data, instead of `steps`. If neither is set, one epoch."""
    batch_size: Annotated[Size, Tag.FIXED_ON_RESUME, Tag.INFERENCE] = 32
    """Global batch size over all devices: packed rows in pretraining, examples in fine-tuning."""
    seq_len: Annotated[int, Field(ge=8, le=2**24), Tag.FIXED_ON_RESUME, Tag.INFERENCE] = 512
    """Sequence (context) length in tokens. In fine-tuning, the maximum length of an example."""
    seed: Annotated[Seed, Tag.FIXED_ON_RESUME] = 0
    """Random seed for initialization, data order, masking and dropout."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Tag.INFERENCE] = "auto"
    """Matmul dtype (mixed precision); `auto` is bfloat16 if the hardware supports it. Parameters are always fp32."""
    accumulation: Size | None = None
    """Gradient accumulation: micro-batches per step. Default: the fewest that fit in device memory."""
    remat: bool | None = None
    """Activation checkpointing: recompute each layer in the backward pass. Default: only if one row does not fit."""
    attention: Literal["auto", "portable"] = "auto"
    """`portable` disables all fused kernels, not only flash attention."""
    log_every: PositiveInt = 10
    """Steps between records in `metrics.jsonl`."""
    eval_every: PositiveInt = 500
    """Steps between evaluations on the validation set. The last step is always evaluated."""
    profile_steps: str | None = None
    """A step, or a range such as `10-12`, for which to write a profiler trace to `RUN/profile`."""

    @field_validator("profile_steps", mode="before")
    @classmethod
    def _validate_profile_steps(cls, steps: Any) -> str | None:
        if steps is not None and not _parse_step_range(str(steps)):
            raise UserError(f"profile_steps={steps} is not a step or a range of steps, such as 10-12.")
        return steps and str(steps)

    @property
    def profile_range(self) -> range:
        return _parse_step_range(self.profile_steps or "")


class OptimizerConfig(BaseConfig):
    """The `optimizer.*` keys, including the learning-rate schedule."""

    name: Literal["adamw", "muon"] = "adamw"
    """`muon` trains hidden matrices with Muon and all other parameters with AdamW, at the same learning rate."""
    learning_rate: PositiveFloat | None = None
    """Peak learning rate. Default: 0.1 / sqrt(`model.width`) for Muon; 0.46 / `model.width`, up to 0.003, for AdamW.

    Fine-tuning has a different default.
    """
    schedule: Literal["stable_decay", "cosine", "linear"] = "stable_decay"
    """Learning-rate schedule after warmup. `stable_decay` is warmup-stable-decay (WSD)."""
    warmup: NonNegativeFloat = 0.05
    """Linear warmup, in steps or, if below 1, as a fraction of the run. It must not exceed the run."""
    decay: Fraction = 0.3
    """Fraction of the run during which `stable_decay` decays (the cooldown)."""
    final_rate: Fraction = 0.0
    """Final (minimum) learning rate, as a fraction of `learning_rate`."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled weight decay of matrices and embeddings. Biases and norm scales have none."""
    beta1: Beta = 0.9
    """AdamW decay rate of the first moment."""
    beta2: Beta = 0.95
    """AdamW decay rate of the second moment."""
    eps: PositiveFloat = 1e-8
    """AdamW epsilon."""
    momentum: Beta = 0.95
    """Muon's Nesterov momentum."""
    clip: NonNegativeFloat = 1.0
    """Gradient clipping: the maximum global gradient norm. 0 disables it."""
