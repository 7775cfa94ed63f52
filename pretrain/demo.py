"""An end-to-end demo that trains on Python's bundled documentation in a few minutes: `python -m pretrain.demo`."""

import ast
import json
import re
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import pretrain
from pretrain.cli.progress import show_progress

EXCLUDED_DIRECTORIES = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3"}
PREPARE_OVERRIDES = {"tokenizer.vocab_size": 2048, "data.holdout": 0.05, "data.bad_bytes": "replace"}
PRETRAIN_OVERRIDES = {"steps": 300, "eval_every": 75, "log_every": 25}
PROMPT = "Return the"
CLASSIFIER_INPUTS = ("total = sum(prices)", "Return the sum of prices")


def iter_python_documentation() -> Iterator[str]:
    """Yield one document for each pydoc topic, and one with the docstrings of each standard library module."""
    yield from topics.values()
    stdlib_directory = Path(sysconfig.get_path("stdlib"))
    for path in sorted(stdlib_directory.rglob("*.py")):
        if EXCLUDED_DIRECTORIES.isdisjoint(path.relative_to(stdlib_directory).parts):
            with warnings.catch_warnings(action="ignore"):
                definitions = _iter_definitions(ast.parse(path.read_bytes()))
            if text := "\n\n".join(filter(None, map(ast.get_docstring, definitions))):
                yield text.replace("\0", "")  # one docstring contains a NUL byte, about which `prepare` would warn


def _iter_definitions(node: ast.Module | ast.ClassDef) -> Iterator[ast.Module | ast.ClassDef | ast.FunctionDef]:
    yield node
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            yield from _iter_definitions(child)
        elif isinstance(child, ast.FunctionDef):
            yield child


def iter_labeled_lines(corpus: Path) -> Iterator[dict[str, str]]:
    """Yield equally many doctest lines, labeled "code", and paragraph openings, labeled "prose"."""
    text = "\n\n".join(json.loads(line)["text"] for line in corpus.read_text().splitlines())
    code_lines = dict.fromkeys(re.findall(r">>> (.+)", text))
    prose_lines = dict.fromkeys(re.findall(r"\n\n([A-Z][a-z]+(?: \S+){4})", text))
    for code, prose in zip(code_lines, prose_lines, strict=False):
        yield from ({"text": code, "label": "code"}, {"text": prose, "label": "prose"})


def write_json_lines(path: Path, records: Iterable[dict[str, str]]) -> Path:
    """Write `records` to `path` as JSON Lines, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_corpus(path: Path) -> Path:
    """Write Python's bundled documentation to `path` as a JSON Lines corpus, and return `path`."""
    return write_json_lines(path, ({"text": text} for text in iter_python_documentation()))


def main(directory: Path) -> None:
    """Prepare a corpus, pretrain two tiny models, then sample from, export and fine-tune one, all in `directory`."""
    corpus = write_corpus(directory / "python-docs.jsonl")
    print(f"Corpus: {corpus} ({corpus.stat().st_size / 1e6:.1f} MB)")
    with show_progress() as progress:
        store = pretrain.prepare("decoder-tiny", corpus, directory / "store", PREPARE_OVERRIDES, progress=progress)
    for preset in ("encoder-tiny", "decoder-tiny"):
        print(f"\nTraining {preset}", flush=True)
        with show_progress() as progress:
            run = pretrain.train(preset, store.path, directory / preset, PRETRAIN_OVERRIDES, progress=progress)
        losses = [f"{record['eval_loss']:.2f}" for record in run.metrics() if "eval_loss" in record]
        print(f"Validation loss of {preset}: {' -> '.join(losses)}")
    print(f"\nSample: {PROMPT}{pretrain.load(run).generate(PROMPT, temperature=0.7, top_k=40)}")
    print(f"\nExported for transformers and verified: {pretrain.export(run, directory / 'decoder-tiny-hf')}")

    print("\nFine-tuning decoder-tiny to classify lines as code or prose", flush=True)
    examples = write_json_lines(directory / "lines.jsonl", iter_labeled_lines(corpus))
    output_directory, overrides = directory / "code-or-prose", {"epochs": 1, "log_every": 25}
    with show_progress() as progress:
        classifier = pretrain.finetune("classification", run, examples, output_directory, overrides, progress=progress)
    print(f"Validation accuracy: {classifier.metrics()[-1]['eval_accuracy']:.2f}")
    for text, output in zip(CLASSIFIER_INPUTS, pretrain.load(classifier).predict(CLASSIFIER_INPUTS), strict=True):
        print(f"{output['label']}: {text}")
    print(f'Try: .venv/bin/pretrain generate {run.path} --prompt "The list"')


if __name__ == "__main__":
    Path("runs").mkdir(exist_ok=True)
    main(Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="demo-", dir="runs")))
