"""Paths and crash-safe file I/O, on a local file system or in Google Cloud Storage (`gs://`)."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from pretrain.errors import StorageError, UserError
from pretrain.utils.local_path import LocalPath

LOCK_FILE_NAME = ".pretrain-lock"
"""The lock file of an output directory. It remains after the job ends, and marks the directory as pretrain's."""
GCS_PREFIX = "gs://"
UPLOAD_INTERVAL_SECONDS = 30

PathLike = str | os.PathLike[str] | Path
DataPaths = PathLike | Sequence[PathLike]


def to_path(name: PathLike) -> Path:
    """Convert a local path or a `gs://` URL to a path object.

    A GCS path has most of the methods of `pathlib.Path`, but libraries that take a file name cannot open it.
    On both types of path, `exists`, `is_file`, `is_dir` and `glob` raise StorageError on an I/O error.
    """
    if not is_gcs_path(path_string := to_path_string(name)):
        return to_local_path(path_string)
    from upath import UPath

    import pretrain.utils.gcs  # noqa: F401 (installs the client)

    return cast(Path, UPath(path_string))


def to_local_path(name: PathLike) -> Path:
    """Convert `name` to a local path, expanding a leading `~`."""
    return LocalPath(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for a name such as ~draft.csv)


def to_path_string(name: PathLike) -> str:
    """Convert a path object, local or GCS, to a string."""
    return os.fspath(name) if isinstance(name, os.PathLike) else str(name)


def to_path_strings(data: DataPaths) -> list[str]:
    """Convert one path or a sequence of paths to a list of strings. Raise UserError if the sequence is empty."""
    paths = list(data) if isinstance(data, Iterable) and not isinstance(data, str) else [data]
    if not paths:
        raise UserError("The list of files is empty. Pass at least one path.")
    return list(map(to_path_string, paths))


def require_utf8_path(path: Path) -> Path:
    """Return `path`, or raise UserError if it is not valid UTF-8.

    Arrow, Orbax and safetensors require this of the files that they open by name. Input files may have any name.
    """
    if str(path) != str(path).encode(errors="replace").decode():
        raise UserError(f"The path {path} is not valid UTF-8, which token stores and models require. Rename it.")
    return path


def is_gcs_path(path: PathLike) -> bool:
    """Return whether `path` is a `gs://` URL."""
    return str(path).startswith(GCS_PREFIX)


def get_cache_directory() -> Path:
    """Return pretrain's directory under `$XDG_CACHE_HOME`, or under `~/.cache` if that is unset."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pretrain"


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file so that, after a crash, it has either its previous content or all of `content`."""
    content = content.encode() if isinstance(content, str) else content
    if is_gcs_path(path):
        path.write_bytes(content)
        return
    temporary_path = path.with_name(f".{path.name}.draft")
    with temporary_path.open("wb") as file:
        file.write(content)
        sync_file(file)
    temporary_path.replace(path)


def sync_file(file: IO[bytes]) -> None:
    """Flush an open file to the storage device."""
    file.flush()
    os.fsync(file.fileno())


def glob_paths(pattern: str) -> list[Path]:
    """Return the sorted paths that match a glob pattern, in which `**` matches any number of directories."""
    if is_gcs_path(pattern):
        return [to_path(GCS_PREFIX + name) for name in sorted(cast(Any, to_path(pattern)).fs.glob(pattern))]
    paths = LocalPath().match_components(to_local_path(pattern).parts, is_shell_pattern=True)
    return sorted((path for path in paths if path.parts and (not pattern.endswith("/") or path.is_dir())), key=str)


def read_byte_range(url: str, start: int, stop: int) -> bytes:
    """Read bytes [start, stop) of a GCS object in one request."""
    return cast(Any, to_path(url)).fs.cat_file(url, start, stop)


def remove_tree(directory: Path) -> None:
    """Delete a directory recursively."""
    if is_gcs_path(directory):
        cast(Any, directory).fs.rm(str(directory), recursive=True)
    else:
        shutil.rmtree(directory)


class AppendOnlyFile:
    """A file that is created with `initial_content` and then only appended to.

    GCS objects are immutable, so the content is buffered and uploaded in full: on `flush`, and on a `write` that is
    more than UPLOAD_INTERVAL_SECONDS after the last upload.
    """

    def __init__(self, path: Path, initial_content: bytes = b"") -> None:
        write_atomically(path, initial_content)
        self._path, self._content = path, bytearray(initial_content)
        self._last_upload_time = time.monotonic()

    def write(self, data: bytes) -> None:
        if not is_gcs_path(self._path):
            with self._path.open("ab") as file:
                file.write(data)
            return
        self._content += data
        if time.monotonic() > self._last_upload_time + UPLOAD_INTERVAL_SECONDS:
            with suppress(StorageError):  # the next upload includes this content
                self.flush()
            self._last_upload_time = time.monotonic()

    def flush(self) -> None:
        if is_gcs_path(self._path):
            self._path.write_bytes(bytes(self._content))
            self._last_upload_time = time.monotonic()


def write_versioned_json(path: Path, version: int, record: dict[str, Any]) -> None:
    """Atomically write `record` as a JSON object with an added "version" key."""
    write_atomically(path, json.dumps({"version": version, **record}, indent=1) + "\n")


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    """Read a file from `write_versioned_json`, and return the record without its "version" key.

    Raises:
        ValueError: If the file is not a JSON object with an integer "version".
        UserError: If the file's format version is greater than `version`.
    """
    record = json.loads(path.read_bytes())
    if not isinstance(record, dict) or not isinstance(record.get("version"), int):
        raise ValueError(f"{path} has no format version")
    if (file_version := record.pop("version")) > version:
        raise UserError(f"{path} has format version {file_version}, but this pretrain reads {version}. Upgrade it.")
    return record


def read_json(path: Path, expected_type: type = dict) -> Any:
    """Read a JSON file. Raise UserError if it is unreadable or its top level is not `expected_type` (dict or list)."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, expected_type):
        raise UserError(f"{path} does not contain a JSON {'object' if expected_type is dict else 'list'}.")
    return content


def write_json(path: Path, content: object) -> None:
    """Write indented JSON with sorted keys. The write is not atomic."""
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
