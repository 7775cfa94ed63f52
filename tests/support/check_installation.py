"""Run the main commands of an installed pretrain outside the checkout, and fail on any network access.

    python tests/support/check_installation.py

This script imports only pretrain and the standard library, so it also checks that the declared dependencies suffice.
"""

import contextlib
import csv
import io
import json
import os
import shlex
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
NETWORK_EVENTS = (
    "socket.connect",
    "socket.sendto",
    "socket.getaddrinfo",
    "socket.gethostbyname",
    "socket.gethostbyaddr",
)
network_accesses = []


def forbid_network(event, arguments):
    if event in NETWORK_EVENTS:
        network_accesses.append((event, arguments))  # recorded because a library may catch the exception
        raise OSError("Network access is disabled in this check")


def run_command(command_line):
    from pretrain.cli.main import app

    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert not app(shlex.split(command_line), standalone_mode=False)
    return stdout.getvalue()


def main():
    assert "train" in run_command("--help") and not {"jax", "numpy"} & set(sys.modules)
    assert not Path(sys.modules["pretrain"].__file__).resolve().is_relative_to(REPOSITORY_ROOT / "pretrain")
    presets = [line.split()[0] for line in run_command("list presets").splitlines()]
    assert presets == sorted(path.stem for path in (REPOSITORY_ROOT / "configs").iterdir())

    Path("corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in topics.values()))
    words = sorted({word for text in topics.values() for word in text.split()})[::50]
    with Path("words.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((word, word.isalpha()) for word in words)])

    overrides = "steps=4 batch_size=4 seq_len=32"
    run_command(f"train decoder-tiny --data corpus.jsonl --out run {overrides} model.layers=1 tokenizer.vocab_size=512")
    assert run_command("generate run --prompt The --max-tokens 4").startswith("The")
    for export_format in ("hf", "gguf", "stablehlo"):
        assert Path(run_command(f"export run --format {export_format} --out out.{export_format}").strip()).exists()
    run_command(f"finetune classification --from out.hf --train words.csv --out finetuned {overrides}")
    assert json.loads(run_command("evaluate finetuned --data words.csv --json"))["examples"] == len(words)
    assert "confusion" in Path(run_command("report run finetuned").strip()).read_text()
    assert "Fits" in run_command("plan llama-1b --devices h100:8")
    assert "sbatch" in run_command(f"launch '{REPOSITORY_ROOT}/launch/slurm.yaml' --dry-run -- train a --out b").lower()
    assert not network_accesses, network_accesses
    print(f"pretrain {run_command('--version').strip()} works on Python {sys.version.split()[0]}")


if __name__ == "__main__":
    sys.addaudithook(forbid_network)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["XDG_CACHE_HOME"] = directory
        main()
