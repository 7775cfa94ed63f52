"""Identifies input files by content hash, so that editing a file invalidates a store but moving it does not."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from pretrain.data.readers.corpus import InputFile
from pretrain.data.readers.discovery import Source
from pretrain.errors import UserError
from pretrain.utils.files import is_gcs_path
from pretrain.utils.hashing import hash_file
from pretrain.utils.progress import ProgressCallback, ProgressUpdate

FileRecord = dict[str, Any]
"""The `path`, `format`, metadata `stamp` and content `hash` of a file."""
FileManifest = list[list[FileRecord]]
"""The file records of each source."""


def build_file_manifest(sources: Sequence[Source], previous: FileManifest, progress: ProgressCallback) -> FileManifest:
    """Hash the files of `sources`, reusing the hash in `previous` for each file whose metadata is unchanged."""
    previous_records = {record["path"]: record for records in previous for record in records}
    done_bytes, total_bytes = 0, sum(source.size for source in sources)
    manifest: FileManifest = [[] for _ in sources]
    for source, records in zip(sources, manifest, strict=True):
        for file in source.files:
            records.append(_build_record(file, previous_records))
            done_bytes += file.size
            progress(ProgressUpdate("Checking files", done_bytes, total_bytes))
    return manifest


def _build_record(file: InputFile, previous_records: dict[str, FileRecord]) -> FileRecord:
    path = str(file.path.absolute())
    try:
        stamp = _read_stamp(file)
        if path in previous_records and previous_records[path]["stamp"] == stamp:
            return previous_records[path] | {"format": file.format}
        if not file.path.is_file():
            raise UserError(f"{file.path} is a pipe or a device, but must be read more than once. Save it to a file.")
        return {"path": path, "format": file.format, "stamp": stamp, "hash": hash_file(file.path)}
    except OSError as error:
        raise UserError(f"Cannot read {file.path}: {error.strerror}.") from error


def _read_stamp(file: InputFile) -> list[Any]:
    """Return metadata that changes whenever the content does. It includes ctime, which unlike mtime cannot be reset."""
    status: Any = file.path.stat()
    if is_gcs_path(file.path):
        return [status.st_size, status.as_info()["generation"]]
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def verify_file_unchanged(file: InputFile, record: FileRecord) -> None:
    """Raise `UserError` if `file` was written after `record` was built, even if its content was then restored."""
    with suppress(FileNotFoundError):
        if _read_stamp(file)[:3] == record["stamp"][:3]:  # Some network file systems reassign inode numbers.
            return
    raise UserError(f"{file.path} changed while it was being tokenized. Run the command again once it is complete.")


def get_content_keys(records: Iterable[FileRecord]) -> list[tuple[str, str]]:
    """Return the path-independent identity of each file."""
    return [(record["format"], record["hash"]) for record in records]


def describe_file_change(old: FileManifest, new: FileManifest) -> str | None:
    """Describe one difference in content between two manifests, or return None if there is none."""
    if list(map(get_content_keys, old)) == list(map(get_content_keys, new)):
        return None
    old_hashes = {record["path"]: record["hash"] for records in old for record in records}
    new_hashes = {record["path"]: record["hash"] for records in new for record in records}
    for hashes, other_hashes, change in ((new_hashes, old_hashes, "added"), (old_hashes, new_hashes, "removed")):
        other_digests = set(other_hashes.values())
        for path, digest in hashes.items():
            if digest not in other_digests:
                return f"{path} was {'edited' if path in other_hashes else change}"
    return "the number or order of the files changed"
