"""Which outputs an export replaces, and what it leaves when it is killed."""

import os
import signal
import subprocess
import sys
import time

import gguf
import pytest

import pretrain
from pretrain import UserError
from pretrain.conversion.atomic_output import MANIFEST_FILE, create_directory_atomically
from pretrain.utils.files import LOCK_FILE_NAME, write_json
from tests.support.llama_models import write_llama_model
from tests.support.runs import read_directory

KILLED_EXPORT = """
import os, pathlib, signal, sys
from pretrain.conversion.atomic_output import create_directory_atomically
with create_directory_atomically(pathlib.Path(sys.argv[1])) as directory:
    (directory / "model.safetensors").write_text("partial")
    if sys.argv[2] == "writing":
        os.kill(os.getpid(), signal.SIGKILL)
    pathlib.Path.replace = lambda path, target: (
        os.kill(os.getpid(), signal.SIGKILL) if path == directory else os.replace(path, target)
    )
"""


def write_export(output_directory, content="first"):
    with create_directory_atomically(output_directory) as directory:
        (directory / "templates").mkdir()
        for name in ("README.md", "templates/tool_use.jinja"):
            (directory / name).write_text(content)
    return output_directory


def write_version_1_export(directory):
    directory.mkdir()
    (directory / "README.md").write_text("first")
    write_json(directory / MANIFEST_FILE, {"version": 1, "files": ["README.md"]})
    return directory


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_unmodified_export_is_replaced_even_with_a_missing_file(tmp_path):
    (write_export(tmp_path / "out") / "README.md").unlink()
    assert (write_export(tmp_path / "out", "second") / "README.md").read_text() == "second"
    assert list_names(tmp_path) == ["out"]


@pytest.mark.parametrize("name", ["README.md", "templates/tool_use.jinja", f"templates/{MANIFEST_FILE}", MANIFEST_FILE])
def test_export_with_a_modified_or_added_file_is_kept(tmp_path, name):
    (write_export(tmp_path / "out") / name).write_text("First")
    expected = read_directory(tmp_path)
    with pytest.raises(UserError, match="modified since"):
        write_export(tmp_path / "out")
    assert read_directory(tmp_path) == expected


def test_export_that_is_modified_during_the_next_export_is_kept(tmp_path):
    readme_path = write_export(tmp_path / "out") / "README.md"
    with pytest.raises(UserError, match="modified since"), create_directory_atomically(tmp_path / "out"):
        readme_path.write_text("edited")
    assert readme_path.read_text() == "edited"


def test_version_1_export_is_replaced_and_kept_as_a_backup(tmp_path):
    expected = read_directory(write_version_1_export(tmp_path / "out"))
    write_export(tmp_path / "out", "second")
    write_export(tmp_path / "out", "third")
    assert list_names(tmp_path) == ["out", "out.backup"]
    assert read_directory(tmp_path / "out.backup") == expected


def test_version_1_export_with_a_newer_file_is_not_replaced(tmp_path):
    os.utime(write_version_1_export(tmp_path / "out") / "README.md", (0, time.time() + 60))
    with pytest.raises(UserError, match="modified since"):
        write_export(tmp_path / "out")


def test_version_1_export_with_an_existing_backup_is_not_replaced(tmp_path):
    write_version_1_export(tmp_path / "out")
    (tmp_path / "out.backup").mkdir()
    with pytest.raises(UserError, match=r"out\.backup exists"):
        write_export(tmp_path / "out")


@pytest.mark.parametrize("phase", ["writing", "renaming"])
def test_next_export_in_the_directory_removes_a_killed_export_and_keeps_the_previous_one(tmp_path, phase):
    expected = read_directory(write_export(tmp_path / "out"))
    assert subprocess.run([sys.executable, "-c", KILLED_EXPORT, tmp_path / "out", phase]).returncode == -signal.SIGKILL
    assert any(name.startswith("out.pretrain-partial-") for name in list_names(tmp_path))
    write_export(tmp_path / "other")
    assert list_names(tmp_path) == ["other", "out"]
    assert read_directory(tmp_path / "out") == expected


def test_export_keeps_directories_without_a_lock_file_and_reports_a_version_1_staging_directory(tmp_path, caplog):
    names = [".out.a1b2c3d4", ".out.original", "out.pretrain-partial-original"]
    for name in names:
        (tmp_path / name / "new").mkdir(parents=True)
    write_export(tmp_path / "out")
    assert [list_names(tmp_path / name) for name in names] == [["new"]] * 3
    assert ".out.a1b2c3d4 may be a partial export" in caplog.text


@pytest.mark.parametrize(("age_hours", "is_kept"), [(1, True), (25, False)])
def test_export_removes_the_staging_directory_of_another_host_only_after_a_timeout(tmp_path, age_hours, is_kept):
    directory = tmp_path / "first.pretrain-partial-a1b2c3d4"
    (directory / "new").mkdir(parents=True)
    (directory / LOCK_FILE_NAME).write_text("other-host")
    os.utime(directory / LOCK_FILE_NAME, (0, time.time() - age_hours * 3600))
    write_export(tmp_path / "second")
    assert directory.exists() == is_kept


def test_export_keeps_the_staging_directory_of_a_running_export(tmp_path):
    with create_directory_atomically(tmp_path / "first") as directory:
        write_export(tmp_path / "second")
        assert directory.exists()


@pytest.mark.parametrize("part", ["metadata", "tensor"])
def test_gguf_export_that_was_modified_in_place_is_kept(tokenizer, tmp_path, part):
    model_directory = write_llama_model(tmp_path / "model", tokenizer)
    path = pretrain.export(model_directory, tmp_path / "model.gguf", "gguf")
    reader = gguf.GGUFReader(path, "r+")
    (reader.tensors[-1].data if part == "tensor" else reader.fields[gguf.Keys.Tokenizer.EOS_ID].parts[-1])[0] += 1
    reader.data.flush()
    expected = path.read_bytes()
    with pytest.raises(UserError, match="modified since"):
        pretrain.export(model_directory, path, "gguf")
    assert path.read_bytes() == expected


def test_gguf_export_without_a_checksum_is_replaced_and_kept_as_a_backup(tokenizer, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_uint32("pretrain.format_version", 1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    expected = (tmp_path / "model.gguf").read_bytes()
    pretrain.export(write_llama_model(tmp_path / "model", tokenizer), tmp_path / "model.gguf", "gguf")
    assert (tmp_path / "model.gguf.backup").read_bytes() == expected
