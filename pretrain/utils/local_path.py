"""Local paths whose queries raise on an I/O error, which `pathlib` and `glob` report as a missing file."""

import errno
import fnmatch
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PosixPath, PurePath
from typing import Any, Self

from pretrain.errors import StorageError, is_storage_failure

ABSENCE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
FSCK_DIRECTORY = "lost+found"  # at the root of a volume and readable only by root, so wildcards skip it


class LocalPath(PosixPath):
    """A path on which `exists`, `is_file`, `is_dir`, `glob` and `rglob` raise StorageError if they cannot tell."""

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self._read_mode(follow_symlinks) != 0

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._read_mode(follow_symlinks))

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._read_mode(follow_symlinks))

    def glob(self, pattern: str) -> Iterator[Self]:  # type: ignore[override]
        paths = self.match_components(PurePath(pattern).parts, is_shell_pattern=False)
        return (path for path in paths if not pattern.endswith("/") or path.is_dir())

    def rglob(self, pattern: str) -> Iterator[Self]:  # type: ignore[override]
        return self.glob(f"**/{pattern}")

    def read_bytes(self) -> bytes:
        with _translate_storage_failure(self):
            return super().read_bytes()

    def read_text(self, *arguments: Any, **options: Any) -> str:
        with _translate_storage_failure(self):
            return super().read_text(*arguments, **options)

    def match_components(self, components: Sequence[str], is_shell_pattern: bool) -> Iterator[Self]:
        """Yield the paths under this one that match the components of a glob pattern.

        Args:
            components: One pattern for each level. `**` matches any number of directories.
            is_shell_pattern: Whether wildcards skip hidden names and `**` follows symlinks, as in `glob.glob`.
        """
        if not components:
            yield self
            return
        pattern, *remaining = components
        if not set(pattern) & set("*?["):
            if remaining or (self / pattern).exists(follow_symlinks=False):
                yield from (self / pattern).match_components(remaining, is_shell_pattern)
            return
        if pattern == "**" and self.is_dir():
            yield from self.match_components(remaining, is_shell_pattern)
        entries = []
        with _suppress_absence(self), os.scandir(self) as iterator:
            entries = [entry for entry in iterator if entry.name != FSCK_DIRECTORY]
        for entry in entries:
            if is_shell_pattern and entry.name.startswith(".") and not pattern.startswith("."):
                continue
            if pattern != "**":
                if fnmatch.fnmatchcase(entry.name, pattern):
                    yield from (self / entry.name).match_components(remaining, is_shell_pattern)
            elif _is_directory(entry, follow_symlinks=is_shell_pattern):
                yield from (self / entry.name).match_components(components, is_shell_pattern)
            elif not remaining:
                yield self / entry.name

    def _read_mode(self, follow_symlinks: bool) -> int:
        """Return `st_mode`, or 0 if the path does not exist."""
        with _suppress_absence(self):
            return self.stat(follow_symlinks=follow_symlinks).st_mode
        return 0


def _is_directory(entry: os.DirEntry[str], follow_symlinks: bool) -> bool:
    with _suppress_absence(entry.path):
        return entry.is_dir(follow_symlinks=follow_symlinks)
    return False


@contextmanager
def _suppress_absence(path: object) -> Iterator[None]:
    try:
        yield
    except ValueError:  # a name that no file can have, such as one with a NUL character
        pass
    except OSError as error:
        if error.errno not in ABSENCE_ERRNOS:
            raise StorageError.from_cause(path, error) from error


@contextmanager
def _translate_storage_failure(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_storage_failure(error):
            raise StorageError.from_cause(path, error) from error
        raise
