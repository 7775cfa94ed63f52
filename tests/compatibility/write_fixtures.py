"""Writes the fixtures of a release, using that release's code and pinned libraries.

`fixtures/84724a4` was written as follows, with RELEASE a checkout of that commit:

    uv venv --python 3.11 ENVIRONMENT
    uv pip install --python ENVIRONMENT -r RELEASE/pyproject.toml -c RELEASE/constraints.txt
    JAX_PLATFORMS=cpu PYTHONPATH=RELEASE:../.. ENVIRONMENT/bin/python write_fixtures.py fixtures/84724a4

Never regenerate fixtures to make a test pass: users' runs cannot be regenerated.
"""

import contextlib
import json
import platform
import shutil
import signal
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import pretrain
from tests.compatibility.released_runs import (
    EXPORT_NAMES,
    FINAL_STEP,
    RUN_NAMES,
    SOURCES,
    STORE_OVERRIDES,
    compute_outputs,
    read_results,
    train_run,
)
from tests.support.corpus import generate_document, generate_sentences

LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "numpy", "sentencepiece", "tokenizers", "safetensors")
# A run saves one step after SIGTERM. Step 3 is then saved with its evaluation pending, and step 4 with a best score.
SIGNAL_STEPS = {"masked": 2, "decoder": 3, "lora": 3, "seq2seq": 2}


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_json(path, value):
    write_lines(path, [json.dumps(value, indent=1, ensure_ascii=False)])


def write_inputs():
    Path("inputs").mkdir()
    for parity, path in enumerate(SOURCES):
        write_lines(path, [generate_document(seed, 2 + seed % 5) for seed in range(parity, 48, 2)])
    texts = [generate_sentences(seed, 1)[0] for seed in range(100, 140)]
    labels = [{"text": text, "label": "latin" if text.isascii() else "cyrillic"} for text in texts]
    pairs = [{"source": text, "target": " ".join(text.split()[:2])} for text in texts]
    for name, records in {"labels": labels, "pairs": pairs}.items():
        write_lines(f"inputs/{name}.jsonl", [json.dumps(record, ensure_ascii=False) for record in records])


def interrupt_training(signal_step, update):
    if update.stage == "Training" and update.done == signal_step:
        signal.raise_signal(signal.SIGTERM)


def write_interrupted_runs():
    for name in RUN_NAMES:
        with contextlib.suppress(pretrain.Interrupted):
            train_run(name, progress=partial(interrupt_training, SIGNAL_STEPS[name]))


def remove_path_prefix(directory, prefix):
    """Makes the absolute paths in the fixtures relative. Neither kind of file has a checksum."""
    for path in [*directory.rglob("store.json"), *directory.rglob("commit_success.txt")]:
        path.write_bytes(path.read_bytes().replace(f"{prefix}/".encode(), b""))


def write_expected_results(directory):
    directory.mkdir()
    for name in reversed(RUN_NAMES):  # "lora" must resume before its source model, "masked", gains a checkpoint
        outputs = compute_outputs(pretrain.load(f"runs/{name}"))
        run = train_run(name)
        write_json(directory / f"{name}.json", {"results": read_results(run), "outputs": outputs})
        parameters = pretrain.load(run, step=FINAL_STEP).weights
        save_file({path: np.asarray(value) for path, value in parameters.items()}, directory / f"{name}.safetensors")


def write_fixtures(output_directory):
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        write_inputs()
        pretrain.prepare("bert-tiny", SOURCES, "store", STORE_OVERRIDES)
        write_interrupted_runs()
        for name in EXPORT_NAMES:
            pretrain.export(f"runs/{name}", f"exports/{name}")
        shutil.copytree(".", output_directory)
        remove_path_prefix(output_directory, Path.cwd())
        write_expected_results(output_directory / "expected")
    versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    write_json(output_directory / "versions.json", versions)


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]).absolute())
