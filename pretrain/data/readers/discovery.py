"""Resolves data arguments (file, directory, glob or `tfds:NAME`) to files and their formats."""

import logging
import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

from pretrain.config.data import DataConfig
from pretrain.data.readers.corpus import SPLIT_VERSION, CorpusReader, InputFile
from pretrain.data.readers.dataset_layout import find_auxiliary_paths, find_documentation, find_splits
from pretrain.data.readers.images import IMAGE_SUFFIXES
from pretrain.data.readers.table import MissingColumnError
from pretrain.data.readers.text import DECOMPRESSORS, split_parallel_paths
from pretrain.data.readers.tfds import TFDS_PREFIX, find_tfds_split
from pretrain.errors import UserError
from pretrain.utils.files import LOCK_FILE_NAME, glob_paths, is_gcs_path, to_path

log = logging.getLogger(__name__)


class FileFormat(NamedTuple):
    """The format of a file in a corpus and as a labeled table, or None. Stores and runs record these names."""

    corpus: str | None = None
    table: str | None = None


FORMATS_BY_SUFFIX = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], FileFormat(corpus="text")),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], FileFormat(corpus="jsonl", table="json")),
    **dict.fromkeys([".conll", ".conllu", ".iob", ".iob2", ".bio"], FileFormat(table="conll")),
    **dict.fromkeys(IMAGE_SUFFIXES, FileFormat(table="images")),
    **{f".{name}": FileFormat(corpus=name, table=name) for name in ("csv", "tsv", "parquet")},
}
MAX_SIDECAR_FRACTION = 0.01
HIDDEN_PREFIXES = (".", "~$")  # Microsoft Office creates a "~$" file for each open document.


class Source(NamedTuple):
    """The files of one `--data` argument."""

    name: str
    files: list[InputFile]
    split_version: int = SPLIT_VERSION

    @property
    def size(self) -> int:
        """Total size of the files in bytes."""
        return sum(file.size for file in self.files)


def find_sources(names: Sequence[str], config: DataConfig, split_versions: Sequence[int] = ()) -> list[Source]:
    """Resolve each name to its corpus files, with the split version at the same index (default: `SPLIT_VERSION`).

    Raises:
        UserError: If a source is empty or two sources overlap.
    """
    pairs = zip(names, split_versions or [SPLIT_VERSION] * len(names), strict=True)
    sources = [Source(name, _find_corpus_files(name, config, version), version) for name, version in pairs]
    sources_by_path: dict[Path, Source] = {}
    for source in sources:
        for file in source.files:
            if (first_source := sources_by_path.setdefault(file.path.resolve(), source)) is not source:
                hint = "List it once, and use data.weights to sample a source more often."
                raise UserError(f"{file.path} is in both '{first_source.name}' and '{source.name}'. {hint}")
    return sources


def find_evaluation_sources(names: Sequence[str], config: DataConfig) -> list[Source]:
    """As `find_sources`, but raise `UserError` instead of selecting the training split among several splits."""
    for name in names:
        paths = [] if name.startswith(TFDS_PREFIX) else _find_paths(name)
        paths = _exclude_paths(paths, find_documentation(paths))
        if paths and 0 < len(evaluation_paths := find_splits(paths)[1]) < len(paths):
            hint = f"Select the files to evaluate by name or with a glob, such as {evaluation_paths[0]}."
            raise UserError(f"'{name}' contains several splits. {hint}")
    return find_sources(names, config)


def find_table_files(names: Sequence[str]) -> Iterator[str]:
    """Expand the globs among the names of labeled files. An image directory counts as one table."""
    for name in names:
        if name.startswith(TFDS_PREFIX) or split_parallel_paths(name):
            yield name
        elif paths := [to_path(name)] if to_path(name).exists() else glob_paths(name):
            yield from map(str, paths)
        else:
            raise UserError(f"{name} does not exist and matches no file. Check the path.")


def detect_table_format(name: str) -> str | None:
    """Return the format that the name of a labeled file implies, or None."""
    if name.startswith(TFDS_PREFIX):
        return "tfds"
    if to_path(name).is_dir():
        return "images"
    return "aligned" if split_parallel_paths(name) else _get_format(Path(name)).table


def _get_format(path: Path) -> FileFormat:
    """Look up the suffix of `path`, ignoring case and any compression suffix."""
    name = Path(path.name.lower())
    suffix = name.with_suffix("").suffix if name.suffix in DECOMPRESSORS else name.suffix
    return FORMATS_BY_SUFFIX.get(suffix, FileFormat())


def _find_paths(name: str) -> list[Path]:
    """Return the sorted files of a file name, a directory or a glob."""
    if name and to_path(name).exists():
        matches = [to_path(name)]
    else:
        is_output_directory = cache(lambda directory: (directory / LOCK_FILE_NAME).exists())
        matches = [match for match in glob_paths(name) if not any(map(is_output_directory, match.parents))]
    if not matches:
        raise UserError(f"The source '{name}' does not exist and matches no file. Check the path.")
    paths = sorted({path for match in matches for path in _walk_files(match)}, key=str)
    if not paths:
        raise UserError(f"The source '{name}' contains no files.")
    return paths


def _find_corpus_files(name: str, config: DataConfig, split_version: int) -> list[InputFile]:
    if name.startswith(TFDS_PREFIX):
        paths, container, _ = find_tfds_split(name, config.tfds_split)
        return [InputFile(path, f"tfds-{container}") for path in paths]
    paths = _find_paths(name)
    if split_version > 1:
        paths = _select_training_paths(name, paths)

    formats = {path: config.format or _get_format(path).corpus for path in paths}
    files = [InputFile(path, file_format) for path, file_format in formats.items() if file_format]
    if not files:
        return [InputFile(path, "text") for path in paths]
    unknown_paths = [path for path in paths if not formats[path]]
    if split_version > 1:
        _reject_if_majority(name, unknown_paths, paths, "of unknown type", "Set data.format to read every file, or")
    _log_skipped_files(name, unknown_paths, "of unknown type (data.format=text reads every file)")
    sidecar_paths = _find_sidecar_paths(files, CorpusReader(config, split_version))
    _log_skipped_files(name, sorted(sidecar_paths), f"of metadata, with no '{config.column}' column")
    return [file for file in files if file.path not in sidecar_paths]


def _select_training_paths(name: str, paths: list[Path]) -> list[Path]:
    """Remove a data set's documentation and its splits other than the training split."""
    documentation = find_documentation(paths)
    _log_skipped_files(name, documentation, "of documentation")
    paths = _exclude_paths(paths, documentation)
    train_paths, evaluation_paths = find_splits(paths)
    if len(evaluation_paths) in (0, len(paths)):  # The user selected any evaluation split that stands alone.
        return paths
    remaining_paths = _exclude_paths(paths, evaluation_paths)
    if not train_paths:
        _reject_if_majority(name, evaluation_paths, paths, "named as a validation or test split")
    _log_skipped_files(name, evaluation_paths, "named as a validation or test split (a separate --data reads one)")
    if not (train_paths and to_path(name).is_dir()):
        return remaining_paths
    auxiliary_paths = find_auxiliary_paths(paths)
    _reject_if_majority(name, auxiliary_paths, remaining_paths, "outside the training split")
    _log_skipped_files(name, auxiliary_paths, "outside the training split")
    return _exclude_paths(remaining_paths, auxiliary_paths)


def _exclude_paths(paths: list[Path], excluded: list[Path]) -> list[Path]:
    return sorted(set(paths) - set(excluded), key=str) if excluded else paths


def _reject_if_majority(name: str, skipped: list[Path], paths: list[Path], reason: str, hint: str = "") -> None:
    """Raise `UserError` if `skipped` has most of the bytes of `paths`."""
    sizes = {path: InputFile(path, "").size for path in paths} if skipped else {}
    if 2 * sum(sizes[path] for path in skipped) > sum(sizes.values()):
        advice = f"{hint} select" if hint else "Select"
        raise UserError(
            f"Most of '{name}' is in {len(skipped):,} file(s) {reason}, such as {max(skipped, key=sizes.__getitem__)}. "
            f"{advice} the training files with a glob."
        )


def _walk_files(root: Path) -> Iterator[Path]:
    """Yield the files at or under `root`, except hidden files and the contents of runs and token stores."""
    if not root.is_dir():
        yield root
        return

    def raise_error(error: OSError) -> None:
        raise UserError(f"Cannot read the directory {error.filename}: {error.strerror}.") from error

    visited_paths = set()
    entries = (
        cast(Any, root).walk(on_error=raise_error)
        if is_gcs_path(root)
        else os.walk(root, onerror=raise_error, followlinks=True)
    )
    for directory, subdirectories, file_names in entries:
        real_path = to_path(directory).resolve()
        if LOCK_FILE_NAME in file_names or real_path in visited_paths:
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield from (to_path(directory) / name for name in file_names if not name.startswith(HIDDEN_PREFIXES))


def _find_sidecar_paths(files: list[InputFile], reader: CorpusReader) -> set[Path]:
    """Find index and metadata files: tables without the text column that are a tiny fraction of the corpus.

    Anything larger may be corpus text under another column name, so it is kept and raises an error when read.
    """
    max_size = MAX_SIDECAR_FRACTION * sum(file.size for file in files)
    small_tables = [file for file in files if file.format != "text" and file.size < max_size]
    sidecars = [file for file in small_tables if not _has_text_column(file, reader)]
    return {file.path for file in sidecars} if sum(file.size for file in sidecars) < max_size else set()


def _has_text_column(file: InputFile, reader: CorpusReader) -> bool:
    try:
        next(reader.read_documents(file), None)
    except MissingColumnError:
        return False
    return True


def _log_skipped_files(source_name: str, paths: list[Path], reason: str) -> None:
    if paths:
        examples = ", ".join(path.name for path in paths[:3]) + (", ..." if len(paths) > 3 else "")
        log.warning("%s: skipped %d file(s) %s: %s", source_name, len(paths), reason, examples)
