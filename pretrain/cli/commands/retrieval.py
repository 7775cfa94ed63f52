"""The `retrieve` command."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option, Typer

import pretrain
from pretrain.cli.options import JsonOption
from pretrain.cli.progress import print_metrics, show_progress
from pretrain.errors import UserError

app = Typer()


@app.command()
def retrieve(
    faq: Annotated[str, Option(metavar="FILE", help="Search this table of questions and answers.")],
    question: Annotated[str | None, Option(metavar="TEXT", help="Answer this single question.")] = None,
    questions: Annotated[str | None, Option(metavar="FILE", help="Answer a file of questions as JSON Lines.")] = None,
    eval: Annotated[str | None, Option(metavar="FILE", help="Evaluate each stage on these labeled questions.")] = None,
    recall: Annotated[
        str,
        Option(metavar="tfidf|counts|MODEL", help="Find candidates by TF-IDF, term counts or a model's embeddings."),
    ] = "tfidf",
    rerank: Annotated[str | None, Option(metavar="MODEL", help="Rerank with a bi-encoder or a cross-encoder.")] = None,
    index: Annotated[
        str | None, Option(metavar="DIRECTORY", help="Cache the index here. Default: under ~/.cache/pretrain/indexes.")
    ] = None,
    as_json: JsonOption = False,
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Override retrieval config keys, as in answers=1.")
    ] = None,
) -> None:
    """Answer questions from an FAQ. By default, read one question per line from stdin."""
    if sum(option is not None for option in (question, questions, eval)) > 1:
        raise UserError("Pass only one of --question, --questions and --eval.")
    with show_progress():
        retriever = pretrain.retrieve(faq, overrides or (), recall=recall, rerank=rerank, index=index)
        if eval is not None:
            print_metrics(retriever.evaluate(eval), as_json)
            return
    if questions is not None:
        replies = retriever.iter_replies(questions)
    else:
        replies = map(retriever.ask, _read_stdin_questions() if question is None else [question])
    for reply in replies:
        print(json.dumps(reply, ensure_ascii=False) if as_json or questions else _format_reply(reply), flush=True)


def _read_stdin_questions() -> Iterator[str]:
    """Yield the non-blank lines of stdin until end of file (Ctrl-D), with a prompt if stdin is a terminal."""
    while True:
        print("? " if sys.stdin.isatty() else "", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _format_reply(reply: dict[str, Any]) -> str:
    answers = [f"[{entry['score']:.2f}] {entry['question']}\n{entry['answer']}\n" for entry in reply["answers"]]
    return "\n".join(answers) or reply["message"]
