"""Benchmark one GPU in about ten minutes: kernel checks, then each preset beside `transformers`, with time by kernel.

    python benchmarks/speed/gpu.py OUTPUT_DIRECTORY [--parts checks start-up pretrain baseline] [--cases NAME ...]

It generates its corpus and downloads nothing. pretrain runs through its CLI with the default config. The baseline is
compiled, and trains the same model on the same rows without a document mask. It needs
the `cuda` and `reference` extras.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from kernel_times import read_kernel_times, sum_by_category
from synthetic import build_store

import pretrain


class Case(NamedTuple):
    preset: str
    vocab_size: int
    log_every: int  # the second interval of this many steps is measured
    baseline_rows: int | None  # the baseline's micro-batch
    median_length: int = 600  # of the documents, in tokens
    overrides: tuple[tuple[str, int], ...] = ()


CASES = {
    "bert-base": Case("bert-base", 30_522, 10, 64),
    "encoder-base": Case("encoder-base", 32_768, 10, 64),
    "gpt2-124m": Case("gpt2-124m", 50_257, 4, 32),
    "gpt2-124m-short": Case("gpt2-124m", 50_257, 4, None, median_length=60),
    "decoder-base": Case("decoder-base", 32_768, 10, 32),
    "llama-1b": Case("llama-1b", 128_256, 2, 2, overrides=(("batch_size", 32),)),
}
LARGE_BASELINE = "llama-1b"  # the others fit in memory together, and so compile in parallel
BASELINE_STEPS = 5
PARTS = ["checks", "start-up", "pretrain", "baseline"]
SPAWN = multiprocessing.get_context("spawn")


def run_in_processes(function, arguments):
    """Call `function` on each tuple of `arguments` in a process of its own, so that each releases the GPU."""
    with ProcessPoolExecutor(len(arguments), SPAWN, max_tasks_per_child=1) as pool:
        return [future.result() for future in [pool.submit(function, *values) for values in arguments]]


def load_case_config(case):
    from pretrain.config.run import load_config

    return load_config(case.preset, dict(case.overrides))[0].resolve_sizes(case.vocab_size)


def check_kernels(case):
    """Return the relative error of each candidate kernel of a preset."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    from pretrain.kernels.registry import list_candidates
    from pretrain.kernels.verification import measure_error
    from pretrain.models.kernel_specs import build_kernel_specs

    config = load_case_config(case)
    specs = build_kernel_specs(config.resolved_model, config.mesh, config.seq_len, documents_per_row=8)
    return {
        f"{name} {operation}": measure_error(kernel, spec, "bfloat16")
        for operation, spec in specs.items()
        for name, kernel in list_candidates(operation, spec, "gpu").items()
    }


@contextmanager
def start_training(case, store, run_directory, overrides):
    """Start `pretrain train`, and kill it at the end. Yield a function that waits until a condition holds."""
    shutil.rmtree(run_directory, ignore_errors=True)
    arguments = ["train", case.preset, "--data", store, "--out", run_directory]
    arguments += [f"{key}={value}" for key, value in (dict(case.overrides) | overrides).items()]
    log_path = run_directory.with_suffix(".log")

    def wait_until(condition):
        while not condition():
            if process.poll() is not None:
                sys.exit(log_path.read_text())
            time.sleep(0.05)

    with (
        log_path.open("w") as log,
        subprocess.Popen([sys.executable, "-m", "pretrain", *arguments], stderr=log) as process,
    ):
        try:
            yield wait_until
        finally:
            process.kill()


def measure_start_up(case, store, run_directory):
    """Return the seconds from the command to the end of its first step."""
    start_time = time.perf_counter()
    metrics = run_directory / "metrics.jsonl"
    with start_training(case, store, run_directory, {"log_every": 1}) as wait_until:
        wait_until(lambda: metrics.exists() and metrics.stat().st_size)
        return time.perf_counter() - start_time


def measure_pretrain(case, store, run_directory):
    log_path = run_directory.with_suffix(".log")
    overrides = {"log_every": case.log_every, "profile_steps": 2 * case.log_every + 1}
    with start_training(case, store, run_directory, overrides) as wait_until:
        wait_until(lambda: "trace written to" in log_path.read_text())
    record = pretrain.Run(run_directory).metrics()[1]
    kernel_ms = read_kernel_times(run_directory / "profile")
    model_line = next(line for line in log_path.read_text().splitlines() if "Model:" in line)
    return {
        "tokens_per_second": record["tokens_per_second"],
        "mfu": record["mfu"],
        "model": model_line,
        "kernel_ms": kernel_ms,
    }


def measure_baseline(case, store, barrier, lock):
    os.environ["JAX_PLATFORMS"] = "cpu"  # JAX builds the rows, and must leave the GPU to PyTorch
    import baseline
    import torch

    def wait_for_exclusive_use():
        torch.cuda.empty_cache()
        barrier.wait()
        lock.acquire()

    config = load_case_config(case).apply_overrides({"steps": BASELINE_STEPS})
    try:
        return baseline.measure_pretraining(config, store, case.baseline_rows, "compiled", wait_for_exclusive_use)
    except Exception:
        barrier.abort()
        raise
    finally:
        torch.cuda.empty_cache()
        lock.release()


def print_report(results):
    print(
        "\n| Case | tokens/s | MFU | Baseline | Ratio | Matmul, ms | Attention, ms | Other, ms |\n" + "|---" * 8 + "|"
    )
    for name, result in results.items():
        speed = result.get("tokens_per_second", 0)
        baseline = result.get("baseline")
        comparison = f"{baseline:,.0f} | {speed / baseline:.2f}" if baseline else " | "
        times = "{matmul:.0f} | {attention:.0f} | {other:.0f}".format(**sum_by_category(result.get("kernel_ms", {})))
        print(f"| {name} | {speed:,.0f} | {result.get('mfu', 0):.0%} | {comparison} | {times} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    directory = options.output_directory.absolute()
    cases = {name: CASES[name] for name in options.cases}
    store_arguments = [
        (directory / f"{name}-data", case.vocab_size, case.median_length) for name, case in cases.items()
    ]
    stores = dict(zip(cases, run_in_processes(build_store, store_arguments), strict=True))
    results = {name: {} for name in cases}

    if "checks" in options.parts:
        for name, errors in zip(
            cases, run_in_processes(check_kernels, [(case,) for case in cases.values()]), strict=True
        ):
            print(f"{name}, relative errors:", ", ".join(f"{kernel} {error:.2%}" for kernel, error in errors.items()))
    if "start-up" in options.parts and "gpt2-124m" in cases:
        shutil.rmtree(directory / "cache", ignore_errors=True)
        os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
        cold, warm = (
            measure_start_up(cases["gpt2-124m"], stores["gpt2-124m"], directory / "start-up") for _ in range(2)
        )
        print(f"Command to first step, gpt2-124m: {cold:.1f} s, and {warm:.1f} s with a warm cache")
    for name in cases if "pretrain" in options.parts else ():
        results[name] = result = measure_pretrain(cases[name], stores[name], directory / name)
        print(f"{name}: {result['tokens_per_second']:,.0f} tokens/s. {result['model']}")
        print("  ms in a step:", ", ".join(f"{kernel} {ms:.1f}" for kernel, ms in result["kernel_ms"].most_common(14)))
    compared = [name for name, case in cases.items() if case.baseline_rows and "baseline" in options.parts]
    for is_large in (False, True):
        if names := [name for name in compared if (name == LARGE_BASELINE) == is_large]:
            with SPAWN.Manager() as manager:
                synchronization = manager.Barrier(len(names)), manager.Semaphore()
                speeds = run_in_processes(
                    measure_baseline, [(cases[name], stores[name], *synchronization) for name in names]
                )
            for name, speed in zip(names, speeds, strict=True):
                results[name]["baseline"] = speed
                print(f"{name}, baseline: {speed:,.0f} tokens/s")
    (directory / "results.json").write_text(json.dumps(results, indent=1))
    print_report(results)


if __name__ == "__main__":
    main()
