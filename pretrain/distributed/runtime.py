"""JAX initialization, and the connection of this process to the other processes of its job."""

import hashlib
import importlib.metadata
import itertools
import json
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax

from pretrain.distributed.environment import ProcessInfo, get_heartbeat_timeout, get_process_info, get_requested_devices
from pretrain.distributed.jax_internal import bind_cpu_collectives_to_loopback, get_coordination_client
from pretrain.distributed.process_group import ProcessGroup
from pretrain.distributed.shutdown import ShutdownChannel, start_shutdown_listener
from pretrain.errors import UserError
from pretrain.utils.files import get_cache_directory

CHECKED_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "sentencepiece", "tokenizers")
SHUTDOWN_KEY = "pretrain/ending"
GPU_MEMORY_FRACTION = 0.9  # JAX's default is 0.75; NCCL and CUDA allocate from the remainder
MEMORY_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # JAX rejects both at once
BARRIER_TIMEOUT_MS = 14 * 24 * 3600 * 1000  # tokenizing a corpus can take days; heartbeats detect a dead host
_all_gather_counter = itertools.count()


@cache
def configure_jax() -> None:
    """Set the JAX options that every command uses. Call before the first use of a device."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # With synchronous dispatch, CPU steps allocate on the main thread, the only one whose large buffers glibc reuses.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@cache
def initialize_distributed() -> None:
    """Configure JAX, connect to the job's other processes (if any) and validate the devices.

    Raises:
        UserError: The processes differ in software or devices, or the requested devices are not present.
    """
    configure_jax()
    if not any(map(os.environ.get, MEMORY_FRACTION_VARIABLES)):
        os.environ[MEMORY_FRACTION_VARIABLES[0]] = str(GPU_MEMORY_FRACTION)
    if (process_info := get_process_info()) and not jax.distributed.is_initialized():
        _connect_to_coordinator(process_info)
    devices = jax.local_devices()
    if jax.process_count() > 1:
        device_summary = f"{len(devices)} x {devices[0].device_kind}"
        get_process_group().assert_same_on_all(get_software_versions() | {"the devices": device_summary})
    if process_info and jax.process_count() != process_info.process_count:
        raise UserError(f"The job has {process_info.process_count} processes, but JAX finds {jax.process_count()}.")
    platform, device_count = get_requested_devices(process_info) or (devices[0].platform, None)
    if platform != devices[0].platform or device_count not in (None, len(devices)):
        raise UserError(
            f"This process should have {device_count or 'one or more'} {platform} device(s), but JAX finds "
            f"{len(devices)} {devices[0].platform}. Check the request, and that pretrain has its 'cuda' or 'tpu' extra."
        )


def get_process_group() -> ProcessGroup:
    """Return the group of all processes in this job. Call after `initialize_distributed`."""
    return ProcessGroup(jax.process_index(), jax.process_count(), _all_gather_json)


def get_software_versions() -> dict[str, str]:
    """Return the versions of Python and `CHECKED_PACKAGES` and a hash of this package, keyed by description."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py")))
    versions = {f"the version of {name}": importlib.metadata.version(name) for name in CHECKED_PACKAGES}
    versions["the version of Python"] = f"3.{sys.version_info.minor}"
    return versions | {"pretrain's source": hashlib.sha256(source).hexdigest()[:12]}


def _all_gather_json[T](value: T) -> list[T]:
    """Exchange a JSON value through the coordination service, without using a device."""
    if jax.process_count() == 1:
        return [value]
    client, key = get_coordination_client(), f"pretrain/{next(_all_gather_counter)}"
    client.key_value_set(f"{key}/{jax.process_index()}", json.dumps([jax.process_index(), value]))
    client.wait_at_barrier(key, BARRIER_TIMEOUT_MS)
    return [value for _, value in sorted(json.loads(text) for _, text in client.key_value_dir_get(key))]


def _connect_to_coordinator(process_info: ProcessInfo) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM, even during compilation
    is_loopback = process_info.coordinator.startswith(("127.", "localhost:"))
    jax.distributed.initialize(
        process_info.coordinator,
        process_info.process_count,
        process_info.index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=process_info.coordinator if is_loopback else None,
        local_device_ids=process_info.gpu_ids,
        heartbeat_timeout_seconds=get_heartbeat_timeout(),
        initialization_timeout=5 * get_heartbeat_timeout(),
        shutdown_timeout_seconds=5 * get_heartbeat_timeout(),
    )
    start_shutdown_listener(ShutdownChannel(process_info.index, _write_shutdown_message, _read_shutdown_message))
    if is_loopback:
        bind_cpu_collectives_to_loopback()
    if jax.default_backend() == "cpu":
        # Only process 0 writes the cache. In jax 0.12, collectives deadlock if it runs a cached executable while the
        # other processes run newly compiled ones.
        jax.config.update("jax_enable_compilation_cache", False)
        if sys.stdout is sys.__stdout__:
            _discard_native_stdout()


def _write_shutdown_message(message: str) -> None:
    with suppress(jax.errors.JaxRuntimeError):  # the key is already set, or process 0 has exited
        get_coordination_client().key_value_set(SHUTDOWN_KEY, message)


def _read_shutdown_message() -> str | None:
    with suppress(jax.errors.JaxRuntimeError):
        return get_coordination_client().key_value_try_get(SHUTDOWN_KEY)
    return None


def _discard_native_stdout() -> None:
    """Redirect C++ output to /dev/null: Gloo logs every connection to stdout, which is reserved for results."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
