"""The Slurm launcher."""

import getpass
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from pretrain.distributed.environment import DEVICES_ENV, LOCK_WAIT_ENV
from pretrain.errors import Interrupted, UserError
from pretrain.launchers.base import Launcher, get_job_name, get_output_directory, quote_shell_path, run_command
from pretrain.launchers.supervisor import BACKOFF_SECONDS, QUICK_FAILURE_SECONDS
from pretrain.utils.files import PathLike, to_local_path


class SlurmLauncher(Launcher):
    """Submits a batch job that saves before its time limit, requeues itself, and restarts after a failure."""

    nodes: PositiveInt = 1
    """Number of nodes."""
    gpus_per_node: NonNegativeInt = 0
    """Number of GPUs per node, divided equally between the node's processes."""
    processes_per_node: PositiveInt = 1
    """Number of processes (Slurm tasks) per node."""
    time: str
    """Time limit of each allocation, in the format of `sbatch --time`."""
    requeues: NonNegativeInt = 100
    """Maximum number of times that the job requeues itself."""
    options: tuple[str, ...] = ()
    """Additional `sbatch` options, such as `--partition=gpu`."""

    @model_validator(mode="after")
    def _validate_directives(self) -> Self:
        gpus, processes = self.gpus_per_node, self.processes_per_node
        if gpus % processes:
            raise UserError(f"gpus_per_node={gpus} must be divisible by processes_per_node={processes}.")
        if re.search(r"[\r\n]", "".join([self.time, self.workdir or "", *self.options])):
            raise UserError("time, workdir and the entries of options must not contain line breaks.")
        return self

    def describe(self, arguments: Sequence[str]) -> str:
        name = get_job_name(get_output_directory(arguments))
        directives = [
            f"--job-name={name}",
            f"--nodes={self.nodes}",
            f"--ntasks-per-node={self.processes_per_node}",
            *([f"--gpus-per-node={self.gpus_per_node}"] if self.gpus_per_node else []),
            f"--time={self.time}",
            f"--signal=TERM@{self.grace}",
            "--requeue",
            *([f"--chdir={shlex.quote(str(self._working_directory))}"] if self.workdir else []),
            f"--output={name}.log",
            "--open-mode=append",
            "--export=ALL",  # passes the secrets to the job
            *self.options,
        ]
        devices = {DEVICES_ENV: f"gpu:{self.gpus_per_node // self.processes_per_node}"} if self.gpus_per_node else {}
        environment = devices | self._build_environment(arguments)
        exports = [f"export {key}={shlex.quote(value)}" for key, value in environment.items()]
        # `--wait` is the number of seconds after one task exits before Slurm kills the rest. `--cpus-per-task` is
        # repeated because, since Slurm 22.05, `srun` does not inherit it from `sbatch`.
        return f"""#!/bin/bash
{"\n".join(f"#SBATCH {directive}" for directive in directives)}

{"\n".join(exports)}
trap 'canceled=1' TERM  # only scancel and preemption signal this shell; it waits while the tasks save
backoff=({" ".join(map(str, BACKOFF_SECONDS))})
for attempt in $(seq 0 {self.restarts}); do
  if (( attempt || SLURM_RESTART_COUNT )); then export {LOCK_WAIT_ENV}={self._lock_timeout}; fi
  SECONDS=0
  srun --kill-on-bad-exit=0 --wait=15 ${{SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}} \\
    {quote_shell_path(self.python)} -P -m pretrain {shlex.join(arguments)}
  status=$?
  if (( canceled || status == 0 || status == {UserError.exit_status} )); then break; fi
  if (( status == {Interrupted.exit_status} )); then
    if (( SLURM_RESTART_COUNT < {self.requeues} )); then scontrol requeue "$SLURM_JOB_ID"; fi
    break
  fi
  if (( attempt < {self.restarts} && SECONDS < {QUICK_FAILURE_SECONDS} )); then
    sleep "${{backoff[attempt]:-{BACKOFF_SECONDS[-1]}}}" &  # in the background, so that a signal interrupts `wait`
    wait $! || kill $!
    if (( canceled )); then break; fi
  fi
done
exit $status
"""

    def launch(self, arguments: Sequence[str]) -> int:
        self._read_secrets()  # fails before submission if one is missing
        if run_command(["squeue", "--noheader", *_get_job_filter(get_output_directory(arguments))]):
            raise UserError("This job is already in the queue. Stop it, or choose another --out.")
        if not self._working_directory.is_dir():
            raise UserError(f"workdir={self._working_directory} does not exist.")
        print(run_command(["sbatch"], self.describe(arguments)), end="")
        return 0

    def status(self, run: PathLike) -> str:
        output = run_command(["squeue", "--noheader", "--states=all", "--format=%i %T %M %R", *_get_job_filter(run)])
        return output or "Slurm has no such job, or has purged its record since it ended.\n"

    def logs(self, run: PathLike) -> str:
        if not (path := self._working_directory / f"{get_job_name(run)}.log").exists():
            raise UserError(f"The log file {path} does not exist. The job may not have started.")
        return run_command(["tail", "--lines=1000", str(path)])

    def stop(self, run: PathLike) -> str:
        run_command(["scancel", *_get_job_filter(run)])
        return self.status(run)

    @property
    def _working_directory(self) -> Path:
        return to_local_path(self.workdir or ".").absolute()


def _get_job_filter(run: PathLike) -> list[str]:
    return [f"--user={getpass.getuser()}", f"--name={get_job_name(run)}"]
