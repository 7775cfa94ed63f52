"""The launcher interface, the keys common to all cluster files, and helpers for building commands."""

import hashlib
import os
import re
import shlex
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator

from pretrain.config.base import BaseConfig
from pretrain.distributed.environment import DEFAULT_HEARTBEAT_TIMEOUT, HEARTBEAT_ENV
from pretrain.errors import UserError
from pretrain.launchers.attachments import encode_attachments, parse_arguments
from pretrain.utils.files import PathLike, to_path_string

DEFAULT_RESTARTS = 3
DEFAULT_GRACE_SECONDS = 120
DEFAULT_COORDINATOR_PORT = 8476
SUPERVISED_ENV = "PRETRAIN_SUPERVISED"
"""Set for a process whose parent holds its stdin open, so that end of input means that the parent has died."""
LAUNCHABLE_COMMANDS = ("train", "finetune", "prepare")
_SECRET_NAME_PATTERN = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|KEY|APIKEY)(_|$)", re.IGNORECASE)


class Launcher(BaseConfig, ABC):
    """A parsed cluster file, with methods that start and manage jobs on that cluster.

    A job is identified by its `--out` argument, which `status`, `logs` and `stop` take as `run`.
    """

    kind: str
    """Cluster type: `ssh`, `slurm`, `kubernetes` or `tpu`."""
    python: str = "python3"
    """Python interpreter on the hosts. It must have pretrain installed."""
    workdir: str | None = None
    """Working directory on the hosts, against which relative paths are resolved. Default: the host's default."""
    env: dict[str, str] = Field(default_factory=dict)
    """Environment variables for the job. A name that suggests a secret, such as `HF_TOKEN`, raises an error."""
    secrets: tuple[str, ...] = ()
    """Names of environment variables whose values must not appear in any script, manifest, command line or log."""
    restarts: NonNegativeInt = DEFAULT_RESTARTS
    """Maximum number of restarts after failures. `--restarts` overrides it."""
    heartbeat: PositiveInt = DEFAULT_HEARTBEAT_TIMEOUT
    """Heartbeat timeout: seconds without a response after which a host is considered dead."""
    grace: PositiveInt = DEFAULT_GRACE_SECONDS
    """Grace period: seconds that a job has to save after a stop request. Allow for two steps and a checkpoint."""

    @field_validator("env", "secrets", mode="before")
    @classmethod
    def _validate_variable_names(cls, names: Collection[object], info: ValidationInfo) -> Collection[object]:
        """Validate before pydantic does: its errors print the input, which may contain a secret's value."""
        if info.field_name == "env" and not isinstance(names, dict):
            raise UserError("'env' must be a mapping, with lines such as NAME: value.")
        for number, name in enumerate(map(str, names), 1):
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise UserError(f"Entry {number} of '{info.field_name}' is not a valid environment variable name.")
            if isinstance(names, dict) and _SECRET_NAME_PATTERN.search(name):
                raise UserError(f"env.{name} looks like a secret, but 'env' is plain text. List its name in 'secrets'.")
        return names

    @abstractmethod
    def describe(self, arguments: Sequence[str]) -> str:
        """Return the script, manifest or commands that `launch` would submit for `pretrain ARGUMENTS`."""

    @abstractmethod
    def launch(self, arguments: Sequence[str]) -> int:
        """Start `pretrain ARGUMENTS` on the cluster.

        Returns:
            The exit status of the submission on Slurm and Kubernetes. On other clusters, the call blocks until the
            job ends and returns the job's exit status.

        Raises:
            UserError: The command cannot be launched, or a job with the same `--out` already exists.
        """

    @abstractmethod
    def status(self, run: PathLike) -> str:
        """Return the status of the job whose `--out` is `run`, as text."""

    @abstractmethod
    def logs(self, run: PathLike) -> str:
        """Return the most recent output of the job whose `--out` is `run`."""

    @abstractmethod
    def stop(self, run: PathLike) -> str:
        """Make the job whose `--out` is `run` save a checkpoint and exit, and return the cluster's response."""

    @property
    def _lock_timeout(self) -> int:
        """Seconds that a restarted job waits for the locks of the previous attempt."""
        return 3 * self.heartbeat

    def _build_environment(self, arguments: Sequence[str]) -> dict[str, str]:
        """Return the non-secret environment variables that all processes of the job share."""
        return {HEARTBEAT_ENV: str(self.heartbeat)} | encode_attachments(arguments) | self.env

    def _read_secrets(self) -> dict[str, str]:
        if missing := [name for name in self.secrets if name not in os.environ]:
            raise UserError(f"'secrets' lists {missing[0]}, which is not set in this environment. Export it.")
        return {name: os.environ[name] for name in self.secrets}


def build_command(arguments: Sequence[str], python: str = sys.executable) -> list[str]:
    """Return the command that runs `pretrain ARGUMENTS` without the working directory on `sys.path`."""
    return [python, "-P", "-m", "pretrain", *arguments]


def get_output_directory(arguments: Sequence[str]) -> str:
    """Return a command's `--out`. Raise a UserError if it has none or cannot be launched."""
    if not arguments or arguments[0] not in LAUNCHABLE_COMMANDS:
        raise UserError(f"'launch' supports only {', '.join(LAUNCHABLE_COMMANDS)}. Run other commands directly.")
    if not (values := [value for option, value in parse_arguments(arguments) if option == "--out"]):
        raise UserError(f"The command has no --out. Add one, as in: {arguments[0]} ... --out runs/first")
    return values[-1]


def get_job_name(run: PathLike) -> str:
    """Derive a job name that is valid on every scheduler. Running jobs are looked up by it, so it must not change."""
    path = PurePosixPath(to_path_string(run))
    slug = re.sub(r"[^a-z0-9]+", "-", path.name.lower())[:24].strip("-")
    return "-".join(filter(None, ["pretrain", slug, hashlib.sha256(str(path).encode()).hexdigest()[:6]]))


def quote_shell_path(path: str) -> str:
    """Quote a path for a shell, leaving a leading `~/` to be expanded on the host."""
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def run_command(command: Sequence[str], input_text: str = "") -> str:
    """Run an external tool and return its stdout. Raise a UserError if it is missing or fails."""
    try:
        result = subprocess.run(command, input=input_text, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise UserError(f"{command[0]} is not on the PATH. Install it, or use a machine that has it.") from None
    if result.returncode:
        raise UserError(f"{command[0]} failed: {(result.stderr or result.stdout).strip()}")
    return result.stdout
