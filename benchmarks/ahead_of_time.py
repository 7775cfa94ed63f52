"""Compile a preset's training step, with its Triton kernels, for H100s that need not exist.

It needs XLA's GPU compiler, which `make .venv/cuda-compiler` installs, on the PYTHONPATH, and JAX_PLATFORMS=cpu.
"""

import math
from functools import partial
from unittest import mock

import jax
import jax_triton
import numpy as np
from jax.experimental import topologies
from jax.sharding import NamedSharding

import pretrain
from pretrain.config.run import load_config
from pretrain.kernels.registry import build_kernel_set, list_candidates
from pretrain.models.factory import build_abstract_model
from pretrain.models.kernel_specs import build_kernel_specs
from pretrain.models.types import ComputeConfig
from pretrain.sharding.logical_axes import get_partition_spec
from pretrain.sharding.mesh import MeshShape, create_mesh
from pretrain.tasks.objectives.registry import create_objective
from pretrain.training.optimizers import Optimizer
from pretrain.training.train_step import TrainStep

DOCUMENTS_PER_ROW = 8
H100 = """gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84978434048
  cuda_compute_capability { major: 9 }
} platform_name: "CUDA" dnn_version_info { major: 9 minor: 13 } device_description_str: "NVIDIA H100 80GB HBM3"
"""


def build_abstract_step(preset, overrides, plan_report, mesh, platform, portable_operations=()):
    """Return the TrainStep that `plan_report` describes, with the first candidate kernels, and its arguments."""
    config, _ = load_config(preset, overrides)
    config = config.resolve_sizes(config.tokenizer.vocab_size)
    specs = build_kernel_specs(config.resolved_model, config.mesh, config.seq_len, DOCUMENTS_PER_ROW)
    kernels = {}
    names = {}
    for operation, spec in specs.items():
        is_portable = config.attention != "auto" or operation in portable_operations
        if not is_portable and (candidates := list_candidates(operation, spec, platform)):
            names[operation], kernels[operation] = next(iter(candidates.items()))
    compute = ComputeConfig("bfloat16", build_kernel_set(kernels, names), plan_report.remat)
    abstract_model = build_abstract_model(config.resolved_model, compute, next_sentence=config.objective.next_sentence)
    task = create_objective(config.objective, mock.Mock(), config.seq_len)
    train_step = TrainStep(
        task, abstract_model, Optimizer(config.optimizer, abstract_model.param_specs, "bfloat16"), mesh
    )

    def describe_rows(*shape, dtype="int32"):
        layout = plan_report.accumulation, config.batch_size // plan_report.accumulation
        sharding = NamedSharding(mesh, get_partition_spec(None, "batch"))
        return jax.ShapeDtypeStruct((*layout, *shape), dtype, sharding=sharding)

    lengths = dict.fromkeys(["tokens", "positions", "segments", "targets"], config.seq_len)
    if config.objective.name == "masked":
        target_count = math.ceil(config.objective.mask_rate * config.seq_len)
        lengths |= {"types": config.seq_len, "targets": target_count, "target_positions": target_count}
    if config.objective.next_sentence:
        lengths |= dict.fromkeys(["pair_starts", "pair_labels"], DOCUMENTS_PER_ROW)
    batch = {name: describe_rows(length) for name, length in lengths.items()}
    batch |= {"dropped": describe_rows(), "dropout_keys": describe_rows(2, dtype="uint32")}
    return train_step, (train_step.abstract_state, {}, batch, np.float32(0))


def compile_for_h100(preset, device_count, overrides, portable_operations=()):
    """Return the report of `pretrain plan`, the TrainStep that follows it, and the compiled step."""
    plan_report = pretrain.plan(preset, f"h100:{device_count}", overrides)
    topology = f"{max(device_count // 8, 1)}x1x{min(device_count, 8)}"
    devices = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=topology).devices
    mesh = create_mesh(MeshShape(**plan_report.mesh), devices)
    train_step, arguments = build_abstract_step(preset, overrides, plan_report, mesh, "gpu", portable_operations)
    with (
        mock.patch("jax.default_backend", return_value="gpu"),
        mock.patch("jax_triton.triton_call", partial(jax_triton.triton_call, compute_capability=90)),
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
    ):
        return plan_report, train_step, train_step.jitted.lower(*arguments).compile()
