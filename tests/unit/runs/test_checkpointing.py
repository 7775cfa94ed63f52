"""Saving, retention, corruption detection and crash consistency of checkpoints."""

import errno
import json
import os
import shutil
import signal
import threading
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from pretrain import PretrainError, UserError
from pretrain.config.checkpoint import CheckpointConfig
from pretrain.distributed.process_group import ProcessGroup
from pretrain.errors import StorageError
from pretrain.runs.checkpointing import checkpoint as checkpoint_module
from pretrain.runs.checkpointing.checkpoint import CorruptCheckpointError, find_checkpoints
from pretrain.runs.checkpointing.manager import CheckpointManager
from pretrain.sharding.mesh import create_mesh
from pretrain.training.state import BestMetricConfig
from tests.support.processes import run_cli
from tests.support.runs import list_checkpoint_steps, read_directory

VALUES = np.random.default_rng(0).normal(size=(64, 48)).astype(np.float32)
LOWEST_LOSS = BestMetricConfig("loss", greater_is_better=False)


def create_sharding(mesh_shape=(1, 1, 1)):
    return NamedSharding(create_mesh(mesh_shape), PartitionSpec("fsdp", "tensor"))


def create_abstract_tree(mesh_shape=(1, 1, 1)):
    return {"weights": {"w": jax.ShapeDtypeStruct(VALUES.shape, "float32", sharding=create_sharding(mesh_shape))}}


def create_manager(run, keep=2):
    return CheckpointManager(Path(run) / "checkpoints", "id", CheckpointConfig(keep=keep))


def save_checkpoints(run, loss_by_step, mesh_shape=(1, 1, 1), keep=2):
    """Save `VALUES + step` at each step. A loss of None means that the step was not evaluated."""
    with create_manager(run, keep) as manager:
        for step, loss in loss_by_step.items():
            tree = {"weights": {"w": jax.device_put(VALUES + step, create_sharding(mesh_shape))}}
            signed_metric = LOWEST_LOSS.get_signed_metric({} if loss is None else {"loss": loss})
            manager.save(step, tree, {}, {}, signed_metric)


def restore_step(run, mesh_shape=(1, 1, 1)):
    """Restore the latest checkpoint, verify its values and sharding, and return its step."""
    manifest, tree = create_manager(run).restore_latest(create_abstract_tree(mesh_shape))
    np.testing.assert_array_equal(tree["weights"]["w"], VALUES + manifest["step"])
    assert tree["weights"]["w"].sharding == create_sharding(mesh_shape)
    return manifest["step"]


def test_restore_from_copy_on_any_mesh_modifies_no_file(tmp_path):
    save_checkpoints(tmp_path / "run", {1: None}, mesh_shape=(2, 2, 2))
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    expected_files = read_directory(copy)
    assert restore_step(copy, (1, 8, 1)) == restore_step(copy) == 1
    assert read_directory(copy) == expected_files
    # Orbax uses this file as its commit marker in buckets; a local directory must load without it.
    next(copy.rglob("commit_success.txt")).unlink()
    assert restore_step(copy) == 1


def test_load_with_failure_on_another_process_raises(tmp_path):
    save_checkpoints(tmp_path, {1: None})
    [checkpoint] = find_checkpoints(tmp_path / "checkpoints", "id")
    process_group = ProcessGroup(0, 2, lambda outcome: [outcome, ["process 1 cannot read it", None, False]])
    with pytest.raises(CorruptCheckpointError, match="process 1 cannot read it"):
        checkpoint.load(create_abstract_tree(), process_group)


@pytest.mark.parametrize(
    ("losses", "expected_steps"),
    [
        ([1, 2, 3, 4, 5], [1, 4, 5]),
        ([3, 3, 3, 3, 3], [1, 4, 5]),
        ([np.nan, 2, None, np.inf, np.nan], [2, 4, 5]),
        ([None] * 5, [4, 5]),
    ],
)
def test_pruning_across_restarts_retains_newest_and_best(tmp_path, losses, expected_steps):
    for step, loss in enumerate(losses, 1):
        save_checkpoints(tmp_path, {step: loss}, keep=1)
    assert list_checkpoint_steps(tmp_path) == expected_steps


def test_checkpoint_manager_ignores_foreign_directories(tmp_path):
    save_checkpoints(tmp_path, {1: None})
    directory = tmp_path / "checkpoints"
    for name in ("step-00000001.bak", "step-00000999", "step-1", "backup"):
        shutil.copytree(directory / "step-00000001", directory / name)
    with CheckpointManager(directory, "another run", CheckpointConfig()) as other_manager:
        other_manager.save(888, {"w": jnp.ones(1)}, {}, {}, None)
    (directory / "step-00000777").write_text("a file")
    (directory / "step-00000003").mkdir()
    (directory / "step-00000003" / "notes").write_text("conflicts with the checkpoint of step 3")
    foreign_files = {
        name: content for name, content in read_directory(directory).items() if not name.startswith("step-00000001/")
    }
    foreign_files["step-00000003.foreign-1/notes"] = foreign_files.pop("step-00000003/notes")
    save_checkpoints(tmp_path, dict.fromkeys(range(2, 7)))
    assert restore_step(tmp_path) == 6
    assert foreign_files.items() <= read_directory(directory).items()


def find_largest_file(directory):
    return max((path for path in directory.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_bit(directory, fraction):
    """Flip one bit in the largest file, at the offset `fraction` of its size."""
    path = find_largest_file(directory)
    content = bytearray(path.read_bytes())
    content[int(len(content) * fraction)] ^= 4
    path.write_bytes(content)


def edit_manifest(directory):
    path = directory / "checkpoint.json"
    path.write_text(path.read_text().replace("2.5", "2.6"))


CORRUPTIONS = {
    **{f"bit flipped at {fraction}": partial(flip_bit, fraction=fraction) for fraction in (0.2, 0.5, 0.8)},
    "file truncated": lambda directory: os.truncate(find_largest_file(directory), 100),
    "file missing": lambda directory: find_largest_file(directory).unlink(),
    "arrays missing": lambda directory: shutil.rmtree(directory / "arrays"),
    "manifest truncated": lambda directory: os.truncate(directory / "checkpoint.json", 30),
    "manifest edited": edit_manifest,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_resume_with_corrupt_checkpoint_uses_previous_step(tmp_path, caplog, corruption):
    save_checkpoints(tmp_path, {1: 3.0, 2: 2.5})
    CORRUPTIONS[corruption](tmp_path / "checkpoints" / "step-00000002")
    with pytest.raises(CorruptCheckpointError):
        find_checkpoints(tmp_path / "checkpoints", "id")[-1].load(create_abstract_tree())
    assert restore_step(tmp_path) == 1
    assert "step-00000002 is corrupt" in caplog.text
    save_checkpoints(tmp_path, {2: 2.5})
    assert restore_step(tmp_path) == 2
    assert (tmp_path / "checkpoints" / "step-00000002.damaged-1").is_dir()


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EIO, "Input/output error"),
        PermissionError(errno.EACCES, "Permission denied"),
        MemoryError(),
        ValueError("UNAVAILABLE: Error reading a file"),
        ValueError("FAILED_PRECONDITION: Error reading a file [OS error 116: Stale file handle]"),
    ],
    ids=repr,
)
def test_restore_with_io_error_raises_and_modifies_no_file(tmp_path, monkeypatch, error):
    from orbax.checkpoint import v1 as orbax

    def fail_on_latest(path, *arguments, load=orbax.load):
        if "step-00000002" in path:
            raise ValueError("The checkpoint is invalid") from error
        return load(path, *arguments)

    save_checkpoints(tmp_path, {1: None, 2: None})
    expected_files = read_directory(tmp_path)
    monkeypatch.setattr(orbax, "load", fail_on_latest)
    with pytest.raises(StorageError, match="step-00000002"):
        restore_step(tmp_path)
    assert read_directory(tmp_path) == expected_files


def test_restore_without_intact_checkpoint_raises_and_modifies_no_file(tmp_path):
    save_checkpoints(tmp_path, {1: None})
    abstract_array = create_abstract_tree()["weights"]["w"]
    with pytest.raises(CorruptCheckpointError):
        find_checkpoints(tmp_path / "checkpoints", "id")[0].load({"weights": {"absent": abstract_array}})
    flip_bit(tmp_path, 0.5)
    expected_files = read_directory(tmp_path)
    with pytest.raises(UserError, match="No older checkpoint is intact"):
        create_manager(tmp_path).restore_latest(create_abstract_tree())
    assert read_directory(tmp_path) == expected_files


def test_restore_with_newer_format_version_raises_instead_of_falling_back(tmp_path):
    save_checkpoints(tmp_path, {1: None, 2: None})
    path = tmp_path / "checkpoints" / "step-00000002" / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        create_manager(tmp_path).restore_latest(create_abstract_tree())


def test_delayed_save_with_donated_buffers_writes_values_of_its_step(tmp_path, monkeypatch):
    from orbax.checkpoint._src.serialization import serialization

    write_allowed = threading.Event()
    serialize = serialization.async_serialize_from_host
    wait_results = []

    async def serialize_with_delay(*arguments, **options):
        wait_results.append(write_allowed.wait(60))
        return await serialize(*arguments, **options)

    monkeypatch.setattr(serialization, "async_serialize_from_host", serialize_with_delay)
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)
    param = increment(jax.device_put(VALUES.copy(), create_sharding()))
    with create_manager(tmp_path) as manager:
        manager.save(1, {"weights": {"w": param}}, {}, {}, None)
        for _ in range(5):
            param = increment(param).block_until_ready()
        assert list_checkpoint_steps(tmp_path) == []
        write_allowed.set()
    assert wait_results == [True]
    assert restore_step(tmp_path) == 1


@pytest.mark.parametrize(
    "target",
    [
        "orbax.checkpoint._src.serialization.serialization.async_serialize_from_host",
        "pretrain.runs.checkpointing.checkpoint.write_versioned_json",
    ],
)
@pytest.mark.parametrize("steps", [[3], [3, 4]], ids=["final", "intermediate"])
def test_save_on_full_disk_reports_cause_and_prunes_nothing(tmp_path, monkeypatch, target, steps):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    save_checkpoints(tmp_path, {1: None, 2: None})
    monkeypatch.setattr(target, raise_disk_full)
    with pytest.raises(PretrainError, match="No space left on device"):
        save_checkpoints(tmp_path, dict.fromkeys(steps))
    assert list_checkpoint_steps(tmp_path) == [1, 2]


def crash_during_save(run, phase):
    """Save step 3, and kill this process in the given phase. The next test calls this in a subprocess."""
    from orbax.checkpoint._src.serialization import serialization

    def kill_process(*_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

    def kill_during_deletion(path, **_):
        if path.name.startswith("step"):
            find_largest_file(path).unlink()
            kill_process()

    target, name, replacement = {
        "arrays": (serialization, "async_serialize_from_host", kill_process),
        "manifest": (checkpoint_module, "write_versioned_json", kill_process),
        "committed": (CheckpointManager, "_prune_checkpoints", kill_process),
        "pruning": (shutil, "rmtree", kill_during_deletion),
    }[phase]
    setattr(target, name, replacement)
    save_checkpoints(run, {3: None}, keep=1)


@pytest.mark.parametrize(("phase", "step"), [("arrays", 2), ("manifest", 2), ("committed", 3), ("pruning", 3)])
def test_sigkill_in_any_save_phase_leaves_only_complete_checkpoints(tmp_path, phase, step):
    save_checkpoints(tmp_path, {1: None, 2: None}, keep=1)
    script = f"import runpy, sys; runpy.run_path({__file__!r})['crash_during_save'](*sys.argv[1:])"
    result = run_cli(tmp_path, phase, program=("-c", script), cwd=Path(__file__).parents[3])
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert restore_step(tmp_path) == step
    for checkpoint in find_checkpoints(tmp_path / "checkpoints", "id"):
        assert checkpoint.load(create_abstract_tree())
    save_checkpoints(tmp_path, {step + 1: None})
    assert list_checkpoint_steps(tmp_path) == [step, step + 1]
    assert not read_directory(tmp_path / "checkpoints" / ".unfinished")
