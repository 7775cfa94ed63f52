"""Assembles the Trainer of any task: execution plan, kernels, model, optimizer and evaluators."""

import logging
from functools import partial
from typing import Any

import jax
import numpy as np

from pretrain.config.model import ModelConfig
from pretrain.config.run import BaseRunConfig, FinetuneConfig
from pretrain.distributed.process_group import ProcessGroup
from pretrain.kernels.registry import select_kernels
from pretrain.models.factory import build_abstract_model
from pretrain.models.kernel_specs import build_kernel_specs
from pretrain.models.types import ComputeConfig
from pretrain.planner.flops import count_flops_per_token
from pretrain.planner.strategy import create_execution_plan
from pretrain.sharding.hardware import get_peak_flops
from pretrain.tasks.base import Task
from pretrain.training.data_loader import DataLoader
from pretrain.training.optimizers import Optimizer
from pretrain.training.state import BestMetricConfig
from pretrain.training.train_step import TrainStep
from pretrain.training.trainer import Trainer
from pretrain.utils.integers import ceil_div

log = logging.getLogger(__name__)

KERNEL_SAMPLE_TOKENS = 32_768  # candidate kernels are timed on this many training tokens


def build_trainer(
    task: Task, config: BaseRunConfig, data: DataLoader, process_group: ProcessGroup, **model_options: Any
) -> Trainer:
    """Plan a run for the present devices, and return its Trainer. Every process must call it.

    Args:
        task: The objective or head that defines the loss.
        config: A config whose sizes and learning rate are resolved.
        data: The training and validation data.
        process_group: The processes of the job, which must agree on memory, dtype and kernels.
        model_options: The keyword arguments of `build_abstract_model`, which select output layers and adapters.
    """
    model, target_fraction = config.resolved_model, data.target_fraction
    # The plan selects the dtype, kernels and remat of the final model from the parameter shapes of this one.
    portable_model = build_abstract_model(model, **model_options)
    longest_config = config.model_copy(update={"seq_len": data.max_row_length * data.source_length_ratio})
    create_plan = partial(create_execution_plan, longest_config, portable_model, target_fraction)
    dtype = create_plan(None, process_group).strategy.dtype  # this also validates the mesh

    has_lora, has_logits = any(spec.is_adapter for spec in portable_model.param_specs.values()), target_fraction > 0
    specs = build_kernel_specs(model, config.mesh, data.row_length, data.max_segments_per_row, has_lora, has_logits)
    sample_rows = np.arange(ceil_div(KERNEL_SAMPLE_TOKENS, longest_config.seq_len))
    kernels, kernel_names = select_kernels(
        specs if config.attention == "auto" else {}, dtype, partial(data.sample_segments, sample_rows), process_group
    )
    plan = create_plan(list(kernel_names), process_group)  # fused kernels need less memory

    abstract_model = build_abstract_model(model, ComputeConfig(dtype, kernels, plan.strategy.remat), **model_options)
    optimizer = Optimizer(config.optimizer, abstract_model.param_specs, dtype, model.embedding_scale)
    train_step = TrainStep(task, abstract_model, optimizer, plan.mesh)
    flops = count_flops_per_token(abstract_model, data.row_length * data.source_length_ratio, target_fraction)
    patience = config.patience if isinstance(config, FinetuneConfig) else None
    accumulation_steps, micro_batch_size = data.build_batch(plan, 1).layout.shape

    param_count = abstract_model.param_count
    trainable_count = sum(spec.size for spec in abstract_model.param_specs.values() if spec.trainable)
    trainable = f" ({trainable_count:,} trainable)" if trainable_count < param_count else ""
    remat = ", remat" if plan.strategy.remat else ""
    log.info(f"Model: {param_count:,} parameters{trainable}, {dtype}, {_describe_kernels(model, kernel_names)}{remat}")
    axes = " ".join(f"{axis}={size}" for axis, size in plan.mesh.shape.items())
    log.info(f"Devices: {plan.mesh.size} x {jax.devices()[0].device_kind} in {jax.process_count()} process(es), {axes}")
    log.info(f"Steps: {data.describe_steps(accumulation_steps)}")
    return Trainer(
        config=config,
        total_steps=data.total_steps,
        train_step=train_step,
        build_batch=partial(data.build_batch, plan),
        evaluators=data.create_evaluators(abstract_model, plan),
        best_metric=BestMetricConfig(task.goal, task.greater_is_better, isinstance(config, FinetuneConfig), patience),
        peak_tokens_per_second=get_peak_flops(dtype) / flops,
        oom_hint=plan.get_oom_hint(accumulation_steps, micro_batch_size),
        process_group=process_group,
    )


def _describe_kernels(model: ModelConfig, kernel_names: dict[str, str]) -> str:
    mixer = f"{kernel_names.get('attention', 'blockwise')} attention" if model.is_transformer else model.backbone
    others = [f"{name} {operation}" for operation, name in kernel_names.items() if operation != "attention"]
    return ", ".join([mixer if model.layers else "no layers", *others])
