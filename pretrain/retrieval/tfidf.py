"""Sparse first-stage retrieval by TF-IDF or raw term counts."""

import json
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array
from tokenizers import Regex, pre_tokenizers

from pretrain.config.retrieval import TfidfConfig
from pretrain.errors import UserError, require_extra, suggest_closest
from pretrain.retrieval.first_stage import FirstStageRetriever, IndexArrays, compute_idf

MIN_CHAR_NGRAM_LENGTH = 3
_WORD_SPLITTER = pre_tokenizers.Split(Regex(r"\p{Han}|[[\p{L}\p{M}\p{N}]&&\P{Han}]+"), "removed", invert=True)


class TfidfRetriever(FirstStageRetriever):
    """Represents a text by two equally weighted term groups: n-grams of word stems, and character n-grams.

    With `weighted=False`, the representation is the raw counts of single stems.
    """

    def __init__(self, config: TfidfConfig, weighted: bool) -> None:
        self._config = config if weighted else config.model_copy(update={"word_ngrams": 1, "char_ngrams": None})
        self._weighted, self.cache_key = weighted, [weighted, self._config.model_dump()]
        self._stem_word = lru_cache(2**16)(_load_stemmer(config.language))
        self.threshold_margin = 0.25 if weighted else 0.45

    def build_index(self, questions: Sequence[str]) -> IndexArrays:
        term_counts = list(map(self._count_terms, questions))
        frequencies = Counter(term for groups in term_counts for group in groups for term in group)
        self._set_vocabulary(list(frequencies), np.array(list(frequencies.values())), len(questions))
        matrix = self._vectorize_counts(term_counts).T.tocsr()
        terms = np.frombuffer(json.dumps(list(frequencies)).encode(), np.uint8)
        csr_arrays = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}
        return csr_arrays | {"terms": terms, "entries": np.array(len(questions))}

    def set_index(self, index: IndexArrays) -> None:
        terms, entry_count = json.loads(index["terms"].tobytes()), int(index["entries"])
        self._set_vocabulary(terms, np.diff(index["indptr"]), entry_count)
        self._matrix = csr_array((index["data"], index["indices"], index["indptr"]), (len(terms), entry_count))

    def score_queries(self, queries: Sequence[str]) -> np.ndarray:
        return (self._vectorize_counts(list(map(self._count_terms, queries))) @ self._matrix).toarray()

    def has_vocabulary_word(self, query: str) -> bool:
        return any(term in self._term_ids for term in self._count_terms(query)[0])

    def _set_vocabulary(self, terms: list[str], document_frequencies: np.ndarray, entry_count: int) -> None:
        self._term_ids = {term: term_id for term_id, term in enumerate(terms)}
        # The appended value, at index -1, is the IDF of every out-of-vocabulary term.
        self._idf = compute_idf(np.pad(document_frequencies, (0, 1)), entry_count).tolist()

    def _count_terms(self, text: str) -> list[Counter[str]]:
        """Return the counts of each term group: stem n-grams, then character n-grams if they are enabled."""
        words = [word for word, _ in _WORD_SPLITTER.pre_tokenize_str(unicodedata.normalize("NFKC", text).casefold())]
        stems = list(map(self._stem_word, words))
        sizes = range(1, self._config.word_ngrams + 1)
        ngrams = (stems[start : start + size] for size in sizes for start in range(len(stems) - size + 1))
        groups = [Counter(map(" ".join, ngrams))]
        if max_length := self._config.char_ngrams:
            groups.append(Counter(term for word in words for term in _extract_char_ngrams(word, max_length)))
        return groups

    def _vectorize_counts(self, term_counts: list[list[Counter[str]]]) -> csr_array:
        """Return a [texts, terms] matrix.

        Out-of-vocabulary terms contribute to the norm, so that one shared word does not give a long query a high score.
        """
        values, columns, row_offsets = list[float](), list[int](), [0]
        for groups in term_counts:
            for group in groups:
                ids = [self._term_ids.get(term, -1) for term in group]
                weights = list[float](group.values())
                if self._weighted:
                    weights = [(1 + math.log(tf)) * self._idf[index] for tf, index in zip(weights, ids, strict=True)]
                norm = math.hypot(*weights) * len(groups) ** 0.5
                values += [weight / norm for weight, term_id in zip(weights, ids, strict=True) if term_id >= 0]
                columns += [term_id for term_id in ids if term_id >= 0]
            row_offsets.append(len(columns))
        csr_arrays = np.array(values, np.float32), np.array(columns, np.int32), np.array(row_offsets, np.int32)
        return csr_array(csr_arrays, (len(term_counts), len(self._term_ids)))


@lru_cache(2**16)
def _extract_char_ngrams(word: str, max_length: int) -> list[str]:
    """Return the character n-grams of a space-padded word, with a "#" prefix that distinguishes them from stems."""
    padded = f" {word} "
    sizes = range(MIN_CHAR_NGRAM_LENGTH, max_length + 1)
    return [f"#{padded[start : start + size]}" for size in sizes for start in range(len(padded) - size + 1)]


def _load_stemmer(language: str | None) -> Callable[[str], str]:
    if not language:
        return str
    require_extra("snowballstemmer", "retrieval", "Stemming, which terms.language=null disables,")
    import snowballstemmer

    if language.lower() not in snowballstemmer.algorithms():
        suggestion = suggest_closest(language, snowballstemmer.algorithms())
        raise UserError(f"terms.language={language} has no stemmer. {suggestion} Set it to null to disable stemming.")
    return snowballstemmer.stemmer(language.lower()).stemWord
