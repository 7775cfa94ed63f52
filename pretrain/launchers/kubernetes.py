"""The Kubernetes launcher."""

from collections.abc import Sequence
from typing import Any, Self

import yaml
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from pretrain.distributed.environment import COORDINATOR_ENV, DEVICES_ENV, LOCK_WAIT_ENV, PROCESS_ID_ENV, PROCESSES_ENV
from pretrain.errors import Interrupted, UserError
from pretrain.launchers import base
from pretrain.utils.files import PathLike

COMPLETION_INDEX_KEY = "batch.kubernetes.io/job-completion-index"
INSTANCE_LABEL = "app.kubernetes.io/instance"


class KubernetesLauncher(base.Launcher):
    """Runs a job as an Indexed Job, with a headless Service through which the pods resolve the coordinator."""

    image: str
    """Container image. It must have pretrain installed."""
    pods: PositiveInt = 1
    """Number of pods. Each runs one process."""
    gpus_per_pod: NonNegativeInt = 0
    """Number of NVIDIA GPUs per pod."""
    tpus_per_pod: NonNegativeInt = 0
    """Number of TPU chips per pod."""
    resources: dict[str, str] = Field(default_factory=dict)
    """Other resource limits of each pod, such as `memory: 200Gi`."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Labels that the nodes must have."""
    tolerations: tuple[str, ...] = ()
    """Keys of the node taints that the pods tolerate."""
    volumes: dict[str, str] = Field(default_factory=dict)
    """Mount path of each PersistentVolumeClaim, by claim name."""
    secret: str = "pretrain"
    """Name of the Kubernetes Secret that contains the values of `secrets`."""
    service_account: str | None = None
    """Service account of the pods."""
    namespace: str | None = None
    """Kubernetes namespace. Default: that of the context."""
    context: str | None = None
    """`kubectl` context. Default: the current context."""

    @model_validator(mode="after")
    def _validate_accelerators(self) -> Self:
        if self.gpus_per_pod and self.tpus_per_pod:
            raise UserError(f"Set only one of gpus_per_pod={self.gpus_per_pod} and tpus_per_pod={self.tpus_per_pod}.")
        return self

    def describe(self, arguments: Sequence[str]) -> str:
        name = base.get_job_name(base.get_output_directory(arguments))
        metadata = _drop_empty_fields({"name": name, "labels": {INSTANCE_LABEL: name}, "namespace": self.namespace})
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {INSTANCE_LABEL: name}}
        failure_rules = [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [Interrupted.exit_status]}},
            {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [UserError.exit_status]}},
        ]
        job = {
            "completionMode": "Indexed",
            "completions": self.pods,
            "parallelism": self.pods,
            "backoffLimitPerIndex": self.restarts,
            "maxFailedIndexes": 0,
            "podReplacementPolicy": "Failed",
            "podFailurePolicy": {"rules": failure_rules},
            "template": {"metadata": {"labels": {INSTANCE_LABEL: name}}, "spec": self._build_pod_spec(name, arguments)},
        }
        service_manifest = {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service}
        job_manifest = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job}
        return yaml.safe_dump_all([service_manifest, job_manifest], sort_keys=False, width=120)

    def launch(self, arguments: Sequence[str]) -> int:
        selector = _get_selector(base.get_output_directory(arguments))
        if self._run_kubectl("get", "job,service", selector, "--output=name"):
            raise UserError("A job with this --out already exists, running or not. Delete it with 'pretrain stop'.")
        print(self._run_kubectl("create", "--filename=-", input_text=self.describe(arguments)), end="")
        return 0

    def status(self, run: PathLike) -> str:
        return self._run_kubectl("get", "job,pod", _get_selector(run)) or "Kubernetes has no such job.\n"

    def logs(self, run: PathLike) -> str:
        selector = f"{_get_selector(run)},{COMPLETION_INDEX_KEY}=0"
        return self._run_kubectl("logs", selector, "--tail=1000", "--max-log-requests=1")

    def stop(self, run: PathLike) -> str:
        return self._run_kubectl("delete", "job,service", _get_selector(run))

    def _build_pod_spec(self, name: str, arguments: Sequence[str]) -> dict[str, Any]:
        accelerators = {"nvidia.com/gpu": self.gpus_per_pod, "google.com/tpu": self.tpus_per_pod}
        volumes = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]  # NCCL needs more than the default 64 MB
        mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
        for index, (claim_name, mount_path) in enumerate(self.volumes.items()):
            volumes.append({"name": f"volume-{index}", "persistentVolumeClaim": {"claimName": claim_name}})
            mounts.append({"name": f"volume-{index}", "mountPath": mount_path})
        container = {
            "name": "pretrain",
            "image": self.image,
            "command": [_escape_dollars(argument) for argument in base.build_command(arguments, self.python)],
            "workingDir": self.workdir,
            "env": self._build_container_env(name, arguments),
            "resources": {"limits": _drop_empty_fields(accelerators) | self.resources},
            "volumeMounts": mounts,
        }
        pod = {
            "restartPolicy": "Never",
            "subdomain": name,
            "terminationGracePeriodSeconds": self.grace,
            "shareProcessNamespace": True,  # as PID 1, Python would ignore SIGTERM during startup
            "serviceAccountName": self.service_account,
            "nodeSelector": self.node_selector,
            "tolerations": [{"key": key, "operator": "Exists"} for key in self.tolerations],
            "containers": [_drop_empty_fields(container)],
            "volumes": volumes,
        }
        return _drop_empty_fields(pod)

    def _build_container_env(self, name: str, arguments: Sequence[str]) -> list[dict[str, Any]]:
        values = {COORDINATOR_ENV: f"{name}-0.{name}:{base.DEFAULT_COORDINATOR_PORT}", PROCESSES_ENV: str(self.pods)}
        values[LOCK_WAIT_ENV] = str(self._lock_timeout)
        if self.gpus_per_pod or self.tpus_per_pod:
            values[DEVICES_ENV] = f"gpu:{self.gpus_per_pod}" if self.gpus_per_pod else "tpu"
        values |= self._build_environment(arguments)
        sources = {PROCESS_ID_ENV: {"fieldRef": {"fieldPath": f"metadata.annotations['{COMPLETION_INDEX_KEY}']"}}}
        sources |= {key: {"secretKeyRef": {"name": self.secret, "key": key}} for key in self.secrets}
        literals = [{"name": key, "value": _escape_dollars(value)} for key, value in values.items()]
        return [*literals, *({"name": key, "valueFrom": source} for key, source in sources.items())]

    def _run_kubectl(self, *arguments: str, input_text: str = "") -> str:
        scope = _drop_empty_fields({"--context": self.context, "--namespace": self.namespace})
        return base.run_command(["kubectl", *map("=".join, scope.items()), *arguments], input_text)


def _get_selector(run: PathLike) -> str:
    return f"--selector={INSTANCE_LABEL}={base.get_job_name(run)}"


def _escape_dollars(text: str) -> str:
    """Escape `$`, because Kubernetes expands `$(NAME)` and reduces `$$` to `$`."""
    return text.replace("$", "$$")


def _drop_empty_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}
