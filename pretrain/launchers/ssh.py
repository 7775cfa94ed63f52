"""Launchers for hosts reached by SSH. The launching process keeps running, to supervise and restart the job."""

import json
import shlex
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated

from pydantic import Field, PositiveInt

from pretrain.distributed.environment import DEVICES_ENV, LOCK_WAIT_ENV, ProcessInfo
from pretrain.errors import UserError
from pretrain.launchers import base
from pretrain.launchers.agent import STOPPED_EXIT_STATUS
from pretrain.launchers.supervisor import NON_RETRYABLE_STATUSES, ProcessSpec, supervise_job
from pretrain.utils.files import PathLike


class AgentLauncher(base.Launcher):
    """Base class of the launchers that run `pretrain.launchers.agent` on each host."""

    port: PositiveInt = base.DEFAULT_COORDINATOR_PORT
    """Port of the coordinator on the first host."""

    def status(self, run: PathLike) -> str:
        return self._query_all_hosts("status", run)

    def logs(self, run: PathLike) -> str:
        return base.run_command(self._build_agent_command(0, "logs", run))

    def stop(self, run: PathLike) -> str:
        return self._query_all_hosts("stop", run)

    @abstractmethod
    def _get_addresses(self) -> Sequence[str]:
        """Return the address at which the other hosts reach each host."""

    @abstractmethod
    def _build_remote_command(self, index: int, shell_command: str) -> list[str]:
        """Return the local command that runs `shell_command` on host `index`."""

    def _create_specs(
        self, arguments: Sequence[str], addresses: Sequence[str], extra_environment: dict[str, str]
    ) -> Iterator[ProcessSpec]:
        for index in range(len(addresses)):
            process_info = ProcessInfo(f"{addresses[0]}:{self.port}", len(addresses), index)
            environment = self._build_environment(arguments) | process_info.to_environment() | extra_environment
            request = {"arguments": arguments, "workdir": self.workdir, "grace": self.grace, "environment": environment}
            command = self._build_agent_command(index, "run", base.get_output_directory(arguments))
            yield ProcessSpec(command, launch_request=json.dumps(request))

    def _prepare_attempt(self, arguments: Sequence[str], attempt: int) -> Iterator[ProcessSpec]:
        lock_wait = {LOCK_WAIT_ENV: str(self._lock_timeout)} if attempt else {}
        return self._create_specs(arguments, self._get_addresses(), self._read_secrets() | lock_wait)

    def _format_specs(self, arguments: Sequence[str], addresses: Sequence[str]) -> str:
        specs = self._create_specs(arguments, addresses, dict.fromkeys(self.secrets, "(secret)"))
        return "".join(f"{shlex.join(spec.command)}\n  stdin: {spec.launch_request}\n" for spec in specs)

    def _query_all_hosts(self, action: str, run: PathLike) -> str:
        def query_host(index: int, address: str) -> str:
            try:
                return f"{index} {address}: {base.run_command(self._build_agent_command(index, action, run))}"
            except UserError as error:
                return f"{index} {address}: {error}\n"

        addresses = self._get_addresses()
        with ThreadPoolExecutor(16) as pool:
            return "".join(pool.map(query_host, range(len(addresses)), addresses))

    def _build_agent_command(self, index: int, action: str, run: PathLike) -> list[str]:
        agent = f"{base.quote_shell_path(self.python)} -P -m pretrain.launchers.agent"
        return self._build_remote_command(index, f"exec {agent} {action} {base.get_job_name(run)}-{index}")


class SshLauncher(AgentLauncher):
    """Runs one process on each of a fixed list of hosts."""

    hosts: Annotated[tuple[str, ...], Field(min_length=1)]
    """SSH destinations, such as `user@host`. Each runs one process."""
    coordinator: str | None = None
    """Address at which the other hosts reach the first host. Default: its name in `hosts`."""
    devices: Annotated[str, Field(pattern=r"^(cpu|gpu|tpu)(:\d+)?$")] | None = None
    """Devices that each host must have, such as `gpu:8`."""
    options: tuple[str, ...] = ()
    """Additional `ssh` arguments."""

    def describe(self, arguments: Sequence[str]) -> str:
        return self._format_specs(arguments, self._get_addresses())

    def launch(self, arguments: Sequence[str]) -> int:
        non_retryable = (*NON_RETRYABLE_STATUSES, STOPPED_EXIT_STATUS)
        return supervise_job(partial(self._prepare_attempt, arguments), self.restarts, self.grace, non_retryable)

    def _build_environment(self, arguments: Sequence[str]) -> dict[str, str]:
        return super()._build_environment(arguments) | ({DEVICES_ENV: self.devices} if self.devices else {})

    def _get_addresses(self) -> Sequence[str]:
        names = [host.rpartition("@")[2] for host in self.hosts]
        return [self.coordinator or names[0], *names[1:]]

    def _build_remote_command(self, index: int, shell_command: str) -> list[str]:
        defaults = ["-oBatchMode=yes", f"-oConnectTimeout={self.heartbeat}", f"-oServerAliveInterval={self.heartbeat}"]
        return ["ssh", *self.options, "-T", *defaults, "--", self.hosts[index], shell_command]
