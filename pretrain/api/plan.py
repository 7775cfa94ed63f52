"""The `plan` command: estimates the memory, throughput and duration of a pretraining run."""

import re
from dataclasses import dataclass
from pathlib import Path

from pretrain.config.loading import Overrides
from pretrain.config.run import load_config
from pretrain.data.tokenization.loading import load_tokenizer
from pretrain.errors import UserError
from pretrain.models.factory import build_abstract_model
from pretrain.planner.flops import count_flops_per_token
from pretrain.planner.memory import MemoryModel
from pretrain.planner.strategy import MEMORY_HEADROOM, select_strategy
from pretrain.sharding.hardware import DEVICE_SPECS, GIB, build_topology
from pretrain.tasks.objectives.registry import OBJECTIVES, validate_objective

DEFAULT_MFU = 0.4


@dataclass(frozen=True)
class PlanReport:
    """The result of `pretrain.plan`. The field names are the keys of `pretrain plan --json`."""

    parameters: int
    devices: str
    mesh: dict[str, int]
    micro_batch: int
    """The number of rows in a micro-batch on each batch shard."""
    accumulation: int
    """The number of gradient accumulation steps."""
    remat: bool
    memory_gib: dict[str, float]
    """The peak memory on each device, by component and in `total`."""
    usable_gib: float
    fits: bool
    advice: str
    """The config change to make if the run is out of memory."""
    mfu: float
    tokens_per_second: float
    tokens: int | None
    """None if the run's length is in epochs, and so depends on the data."""
    hours: float | None
    device_hours: float | None

    def __str__(self) -> str:
        components = ", ".join(f"{name} {size:.1f}" for name, size in self.memory_gib.items() if name != "total")
        headroom = f"of {self.usable_gib:.1f} GiB, {MEMORY_HEADROOM:.0%} is headroom"
        duration = f"{1e9 / self.tokens_per_second / 3600:.3g} hours per billion tokens; set steps to get the total"
        if self.tokens:
            duration = f"{self.hours:,.1f} hours for {self.tokens:,} tokens, or {self.device_hours:,.0f} device-hours"
        lines = {
            "Parameters": f"{self.parameters:,}",
            "Devices": self.devices,
            "Mesh": " ".join(f"{axis}={size}" for axis, size in self.mesh.items()),
            "Micro-batch": f"{self.micro_batch} row(s) per replica, {self.accumulation} accumulation step(s)",
            "Remat": "yes" if self.remat else "no",
            "Memory": f"{self.memory_gib['total']:.1f} GiB on each device: {components}",
            "Fits": f"yes: {headroom}" if self.fits else f"NO: {headroom}. {self.advice}",
            "Speed": f"{self.tokens_per_second:,.0f} tokens/s, assuming an MFU of {self.mfu:.0%}",
            "Time": duration,
        }
        return "\n".join(f"{name:<12} {text}" for name, text in lines.items())


def plan(config: str | Path, devices: str, overrides: Overrides = (), *, mfu: float = DEFAULT_MFU) -> PlanReport:
    """Estimate the mesh, memory and duration of a pretraining run, with the same logic that `train` uses.

    Args:
        config: A preset name or the path of a YAML file.
        devices: A device kind and a count, such as `h100:64`. TPUs are counted in chips. No device has to be present.
        overrides: Config values, as a mapping or as `key=value` strings.
        mfu: The assumed model FLOPs utilization, in (0, 1].

    Returns:
        The estimates. `str()` formats them as a table.

    Raises:
        UserError: If an argument is invalid, or the model or the batch cannot be sharded over the devices.
    """
    match = re.fullmatch(r"(?:tpu-?)?([\w-]+):([1-9]\d{0,5})", devices.strip().lower())
    if not match or match[1] not in DEVICE_SPECS:
        kinds = ", ".join(DEVICE_SPECS)
        expected = "KIND:COUNT, such as h100:64, with at most 999999 devices"
        raise UserError(f"--devices {devices} must be {expected}. The kinds are {kinds}.")
    if not 0 < mfu <= 1:
        raise UserError(f"--mfu {mfu} must be greater than 0 and at most 1, such as {DEFAULT_MFU}.")
    run_config, _ = load_config(config, overrides)
    validate_objective(run_config.objective, run_config.model)
    run_config.validate_seq_len()
    tokenizer = run_config.tokenizer
    vocab_size = load_tokenizer(tokenizer.path).vocab_size if tokenizer.path else tokenizer.vocab_size
    run_config = run_config.resolve_sizes(vocab_size)
    target_fraction = OBJECTIVES[run_config.objective.name].get_target_fraction(run_config.objective)

    device_name, device_count = match[1], int(match[2])
    topology = build_topology(device_name, device_count)
    abstract_model = build_abstract_model(run_config.resolved_model, next_sentence=run_config.objective.next_sentence)
    memory_model = MemoryModel(run_config, abstract_model, topology, target_fraction)
    strategy = select_strategy(run_config, memory_model, topology)
    accumulation_steps = strategy.get_accumulation_steps(run_config)
    micro_batch_size = run_config.batch_size // (strategy.mesh_shape.batch_shard_count * accumulation_steps)
    memory = memory_model.estimate(strategy.mesh_shape, micro_batch_size, strategy.remat)
    peak_flops = device_count * DEVICE_SPECS[device_name].teraflops * 1e12
    tokens_per_second = mfu * peak_flops / count_flops_per_token(abstract_model, run_config.seq_len, target_fraction)
    token_count = run_config.steps and run_config.steps * run_config.batch_size * run_config.seq_len
    hours = token_count and token_count / tokens_per_second / 3600
    return PlanReport(
        parameters=abstract_model.param_count,
        devices=f"{device_count} x {device_name}",
        mesh=strategy.mesh_shape._asdict(),
        micro_batch=micro_batch_size,
        accumulation=accumulation_steps,
        remat=strategy.remat,
        memory_gib={name: size / GIB for name, size in (memory._asdict() | {"total": memory.total}).items()},
        usable_gib=(topology.memory_bytes or 0) / GIB,
        fits=micro_batch_size * run_config.seq_len <= strategy.max_micro_batch_tokens,
        advice=strategy.get_oom_hint(accumulation_steps, micro_batch_size),
        mfu=mfu,
        tokens_per_second=tokens_per_second,
        tokens=token_count,
        hours=hours,
        device_hours=hours and hours * device_count,
    )
