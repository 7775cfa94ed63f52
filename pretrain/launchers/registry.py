"""The launcher for each cluster type, and the parsing of cluster files."""

from pathlib import Path
from typing import get_origin

from pretrain.config.base import FlatConfig, build_config
from pretrain.config.loading import load_config_chain
from pretrain.errors import UserError
from pretrain.launchers import kubernetes, slurm, ssh, tpu_vm
from pretrain.launchers.base import Launcher
from pretrain.utils.files import to_local_path

LAUNCHERS: dict[str, type[Launcher]] = {
    "ssh": ssh.SshLauncher,
    "slurm": slurm.SlurmLauncher,
    "kubernetes": kubernetes.KubernetesLauncher,
    "tpu": tpu_vm.TpuVmLauncher,
}
_FIELDS = {name: field for launcher in LAUNCHERS.values() for name, field in launcher.model_fields.items()}
_MAPPING_KEYS = [name for name, field in _FIELDS.items() if get_origin(field.annotation) is dict]
_LIST_KEYS = [name for name, field in _FIELDS.items() if get_origin(field.annotation) is tuple]


def open_cluster(file: str | Path) -> Launcher:
    """Read a cluster file.

    Args:
        file: Path of a YAML file whose `kind` is `ssh`, `slurm`, `kubernetes` or `tpu`.

    Returns:
        A launcher with the methods `describe`, `launch`, `status`, `logs` and `stop`.

    Raises:
        UserError: The file does not exist, or has a missing, unknown or invalid key.
    """
    if not to_local_path(file).is_file():
        raise UserError(f"The cluster file {file} does not exist. Pass the path of a YAML file, or 'local'.")
    values = {key: value for _, layer in load_config_chain(file, _MAPPING_KEYS) for key, value in layer.items()}
    if not (launcher_class := LAUNCHERS.get(str(values.get("kind")).lower())):
        raise UserError(f"{file} must set 'kind' to one of: {', '.join(LAUNCHERS)}.")
    fields: FlatConfig = {}
    for key, value in values.items():
        section, _, entry_name = key.partition(".")
        if entry_name and section in _MAPPING_KEYS:
            fields.setdefault(section, {})[entry_name] = value or ""
        elif value is not None:
            fields[key] = [value] if key in _LIST_KEYS and isinstance(value, str) else value
    return build_config(launcher_class, fields)
