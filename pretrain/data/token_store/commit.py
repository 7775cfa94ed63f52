"""The last stage of building a token store: filtering the validation split, and logging the result."""

import base64
import logging
import zlib
from collections import Counter
from functools import cache, reduce
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.data.token_store.overlap import ValidationIndex
from pretrain.data.token_store.shards import Shard, clear_mapped_files
from pretrain.data.token_store.store import SPLITS, TRAIN_SPLIT, VALIDATION_SPLIT, count_text_tokens, open_shard
from pretrain.distributed.process_group import ProcessGroup

log = logging.getLogger(__name__)

FILTERED_PREFIX = "heldout-filtered"


def filter_validation_split(
    directory: Path, sources: list[dict[str, Any]], vocab_size: int, process_group: ProcessGroup
) -> None:
    """Remove the validation tokens that occur in training, and update the manifest entries `sources` on process 0.

    All processes must make this call. They divide the training shards, which does not affect the result.
    """
    clear_mapped_files()
    records = [record for source in sources for record in source["shards"]]

    def open_shards(split: str) -> dict[str, Shard]:
        selected = (record for record in records if record[split]["tokens"])
        return {record["name"]: open_shard(directory, record, split, vocab_size) for record in selected}

    if not (validation_shards := open_shards(VALIDATION_SPLIT)):
        return
    train_shards = list(open_shards(TRAIN_SPLIT).values())[process_group.index :: process_group.size]
    get_index = cache(lambda: ValidationIndex(list(validation_shards.values())))
    encoded_masks = process_group.run_on_all(lambda: _encode_mask(get_index().find_overlap(train_shards)))

    def write_filtered_shards() -> None:
        overlap = reduce(np.logical_or, map(_decode_mask, encoded_masks))
        filtered_shards = {
            name: get_index().remove_overlap(shard, overlap, directory / "shards" / name / FILTERED_PREFIX)
            for name, shard in validation_shards.items()
        }
        for source in sources:
            token_count = count_text_tokens(source, VALIDATION_SPLIT)
            for record in source["shards"]:
                if (shard := filtered_shards.get(record["name"])) and shard != validation_shards[record["name"]]:
                    record[VALIDATION_SPLIT] = shard.to_dict() | {"prefix": FILTERED_PREFIX}
            if removed_count := token_count - count_text_tokens(source, VALIDATION_SPLIT):
                source["counts"]["removed_validation_tokens"] = removed_count

    process_group.run_on_primary(write_filtered_shards)


def _encode_mask(mask: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(mask.tobytes(), 1)).decode()


def _decode_mask(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), bool)


def log_source_summary(source: dict[str, Any], quiet: bool) -> None:
    """Log the counts in a source's manifest entry. With `quiet`, log only warnings."""
    name, counts = source["name"], Counter(source["counts"])
    totals = [count_text_tokens(source, split) for split in SPLITS]
    if not quiet:
        log.info(f"{name}: {counts['documents']:,} documents; tokens: {totals[0]:,} train, {totals[1]:,} validation")
        if count := counts["removed_validation_tokens"]:
            log.info(f"{name}: removed {count:,} validation tokens that occur in training or exceed the size limit")
    if counts["empty_documents"]:
        log.warning(f"{name}: skipped {counts['empty_documents']:,} empty document(s)")
    if counts["title_lines"]:
        log.warning(f"{name}: skipped {counts['title_lines']:,} line(s) above table headers")
    if counts["replaced_bytes"]:
        log.warning(f"{name}: replaced {counts['replaced_bytes']:,} undecodable byte(s) with U+FFFD")
    if counts["nul_bytes"]:
        log.warning(f"{name}: removed {counts['nul_bytes']:,} NUL byte(s)")
