"""The ranking of an operation's kernels by their time on a run's shapes and documents."""

import json
import logging
import math
import timeit
from contextlib import suppress
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import jax
import numpy as np

from pretrain.distributed.process_group import ProcessGroup
from pretrain.distributed.runtime import get_software_versions
from pretrain.errors import summarize_error
from pretrain.kernels.cpu.runtime import COMPILER_OPTIONS
from pretrain.kernels.samples import Sample, build_sample
from pretrain.kernels.types import Kernel, Kernels, OperationSpec
from pretrain.utils.files import get_cache_directory, write_atomically
from pretrain.utils.hashing import compute_fingerprint

log = logging.getLogger(__name__)

REPEAT_COUNT = 5
GPU_PACKAGES = ("triton", "jax-triton", "nvidia-cudnn-cu13")


def rank_kernels(
    operation: str, kernels: Kernels, spec: OperationSpec, dtype: str, segments: np.ndarray, process_group: ProcessGroup
) -> list[str]:
    """Return the names of the `kernels` that run on `segments` [batch, seq_len], fastest first.

    Call it on every process of `process_group`; all get the same ranking.
    """
    path = _get_cache_path(list(kernels), spec, dtype, segments)
    seconds = {}
    with suppress(OSError, ValueError):
        seconds = json.loads(path.read_bytes())
    if not all(process_group.all_gather_json(seconds.keys() == kernels.keys())):  # hosts must compile the same programs
        seconds = {}
        sample = build_sample(spec, dtype, segments)
        for name, kernel in kernels.items():
            try:
                seconds[name] = measure_seconds(kernel, sample)
            except Exception as error:  # this is its first run at full size
                log.warning("The %s %s kernel is not used: %s", name, operation, summarize_error(error))
        with suppress(OSError):  # a read-only cache costs only time
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(seconds))
    seconds_by_host = process_group.all_gather_json(seconds)
    names = [name for name in kernels if all(name in host for host in seconds_by_host)]
    return sorted(names, key=lambda name: max(host[name] for host in seconds_by_host))


def _get_cache_path(names: list[str], spec: OperationSpec, dtype: str, segments: np.ndarray) -> Path:
    # Corpora with documents of about the same length share an entry.
    length_bucket = round(2 * math.log2(segments.size / max(segments.max(axis=1).sum(), 1)))
    libraries = [package.version for name in GPU_PACKAGES for package in distributions(name=name)]
    environment = [jax.local_devices()[0].device_kind, get_software_versions(), libraries]
    key = compute_fingerprint([names, repr(spec), dtype, length_bucket, environment])
    return get_cache_directory() / "kernels" / f"{key}.json"


def measure_seconds(kernel: Kernel, sample: Sample) -> float:
    """Time the forward and backward pass of `kernel`."""
    run = jax.jit(partial(sample.differentiate, kernel), compiler_options=COMPILER_OPTIONS)
    inputs = jax.device_put((sample.activations, sample.params))
    return min(timeit.repeat(lambda: jax.block_until_ready(run(*inputs)), number=1, repeat=1 + REPEAT_COUNT))
