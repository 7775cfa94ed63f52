"""Tokenizes a stream of text chunks into shards, using all cores and bounded memory."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.data.token_store.holdout import TextChunk
from pretrain.data.token_store.shards import END_MARKER, SPLIT_MARKER, START_MARKER, ShardArrays, ShardWriter
from pretrain.data.token_store.store import FORMAT_VERSION, SPLITS, is_record_current
from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.segmentation import TextSegmenter
from pretrain.utils.files import read_versioned_json, write_versioned_json
from pretrain.utils.iterators import map_in_threads
from pretrain.utils.system import count_available_cpus

BATCH_CHARACTERS = 2**18
THREAD_COUNT = min(count_available_cpus(), 64)


class ShardTokenizer:
    """Writes shards of about `shard_characters` characters of text each into `directory`."""

    def __init__(self, tokenizer: Tokenizer, directory: Path, shard_characters: int) -> None:
        self.tokenizer, self.directory, self.shard_characters = tokenizer, directory, shard_characters
        self._segmenter = TextSegmenter(tokenizer)

    def write_shards(
        self, key: str, chunks: Iterator[TextChunk], offset: int, stride: int, verify_input: Callable[[], None]
    ) -> list[dict[str, Any]]:
        """Divide `chunks` into shards `KEY-0`, `KEY-1`, ... and write those with `index % stride == offset`.

        A shard is complete once its `shard.json` exists, and is then not written again. `verify_input` is called
        before that, and raises if the chunks may not have come from the files that `key` identifies.

        Returns:
            The manifest entries of the selected shards.
        """
        records = []
        for index, first_chunk in enumerate(chunks):
            path = self.directory / f"{key}-{index}" / "shard.json"
            shard_chunks = _take_chunks(itertools.chain([first_chunk], chunks), self.shard_characters, align=True)
            if index % stride == offset:
                if not is_record_current(path):
                    record = self._write_shard(path.parent, shard_chunks)
                    verify_input()
                    write_versioned_json(path, FORMAT_VERSION, record)
                records.append(read_versioned_json(path, FORMAT_VERSION))
            deque(shard_chunks, maxlen=0)  # Skip the text of a shard that was not written here.
        return records

    def _write_shard(self, directory: Path, chunks: Iterator[TextChunk]) -> dict[str, Any]:
        directory.mkdir(parents=True, exist_ok=True)
        writers = [ShardWriter(directory / split, self.tokenizer.vocab_size) for split in SPLITS]
        batches = iter(lambda: list(_take_chunks(chunks, BATCH_CHARACTERS)), [])
        unknown_count = 0
        with writers[0], writers[1]:
            # Threads suffice, because both tokenizer libraries release the GIL.
            for split_arrays in map_in_threads(self._encode_splits, batches, THREAD_COUNT, 2 * THREAD_COUNT):
                for writer, arrays in zip(writers, split_arrays, strict=True):
                    if arrays:
                        writer.append_arrays(arrays)
                        unknown_count += int(np.count_nonzero(arrays.tokens == self.tokenizer.unknown_id))
            for writer in writers:
                writer.finish_files()
        split_records = {split: writer.shard.to_dict() for split, writer in zip(SPLITS, writers, strict=True)}
        return {"name": directory.name, "unknown_tokens": unknown_count, **split_records}

    def _encode_splits(self, chunks: list[TextChunk]) -> list[ShardArrays | None]:
        """Encode the training chunks and the validation chunks separately, in the order of `SPLITS`."""
        splits = ([chunk for chunk in chunks if chunk.is_validation == flag] for flag in (False, True))
        return [self._encode_chunks(split) if split else None for split in splits]

    def _encode_chunks(self, chunks: list[TextChunk]) -> ShardArrays:
        texts, _, _, document_hashes, _, *flags = zip(*chunks, strict=True)
        starts_segment, ends_segment, ends_document = np.array(flags)
        if self.tokenizer.has_implicit_prefix_space:
            # A continuation chunk starts with the space at which it was split, and the tokenizer would add another.
            texts = tuple(chunk.text if chunk.starts_document else chunk.text.removeprefix(" ") for chunk in chunks)
        ids, lengths = self.tokenizer.encode_batch(list(texts))

        stops = np.cumsum(lengths)
        offsets = np.stack([stops - lengths, stops], axis=1)  # [chunks, 2]: the start and end of each chunk.
        markers = np.stack([np.full(len(chunks), START_MARKER), np.where(ends_document, END_MARKER, SPLIT_MARKER)], 1)
        needs_marker = np.stack([starts_segment, ends_segment], axis=1)
        tokens = np.insert(ids, offsets[needs_marker], markers[needs_marker])
        sentences = self._segmenter.find_sentence_starts(tokens) if len(tokens) else np.zeros(0, int)
        segments = np.flatnonzero(tokens == START_MARKER)
        return ShardArrays(tokens, sentences, segments, np.array(document_hashes)[starts_segment])


def _take_chunks(chunks: Iterator[TextChunk], character_count: int, align: bool = False) -> Iterator[TextChunk]:
    """Yield chunks until `character_count` is reached and, with `align`, until the current segment ends."""
    for chunk in chunks:
        yield chunk
        character_count -= len(chunk.text)
        if character_count <= 0 and (chunk.ends_segment or not align):
            return
