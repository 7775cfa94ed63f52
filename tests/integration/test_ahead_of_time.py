"""Lowers and compiles the training steps of large presets for accelerators that are not present."""

import json
import os
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType

import pretrain
from pretrain.sharding.mesh import MESH_AXES, MeshShape
from tests.support.processes import run_cli_checked

BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "benchmarks"


def test_llama_8b_step_lowers_for_a_tpu_slice_with_sharded_state(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    from ahead_of_time import build_abstract_step

    report = pretrain.plan("llama-8b", "v5e:256")
    mesh = AbstractMesh(MeshShape(**report.mesh).axis_sizes, MESH_AXES, (AxisType.Auto,) * 4)
    train_step, arguments = build_abstract_step("llama-8b", {}, report, mesh, "tpu")
    with mock.patch("jax.default_backend", return_value="tpu"), jax.sharding.use_abstract_mesh(mesh):
        stablehlo = train_step.jitted.trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    assert report.fits
    assert "tpu_custom_call" in stablehlo
    for array in jax.tree.leaves(train_step.abstract_state):
        assert array.ndim < 2 or 256 * np.prod(array.sharding.shard_shape(array.shape)) == array.size


def run_h100_compiler(script, *arguments):
    """Return the JSON lines that a script in benchmarks/ prints."""
    environment = {"PYTHONPATH": str(Path(os.environ["CUDA_COMPILER"]).resolve()), "TF_CPP_MIN_LOG_LEVEL": "1"}
    environment |= {"XLA_FLAGS": "", "TRITON_INTERPRET": "0"}
    result = run_cli_checked(*arguments, program=(BENCHMARK_DIRECTORY / script,), env=environment)
    assert "nvoluntary full rematerialization" not in result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.slow
def test_steps_compile_for_h100s_with_the_estimated_memory():
    cases = ["llama-8b", "llama-8b-long", "llama-8b-tensor", "llama-1b", "gpt2-124m"]
    for name, result in zip(cases, run_h100_compiler("memory.py", *cases), strict=True):
        assert result["estimate"] == pytest.approx(result["xla"], rel=0.15), name
        assert result["largest_unsharded"] <= 4096
        assert result["all_to_all"] == (name == "llama-8b-long")


@pytest.mark.slow
@pytest.mark.parametrize("device_count", [1, 8])
def test_base_presets_compile_for_h100s_with_triton_kernels_and_no_qkv_copies(device_count):
    results = run_h100_compiler("step_time.py", "--json", "--devices", device_count)
    assert len(results) == 5
    for result in results:
        expected = {"attention", "norm", "mlp", "cross"}
        if result["preset"] not in ("gpt2-124m", "bert-base"):
            expected.add("rope")
        assert {name.partition("_")[0] for name in result["kernels"]} == expected
        # XLA must cancel pack_qkv of unpack_qkv. Only the weights may be copied into the packed layout.
        assert result["largest_qkv_copy"] <= 2048 * 3072, result["preset"]  # the QKV weights of llama-1b
