"""The start-up check, which compares a kernel's outputs and gradients with those of its fp32 reference."""

import logging
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pretrain.distributed.process_group import ProcessGroup
from pretrain.errors import summarize_error
from pretrain.kernels.cpu.runtime import COMPILER_OPTIONS
from pretrain.kernels.samples import build_sample
from pretrain.kernels.types import AttentionSpec, Kernel, Kernels, OperationSpec

log = logging.getLogger(__name__)

TOLERANCE = 0.03  # relative; bf16 rounding stays well under it, and a wrong mask far above
SAMPLE_SHAPE = (2, 72)  # [batch, seq_len]: a full block of tokens and a partial one
MAX_ATTENTION_LENGTH = 512


def verify_on_all_hosts(
    operation: str, kernels: Kernels, spec: OperationSpec, dtype: str, process_group: ProcessGroup
) -> Kernels:
    """Return the `kernels` that every host has and verifies. Hosts exchange once, whichever kernels they have."""
    local_errors = {name: verify_kernel(kernel, spec, dtype) for name, kernel in kernels.items()}
    errors_by_host = process_group.all_gather_json(local_errors)
    verified = dict(kernels)
    for name in kernels:
        for index, errors in enumerate(errors_by_host):
            if name in verified and (error := errors.get(name, "it is not available")):
                location = f" on process {index}" if len(errors_by_host) > 1 else ""
                log.warning("The %s %s kernel is not used: %s%s", name, operation, error, location)
                del verified[name]
    return verified


def verify_kernel(kernel: Kernel, spec: OperationSpec, dtype: str) -> str | None:
    """Return why `kernel` cannot be used for `spec` in `dtype`, or None if it agrees with the reference.

    The sample has the sizes of `spec` apart from its token count, so it tests the code that training will run.
    """
    try:
        error = measure_error(kernel, spec, dtype)
    except Exception as failure:  # each driver and library version fails with its own exception type
        return f"it raised {type(failure).__name__} ({summarize_error(failure)})"
    return None if error <= TOLERANCE else f"it differs from the reference by {error:.1%}"


def measure_error(kernel: Kernel, spec: OperationSpec, dtype: str) -> float:
    """Return the largest relative error, in L2 norm, of any output or gradient."""
    spec, segments = _shrink_attention(spec) if isinstance(spec, AttentionSpec) else (spec, np.ones(SAMPLE_SHAPE, int))
    sample = build_sample(spec, dtype, segments)

    def evaluate(activations: Any, params: Any) -> tuple[list[jax.Array], list[jax.Array]]:
        expected = sample.differentiate(sample.reference, jax.tree.map(jnp.float32, activations), params)
        return sample.differentiate(kernel, activations, params), expected

    options = COMPILER_OPTIONS | {"xla_gpu_autotune_level": 0}  # the check runs once
    results = jax.device_get(jax.jit(evaluate, compiler_options=options)(sample.activations, sample.params))
    errors = [
        np.linalg.norm(actual.astype(np.float32) - expected) / np.linalg.norm(expected)
        for actual, expected in zip(*results, strict=True)
    ]
    return float(np.max(errors))  # propagates NaN, unlike the built-in


def _shrink_attention(spec: AttentionSpec) -> tuple[AttentionSpec, np.ndarray]:
    """Return a spec whose windows are shorter than a short row, and two such rows: one packed and padded, one not."""
    seq_len = min(spec.seq_len, MAX_ATTENTION_LENGTH)
    index = np.arange(seq_len)
    max_window = max(seq_len // 4, 2)
    packed = np.minimum(1 + index // (seq_len // 3 + 1), spec.documents_per_row) * (index < seq_len - 3)
    configs = [replace(config, window=config.window and min(config.window, max_window)) for config in spec.configs]
    return replace(spec, configs=tuple(configs)), np.stack([packed, np.ones_like(packed)])
