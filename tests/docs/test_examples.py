"""Run the `sh` and `python` code blocks of each documentation page in order, on tiny models and synthetic data."""

import functools
import json
import os
import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import typer.main
from PIL import Image
from typer.testing import CliRunner

import pretrain
from pretrain.cli.main import app
from pretrain.config.loading import list_presets, parse_overrides
from pretrain.tasks.objectives.registry import OBJECTIVES
from tests.support.corpus import LATIN_WORDS, build_tfds_dataset, generate_document, write_corpus
from tests.support.finetuning import generate_examples, write_jsonl
from tests.support.processes import run_cli_checked

ROOT = Path(__file__).parents[2]
CODE_BLOCK_PATTERN = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if CODE_BLOCK_PATTERN.search(page.read_text())
]

SHORT_RUN_OVERRIDES = {"steps": 2, "batch_size": 8, "seq_len": 64, "dtype": "float32"}
SMALL_MODEL_OVERRIDES = {"model.layers": 1, "model.width": 48, "tokenizer.vocab_size": 401}
# For each patched API function, the indices of its model (or preset) argument and of its `overrides` argument.
ARGUMENT_INDICES = {"train": (0, 3), "prepare": (0, 3), "preview": (0, 2), "finetune": (1, 4)}
# Local substitutes for the Hub models and existing runs that pages refer to: (preset, head, training data).
MODEL_STUBS = {
    "runs/first": ("decoder-tiny",),
    "runs/siamese": ("siamese-lstm", "embedding", "pairs.jsonl"),
    "openai-community/gpt2": ("gpt2-tiny",),
    "google-bert/bert-base-uncased": ("bert-tiny",),
    "google-t5/t5-small": ("t5-tiny",),
    "google/flan-t5-small": ("t5-tiny",),
    "google/vit-base-patch16-224": ("vit-tiny", "classification", "photos"),
    "dslim/bert-base-NER": ("bert-tiny", "ner", "train.conll"),
    "sentence-transformers/all-MiniLM-L6-v2": ("bert-tiny", "embedding", "pairs.jsonl"),
}


def write_input_files(directory):
    """Write every input file that a documented command refers to."""
    write_corpus(directory / "corpus")
    write_jsonl(directory / "pairs.jsonl", generate_examples("embedding", 40))
    write_jsonl(directory / "chats.jsonl", generate_examples("instruct", 40))
    (directory / "conversation.json").write_text(json.dumps({"messages": [{"role": "user", "content": "river"}]}))
    pairs = [list(example.values()) for example in generate_examples("seq2seq", 40)]
    sources = [source for source, _ in pairs]
    words = LATIN_WORDS.split()
    image_names = [f"photos/{('cat', 'dog')[index % 2]}/{index}.png" for index in range(20)]
    for index, name in enumerate(image_names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((9, 9), index, np.uint8)).save(directory / name)
    shutil.copytree(directory / "photos" / "cat", directory / "new")
    shutil.copytree(ROOT / "launch", directory / "launch")
    lines_by_file_names = {
        "book.txt": [generate_document(0)],
        "new.txt news.txt new.en train.en test.en": sources,
        "train.de test.de": [target for _, target in pairs],
        "val.en val.de": [f"{text} winter" for text in sources],
        "dev.csv": ["text,label", *(f"{text} winter,{1 + len(text) % 5}" for text in sources)],
        "reviews.csv train.csv test.csv": ["text,label", *(f"{text},{1 + len(text) % 5}" for text in sources)],
        "news.csv": ["article,highlights", *map(",".join, pairs)],
        "faq.csv labeled.csv": ["question,answer", *map(",".join, pairs)],
        "captions.csv": ["image,caption", *map(",".join, zip(image_names, sources, strict=False))],
        "train.conll": [f"{word} O\nmarket B-LOC\n" for word in words],
        "wordsim353.tsv": [f"river\t{word}\t{len(word)}" for word in words],
        "questions-words.txt": [" ".join(words[:4])],
    }
    for file_names, lines in lines_by_file_names.items():
        for name in file_names.split():
            (directory / name).write_text("\n".join(lines) + "\n")
    image_records = [{"image": str(directory / name), "label": name.split("/")[1]} for name in image_names]
    build_tfds_dataset(directory / "tfds", "fashion_mnist", {"train": image_records}, ["cat", "dog"])


def force_tiny_run(function, model_index, overrides_index):
    """Wrap an API function so that it runs two steps and, if it creates a model, uses a small one."""

    def call_function(*arguments, **options):
        overrides = parse_overrides(arguments[overrides_index] if len(arguments) > overrides_index else ())
        overrides = {key: value for key, value in overrides.items() if key != "epochs"} | SHORT_RUN_OVERRIDES
        if arguments[model_index] in list_presets() and not options.get("start_from"):
            overrides |= SMALL_MODEL_OVERRIDES
        if arguments[model_index] == "word2vec":
            del overrides["model.layers"]
        return function(*arguments[:overrides_index], overrides, **options)

    return call_function


@pytest.fixture(scope="module")
def populate_directory(tmp_path_factory):
    """Yield a function that fills a directory with the input files, and the model stubs that `code` refers to."""
    input_directory = tmp_path_factory.mktemp("inputs")
    write_input_files(input_directory)

    @functools.cache
    def train_stub(preset, head=None, data="corpus"):
        arguments = preset, input_directory / data, tmp_path_factory.mktemp("model")
        run = pretrain.finetune(head, *arguments) if head else pretrain.train(*arguments)
        return run.path

    def copy_inputs(directory, code):
        shutil.copytree(input_directory, directory, dirs_exist_ok=True)
        for name, stub_arguments in MODEL_STUBS.items():
            if name not in code or f"--out {name}" in code:
                continue
            if name.startswith("runs/"):
                shutil.copytree(train_stub(*stub_arguments), directory / name)
            else:
                pretrain.export(train_stub(*stub_arguments), directory / name)

    with pytest.MonkeyPatch.context() as patch:
        for name, indices in ARGUMENT_INDICES.items():
            patch.setattr(pretrain, name, force_tiny_run(getattr(pretrain, name), *indices))
        patch.setattr("pretrain.sharding.hardware.get_device_counts", lambda: (1, 1))
        patch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(input_directory / "tfds"))
        patch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=OSError("not in MODEL_STUBS")))
        patch.setattr(OBJECTIVES, "_entries", dict(OBJECTIVES._entries))  # extending.md registers an objective
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield copy_inputs


def run_pretrain_command(arguments):
    """Run a `pretrain` command without contacting a cluster, and return its stdout."""
    command = arguments[0]
    if command in ("status", "logs", "stop"):  # only parsed here; the launcher tests run them against Slurm
        typer.main.get_command(app).commands[command].make_context("pretrain", arguments[1:])
        return ""
    if arguments[:2] == ["launch", "local"]:  # its subprocesses do not see the patched API functions
        overrides = SHORT_RUN_OVERRIDES | SMALL_MODEL_OVERRIDES
        return run_cli_checked(*arguments, *(f"{key}={value}" for key, value in overrides.items())).stdout
    if command == "launch":
        arguments = [command, "--dry-run", *arguments[1:]]
    result = CliRunner().invoke(app, arguments, input="river\n", catch_exceptions=False)
    assert result.exit_code == 0 and result.stdout.strip(), result.output
    if "--json" in arguments or command == "predict":
        assert all(map(json.loads, result.stdout.splitlines()))
    return result.stdout


def run_shell_line(line):
    """Run one line of an `sh` block, or check that its target exists if running it would be too slow.

    Returns:
        The stdout of `pretrain` or `ls`, and None for any other program.
    """
    match shlex.split(re.sub(r"^([A-Z_]+=\S+ )+| > .*", "", line), comments=True):
        case ["pretrain", *arguments]:
            return run_pretrain_command(arguments)
        case ["ls", directory]:
            return "\n".join(path.name for path in Path(directory).iterdir())
        case [] | ["source", ".venv/bin/activate"]:
            pass
        case ["mkdir", "-p", directory]:
            Path(directory).mkdir(parents=True, exist_ok=True)
        case ["cd", directory]:
            os.chdir(directory)
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip" | "uv", *_]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r"\[(\w+)\]", line)) <= set(extras)
        case ["python", "-c", code]:
            exec(code, {})
        case ["python", script, *_] if script.startswith("benchmarks/"):
            assert (ROOT / script).exists()
        case ["python", script]:
            runpy.run_path(script, run_name="__main__")
        case _:
            pytest.fail(f"run_shell_line has no case for {line!r}")
    return None


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_code_blocks_run_in_page_order(page, populate_directory, tmp_path, monkeypatch):
    text = page.read_text()
    blocks = CODE_BLOCK_PATTERN.findall(text)
    populate_directory(tmp_path, "".join(code for _, code in blocks))
    monkeypatch.chdir(tmp_path)
    for language, code in blocks:
        if language == "sh":
            for line in code.splitlines():
                print(line)
                stdout = run_shell_line(line)
                # The output of these two commands does not depend on training, so it can be compared.
                expected = re.search(rf"{re.escape(line)}\n```\n\n```text\n(.*?)```", text, re.DOTALL)
                if expected and line.startswith(("pretrain plan ", "ls ")):
                    assert sorted(stdout.split()) == sorted(expected[1].split())
        elif file_name := re.match(r"# (\w+\.py)\n", code):
            Path(file_name[1]).write_text(code)
        else:
            exec(code, {"__name__": "documentation", "pretrain": pretrain})
