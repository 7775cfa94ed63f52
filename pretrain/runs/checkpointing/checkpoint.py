"""Discovery and loading of checkpoints. Only `Checkpoint.load` imports JAX, so that `report` runs without it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from pretrain.errors import UserError, summarize_error
from pretrain.runs.checkpointing.read_errors import raise_if_storage_failed
from pretrain.utils.files import read_versioned_json, to_path, write_versioned_json
from pretrain.utils.hashing import compute_fingerprint

FORMAT_VERSION = 1
MANIFEST_FILE = "checkpoint.json"


class CorruptCheckpointError(UserError):
    """A checkpoint is incomplete, cannot be decoded, or does not match its checksums."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"The checkpoint {path} is corrupt: {reason}.")
        self.path = path


class Checkpoint(NamedTuple):
    """A committed checkpoint. `manifest` is None if the manifest file is corrupt."""

    path: Path
    step: int
    manifest: dict[str, Any] | None

    def load(self, abstract_tree: dict[str, Any], process_group: ProcessGroup = SINGLE_PROCESS) -> dict[str, Any]:
        """Read arrays onto any mesh and verify their checksums, without modifying any file.

        Args:
            abstract_tree: Some or all top-level entries of the saved tree, with sharded `jax.ShapeDtypeStruct` leaves.
            process_group: The processes that own the devices of those shardings, all of which must make this call.
                The default is a process-local load, which waits for no other process.

        Returns:
            A tree of arrays with the structure and shardings of `abstract_tree`.

        Raises:
            CorruptCheckpointError: On every process of the group, if any of them finds the checkpoint corrupt.
            StorageError: If a file cannot be accessed, which says nothing about its content.
        """
        from pretrain.runs.checkpointing.checksums import compute_checksums

        if self.manifest is None:
            raise CorruptCheckpointError(self.path, f"its {MANIFEST_FILE} cannot be read")
        tree: dict[str, Any] = {}

        def read_arrays() -> str | None:
            for _ in range(2):  # corruption is reproducible, unlike an I/O error that Orbax reports as a missing file
                try:
                    tree.update(_read_arrays(self.path / "arrays", abstract_tree))
                    return None
                except ValueError as error:
                    failure = str(error)
            return failure

        if failure := next(filter(None, process_group.run_on_all(read_arrays)), None):
            raise CorruptCheckpointError(self.path, failure)
        for name, checksum in compute_checksums(tree)[0].items():
            if self.manifest["checksums"].get(name) != checksum:
                raise CorruptCheckpointError(self.path, f"{name} does not match its checksum")
        return tree


def get_checkpoint_name(step: int) -> str:
    """Return the directory name of the checkpoint of `step`."""
    return f"step-{step:08d}"


def find_checkpoints(directory: Path, run_id: str) -> list[Checkpoint]:
    """List a run's checkpoints, oldest first, ignoring copies, backups and checkpoints of other runs."""
    checkpoints = []
    for path in to_path(directory).glob("step-*"):
        match = re.fullmatch(r"step-([0-9]+)", path.name)
        if match and path.name == get_checkpoint_name(step := int(match[1])) and (path / MANIFEST_FILE).is_file():
            manifest = _read_manifest(path)
            if manifest is None or (manifest["step"], manifest["run"]) == (step, run_id):
                checkpoints.append(Checkpoint(path, step, manifest))
    return sorted(checkpoints, key=lambda checkpoint: checkpoint.step)


def find_best_checkpoint(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    """Return the first checkpoint with the highest signed metric (manifest key `merit`), or None if none has one."""
    pairs = [(merit, entry) for entry in checkpoints if (merit := (entry.manifest or {}).get("merit")) is not None]
    return max(pairs, key=lambda pair: pair[0])[1] if pairs else None


def write_manifest(directory: Path, manifest: dict[str, Any]) -> None:
    """Write a checkpoint's manifest, with a fingerprint of its own content under the key `seal`."""
    write_versioned_json(directory / MANIFEST_FILE, FORMAT_VERSION, manifest | {"seal": compute_fingerprint(manifest)})


def _read_arrays(directory: Path, abstract_tree: dict[str, Any]) -> dict[str, Any]:
    """Load an Orbax tree. Raise ValueError if its content is invalid, and StorageError if it cannot be accessed."""
    import jax
    from orbax.checkpoint import v1 as orbax

    # Disable Orbax's barriers, so that a process whose read fails cannot block the others.
    context = orbax.Context()
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    context.pytree.loading.partial_load = True
    try:
        with context:
            tree: Any = orbax.load(str(directory), abstract_tree)
    except jax.errors.JaxRuntimeError:  # for example out of memory, which does not indicate corruption
        raise
    except Exception as error:  # Orbax raises many types, including bare Exception
        raise_if_storage_failed(directory, error)
        raise ValueError(f"it cannot be read ({summarize_error(error)})") from error
    # A partial load returns the abstract leaf for any array that it does not find.
    if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)):
        raise ValueError("an array is missing")
    return tree


def _read_manifest(directory: Path) -> dict[str, Any] | None:
    try:
        manifest = read_versioned_json(directory / MANIFEST_FILE, FORMAT_VERSION)
    except ValueError:
        return None
    return manifest if manifest.pop("seal", None) == compute_fingerprint(manifest) else None
