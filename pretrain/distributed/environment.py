"""Discovery of a process's rank, coordinator and devices from `PRETRAIN_*` or Slurm environment variables."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from pretrain.errors import UserError

COORDINATOR_ENV, PROCESSES_ENV, PROCESS_ID_ENV = "PRETRAIN_COORDINATOR", "PRETRAIN_PROCESSES", "PRETRAIN_PROCESS_ID"
DEVICES_ENV = "PRETRAIN_DEVICES"
"""The devices that each process must find, such as `gpu:8` or `tpu`."""
HEARTBEAT_ENV = "PRETRAIN_HEARTBEAT"
"""Seconds without a heartbeat after which a process is considered dead."""
LOCK_WAIT_ENV = "PRETRAIN_LOCK_WAIT"
"""Seconds to wait for a lock. Set on restarts, because a file server may keep a lock after its holder has died."""
DEFAULT_HEARTBEAT_TIMEOUT = 60
SLURM_PORTS = range(20_000, 32_000)  # below Linux's ephemeral port range


@dataclass(frozen=True)
class ProcessInfo:
    """The coordinator address, rank and GPUs of one process in a multi-process job."""

    coordinator: str  # host:port, served by process 0
    process_count: int
    index: int
    gpu_ids: tuple[int, ...] | None = None
    """Indices of the visible GPUs that this process uses. None means all of them."""

    def to_environment(self) -> dict[str, str]:
        """Return the environment variables from which `get_process_info` reads the coordinator and rank."""
        counts = {PROCESSES_ENV: str(self.process_count), PROCESS_ID_ENV: str(self.index)}
        return {COORDINATOR_ENV: self.coordinator} | counts


def get_process_info() -> ProcessInfo | None:
    """Read this process's `ProcessInfo` from the environment. Return None outside a launched job or Slurm step."""
    values = [os.environ.get(name, "") for name in (COORDINATOR_ENV, PROCESSES_ENV, PROCESS_ID_ENV)]
    if not any(values):
        return _get_slurm_process_info() if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 else None
    coordinator, count, index = values
    if ":" not in coordinator or not (count.isdigit() and index.isdigit() and int(index) < int(count)):
        expected = f"{COORDINATOR_ENV}=host:port, {PROCESSES_ENV}=N and {PROCESS_ID_ENV}=0..N-1"
        raise UserError(f"Set all of {expected}, or none. Their values are {values}.")
    return ProcessInfo(coordinator, int(count), int(index))


def is_primary_process() -> bool:
    """Return whether this is process 0. Only it prints progress and results, as schedulers merge all output."""
    slurm_index = os.environ.get("SLURM_PROCID") if "SLURM_STEP_NUM_TASKS" in os.environ else None
    return (os.environ.get(PROCESS_ID_ENV) or slurm_index or "0") == "0"


def get_heartbeat_timeout() -> int:
    """Return the heartbeat timeout in seconds."""
    return int(os.environ.get(HEARTBEAT_ENV, DEFAULT_HEARTBEAT_TIMEOUT))


def get_requested_devices(process_info: ProcessInfo | None) -> tuple[str, int | None] | None:
    """Return the platform and, if known, the device count requested for this process, or None without a request."""
    if request := os.environ.get(DEVICES_ENV):
        platform, _, count = request.partition(":")
        return platform, int(count) if count else None
    if process_info and process_info.gpu_ids and os.environ.get("JAX_PLATFORMS") != "cpu":
        return "gpu", len(process_info.gpu_ids)
    return None


def _get_slurm_process_info() -> ProcessInfo:
    slurm = {name.removeprefix("SLURM_"): value for name, value in os.environ.items() if name.startswith("SLURM_")}
    port = SLURM_PORTS[(16 * int(slurm["JOB_ID"]) + int(slurm["STEP_ID"])) % len(SLURM_PORTS)]
    # The value is run-length encoded: "2(x3),1" means two tasks on each of three nodes, then one task on a fourth.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", slurm["STEP_TASKS_PER_NODE"])
    task_counts = [int(task_count) for task_count, node_count in groups for _ in range(int(node_count or 1))]
    coordinator = f"{_resolve_first_node(slurm['STEP_NODELIST'])}:{port}"
    gpu_ids = _assign_gpus(slurm, task_counts[int(slurm["NODEID"])])
    return ProcessInfo(coordinator, int(slurm["STEP_NUM_TASKS"]), int(slurm["PROCID"]), gpu_ids)


def _resolve_first_node(node_list: str) -> str:
    """Return the address of the first node in a list such as `gpu[03-05,09],big1`. Its name may not be in DNS."""
    name = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]
    if not shutil.which("scontrol"):  # for example, inside a container
        return name
    description = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True).stdout
    return match[1] if (match := re.search(r"NodeAddr=(\S+)", description)) else name


def _assign_gpus(slurm: dict[str, str], task_count: int) -> tuple[int, ...] | None:
    """Divide a node's GPUs equally between its `task_count` tasks, unless Slurm has bound GPUs to each task."""
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpu_count = sum(entry not in ("", "NoDevFiles", "-1") for entry in entries) or int(slurm.get("GPUS_ON_NODE", 0))
    if not gpu_count:
        return None
    is_bound = "GPUS_PER_TASK" in slurm or slurm.get("GPU_BIND", "none") != "none"
    if is_bound and gpu_count == int(slurm.get("GPUS_PER_TASK", gpu_count)):
        return tuple(range(gpu_count))
    if gpu_count % task_count:
        raise UserError(f"{task_count} tasks cannot share a node's {gpu_count} GPU(s). Run one task per node or GPU.")
    gpus_per_task, local_rank = gpu_count // task_count, int(slurm["LOCALID"])
    return tuple(range(local_rank * gpus_per_task, (local_rank + 1) * gpus_per_task))
