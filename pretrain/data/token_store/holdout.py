"""Splits documents into chunks, and assigns each chunk to training or validation by the hash of its text.

Equal text always goes to the same split, and twenty books or one huge file are split as evenly as a million pages.
Chunk boundaries depend on the nearby text, so a copy with a prefix has the same chunks after the first few.
A *segment* is a run of consecutive chunks of one document that are in the same split.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import xxhash

from pretrain.data.readers.corpus import SPLIT_VERSION, CorpusReader, Document, InputFile

CHUNK_LENGTH = 4096  # Characters.
MAX_CHUNK_LENGTH = 2 * CHUNK_LENGTH  # SentencePiece trains on inputs of at most 2**15 bytes.
MAX_CHUNKS_PER_SEGMENT = 1024  # Bounds the shard size, because a shard can end only at the end of a segment.
HASH_BITS = 53  # The precision of a float.
_SINGLE_SPACE_PATTERN = re.compile(r" (?<=\S )(?=\S)")  # No token crosses the start of one, so ids are unchanged.
_LINE_BREAK_PATTERN = re.compile(r"\n(?<=\S\n)")
_ANCHOR_SEPARATORS = tuple(separator.encode() for separator in (". ", "。", "\n", " "))


class TextChunk(NamedTuple):
    """About `CHUNK_LENGTH` characters of a document: the unit of the train/validation split."""

    text: str
    hash_fraction: float  # The hash of `text`, scaled to [0, 1).
    is_validation: bool
    document_hash: int  # The hash of the document's first chunk.
    starts_document: bool
    starts_segment: bool
    ends_segment: bool
    ends_document: bool


def read_chunks(files: Iterable[InputFile], reader: CorpusReader, threshold: float = 0) -> Iterator[TextChunk]:
    """Yield the chunks of `files` and update `reader.counts`. Chunks that hash below `threshold` are for validation."""
    for file in files:
        documents = reader.read_documents(file)
        for document in itertools.chain([next(documents, ())], documents):  # An empty file is one empty document.
            texts = _split_document(document, reader.split_version)
            if not (text := next(texts, "")):
                reader.counts["empty_documents"] += 1
                continue
            reader.counts["documents"] += 1
            document_hash = _hash_text(text)
            fraction, starts_segment = document_hash / 2**HASH_BITS, True
            for number, next_text in enumerate(itertools.chain(texts, [""]), 1):
                next_fraction = _hash_text(next_text) / 2**HASH_BITS if next_text else 0
                reader.counts["bytes"] += len(text.encode())
                changes_split = (next_fraction < threshold) != (fraction < threshold)
                ends_segment = not next_text or changes_split or number % MAX_CHUNKS_PER_SEGMENT == 0
                boundary_flags = (number == 1, starts_segment, ends_segment, not next_text)
                yield TextChunk(text, fraction, fraction < threshold, document_hash, *boundary_flags)
                text, fraction, starts_segment = next_text, next_fraction, ends_segment


def compute_holdout_threshold(chunks: Iterable[TextChunk], fraction: float) -> float:
    """Return `fraction`, adjusted minimally so that neither split of a small source is empty, or 0 if impossible."""
    if not fraction:
        return 0
    min_hash, max_hash = 1.0, 0.0
    for chunk in chunks:
        min_hash, max_hash = min(min_hash, chunk.hash_fraction), max(max_hash, chunk.hash_fraction)
        if min_hash < fraction <= max_hash:
            return fraction
    return min(max(fraction, math.nextafter(min_hash, 1)), max_hash) if min_hash < max_hash else 0


def _hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode()) >> (64 - HASH_BITS)


def _find_anchor(text: str, start: int, stop: int) -> int:
    """Return the offset in `text[start:stop]` of the separator before the sentence, line or word of lowest hash.

    Overlapping windows tend to select the same one, which aligns the chunks of shifted copies.
    """
    window = text[start:stop].encode()
    for separator in _ANCHOR_SEPARATORS:
        if pieces := list(filter(None, window.split(separator)[1:-1])):
            piece = min(pieces, key=xxhash.xxh3_64_intdigest)
            return start + len(window[: window.index(separator + piece + separator)].decode())
    return (start + stop) // 2


def _split_document(document: Document, split_version: int = SPLIT_VERSION) -> Iterator[str]:
    """Yield chunk texts that do not depend on how `document` is fragmented. A blank document yields none."""
    remainder, is_first_chunk = "", True
    for fragment in itertools.chain(document, [None]):
        text, start = remainder + (fragment or ""), 0
        while len(text) - start > (CHUNK_LENGTH if fragment is None else MAX_CHUNK_LENGTH):
            min_stop, max_stop = start + CHUNK_LENGTH, start + MAX_CHUNK_LENGTH
            if split_version > 1:
                min_stop = _find_anchor(text, min_stop - CHUNK_LENGTH // 2, min_stop + CHUNK_LENGTH // 2)
            # Chinese text has no spaces, and a genome has no line breaks either.
            boundary = _SINGLE_SPACE_PATTERN.search(text, min_stop, max_stop + 1)
            boundary = boundary or _LINE_BREAK_PATTERN.search(text, min_stop, max_stop)
            stop = boundary.start() if boundary else max_stop
            if not boundary and split_version > 1 and max_stop < len(text):
                stop = min_stop + 1
            yield text[start:stop]
            start, is_first_chunk = stop, False
        remainder = text[start:]
    if remainder and not (is_first_chunk and remainder.isspace()):
        yield remainder
