"""The local launcher: several processes on this machine, connected over loopback."""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence

from pretrain.distributed.environment import ProcessInfo
from pretrain.launchers import base
from pretrain.launchers.attachments import encode_attachments
from pretrain.launchers.supervisor import ProcessSpec, supervise_job


def launch_local(
    arguments: Sequence[str], processes: int, devices_per_process: int = 1, restarts: int = base.DEFAULT_RESTARTS
) -> int:
    """Run `pretrain ARGUMENTS` as a multi-process job on this machine, and wait for it to end.

    Args:
        arguments: A `train`, `finetune` or `prepare` command with its arguments, including `--out`.
        processes: Number of processes.
        devices_per_process: Number of GPUs, or of virtual CPU devices, for each process.
        restarts: Maximum number of restarts after failures.

    Returns:
        The job's exit status.

    Raises:
        UserError: The command cannot be launched.
        PretrainError: A process crashed and no restarts remain.
    """
    base.get_output_directory(arguments)  # validates the command
    shared_environment = os.environ | encode_attachments(arguments)
    shared_environment |= {base.SUPERVISED_ENV: "1", "JAX_NUM_CPU_DEVICES": str(devices_per_process)}

    def create_specs(attempt: int) -> Iterator[ProcessSpec]:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
        for index in range(processes):
            device_ids = range(index * devices_per_process, (index + 1) * devices_per_process)
            environment = shared_environment | ProcessInfo(coordinator, processes, index).to_environment()
            environment["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, device_ids))
            yield ProcessSpec(base.build_command(arguments), environment)

    return supervise_job(create_specs, restarts, base.DEFAULT_GRACE_SECONDS)


def exit_on_parent_death() -> None:
    """In a launched process, save and exit when the launcher dies, which closes this process's stdin."""

    def watch_stdin() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(base.DEFAULT_GRACE_SECONDS)
        os._exit(1)

    if os.environ.pop(base.SUPERVISED_ENV, None):
        threading.Thread(target=watch_stdin, daemon=True).start()
