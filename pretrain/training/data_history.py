"""The record in `run.json` of which data a run and its ancestors read, from which `--from` continues on unseen data."""

from contextlib import suppress
from typing import Any

from pretrain.config.run import PretrainConfig, restore_config
from pretrain.conversion.source import ModelSource
from pretrain.data.pretraining.order import OrderSpec
from pretrain.data.pretraining.sampler import create_order_spec
from pretrain.data.token_store.corpus import Corpus
from pretrain.data.token_store.store import TRAIN_SPLIT, TokenStore
from pretrain.errors import UserError
from pretrain.runs.directory import Run
from pretrain.tasks.objectives.registry import create_objective

ORDER_KEY = "data_order"  # the OrderSpec of a pretraining run
HISTORY_KEY = "data_history"  # the OrderSpec of each pretraining run among its ancestors, oldest first


def load_data_history(run: Run, source: ModelSource | None, corpus: Corpus | None = None) -> list[OrderSpec]:
    """Return what the ancestors of `run` trained on: as stored if it has started, or else that of `source`.

    `corpus` is the data of `run`. It identifies the sources of a version 1 parent, which stores no `data_order`.
    """
    if run.has_started:
        return _parse_history(run.read_metadata())
    if not source or not source.run_directory or not source.step:
        return []
    parent = Run(source.run_directory)
    metadata = parent.read_metadata()
    if ORDER_KEY in metadata:
        spec: OrderSpec | None = OrderSpec(**metadata[ORDER_KEY])
    else:
        spec = _rebuild_order_spec(parent, source, corpus) if corpus and "tuning" not in metadata else None
    row_count = source.step * metadata["config"]["batch_size"]
    return _parse_history(metadata) + ([spec._replace(row_count=row_count)] if spec else [])


def format_data_history(history: list[OrderSpec]) -> dict[str, Any]:
    """Return the entry of `run.json` for `history`, if it is not empty."""
    return {HISTORY_KEY: [spec._asdict() for spec in history]} if history else {}


def _parse_history(metadata: dict[str, Any]) -> list[OrderSpec]:
    return [OrderSpec(**record) for record in metadata.get(HISTORY_KEY, ())]


def _rebuild_order_spec(parent: Run, source: ModelSource, corpus: Corpus) -> OrderSpec:
    """Derive the spec of a version 1 run from the shards of its sources, in `corpus` or in its own token store."""
    metadata = parent.read_metadata()
    config = restore_config(PretrainConfig, metadata["config"])
    shards = dict(zip(corpus.fingerprints, corpus.get_shards(TRAIN_SPLIT), strict=True))
    with suppress(UserError):  # a run needs no token store of its own
        store = TokenStore(parent.store_directory)
        shards |= zip(store.fingerprints, store.get_shards(TRAIN_SPLIT), strict=True)
    sources = [shards.get(fingerprint, []) for fingerprint in metadata["data"]]
    if not config.data.weights and not all(sources):  # one shuffle spans all sources, so it depends on all their sizes
        sources = []
    stride = create_objective(config.objective, source.tokenizer, config.seq_len).stride
    return create_order_spec(sources, stride, config.seed, config.data.weights)
