"""Build a `Retriever` from an FAQ and the names of its stages.

The caller supplies the function that loads models, so that this package does not import JAX.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pretrain.config.retrieval import RetrievalConfig
from pretrain.errors import UserError
from pretrain.retrieval.faq import read_faq
from pretrain.retrieval.first_stage import EmbeddingRetriever, FirstStageRetriever, WordVectorRetriever
from pretrain.retrieval.retriever import Reranker, Retriever, TextPairs
from pretrain.retrieval.tfidf import TfidfRetriever
from pretrain.tasks.metrics.similarity import l2_normalize
from pretrain.utils.files import PathLike, get_cache_directory, to_path, to_path_string
from pretrain.utils.hashing import compute_fingerprint

POSITIVE_LABELS = ("1", "label_1", "true", "yes", "duplicate", "paraphrase", "equivalent", "similar", "entailment")

Model = Any
"""A result of `pretrain.load`. Its class is in `api/`, which this package must not import."""


def build_retriever(
    faq: PathLike,
    config: RetrievalConfig,
    recall: PathLike,
    rerank: PathLike | None,
    index: PathLike | None,
    load_model: Callable[[PathLike], Model],
) -> Retriever:
    """Read the FAQ, create both stages, and load or build the index. See `pretrain.retrieve` for the arguments."""
    entries = read_faq(to_path_string(faq), config)
    if recall in ("tfidf", "counts"):
        first_stage: FirstStageRetriever = TfidfRetriever(config.terms, weighted=recall == "tfidf")
    else:
        first_stage = _create_dense_retriever(load_model(recall), recall)
    reranker = _create_reranker(load_model(rerank)) if rerank else None
    cache_name = compute_fingerprint(str(to_path(faq).absolute()), to_path_string(recall))
    index_directory = to_path(index) if index else get_cache_directory() / "indexes" / cache_name
    first_stage.set_index(first_stage.load_or_build_index([entry["question"] for entry in entries], index_directory))
    return Retriever(entries, first_stage, reranker, config)


def _create_dense_retriever(model: Model, name: PathLike) -> FirstStageRetriever:
    if model.config.model_type == "word-embedding":
        return WordVectorRetriever(model.tokenizer, model.token_vectors(), model.compute_fingerprint())
    if model.head != "embedding":
        raise UserError(f"--recall takes tfidf, counts, word vectors or an embedding model, but got {name}.")
    return EmbeddingRetriever(model.tokenizer, partial(_embed_texts, model), model.compute_fingerprint())


def _embed_texts(model: Model, texts: Sequence[str]) -> np.ndarray:
    outputs = model.iterate_predictions(list(texts))
    return l2_normalize(np.array([output["embedding"] for output in outputs], np.float32))


def _score_with_bi_encoder(model: Model, question_cache: dict[str, np.ndarray], pairs: TextPairs) -> np.ndarray:
    """Return cosine similarities. FAQ questions are embedded on first use, so a large FAQ adds no startup time."""
    new_questions = [question for _, question in pairs if question not in question_cache]
    texts = list(dict.fromkeys([query for query, _ in pairs] + new_questions))
    embeddings = dict(zip(texts, _embed_texts(model, texts), strict=True))
    question_cache.update((question, embeddings[question]) for question in new_questions)
    return np.array([embeddings[query] @ question_cache[question] for query, question in pairs])


def _create_reranker(model: Model) -> Reranker:
    """Create a bi-encoder, or a cross-encoder that scores by regression output or positive-label probability."""
    if model.head == "embedding":
        return Reranker(partial(_score_with_bi_encoder, model, {}), threshold=None)
    metadata = model.source.head_metadata
    columns = metadata.schema.columns if metadata else {}
    if model.head not in ("regression", "classification") or (columns and "text_pair" not in columns):
        raise UserError("--rerank takes an embedding model, or a regression or classification model of text pairs.")
    labels = metadata.head_config.get("labels", ())
    positives = [label for label in labels if label.lower() in POSITIVE_LABELS]
    # With more than two labels, "1" and "label_1" are only class indices.
    if model.head == "classification" and (len(positives) != 1 or (len(labels) > 2 and "1" in positives[0])):
        raise UserError(
            f"Cannot determine which of the reranker's labels ({', '.join(labels)}) means that two texts match. "
            f"Train it with two labels, exactly one of which is in: {', '.join(POSITIVE_LABELS)}."
        )

    def score_pairs(pairs: TextPairs) -> np.ndarray:
        outputs = model.iterate_predictions([{"text": query, "text_pair": question} for query, question in pairs])
        return np.array([output["scores"][positives[0]] if positives else output["score"] for output in outputs])

    return Reranker(score_pairs, 0.5 if positives else metadata.head_config.get("mean") or 0.0)
