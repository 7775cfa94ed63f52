"""Fine-tune MiniLM with one recipe in pretrain and in `transformers`, and print the scores in one table.

    python benchmarks/finetuning/compare.py DATA OUT [--cases sst2 qa] [--seeds 3]

DATA holds the published sets, laid out as in `cases.py`. Results are kept in OUT, and are not measured twice.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cases import CASES, MODEL, SEQ_LEN, STRIDE, load_splits, write_jsonl

LIBRARIES = ("pretrain", "transformers")


def run_pretrain(name, data, seed):
    """Return the results of the last step, so that no validation data selects a checkpoint."""
    import pretrain

    case = CASES[name]
    training, tests = load_splits(name, data)
    overrides = {"epochs": case.epochs, "batch_size": case.batch_size, "optimizer.learning_rate": case.learning_rate}
    overrides |= {"seed": seed, "seq_len": SEQ_LEN, "data.holdout": 0}
    overrides |= {"head.overlap": STRIDE} if case.head == "qa" else {}
    with tempfile.TemporaryDirectory() as directory:
        run = pretrain.finetune(
            case.head, MODEL, write_jsonl(training, Path(directory, "train.jsonl")), f"{directory}/run", overrides
        )
        result = {"training": case.epochs * len(training) / run.metrics()[-1]["seconds"], "scores": {}}
        model = pretrain.load(run)
        start_time = time.perf_counter()
        for test, examples in tests.items():
            result["scores"][test] = model.evaluate(write_jsonl(examples, Path(directory, "test.jsonl")))
        return result | {"prediction": sum(map(len, tests.values())) / (time.perf_counter() - start_time)}


def run_baseline(name, data, seed):
    import baseline

    return baseline.run_case(name, data, seed)


def load_or_measure(options, name, library, seed):
    """Return one run's stored results, after measuring them in a new process if there are none."""
    path = options.out / f"{name}-{library}-{seed}.json"
    if not path.exists():
        subprocess.run(
            [sys.executable, __file__, options.data, options.out, "--one", name, library, str(seed)], check=True
        )
    return json.loads(path.read_text())


def format_mean_and_deviation(values):
    spread = f" ± {100 * statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{100 * statistics.mean(values):.1f}{spread}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--one", nargs=3, metavar=("CASE", "SIDE", "SEED"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.one:
        name, library, seed = options.one
        result = {"pretrain": run_pretrain, "transformers": run_baseline}[library](name, options.data, int(seed))
        (options.out / f"{name}-{library}-{seed}.json").write_text(json.dumps(result))
        return

    print("| Task | Score | pretrain | `transformers` |\n|---|---|---|---|")
    for name in options.cases:
        runs_by_library = [
            [load_or_measure(options, name, library, seed) for seed in range(options.seeds)] for library in LIBRARIES
        ]
        for test in runs_by_library[0][0]["scores"]:
            for score in CASES[name].metric_names:
                cells = [
                    format_mean_and_deviation([run["scores"][test][score] for run in runs]) for runs in runs_by_library
                ]
                print(f"| {name}, {test} | {score} | {' | '.join(cells)} |")
        for stage in ("training", "prediction"):
            cells = [f"{statistics.median(run[stage] for run in runs):.0f}" for runs in runs_by_library]
            print(f"| {name} | examples/s in {stage} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
