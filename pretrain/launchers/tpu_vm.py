"""The Cloud TPU VM launcher."""

import json
import logging
import shlex
import time
from collections.abc import Iterator, Sequence
from typing import Any

from pretrain.distributed.environment import DEVICES_ENV
from pretrain.errors import UserError
from pretrain.launchers.agent import STOPPED_EXIT_STATUS
from pretrain.launchers.base import get_output_directory, run_command
from pretrain.launchers.ssh import AgentLauncher
from pretrain.launchers.supervisor import ProcessSpec, supervise_job

log = logging.getLogger(__name__)

TRANSITIONAL_STATES = ("CREATING", "STARTING", "RESTARTING", "REPAIRING", "REIMAGING", "STOPPING", "DELETING")
REPROVISION_TIMEOUT_SECONDS = 6 * 3600  # how long a restart waits for spot capacity


class TpuVmLauncher(AgentLauncher):
    """Runs a job on a Cloud TPU slice through `gcloud`, creating the slice if it is missing or was preempted."""

    name: str
    """Name of the TPU slice."""
    project: str
    """Google Cloud project ID."""
    zone: str
    """Google Cloud zone, such as `us-central2-b`."""
    accelerator: str
    """Accelerator type, such as `v5litepod-32`."""
    runtime: str
    """TPU software version."""
    spot: bool = False
    """Whether to create a spot (preemptible) slice."""
    setup: str = "true"
    """Shell command that installs pretrain. It runs on every host before each start, so it must be idempotent."""
    options: tuple[str, ...] = ()
    """Additional arguments of `gcloud compute tpus tpu-vm create`."""

    def describe(self, arguments: Sequence[str]) -> str:
        return (
            f"# If the slice does not exist, or after a preempted one is deleted:\n{shlex.join(self._create_command)}\n"
            f"{shlex.join(self._build_remote_command('all', self.setup))}\n"
            f"# For each worker, with the slice's actual coordinator address and worker count:\n"
            + self._format_specs(arguments, ["WORKER-0"])
        )

    def launch(self, arguments: Sequence[str]) -> int:
        get_output_directory(arguments)  # validate the command and the secrets before creating a slice
        self._read_secrets()

        def create_specs(attempt: int) -> Iterator[ProcessSpec]:
            self._provision(timeout=REPROVISION_TIMEOUT_SECONDS if attempt else 0)
            return self._prepare_attempt(arguments, attempt)

        try:  # a preemption starts with SIGTERM, so Interrupted is retried
            return supervise_job(create_specs, self.restarts, self.grace, (UserError.exit_status, STOPPED_EXIT_STATUS))
        finally:
            delete_command = shlex.join(self._build_gcloud_command("delete", self.name))
            log.warning(f"The slice is billed until it is deleted: {delete_command}")

    def _build_environment(self, arguments: Sequence[str]) -> dict[str, str]:
        return {DEVICES_ENV: "tpu"} | super()._build_environment(arguments)

    def _get_addresses(self) -> Sequence[str]:
        if not (node := self._find_node()):
            raise UserError(f"The TPU {self.name} does not exist in zone {self.zone}.")
        return [endpoint["ipAddress"] for endpoint in node.get("networkEndpoints", [])]

    def _build_remote_command(self, index: int | str, shell_command: str) -> list[str]:
        return self._build_gcloud_command("ssh", self.name, f"--worker={index}", f"--command={shell_command}")

    def _provision(self, timeout: float) -> None:
        """Make the slice ready and run `setup` on it, retrying failures for `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                return self._provision_once()
            except UserError as error:
                if time.monotonic() >= deadline:
                    raise
                log.warning(f"{error} Retrying in {self.heartbeat} s.")
                time.sleep(self.heartbeat)

    def _provision_once(self) -> None:
        while (node := self._find_node()) and node["state"] in TRANSITIONAL_STATES:
            time.sleep(self.heartbeat / 4)
        if node and node["state"] == "PREEMPTED" and self.spot:  # a preempted slice cannot be restarted
            run_command(self._build_gcloud_command("delete", self.name))
        elif node and node["state"] != "READY":
            raise UserError(f"The TPU {self.name} is {node['state']}, not READY. Start it or delete it.")
        if not node or node["state"] != "READY":
            log.info(f"Creating the TPU {self.name}")
            run_command(self._create_command)
        run_command(self._build_remote_command("all", self.setup))

    def _find_node(self) -> dict[str, Any] | None:
        nodes = json.loads(run_command(self._build_gcloud_command("list", "--format=json")))
        return next((node for node in nodes if node["name"].rpartition("/")[2] == self.name), None)

    @property
    def _create_command(self) -> list[str]:
        options = [f"--accelerator-type={self.accelerator}", f"--version={self.runtime}"]
        options += ["--spot"] if self.spot else []
        return self._build_gcloud_command("create", self.name, *options, *self.options)

    def _build_gcloud_command(self, *arguments: str) -> list[str]:
        scope = f"--project={self.project}", f"--zone={self.zone}"
        return ["gcloud", "compute", "tpus", "tpu-vm", *arguments, *scope, "--quiet"]
