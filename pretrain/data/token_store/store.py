"""Read access to a committed token store: `store.json`, `tokenizer/` and `shards/`."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from pretrain.data.token_store.checksums import CorruptStoreError
from pretrain.data.token_store.shards import Shard, clear_mapped_files
from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.loading import load_tokenizer
from pretrain.data.tokenization.unknown_tokens import check_unknown_count
from pretrain.errors import UserError
from pretrain.utils.files import LOCK_FILE_NAME, read_versioned_json, require_utf8_path, to_path
from pretrain.utils.hashing import compute_fingerprint

FORMAT_VERSION = 2
MANIFEST_FILE = "store.json"
SPLITS = TRAIN_SPLIT, VALIDATION_SPLIT = "train", "heldout"


def is_token_store(name: str | Path) -> bool:
    """Return whether a directory is a token store, committed or not."""
    path = to_path(name)
    return (path / "shards").is_dir() and ((path / MANIFEST_FILE).is_file() or (path / LOCK_FILE_NAME).exists())


def is_record_current(path: Path) -> bool:
    """Return whether the record of a shard or a file group exists in this format version, and so has checksums."""
    try:
        return json.loads(path.read_bytes())["version"] == FORMAT_VERSION
    except FileNotFoundError:
        return False


def open_shard(
    directory: Path, record: dict[str, Any], split: str, vocab_size: int, has_checksums: bool = True
) -> Shard:
    """Return one split of the shard with the manifest entry `record`, in the store `directory`."""
    prefix = directory / "shards" / record["name"] / record[split].get("prefix", split)
    return Shard.from_dict(record[split], str(prefix), vocab_size, has_checksums)


def count_text_tokens(source: dict[str, Any], split: str) -> int:
    """Count the tokens in one split of a source's manifest entry, without the two markers of each segment."""
    return sum(shard[split]["tokens"] - 2 * shard[split]["passages"] for shard in source["shards"])


def compute_manifest_checksum(sources: list[dict[str, Any]]) -> str:
    """Hash the shard entries of `sources`, from which batches are built."""
    return compute_fingerprint([source["shards"] for source in sources])


class TokenStore:
    """A tokenized corpus in the directory `path`. Raises `UserError` if the store is not committed."""

    def __init__(self, path: str | Path) -> None:
        self.path = require_utf8_path(to_path(path).absolute())
        try:
            self.manifest = read_versioned_json(self.path / MANIFEST_FILE, FORMAT_VERSION)
        except (FileNotFoundError, NotADirectoryError, ValueError) as error:
            raise UserError(f"{path} is not a complete token store. Run its 'prepare' command again.") from error
        self.has_checksums = "checksum" in self.manifest or "split_version" in self.manifest
        if self.has_checksums and self.manifest.get("checksum") != compute_manifest_checksum(self.sources):
            raise CorruptStoreError(self.path / MANIFEST_FILE, "is corrupt: wrong checksum")
        clear_mapped_files()  # The files may have been replaced since this process last opened the store.

    @property
    def split_version(self) -> int:
        """The `SPLIT_VERSION` that the store was prepared with."""
        return self.manifest.get("split_version", 1)

    @property
    def source_versions(self) -> list[int]:
        """The split version of each source. It is below the store's if a version 1 run was trained on the source."""
        return [source.get("split_version", 1) for source in self.sources]

    def check_unknown_tokens(self) -> None:
        """Log each source's unknown tokens. Raises `UserError` if a source has too many."""
        for source in self.sources:
            unknown_count = sum(shard["unknown_tokens"] for shard in source["shards"])
            token_count = sum(count_text_tokens(source, split) for split in SPLITS)
            token_count += source["counts"].get("removed_validation_tokens", 0)
            check_unknown_count(
                self.tokenizer, unknown_count, token_count, source["name"], strict=self.split_version > 1
            )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.path / "tokenizer")
        if tokenizer.fingerprint != self.manifest["tokenizer"]:
            raise UserError(f"{self.path / 'tokenizer'} is not the tokenizer that built this store. Restore it.")
        return tokenizer

    @property
    def config(self) -> dict[str, Any]:
        """The `data.*` and `tokenizer.*` values that the store was prepared with."""
        return self.manifest["settings"]

    @property
    def sources(self) -> list[dict[str, Any]]:
        """The manifest entry of each source: `name`, `counts`, `files` and `shards`."""
        return self.manifest["sources"]

    @property
    def fingerprints(self) -> list[str]:
        """One fingerprint per source, computed from shard names, which hash the text, tokenizer and config."""
        return [compute_fingerprint([shard["name"] for shard in source["shards"]]) for source in self.sources]

    def get_shards(self, split: str) -> list[list[Shard]]:
        """Return the non-empty shards of `split` for each source, after validating their files."""
        return [
            [self._open_shard(record, split) for record in source["shards"] if record[split]["tokens"]]
            for source in self.sources
        ]

    def _open_shard(self, record: dict[str, Any], split: str) -> Shard:
        shard = open_shard(self.path, record, split, self.tokenizer.vocab_size, self.has_checksums)
        shard.validate_files()
        return shard
