"""The config of `pretrain retrieve`."""

from typing import Annotated

from pydantic import ConfigDict, Field, PositiveInt

from pretrain.config.base import BaseConfig
from pretrain.config.data import TableConfig


class TfidfConfig(BaseConfig):
    language: str | None = "english"
    """Language of the Snowball stemmer. `null` disables stemming, and does not require the `retrieval` extra."""
    word_ngrams: Annotated[int, Field(gt=0, le=32)] = 2
    """Maximum length of word n-grams."""
    char_ngrams: Annotated[int, Field(ge=3, le=32)] | None = 5
    """Maximum length of character n-grams within words; the minimum is 3. `null` disables them."""


class RetrievalColumnsConfig(BaseConfig):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    question: str | None = None
    """FAQ column that contains the questions, by name or number."""
    answer: str | None = None
    """FAQ column that contains the answers."""
    asked: str | None = None
    """Column of the `--questions` or `--eval` file that contains the queries."""
    expected: str | None = None
    """Column of the `--eval` file that contains the correct answers."""
    matches: str | None = None
    """Column of the `--eval` file that labels whether the question and the answer of a row match."""


class RetrievalConfig(BaseConfig):
    candidates: PositiveInt = 20
    """Number of FAQ entries that the first stage passes to the reranker."""
    answers: PositiveInt = 3
    """Maximum number of answers per query."""
    threshold: float | None = None
    """Minimum score of an answer in the last stage. Default: depends on that stage and on the FAQ."""
    terms: TfidfConfig = TfidfConfig()
    columns: RetrievalColumnsConfig = RetrievalColumnsConfig()
    data: TableConfig = TableConfig()
