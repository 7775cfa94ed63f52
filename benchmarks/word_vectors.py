"""Compare Word2Vec with gensim, on the same words and with gensim's default hyperparameters.

    make .venv-gensim/.installed
    python benchmarks/word_vectors.py CORPUS WORDS OUT [--seeds N] [--gensim-python PYTHON]

WORDS is a directory with wordsim353.tsv and questions-words.txt. gensim scores both sets of vectors. It does not build
on Python 3.14, so it runs in a subprocess, from an environment of its own.
"""

import argparse
import json
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np

import pretrain
from pretrain.data.pretraining.packing import iter_text_spans

MAX_SENTENCE_LENGTH = 10_000  # gensim's limit
GENSIM_SCRIPT = Path(__file__).with_name("word_vectors_gensim.py")
GENSIM_PYTHON = Path(__file__).parent.parent / ".venv-gensim/bin/python"


def write_words(store, path):
    """Write the tokenized training text, without the unknown words."""
    pieces = np.array(store.tokenizer.pieces, object)
    with path.open("w") as file:
        for shard in (shard for source in store.get_shards("train") for shard in source):
            ids = shard.decode_tokens(shard.read_tokens(0, shard.token_count))
            ids = ids[ids != store.tokenizer.special_ids.unk]
            for start, stop in iter_text_spans(ids):
                for first in range(start, stop, MAX_SENTENCE_LENGTH):
                    file.write(" ".join(pieces[ids[first : min(first + MAX_SENTENCE_LENGTH, stop)]]) + "\n")


def run_gensim(options, *arguments):
    command = [options.gensim_python, GENSIM_SCRIPT, options.words, *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def measure_pretrain(preset, seed, options):
    run_directory = options.out / preset
    vectors_path = options.out / "vectors.bin"
    shutil.rmtree(run_directory, ignore_errors=True)
    vectors_path.unlink(missing_ok=True)
    start_time = time.perf_counter()
    run = pretrain.train(preset, options.out / "store", run_directory, {"seed": seed})
    pretrain.export(run, vectors_path, "word2vec")
    seconds = time.perf_counter() - start_time
    return run_gensim(options, "--vectors", vectors_path) | {"seconds": seconds}


def measure_gensim(preset, seed, options):
    return run_gensim(options, "--corpus", options.out / "words.txt", "--preset", preset, "--seed", str(seed))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("corpus", "words", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--gensim-python", default=GENSIM_PYTHON, metavar="PYTHON")
    options = parser.parse_args()
    if not shutil.which(options.gensim_python):
        parser.error(f"--gensim-python {options.gensim_python} does not exist. Run make .venv-gensim/.installed.")
    store = pretrain.prepare("word2vec", options.corpus, options.out / "store", {"data.bad_bytes": "replace"})
    write_words(store, options.out / "words.txt")
    print("| Preset | Library | Seed | WordSim-353 | Analogies | Seconds |\n|---|---|---|---|---|---|")
    for preset in ("word2vec", "word2vec-cbow"):
        for seed in range(options.seeds):
            for library, measure in {"pretrain": measure_pretrain, "gensim": measure_gensim}.items():
                cells = "{spearman:.3f} | {accuracy:.3f} | {seconds:.0f}".format_map(measure(preset, seed, options))
                print(f"| {preset} | {library} | {seed} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
