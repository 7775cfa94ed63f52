"""Read an FAQ table and files of queries."""

from typing import Any

from pretrain.config.retrieval import RetrievalConfig
from pretrain.data.finetuning.columns import ColumnSpec
from pretrain.data.finetuning.examples import Example, NoExamplesError, read_dataset
from pretrain.data.finetuning.fields import Field, parse_flag, parse_text
from pretrain.data.finetuning.schema import SchemaResolver, TableSchema
from pretrain.errors import UserError


def _parse_nonempty(value: Any) -> str:
    if not (text := parse_text(value).strip()):
        raise ValueError("the value is empty")
    return text


FAQ_FIELDS = {
    "question": Field(_parse_nonempty, ("questions", "q", "text", "query")),
    "answer": Field(_parse_nonempty, ("answers", "a", "response", "category", "intent", "label")),
}
_EXPECTED_ALIASES = ("answer", "category", "intent", "label", "faq_question", "question_1")
QUERY_FIELDS = {
    "asked": Field(parse_text, ("question", "query", "text", "question_2")),
    "expected": Field(_parse_nonempty, _EXPECTED_ALIASES, is_target=True),
    "matches": Field(parse_flag, ("similar",), optional=True, is_target=True),
}


def read_faq(path: str, config: RetrievalConfig) -> list[Example]:
    """Read the FAQ entries, each with a "question" and an "answer". Raise UserError if there are none."""
    column_spec = ColumnSpec(FAQ_FIELDS, config.columns.model_dump(include=set(FAQ_FIELDS), exclude_none=True))
    try:
        return read_dataset([path], column_spec, config.data, "tsv").examples
    except NoExamplesError as error:
        raise UserError(f"The FAQ {path} is empty. Add rows with the columns 'question' and 'answer'.") from error


def read_queries(path: str, config: RetrievalConfig, labeled: bool) -> list[Example]:
    """Read queries, each with its text in "asked". If `labeled`, each also has "expected" and may have "matches"."""
    columns = config.columns.model_dump(include=set(QUERY_FIELDS), exclude_none=True)
    resolver = SchemaResolver(QUERY_FIELDS, "tsv", TableSchema(), columns, config.data)
    return (resolver.read_labeled([path]) if labeled else resolver.read_unlabeled([path], lambda _: None)).examples
