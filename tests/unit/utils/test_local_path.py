"""Local paths match `pathlib` and `glob`, except that they raise on an I/O error."""

import errno
import glob
import os
import pickle
import random
from pathlib import Path

import pytest

from pretrain.errors import StorageError
from pretrain.utils.files import glob_paths, read_json, to_path

NAMES = ["a", "b", "a.txt", "b.txt", ".hidden", ".hidden.txt", "a-b"]
PATTERN_COMPONENTS = ["*", "*.txt", "a", "a*", ".*", "?", "[ab]", "missing"]


def create_random_tree(directory, generator, depth):
    for name in generator.sample(NAMES, 5):
        if depth and generator.random() < 0.6:
            (directory / name).mkdir()
            create_random_tree(directory / name, generator, depth - 1)
        else:
            (directory / name).touch()


@pytest.mark.parametrize("seed", range(3))
def test_glob_on_random_tree_matches_standard_library(tmp_path, monkeypatch, seed):
    generator = random.Random(seed)
    create_random_tree(tmp_path, generator, depth=2)
    (tmp_path / "dangling").symlink_to("missing")
    monkeypatch.chdir(tmp_path)
    for _ in range(60):
        components = generator.choices(PATTERN_COMPONENTS, k=generator.randint(1, 3))
        if generator.random() < 0.5:
            components.insert(generator.randrange(len(components)), "**")
        pattern = "/".join(components)
        for variant in (pattern, f"{pattern}/"):
            assert sorted(to_path(tmp_path).glob(variant)) == sorted(tmp_path.glob(variant)), variant
        for variant in (pattern, f"{pattern}/", f"{tmp_path}/{pattern}", "**"):
            expected_paths = map(Path, glob.glob(variant, recursive=True))  # noqa: PTH207
            assert glob_paths(variant) == sorted(expected_paths, key=str), variant


def test_glob_on_volume_root_does_not_list_fsck_directory(tmp_path, monkeypatch):
    for name in ("lost+found", "texts"):
        (tmp_path / name).mkdir()
    (tmp_path / "texts" / "a.txt").touch()
    list_entries = os.scandir

    def list_entries_as_user(path):
        if path.name == "lost+found":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return list_entries(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", list_entries_as_user)
        for pattern in ("**/*.txt", "*/*.txt"):
            assert glob_paths(f"{tmp_path}/{pattern}") == [tmp_path / "texts" / "a.txt"]


@pytest.mark.parametrize("name", ["missing", "file/child", "x" * 300, "a\0b", "loop"], ids=range(5))
def test_queries_of_absent_path_return_false(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    path = to_path(tmp_path) / name
    assert not any([path.exists(), path.is_file(), path.is_dir(), *path.glob("*")])


@pytest.mark.parametrize("error_number", [errno.EIO, errno.ESTALE, errno.EACCES])
@pytest.mark.parametrize(
    "query",
    [
        lambda path: path.exists(),
        lambda path: path.is_file(),
        lambda path: path.is_dir(),
        lambda path: list(path.glob("*")),
        lambda path: list(path.rglob("*")),
        lambda path: glob_paths(f"{path}/**/*.txt"),
    ],
)
def test_query_with_io_error_raises_storage_error(tmp_path, monkeypatch, query, error_number):
    def raise_io_error(*_, **__):
        raise OSError(error_number, os.strerror(error_number))

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", raise_io_error)
        patch.setattr(os, "scandir", raise_io_error)
        with pytest.raises(StorageError) as raised:
            query(to_path(tmp_path) / "child")
    assert os.strerror(error_number) in str(pickle.loads(pickle.dumps(raised.value)))


def test_read_json_with_io_error_raises_storage_error(tmp_path, monkeypatch):
    def raise_io_error(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(Path, "read_bytes", raise_io_error)
    with pytest.raises(StorageError, match="Input/output error"):
        read_json(to_path(tmp_path) / "config.json")
