"""Recognizes the documentation and the splits in the directory of a published data set, by their file names."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_DOCUMENTATION_PATTERN = re.compile(
    r"readme([-_.].*)?|licen[cs]e(\..*)?|(?-i:LICEN[CS]E)[-_].*"  # `LICENSE-MIT`, but not `license-plates.txt`.
    r"|(copying|notice|citation|changelog|authors|contributing|data(set)?[-_]?(card|sheet))(\.(txt|md|rst|cff|bib))?"
    r"|(md5|sha\d*|check)sums?(\.txt)?|.*\.(md5|sha\d+)|dataset_(infos?|dict)\.json|_success|_(common_)?metadata",
    re.IGNORECASE,
)
# Matches `train/`, `c4-train.00000.json` and `val_data.txt`, but not `the-great-train-robbery.txt`.
_SPLIT_PATTERN = re.compile(
    r"(?:^|[-_./])(?:(?P<train>train(?:ing)?)|valid(?:ation)?|val|dev|test(?:ing)?|eval(?:uation)?|(?:held|hold)-?out)"
    r"(?:$|[./]|[-_]?(?:\d|(?:data|set|split|shard|part)(?![a-z])))"
)


def find_documentation(paths: Sequence[Path]) -> list[Path]:
    """Return the data set cards, licenses and checksum lists among `paths`, unless they are the corpus itself."""
    documentation = [path for path in paths if _DOCUMENTATION_PATTERN.fullmatch(path.name)]
    if not documentation:
        return []
    data_paths = set(paths) - set(documentation)
    # Documentation is beside or above the files that it describes. Elsewhere, it may be a collection of READMEs.
    other_directories = {path.parent for path in documentation} - _find_ancestors(data_paths)
    return [] if len(other_directories) > len(data_paths) else documentation


def find_splits(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the paths whose names mark a training split, and those that mark a validation or test split."""
    matches = _match_split_names(paths)
    train_paths = [path for path, match in matches.items() if match["train"]]
    return train_paths, [path for path, match in matches.items() if not match["train"]]


def find_auxiliary_paths(paths: Sequence[Path]) -> list[Path]:
    """Return the paths in, below or above a data set's directory that belong to none of its splits.

    A data set has a training and an evaluation split whose paths are equal up to the split name. Thus
    `night-train.txt` and `turing-test.txt` do not form one, and a sibling directory is another corpus.
    """
    matches = _match_split_names(paths)
    evaluation_prefixes = {match.string[: match.start()] for match in matches.values() if not match["train"]}
    directories = {
        path.parents[match.string.count("/", match.start() + 1)]
        for path, match in matches.items()
        if match["train"] and match.string[: match.start()] in evaluation_prefixes
    }
    ancestors = _find_ancestors(directories)
    unsplit_paths = (path for path in paths if path not in matches)
    return [path for path in unsplit_paths if path.parent in ancestors or not directories.isdisjoint(path.parents)]


def _find_ancestors(paths: Iterable[Path]) -> set[Path]:
    return {ancestor for parent in {path.parent for path in paths} for ancestor in (parent, *parent.parents)}


def _match_split_names(paths: Sequence[Path]) -> dict[Path, re.Match[str]]:
    """Return the first split name in each path that has one below the common directory of `paths`."""
    root_length = len(os.path.commonpath([str(path.parent) for path in paths]).rstrip("/"))
    root_length += len("/") if "://" in str(paths[0]) else 0  # `commonpath` collapses a URL's double slash.
    return {path: match for path in paths if (match := _SPLIT_PATTERN.search(str(path)[root_length:].lower()))}
