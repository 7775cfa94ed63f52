"""Samples text for tokenizer training without reading all of a large corpus."""

import heapq
from collections.abc import Iterator, Sequence

from pretrain.config.data import DataConfig
from pretrain.data.readers.corpus import CorpusReader
from pretrain.data.readers.discovery import Source
from pretrain.data.token_store.holdout import TextChunk, read_chunks
from pretrain.utils.integers import ceil_div

SAMPLE_FILE_COUNT = 2000  # Per source. More files are read if they are small.
SCAN_FACTOR = 20  # At most this multiple of the sample size is scanned.


def sample_text(sources: Sequence[Source], thresholds: Sequence[float], config: DataConfig, size: int) -> list[str]:
    """Sample about `size` characters of training text, from each source in proportion to its size."""
    total_size = sum(source.size + 1 for source in sources)
    sample = []
    for source, threshold in zip(sources, thresholds, strict=True):
        budget = size * (source.size + 1) / total_size
        # The chunks with the highest hashes are a uniform sample that does not depend on the order of the text.
        heap: list[tuple[float, str]] = []
        character_count = 0
        for chunk in _scan_source(source, threshold, CorpusReader(config, source.split_version), SCAN_FACTOR * budget):
            heapq.heappush(heap, (chunk.hash_fraction, chunk.text))
            character_count += len(chunk.text)
            while character_count - len(heap[0][1]) >= budget:
                character_count -= len(heapq.heappop(heap)[1])
        sample += [text for _, text in sorted(heap)]
    return sample


def _scan_source(source: Source, threshold: float, reader: CorpusReader, max_characters: float) -> Iterator[TextChunk]:
    """Yield training chunks from the start of evenly spaced files, up to about `max_characters` in total."""
    max_stride = int(source.size * SCAN_FACTOR / max_characters)  # A larger stride would not fill the sample.
    files = source.files[:: max(min(ceil_div(len(source.files), SAMPLE_FILE_COUNT), max_stride), 1)]
    total_size = sum(file.size for file in files) + 1
    for file in files:
        remaining_characters = max_characters * file.size / total_size
        for chunk in read_chunks([file], reader, threshold):
            if not chunk.is_validation:
                yield chunk
                remaining_characters -= len(chunk.text)
                if remaining_characters <= 0:
                    break
