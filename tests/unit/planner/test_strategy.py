from unittest import mock

import pretrain
from pretrain.config.run import load_config
from pretrain.models.factory import build_abstract_model
from pretrain.planner.strategy import create_execution_plan
from pretrain.sharding import hardware


def create_plan(config, topology, fused_operations=None):
    with mock.patch.object(hardware, "detect_topology", return_value=topology):
        return create_execution_plan(config, build_abstract_model(config.resolved_model), 1.0, fused_operations)


def test_execution_plan_equals_the_plan_report():
    config = load_config("llama-1b")[0].resolve_sizes(128_256)
    report = pretrain.plan("llama-1b", "v6e:8")
    plan = create_plan(config, hardware.build_topology("v6e", 8))
    assert dict(plan.mesh.shape) == report.mesh
    assert plan.strategy.remat == report.remat
    assert plan.get_batch_layout(config).shape == (report.accumulation, 8 * report.micro_batch)


def test_execution_plan_without_fused_kernels_has_smaller_micro_batches():
    config = load_config("gpt2-124m")[0].resolve_sizes(50_257)
    topology = hardware.build_topology("h100", 1)
    fused = create_plan(config, topology).strategy
    portable = create_plan(config, topology, []).strategy
    assert portable.max_micro_batch_tokens < fused.max_micro_batch_tokens / 2


def test_execution_plan_excludes_a_kernel_that_the_registry_rejects():
    config = load_config("gpt2-124m", {"seq_len": 1000})[0].resolve_sizes(50_257)  # splash needs a multiple of 128
    topology = hardware.build_topology("v5e", 1)
    strategy = create_plan(config, topology).strategy
    assert strategy == create_plan(config, topology, []).strategy
    assert strategy != create_plan(config, topology, ["attention"]).strategy
