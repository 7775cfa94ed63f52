"""The listing, verification, timing and selection of fused kernels."""

import json
import logging
import sys
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest

from pretrain.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from pretrain.kernels import registry, timing
from pretrain.kernels.attention import blockwise, reference
from pretrain.kernels.attention.cudnn import CudnnAttention
from pretrain.kernels.attention.reference import AttentionConfig
from pretrain.kernels.attention.sharded import ShardedAttention
from pretrain.kernels.cross_entropy.chunked import compute_cross_entropy
from pretrain.kernels.mlp.reference import apply_mlp
from pretrain.kernels.normalization.reference import NormConfig, add_and_normalize
from pretrain.kernels.rope.reference import apply_rope
from pretrain.kernels.types import PORTABLE_KERNELS, AttentionSpec, CrossEntropySpec, MlpSpec, NormSpec, RopeSpec

ATTENTION = AttentionSpec(
    (AttentionConfig(True),), seq_len=128, num_heads=4, num_kv_heads=2, head_dim=16, documents_per_row=4
)
SPECS = {
    "attention": ATTENTION,
    "rope": RopeSpec(4, 2, 16, NormConfig(False, 1e-6)),
    "norm": NormSpec(64, NormConfig(True, 1e-5), has_bias=True, pre_norm=True, dropout_rate=0.1),
    "mlp": MlpSpec(64, 128, "gelu", gated=True, has_bias=True),
    "cross_entropy": CrossEntropySpec(301, has_bias=True),
}
SEGMENTS = np.ones((2, 128), np.int32)


@pytest.fixture(autouse=True)
def empty_cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (jax.tree.map(lambda x: x / 2, gradient),))

FAULTY_KERNELS = {
    "attention": {
        "leaky": lambda q, k, v, segments, *rest: reference.compute_attention(q, k, v, segments * 0, *rest),
        "halved": lambda q, k, *rest: reference.compute_attention(q, halve_gradient(k), *rest),
        "absent": ShardedAttention(CudnnAttention(4)),
    },
    "rope": {"halved": lambda qkv, rope, norms: apply_rope(qkv, rope, halve_gradient(norms))},
    "norm": {"undropped": lambda x, branch, *rest: add_and_normalize(x, branch._replace(dropout_keys=None), *rest)},
    "mlp": {"nan": lambda *arguments: apply_mlp(*arguments).at[0, 0, 0].multiply(np.nan)},
    "cross_entropy": {"halved": lambda x, embedding, *rest: compute_cross_entropy(x, halve_gradient(embedding), *rest)},
}


def add_delay(kernel):
    def run_slowly(*arguments):
        jax.debug.callback(lambda: time.sleep(0.25))
        return kernel(*arguments)

    return run_slowly


def select_kernels(specs, candidates, process_group=SINGLE_PROCESS):
    with mock.patch.object(registry, "list_candidates", lambda operation, *_: candidates[operation]):
        return registry.select_kernels(specs, "bfloat16", lambda: SEGMENTS, process_group)


def test_faulty_kernels_fall_back_to_portable_with_a_warning(caplog):
    assert select_kernels(SPECS, FAULTY_KERNELS) == (PORTABLE_KERNELS, {})
    for operation, kernels in FAULTY_KERNELS.items():
        assert all(f"The {name} {operation} kernel is not used" in caplog.text for name in kernels)
    assert caplog.text.count("it raised") == 1


def test_correct_kernels_are_selected():
    candidates = {operation: {"correct": getattr(PORTABLE_KERNELS, operation)} for operation in SPECS}
    with mock.patch.object(timing, "measure_seconds", return_value=1):
        assert select_kernels(SPECS, candidates)[1] == dict.fromkeys(SPECS, "correct")


def test_fused_mlp_that_is_slower_than_portable_is_not_selected():
    candidates = {"mlp": {"slow": add_delay(apply_mlp)}}
    assert select_kernels({"mlp": SPECS["mlp"]}, candidates) == (PORTABLE_KERNELS, {})


def test_float32_on_a_gpu_is_portable_with_one_warning(caplog):
    with mock.patch("jax.default_backend", return_value="gpu"):
        assert registry.select_kernels(SPECS, "float32", lambda: SEGMENTS) == (PORTABLE_KERNELS, {})
    assert caplog.messages == ["No fused kernel is used: they need dtype=bfloat16, not float32"]


@pytest.mark.parametrize(("other_host", "reason"), [({"correct": "it is broken"}, "broken"), ({}, "not available")])
def test_kernel_that_another_host_cannot_use_is_not_selected(caplog, other_host, reason):
    process_group = ProcessGroup(0, 2, lambda errors: [errors, other_host])
    assert (
        select_kernels(
            {"attention": ATTENTION}, {"attention": {"correct": reference.compute_attention}}, process_group
        )[1]
        == {}
    )
    assert f"it is {reason} on process 1" in caplog.text


def test_hosts_exchange_equally_often_whatever_their_candidates():
    all_gather = mock.Mock(side_effect=lambda errors: [errors])
    select_kernels(SPECS, {operation: {} for operation in SPECS}, ProcessGroup(0, 1, all_gather))
    assert all_gather.call_count == len(SPECS)


def test_kernel_that_fails_only_at_full_size_is_skipped(caplog):
    def attend_to_two_rows(q, *arguments):
        assert len(q) == 2, "too many rows"
        return blockwise.compute_attention(q, *arguments)

    kernels = {"limited": attend_to_two_rows, "general": blockwise.compute_attention}
    segments = np.ones((3, 128), np.int32)
    assert timing.rank_kernels("attention", kernels, ATTENTION, "bfloat16", segments, SINGLE_PROCESS) == ["general"]
    assert "The limited attention kernel is not used: too many rows" in caplog.text


def test_fastest_attention_is_selected_and_its_timing_is_cached(tmp_path):
    candidates = {"attention": {"slow": add_delay(blockwise.compute_attention), "fast": blockwise.compute_attention}}
    assert select_kernels({"attention": ATTENTION}, candidates)[1] == {"attention": "fast"}
    (cache_file,) = tmp_path.rglob("*.json")
    cache_file.write_text(json.dumps({"slow": 1, "fast": 2}))
    assert select_kernels({"attention": ATTENTION}, candidates)[1] == {"attention": "slow"}
    cache_file.write_text('{"slow": 1, "fa')
    assert select_kernels({"attention": ATTENTION}, candidates)[1] == {"attention": "fast"}


def test_ranking_follows_the_slowest_host():
    kernels = {"first": 1, "second": 2}
    process_group = ProcessGroup(0, 2, lambda value: [value, {"first": 5, "second": 3}])
    with mock.patch.object(timing, "measure_seconds", lambda seconds, *_: seconds):
        ranking = timing.rank_kernels("attention", kernels, ATTENTION, "bfloat16", SEGMENTS, process_group)
    assert ranking == ["second", "first"]


@pytest.mark.parametrize(
    ("platform", "operation", "changes", "names"),
    [
        ("gpu", "attention", {}, ["triton", "cudnn"]),
        ("gpu", "attention", {"documents_per_row": 500}, ["triton"]),
        ("gpu", "attention", {"configs": (AttentionConfig(False, window=9),)}, ["triton"]),
        ("gpu", "attention", {"configs": (AttentionConfig(True, dropout=0.1),)}, []),
        ("gpu", "rope", {"qk_norm": NormConfig(True, 1e-6)}, []),
        ("gpu", "mlp", {"width": 100}, []),
        ("tpu", "attention", {}, ["splash"]),
        ("tpu", "attention", {"seq_len": 100}, []),
        ("tpu", "norm", {}, []),
        ("cpu", "attention", {}, []),
    ],
)
def test_candidates_are_the_kernels_that_support_the_spec(platform, operation, changes, names):
    spec = replace(SPECS[operation], **changes)
    with mock.patch("jax.local_devices", return_value=[SimpleNamespace(compute_capability="9.0")]):
        assert list(registry.list_candidates(operation, spec, platform)) == names
    assert bool(registry.list_fused_operations({operation: spec}, "bfloat16", platform)) == bool(names)


@pytest.mark.parametrize(
    ("platform", "dtype", "expected"),
    [
        ("gpu", "bfloat16", ["attention", "rope", "norm", "mlp", "cross_entropy"]),
        ("gpu", "float32", []),
        ("tpu", "bfloat16", ["attention"]),
        ("cpu", "bfloat16", []),
    ],
)
def test_fused_operations_are_listed_without_a_device(platform, dtype, expected, caplog):
    with mock.patch("jax.local_devices", side_effect=AssertionError), caplog.at_level(logging.INFO, "pretrain"):
        assert registry.list_fused_operations(SPECS, dtype, platform) == expected
    assert not caplog.messages


def test_skipped_kernel_is_logged_as_a_warning_only_without_an_alternative(caplog):
    with caplog.at_level(logging.INFO, "pretrain"):
        registry.list_candidates("attention", ATTENTION, "gpu")
        registry.list_candidates("mlp", replace(SPECS["mlp"], width=100), "gpu")
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("INFO", "Skipping the cudnn attention kernel: it requires compute capability 9.0 or higher, not 0.0"),
        ("WARNING", "Skipping the triton mlp kernel: it requires a model.width that is a multiple of 64, not 100"),
    ]


def test_kernel_without_triton_installed_is_skipped_with_the_fix(caplog):
    with mock.patch.dict(sys.modules, {"pretrain.kernels.normalization.triton": None}):
        assert registry.list_candidates("norm", SPECS["norm"], "gpu") == {}
    assert "Skipping the triton norm kernel" in caplog.text and "Install the 'cuda' extra" in caplog.text
