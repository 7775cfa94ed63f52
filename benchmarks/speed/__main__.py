"""Measure pretrain against `transformers` on PyTorch, on the device that is present, and print the ratios.

    python benchmarks/speed CORPUS OUT [--parts NAME ...] [--only TEXT] [--tagged TRAIN TEST] [--rounds N]

CORPUS is a directory of text, 10 MB or more. Nothing is downloaded. OUT keeps the token stores for later runs.
gpu.py, beside this file, is the benchmark for one GPU.
"""

import argparse
from pathlib import Path

import inference
import loading
import overheads
import pretraining
import recipes
from bench import Bench

PARTS = {
    "pretraining": pretraining.compare_pretraining,
    "finetuning": inference.compare_finetuning,
    "generation": inference.compare_generation,
    "start-up": overheads.measure_start_up,
    "saving": overheads.measure_saving,
    "loading": loading.compare_loading,
    "recipes": recipes.compare_recipes,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", default="", help="run only the pretraining and recipe cases whose name has this")
    parser.add_argument("--tagged", nargs=2, metavar=("TRAIN", "TEST"), help="files for the ner head, for the recipes")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    bench = Bench(options)
    print(bench.machine_description, end="\n\n")
    print("| Work | Unit | pretrain | Baseline | Ratio | Notes |\n|---|---|---|---|---|---|")
    for part in options.parts:
        PARTS[part](bench)


if __name__ == "__main__":
    main()
