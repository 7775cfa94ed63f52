"""The registry of fused kernels, and the selection of the fastest one that matches the reference on every host."""

import importlib
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from pretrain.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from pretrain.errors import summarize_error
from pretrain.kernels.attention.cudnn import CudnnAttention
from pretrain.kernels.attention.sharded import ShardedAttention
from pretrain.kernels.attention.splash import SplashAttention
from pretrain.kernels.timing import rank_kernels
from pretrain.kernels.types import PORTABLE_KERNELS, AttentionSpec, Kernel, KernelSet, MlpSpec, OperationSpec, RopeSpec
from pretrain.kernels.verification import verify_on_all_hosts

log = logging.getLogger(__name__)

PORTABLE = "portable"
FUSED_DTYPE = "bfloat16"
MAX_CUDNN_DOCUMENTS = 64  # cuDNN's time and workspace grow with the capacity, used or not
MAX_GPU_HEAD_DIM = 256


class FusedKernel(NamedTuple):
    """One optimized implementation of an operation. Its reference is the one in the operation's sample."""

    operation: str  # a field of KernelSet
    name: str
    platform: str
    load: Callable[[Any], Kernel]
    """Returns the kernel for a spec. Raises ImportError or NotImplementedError if this host cannot run it."""
    get_unsupported_reason: Callable[[Any], str | None] = lambda spec: None
    """Returns why the kernel cannot compute a spec, or None if it can. It must not query any device."""


def _load_triton(package: str, function_name: str) -> Kernel:
    try:
        return getattr(importlib.import_module(f"pretrain.kernels.{package}.triton"), function_name)
    except ImportError as error:
        raise ImportError(f"{summarize_error(error)}. Install the 'cuda' extra.") from error


def _load_triton_attention(spec: AttentionSpec) -> Kernel:
    return ShardedAttention(_load_triton("attention", "compute_attention"))


def _load_cudnn(spec: AttentionSpec) -> Kernel:
    if (capability := float(getattr(jax.local_devices()[0], "compute_capability", "0"))) < 9:
        raise NotImplementedError(f"it requires compute capability 9.0 or higher, not {capability}")
    return ShardedAttention(CudnnAttention(spec.documents_per_row))


def _check_attention_dropout(spec: AttentionSpec) -> str | None:
    rate = max(config.dropout for config in spec.configs)
    return f"it requires model.attention_dropout=0, not {rate}" if rate else None


def _check_gpu_attention(spec: AttentionSpec) -> str | None:
    if spec.head_dim > MAX_GPU_HEAD_DIM:
        return f"it requires a model.head_width of at most {MAX_GPU_HEAD_DIM}, not {spec.head_dim}"
    return _check_attention_dropout(spec)


def _check_cudnn(spec: AttentionSpec) -> str | None:
    if spec.documents_per_row > MAX_CUDNN_DOCUMENTS:
        return f"it requires at most {MAX_CUDNN_DOCUMENTS} documents in a row, not {spec.documents_per_row}"
    if any(config.window and not config.causal for config in spec.configs):
        return "it supports model.window only with causal attention"
    return _check_gpu_attention(spec)


def _check_splash(spec: AttentionSpec) -> str | None:
    if spec.seq_len % 128:
        return f"it requires a seq_len that is a multiple of 128, not {spec.seq_len}"
    return _check_attention_dropout(spec)


def _check_rope(spec: RopeSpec) -> str | None:
    return "it requires model.norm=rms with model.qk_norm" if spec.qk_norm and spec.qk_norm.center else None


def _check_mlp(spec: MlpSpec) -> str | None:
    return f"it requires a model.width that is a multiple of 64, not {spec.width}" if spec.width % 64 else None


FUSED_KERNELS = [
    FusedKernel("attention", "triton", "gpu", _load_triton_attention, _check_gpu_attention),
    FusedKernel("attention", "cudnn", "gpu", _load_cudnn, _check_cudnn),
    FusedKernel("attention", "splash", "tpu", lambda _: ShardedAttention(SplashAttention()), _check_splash),
    FusedKernel("rope", "triton", "gpu", lambda _: _load_triton("rope", "apply_rope"), _check_rope),
    FusedKernel("norm", "triton", "gpu", lambda _: _load_triton("normalization", "add_and_normalize")),
    FusedKernel("mlp", "triton", "gpu", lambda _: _load_triton("mlp", "apply_mlp"), _check_mlp),
    FusedKernel("cross_entropy", "triton", "gpu", lambda _: _load_triton("cross_entropy", "compute_cross_entropy")),
]


def _find_entries(operation: str, platform: str) -> list[FusedKernel]:
    return [entry for entry in FUSED_KERNELS if (entry.operation, entry.platform) == (operation, platform)]


def list_fused_operations(specs: Mapping[str, OperationSpec], dtype: str, platform: str) -> list[str]:
    """Return the operations in `specs` that have a fused kernel on `platform`, whose devices need not be present."""
    return [
        operation
        for operation, spec in specs.items()
        if dtype == FUSED_DTYPE
        and any(not entry.get_unsupported_reason(spec) for entry in _find_entries(operation, platform))
    ]


def list_candidates(operation: str, spec: OperationSpec, platform: str) -> dict[str, Kernel]:
    """Load the fused kernels that support `spec` on `platform`, by name, and log why each other one is skipped."""
    candidates = {}
    for entry in _find_entries(operation, platform):
        reason = entry.get_unsupported_reason(spec)
        try:
            if not reason:
                candidates[entry.name] = entry.load(spec)
        except (ImportError, NotImplementedError) as error:
            reason = str(error)
        if reason:  # losing an alternative to a kernel that is already loaded does not merit a warning
            level = logging.INFO if candidates else logging.WARNING
            log.log(level, "Skipping the %s %s kernel: %s", entry.name, operation, reason)
    return candidates


def select_kernels(
    specs: Mapping[str, OperationSpec],
    dtype: str,
    sample_segments: Callable[[], np.ndarray],
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> tuple[KernelSet, dict[str, str]]:
    """Select the kernels of a run. Call it on every process of `process_group`, outside any mesh.

    Args:
        specs: The operations that the model has, by field of `KernelSet`.
        dtype: The compute dtype.
        sample_segments: Returns the segment ids [batch, seq_len] of typical rows, on which kernels are timed.
        process_group: The processes that must select the same kernels.

    Returns:
        The kernels, and the name of each fused one by operation. Any other operation is portable.
    """
    platform = jax.default_backend()
    if specs and platform != "cpu" and dtype != FUSED_DTYPE:
        log.warning("No fused kernel is used: they need dtype=%s, not %s", FUSED_DTYPE, dtype)
        return PORTABLE_KERNELS, {}
    names, selected_kernels = {}, {}
    for operation, spec in specs.items():
        kernels = verify_on_all_hosts(operation, list_candidates(operation, spec, platform), spec, dtype, process_group)
        if kernels and operation == "mlp":  # in a wide model, cuBLAS may gain more than the fused activation does
            kernels[PORTABLE] = PORTABLE_KERNELS.mlp
        ranking = list(kernels)
        if len(kernels) > 1:
            ranking = rank_kernels(operation, kernels, spec, dtype, sample_segments(), process_group)
        if ranking and ranking[0] != PORTABLE:
            names[operation], selected_kernels[operation] = ranking[0], kernels[ranking[0]]
    return build_kernel_set(selected_kernels, names), names


def build_kernel_set(kernels: dict[str, Kernel], names: Mapping[str, str]) -> KernelSet:
    packs_qkv = "triton" in (names.get("attention"), names.get("rope"))
    return KernelSet(**kernels, packs_qkv=packs_qkv, casts_weights_once="triton" in names.values())
