"""Word2Vec batches: subsampled words, their context windows and negative samples."""

import numpy as np

from pretrain.data.pretraining.packing import compute_segments_and_positions
from pretrain.data.pretraining.sampler import WindowSampler
from pretrain.data.token_store.shards import START_MARKER, Shard
from pretrain.data.tokenization.base import Tokenizer
from pretrain.utils.batch import IGNORE_INDEX, Batch
from pretrain.utils.integers import ceil_div
from pretrain.utils.prng import generate_bits, generate_uniform

SHARED_NEGATIVE_COUNT = 64  # all words of a row share their negatives, so that the scores are one matmul
MAX_COUNTED_TOKENS = 2**26
COUNT_CHUNK_LENGTH = 2**20


class Word2VecBatchBuilder:
    """Builds batches for skip-gram and CBOW with negative sampling.

    Args:
        tokenizer: The tokenizer of the token store.
        sampler: The sampler whose shards provide the word frequencies.
        max_distance: The maximum distance between a word and a word of its context.
        subsample: The frequency threshold for subsampling frequent words. 0 disables subsampling.
    """

    def __init__(self, tokenizer: Tokenizer, sampler: WindowSampler, max_distance: int, subsample: float) -> None:
        counts = _count_words(sampler.shards) * ~tokenizer.is_special
        ratio = subsample * counts.sum() / counts.clip(1)
        # This is the formula of the original C implementation and of gensim, which differs from the paper's.
        self._keep_probabilities = (np.sqrt(ratio) + ratio if subsample else 1) * ~tokenizer.is_special
        self._cumulative_weights = np.cumsum(counts**0.75)
        self._max_distance = max_distance

    def build_batch(self, ids: np.ndarray, keys: np.ndarray) -> Batch:
        """Build a batch from [rows, length] token ids and markers, and uint64 [rows] PRNG keys.

        The words that remain after subsampling are moved to the start of the row, so distances count only those words.

        Returns:
            int32 [rows, length] "targets", "segments", "behind" and "ahead", of which the last two count the context
            words before and after each word; [rows, SHARED_NEGATIVE_COUNT] "negatives"; and [rows] "dropped" (all 0).
        """
        subsample_keys, distance_keys, negative_keys = generate_bits(keys, np.arange(3)[:, None])
        length = ids.shape[1]
        is_retained = (ids >= 0) & (generate_uniform(subsample_keys, length) < self._keep_probabilities[ids.clip(0)])
        order = np.argsort(~is_retained, axis=1, kind="stable")
        is_word = np.arange(length) < is_retained.sum(1, keepdims=True)
        segments = np.take_along_axis(np.cumsum(ids == START_MARKER, 1) + 1, order, 1) * is_word
        distances = 1 + (generate_uniform(distance_keys, length) * self._max_distance).astype(int)
        negative_draws = generate_uniform(negative_keys, SHARED_NEGATIVE_COUNT) * self._cumulative_weights[-1]
        batch = {
            "targets": np.where(is_word, np.take_along_axis(ids, order, 1), IGNORE_INDEX),
            "segments": segments,
            "behind": np.minimum(_compute_positions(segments), distances),
            "ahead": np.minimum(_compute_positions(segments[:, ::-1])[:, ::-1], distances),
            "negatives": np.searchsorted(self._cumulative_weights, negative_draws, "right"),
            "dropped": np.zeros(len(keys)),
        }
        return {name: array.astype(np.int32) for name, array in batch.items()}


def _compute_positions(segments: np.ndarray) -> np.ndarray:
    return compute_segments_and_positions(np.diff(segments, axis=1, prepend=0) != 0, segments > 0)["positions"]


def _count_words(shards: list[Shard]) -> np.ndarray:
    """Count each token id. In a corpus of more than MAX_COUNTED_TOKENS, count only evenly spaced chunks."""
    chunks = [(shard, start) for shard in shards for start in range(0, shard.token_count, COUNT_CHUNK_LENGTH)]
    counts = np.zeros(shards[0].vocab_size, np.int64)
    for shard, start in chunks[:: ceil_div(sum(shard.token_count for shard in shards), MAX_COUNTED_TOKENS)]:
        ids = shard.decode_tokens(shard.read_tokens(start, COUNT_CHUNK_LENGTH))
        counts += np.bincount(ids[ids >= 0], minlength=len(counts))
    return counts
