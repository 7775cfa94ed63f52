"""Resolves the `--data` arguments of pretraining to token stores."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain.config.data import DataConfig
from pretrain.config.run import PretrainConfig
from pretrain.data.readers.corpus import SPLIT_VERSION
from pretrain.data.readers.discovery import find_sources
from pretrain.data.token_store.file_manifest import build_file_manifest, get_content_keys
from pretrain.data.token_store.prepare import prepare_store
from pretrain.data.token_store.shards import Shard
from pretrain.data.token_store.store import MANIFEST_FILE, TokenStore, is_token_store
from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.loading import load_tokenizer
from pretrain.errors import UserError
from pretrain.utils.files import DataPaths, to_path_strings
from pretrain.utils.progress import ProgressCallback, ignore_progress


def get_source_names(data: DataPaths) -> list[str]:
    """Return `data` as strings. Raises `UserError` if it mixes token stores and raw text."""
    names = to_path_strings(data)
    store_names = [name for name in names if is_token_store(name)]
    if store_names and store_names != names:
        hint = f"Prepare the text first, with tokenizer.path={store_names[0]}."
        raise UserError(f"{store_names[0]} is a token store, and cannot be mixed with raw text. {hint}")
    return names


@dataclass(frozen=True)
class Corpus:
    """The concatenated sources of one or more token stores that share a tokenizer."""

    stores: list[TokenStore]

    def __post_init__(self) -> None:
        for store in self.stores[1:]:
            if store.tokenizer.fingerprint != self.tokenizer.fingerprint:
                hint = f"Prepare {store.path} again with tokenizer.path={self.stores[0].path}."
                raise UserError(f"{store.path} and {self.stores[0].path} have different tokenizers. {hint}")

    @property
    def tokenizer(self) -> Tokenizer:
        return self.stores[0].tokenizer

    @property
    def fingerprints(self) -> list[str]:
        """One fingerprint per source."""
        return [fingerprint for store in self.stores for fingerprint in store.fingerprints]

    def get_shards(self, split: str) -> list[list[Shard]]:
        """Return the non-empty shards of `split` for each source."""
        return [shards for store in self.stores for shards in store.get_shards(split)]

    def validate_splits(self) -> None:
        """Raise `UserError` if two stores split one file differently, so that one trains on the other's validation."""
        first_uses: dict[str, tuple[TokenStore, tuple[object, ...]]] = {}
        for store in self.stores:
            for source, version in zip(store.sources, store.source_versions, strict=True):
                holdout = store.config["data.holdout"]
                split = (holdout, store.config["data.document"], version) if holdout else ()
                for file in (file for file in source["files"] if file["stamp"][0]):  # Empty files share a hash.
                    first_store, first_split = first_uses.setdefault(file["hash"], (store, split))
                    if first_store is not store and first_split != split:
                        raise UserError(
                            f"{first_store.path} and {store.path} both contain {file['path']}, with different "
                            "validation splits. Prepare their sources into one store."
                        )

    def apply_store_config(self, config: PretrainConfig, explicit_keys: set[str]) -> PretrainConfig:
        """Return `config` with the values that the first store was prepared with.

        Raises:
            UserError: If a store conflicts with `tokenizer.path` or with one of `explicit_keys`, the keys that the
                user set. A store may override only preset values.
        """
        values = config.to_flat_dict()
        for store in self.stores:
            for key in sorted(explicit_keys & set(store.config)):
                if values[key] != store.config[key]:
                    problem = f"{store.path} was prepared with {key}={store.config[key]}, not {values[key]}"
                    raise UserError(f"{problem}. Omit {key}, or prepare another store.")
        path, use_version_1 = config.tokenizer.path, self.stores[0].split_version == 1
        expected = load_tokenizer(path, use_version_1=use_version_1) if path else self.tokenizer
        if not expected.is_derived_from(self.tokenizer):
            problem = f"The tokenizer of {self.stores[0].path} differs from tokenizer.path={config.tokenizer.path}"
            raise UserError(f"{problem}. Prepare the text again with that tokenizer.path.")
        return config.apply_overrides(self.stores[0].config)


def read_split_version(directory: Path) -> int | None:
    """Return the split version of the token store in `directory`, or None if none is committed there."""
    try:
        (directory / MANIFEST_FILE).stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return TokenStore(directory).split_version


def _infer_source_versions(names: list[str], config: DataConfig, reference_store: Path | None) -> list[int]:
    """Return split version 1 for each source whose files have that version in `reference_store`."""
    versions = [SPLIT_VERSION] * len(names)
    if not reference_store or not read_split_version(reference_store):
        return versions
    store = TokenStore(reference_store)
    pairs = zip(store.sources, store.source_versions, strict=True)
    if not (old_manifest := [source["files"] for source, version in pairs if version == 1]):
        return versions
    old_keys = list(map(get_content_keys, old_manifest))
    new_manifest = build_file_manifest(find_sources(names, config, [1] * len(names)), old_manifest, ignore_progress)
    return [1 if get_content_keys(records) in old_keys else SPLIT_VERSION for records in new_manifest]


def open_corpus(
    data: DataPaths,
    config: PretrainConfig,
    explicit_keys: set[str],
    store_directory: Path,
    progress: ProgressCallback,
    run_version: int | None = None,
    reference_store: Path | None = None,
    **prepare_options: Any,
) -> tuple[Corpus, PretrainConfig]:
    """Open the token stores in `data`, or tokenize its raw text into `store_directory`.

    Raw text keeps split version 1 if the store in `store_directory` has it, or if `run_version` (the run's format
    version) is 1. So does a source that has it in `reference_store`, the store of a run to continue.

    `prepare_options` are passed to `prepare_store`. Returns the corpus, and `config` with the stores' values applied.
    """
    names = get_source_names(data)
    corpus = Corpus([TokenStore(name) for name in names]) if is_token_store(names[0]) else None
    weights, source_count = config.data.weights, len(corpus.fingerprints if corpus else names)
    if weights and len(weights) != source_count:
        raise UserError(f"data.weights has {len(weights)} value(s) for {source_count} source(s). Give one per source.")
    if corpus:
        if run_version != 1:
            corpus.validate_splits()
        for store in corpus.stores:
            store.check_unknown_tokens()
        return corpus, corpus.apply_store_config(config, explicit_keys)
    stored_version = read_split_version(store_directory)
    version = stored_version or (1 if run_version == 1 else SPLIT_VERSION)
    source_versions = TokenStore(store_directory).source_versions if stored_version else []
    if len(source_versions) != len(names):
        source_versions = (
            [1] * len(names) if version == 1 else _infer_source_versions(names, config.data, reference_store)
        )
    sources = find_sources(names, config.data, source_versions)
    store = prepare_store(
        sources, store_directory, config.data, config.tokenizer, progress, split_version=version, **prepare_options
    )
    return Corpus([store]), config.apply_overrides({"data.quotes": store.config["data.quotes"]})
