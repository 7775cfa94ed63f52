"""Check that time and memory grow at most linearly: prepare pathological corpora at a tenth and at their full size.

    python benchmarks/scaling.py BOOKS OUT

Each measurement is one `pretrain prepare gpt2-tiny`, which also trains its tokenizer.
"""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from pretrain.config.data import DataConfig
from pretrain.data.readers.corpus import CorpusReader
from pretrain.data.readers.discovery import find_sources
from pretrain.data.readers.text import MAX_LINE_LENGTH

CHARACTER_COUNT = 200_000_000
FILE_COUNT = 100_000


def write_text_file(directory, text):
    (directory / "a.txt").write_text(text)


def write_without_whitespace(directory, text):
    write_text_file(directory, re.sub(r"\s", "_", text))


def write_json_line(directory, text):
    (directory / "a.jsonl").write_text(json.dumps({"text": text}))


def write_csv_field(directory, text):
    with (directory / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text"], [text]])


def write_small_files(directory, text):
    size = CHARACTER_COUNT // FILE_COUNT
    for start in range(0, len(text), size):
        (directory / f"{start}.txt").write_text(text[start : start + size])


CORPUS_WRITERS = {
    "One document, as text": write_text_file,
    "The same with no space or line break": write_without_whitespace,
    "One JSON line": write_json_line,
    "One CSV field": write_csv_field,
    f"{FILE_COUNT:,} files of {CHARACTER_COUNT // FILE_COUNT:,} characters": write_small_files,
}


def write_corpus(write_files, books, directory, character_count):
    config = DataConfig(bad_bytes="replace")
    files = find_sources([books], config)[0].files
    documents = (document for file in files for document in CorpusReader(config).read_documents(file))
    text = "".join(part for document in documents for part in document)
    write_files(directory, (text * (character_count // len(text) + 1))[:character_count])


def measure_prepare(write_files, books, output_directory, character_count, expected_status=0):
    """Format the seconds and peak memory. A fork writes the text, since a child's peak includes its parent's."""
    directory = output_directory / "text"
    store = output_directory / "store"
    directory.mkdir(parents=True)
    if not (writer_pid := os.fork()):
        write_corpus(write_files, books, directory, character_count)
        os._exit(0)
    os.waitpid(writer_pid, 0)
    command = [sys.executable, "-m", "pretrain", "prepare", "gpt2-tiny", "--data", directory, "--out", store]
    start_time = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds = time.perf_counter() - start_time
    assert os.waitstatus_to_exitcode(status) == expected_status
    shutil.rmtree(output_directory)
    return f"{seconds:.1f} s, {usage.ru_maxrss / 1000:,.0f} MB"


def main(books, output_directory):
    print("| Input | A tenth | Whole |\n|---|---|---|")
    for name, write_files in CORPUS_WRITERS.items():
        cells = [
            measure_prepare(write_files, books, output_directory / "scaling", size)
            for size in (CHARACTER_COUNT // 10, CHARACTER_COUNT)
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    cell = measure_prepare(write_json_line, books, output_directory / "scaling", 2 * MAX_LINE_LENGTH, expected_status=2)
    print(f"| A JSON line of twice the limit, rejected | | {cell} |")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
