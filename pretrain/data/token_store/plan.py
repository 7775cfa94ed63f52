"""The inputs of a token store, and the jobs that build it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.config.data import DataConfig, TokenizerConfig
from pretrain.data.readers.corpus import SPLIT_VERSION, CorpusReader
from pretrain.data.readers.discovery import Source
from pretrain.data.token_store.file_manifest import verify_file_unchanged
from pretrain.data.token_store.holdout import TextChunk, read_chunks
from pretrain.data.token_store.shard_writer import ShardTokenizer
from pretrain.data.tokenization.loading import load_tokenizer


@dataclass
class StoreSpec:
    """The input and the output directory of a token store.

    Attributes:
        tokenizer: The tokenizer at `tokenizer.path`, or None if one must be trained.
        store_config: The `data.*` and `tokenizer.*` values that determine the store's content.
    """

    sources: Sequence[Source]
    directory: Path
    data_config: DataConfig
    tokenizer_config: TokenizerConfig
    split_version: int = SPLIT_VERSION

    def __post_init__(self) -> None:
        path = self.tokenizer_config.path
        self.tokenizer = load_tokenizer(path, use_version_1=self.split_version == 1) if path else None
        if self.split_version == 1:
            self.data_config = self.data_config.model_copy(update={"quotes": self.data_config.quotes is not False})
        self.store_config = self.data_config.get_store_config() | self.tokenizer_config.get_store_config()

    def read_chunks(self, source: Source) -> Iterator[TextChunk]:
        return read_chunks(source.files, CorpusReader(self.data_config, source.split_version))


class ShardJob(NamedTuple):
    """Tokenization of a file group: consecutive files of one source that are read as one stream.

    A large group has several jobs. Each reads the whole group and writes the shards with `index % stride == offset`.
    """

    key: str  # A hash of everything that determines the group's shards.
    source_index: int
    file_start: int
    file_stop: int
    holdout_threshold: float
    preceding_bytes: int  # The size of all earlier groups, for progress reporting.
    offset: int = 0
    stride: int = 1


@dataclass
class ShardPlan:
    """The content of `plan.json`, and the tokenizer that was saved with it."""

    directory: Path
    sources: Sequence[Source]
    store_config: dict[str, Any]
    split_version: int
    file_manifest: list[list[dict[str, Any]]]
    local_manifest: list[list[dict[str, Any]]]
    """The records of this host's copies of the files, whose metadata may differ from that in `file_manifest`."""
    groups: list[ShardJob]
    """Every file group in store order, each as one undivided job."""
    jobs: list[ShardJob]
    """The work to distribute: the distinct groups, with large ones divided into several jobs."""

    def __post_init__(self) -> None:
        self.total_bytes = sum(source.size for source in self.sources)
        keys = [key for key in self.store_config if key.startswith("data.")]
        self.data_config = DataConfig(**{key.removeprefix("data."): self.store_config[key] for key in keys})
        self.tokenizer = load_tokenizer(self.directory / "tokenizer")
        shard_characters = int(self.data_config.shard_mb * 1e6)
        self.shard_tokenizer = ShardTokenizer(self.tokenizer, self.directory / "shards", shard_characters)

    def verify_files(self, source_index: int, start: int, stop: int) -> None:
        """Raise `UserError` if one of a source's files in the index range has changed since it was hashed."""
        for index in range(start, stop):
            verify_file_unchanged(self.sources[source_index].files[index], self.local_manifest[source_index][index])
