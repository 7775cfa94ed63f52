"""The harness of the speed benchmarks. Each implementation runs in its own process, alone on the device."""

import importlib
import importlib.metadata
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pretrain

READING_OVERRIDES = {"data.bad_bytes": "replace"}
# pretrain disables malloc trimming during training, so the baseline does too.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class Bench:
    def __init__(self, options):
        self.corpus = options.corpus
        self.output_directory = options.out
        self.ner_files = options.tagged
        self.round_count = options.rounds
        self.name_filter = options.only
        self.platform, self.device_count, device_kind = run_in_process(_describe_devices)
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch", "transformers"))
        self.machine_description = f"{self.device_count} x {device_kind}, {os.cpu_count()} cores; {versions}"
        self.has_baseline = self.platform != "tpu"  # stock PyTorch does not run there

    def prepare_store(self, vocab_size):
        overrides = READING_OVERRIDES | {"tokenizer.vocab_size": vocab_size}
        return pretrain.prepare("gpt2-124m", self.corpus, self.output_directory / f"store-{vocab_size}", overrides).path

    def clear_directory(self, name):
        """Delete a subdirectory of the output directory, and return its path."""
        shutil.rmtree(self.output_directory / name, ignore_errors=True)
        return self.output_directory / name

    def train_preset(self, preset, vocab_size, run_name, overrides):
        """Train a new run through the command line, and return it."""
        run_directory = self.clear_directory(run_name)
        run_cli("train", preset, "--data", self.prepare_store(vocab_size), "--out", run_directory, *overrides.split())
        return pretrain.Run(run_directory)

    def compare_throughput(self, workload, unit, variants, baselines, get_notes=list):
        """Run all measurements in turn, and compare the first of `variants` with the best of `baselines`.

        Both map a name to a function that returns a throughput.
        """
        measurements = variants | (baselines if self.has_baseline else {})
        rounds = [[measure() for measure in measurements.values()] for _ in range(self.round_count)]
        medians = dict(zip(measurements, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        (_, throughput), *others = medians.items()
        best_baseline = max((medians[name] for name in baselines if name in medians), default=None)
        notes = get_notes() + [f"{name} {format_number(value)}" for name, value in others]
        print_result(workload, unit, throughput, best_baseline, "; ".join(notes))


def print_result(workload, unit, value, baseline_value=None, notes=""):
    """Print one table row. A ratio above 1 means that pretrain is better."""
    ratio = value and baseline_value and (baseline_value / value if unit == "s" else value / baseline_value)
    numbers = " | ".join(map(format_number, (value, baseline_value, ratio)))
    print(f"| {workload} | {unit} | {numbers} | {notes} |", flush=True)


def format_number(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def run_cli(*arguments):
    result = subprocess.run([sys.executable, "-m", "pretrain", *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)


def measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def run_in_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_baseline(function_name, *arguments):
    """Call a function of `baseline.py` in a new process, and return its result."""
    with mock.patch.dict(os.environ, MALLOC_ENVIRONMENT, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1"):
        return run_in_process(_call_baseline, function_name, *arguments)


def _call_baseline(function_name, *arguments):
    os.environ["JAX_PLATFORMS"] = "cpu"  # JAX builds the rows, and must leave the accelerator to PyTorch
    return getattr(importlib.import_module("baseline"), function_name)(*arguments)


def _describe_devices():
    import jax

    return jax.default_backend(), jax.device_count(), jax.devices()[0].device_kind
