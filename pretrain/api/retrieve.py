"""The `retrieve` function."""

import pretrain
from pretrain.config.base import build_config
from pretrain.config.loading import Overrides, parse_overrides
from pretrain.config.retrieval import RetrievalConfig
from pretrain.retrieval.builder import build_retriever
from pretrain.retrieval.retriever import Retriever
from pretrain.utils.files import PathLike


def retrieve(
    faq: PathLike,
    overrides: Overrides = (),
    *,
    recall: PathLike = "tfidf",
    rerank: PathLike | None = None,
    index: PathLike | None = None,
) -> Retriever:
    """Create a retriever that answers questions from an FAQ. JAX is imported only if a stage uses a model.

    Args:
        faq: A table with the columns `question` and `answer`.
        overrides: Retrieval config values, as a mapping or as `key=value` strings.
        recall: The first stage: "tfidf", "counts", a word embedding model or a model with the `embedding` head.
        rerank: The optional second stage: a model with the `embedding` head, or a cross-encoder with the `regression`
            or `classification` head.
        index: The directory that caches the first-stage index. The default is under `~/.cache/pretrain/indexes`.

    Returns:
        A retriever with the methods `ask` and `evaluate`.

    Raises:
        UserError: If the FAQ or the config is invalid, or a model is not suitable for its stage.
    """
    config = build_config(RetrievalConfig, parse_overrides(overrides))
    # The lambda defers the attribute access, which imports JAX.
    return build_retriever(faq, config, recall, rerank, index, load_model=lambda name: pretrain.load(name))
