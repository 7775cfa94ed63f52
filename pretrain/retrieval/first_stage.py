"""First-stage retrievers, which score a query against every FAQ entry, and the on-disk cache of their index."""

import io
import logging
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.unknown_tokens import check_unknown_tokens
from pretrain.errors import UserError
from pretrain.tasks.metrics.similarity import l2_normalize
from pretrain.utils.files import write_atomically
from pretrain.utils.hashing import compute_fingerprint

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

IndexArrays = dict[str, np.ndarray]
EmbedFunction = Callable[[Sequence[str]], np.ndarray]
"""Maps texts to L2-normalized embeddings of shape [texts, width]."""


class FirstStageRetriever(ABC):
    """Base class of first-stage retrievers. Call `set_index` before `score_queries`."""

    cache_key: object
    """A JSON-serializable value that identifies everything the index depends on, other than the FAQ."""
    threshold_margin: float
    """The default threshold, as a fraction of the distance from the score of unrelated questions to 1."""

    @abstractmethod
    def build_index(self, questions: Sequence[str]) -> IndexArrays:
        """Compute the index of the FAQ's `questions`."""

    def load_or_build_index(self, questions: Sequence[str], directory: Path) -> IndexArrays:
        """Return the index cached in `directory`, or build and save it if it is missing, corrupt or stale.

        Raises:
            UserError: If the index cannot be saved.
        """
        path = directory / "pretrain-index.npz"
        key = f"{FORMAT_VERSION}:{compute_fingerprint(questions, self.cache_key)}"
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as file:
            if file["stamp"] == key:
                return dict(file)
        log.info(f"Building the index in {path}")
        index, buffer = self.build_index(questions), io.BytesIO()
        np.savez(buffer, allow_pickle=False, stamp=key, **index)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            write_atomically(path, buffer.getvalue())
        except OSError as error:
            raise UserError(f"Cannot save the index in {directory}: {error.strerror}. Use another --index.") from error
        return index

    def set_index(self, index: IndexArrays) -> None:
        """Use a result of `load_or_build_index`."""
        self._index = index

    @abstractmethod
    def score_queries(self, queries: Sequence[str]) -> np.ndarray:
        """Return [queries, entries] cosine similarities. A pair that has no features to compare scores 0."""

    def has_vocabulary_word(self, query: str) -> bool:
        """Return whether at least one word of `query` is in the retriever's vocabulary."""
        return True


def compute_idf(document_frequencies: np.ndarray, document_count: int) -> np.ndarray:
    """Return the smoothed inverse document frequencies, as scikit-learn defines them."""
    return np.log((1 + document_count) / (1 + document_frequencies)) + 1


class WordVectorRetriever(FirstStageRetriever):
    """Embeds a text as the IDF-weighted sum of its word vectors."""

    threshold_margin = 0.5

    def __init__(self, tokenizer: Tokenizer, vectors: np.ndarray, cache_key: str) -> None:
        self._tokenizer, self.cache_key = tokenizer, cache_key
        # Word vectors share a large mean component, which would make all texts similar.
        self._vectors = l2_normalize(vectors - vectors.mean(0)) * ~tokenizer.is_special[:, None]

    def build_index(self, questions: Sequence[str]) -> IndexArrays:
        id_lists = list(map(self._tokenizer.encode, questions))
        check_unknown_tokens(self._tokenizer, id_lists, "FAQ questions")
        token_ids = [token_id for ids in id_lists for token_id in set(ids)]
        weights = compute_idf(np.bincount(token_ids, minlength=len(self._vectors)), len(questions))
        return {"weights": weights, "vectors": self._embed_texts(questions, weights)}

    def score_queries(self, queries: Sequence[str]) -> np.ndarray:
        check_unknown_tokens(self._tokenizer, map(self._tokenizer.encode, queries), "queries", strict=False)
        return self._embed_texts(queries, self._index["weights"]) @ self._index["vectors"].T

    def has_vocabulary_word(self, query: str) -> bool:
        return not self._tokenizer.is_special[self._tokenizer.encode(query)].all()

    def _embed_texts(self, texts: Sequence[str], weights: np.ndarray) -> np.ndarray:
        sums = [weights[ids] @ self._vectors[ids] for ids in map(self._tokenizer.encode, texts)]
        return l2_normalize(np.array(sums, np.float32))


class EmbeddingRetriever(FirstStageRetriever):
    """Dense retrieval with a sentence embedding model."""

    threshold_margin = 0.35

    def __init__(self, tokenizer: Tokenizer, embed_texts: EmbedFunction, cache_key: str) -> None:
        self._tokenizer, self._embed_texts, self.cache_key = tokenizer, embed_texts, cache_key

    def build_index(self, questions: Sequence[str]) -> IndexArrays:
        check_unknown_tokens(self._tokenizer, map(self._tokenizer.encode, questions), "FAQ questions")
        return {"vectors": self._embed_texts(questions)}

    def score_queries(self, queries: Sequence[str]) -> np.ndarray:
        return self._embed_texts(queries) @ self._index["vectors"].T
