"""Inject seeded faults into a two-process run, and compare its result with that of a run without faults.

    python benchmarks/chaos.py CORPUS OUT [--faults 20] [--seed 0] [--resize]

The weights must be identical. With --resize the number of processes changes too, and the batches must be the same.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import pretrain

FAULTS = [  # the kind, and whether it is injected during a save
    ("SIGKILL", True),
    ("SIGTERM", False),
    ("SIGSTOP", True),
    ("corruption", False),
    ("SIGKILL", False),
    ("SIGTERM", True),
    ("SIGSTOP", False),
]
STEPS_BETWEEN_FAULTS = 40
OVERRIDES = """
    batch_size=8 seq_len=32 model.layers=1 model.width=32 model.dropout=0.1 tokenizer.vocab_size=500
    dtype=float32 log_every=1 eval_every=20 eval_tokens=2000 checkpoint.every=10 data.bad_bytes=replace
"""
RECOVERY_TIMEOUT_SECONDS = 240


def launch_job(corpus, run, steps, process_count):
    command = [sys.executable, "-m", "pretrain", "launch", "local", f"--processes={process_count}", "--restarts=100"]
    command += ["--", "train", "bert-tiny", "--data", corpus, "--out", run.path, f"steps={steps}", *OVERRIDES.split()]
    environment = os.environ | {"PRETRAIN_HEARTBEAT": "10"}
    with run.path.with_suffix(".log").open("a") as log:
        return psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)


def wait_until(condition, launcher):
    deadline = time.monotonic() + RECOVERY_TIMEOUT_SECONDS
    while not condition():
        assert launcher.poll() is None, f"The job exited with status {launcher.poll()}"
        assert time.monotonic() < deadline, f"The job made no progress in {RECOVERY_TIMEOUT_SECONDS} s"
        time.sleep(0.01)


def corrupt_latest_checkpoint(run):
    """Flip one bit in the checkpoint's largest file."""
    files = [path for path in max(run.checkpoint_directory.glob("step-????????")).rglob("*") if path.is_file()]
    largest_file = max(files, key=lambda path: path.stat().st_size)
    content = bytearray(largest_file.read_bytes())
    content[len(content) // 2] ^= 1
    largest_file.write_bytes(content)


def inject_fault(kind, during_save, launcher, run, after_step, rng):
    wait_until(lambda: len(run.metrics()) > after_step, launcher)
    workers = launcher.children()
    target = rng.choice(workers)
    if during_save:
        wait_until(lambda: any(run.checkpoint_directory.glob(".unfinished/step-*")), launcher)
    target.send_signal(getattr(signal, kind, signal.SIGKILL))
    start_time = time.monotonic()
    assert not psutil.wait_procs(workers, RECOVERY_TIMEOUT_SECONDS)[1], "Some workers did not exit"
    if kind == "corruption":
        corrupt_latest_checkpoint(run)
    label = f"{kind} during a save" if during_save else kind
    print(f"{label}: all workers exited in {time.monotonic() - start_time:.1f} s", flush=True)


def assert_same_results(run, reference_run, is_resized):
    runs = (run, reference_run)
    for name in ("step", "tokens", "dropped_tokens", "learning_rate", "loss", "eval_loss"):
        actual, expected = ([record[name] for record in run.metrics() if name in record] for run in runs)
        np.testing.assert_allclose(actual, expected, rtol=1e-3 if is_resized and "loss" in name else 0, err_msg=name)
    if not is_resized:
        actual_params, expected_params = (pretrain.load(run).weights for run in runs)
        assert actual_params.keys() == expected_params.keys()
        for name in expected_params:
            np.testing.assert_array_equal(actual_params[name], expected_params[name], err_msg=name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("out", type=Path)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--resize", action="store_true")
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    reference_run = pretrain.Run(options.out / "reference")
    run = pretrain.Run(options.out / "faulty")
    steps = STEPS_BETWEEN_FAULTS * (options.faults + 3)
    process_count = 2
    assert launch_job(options.corpus, reference_run, steps, process_count).wait() == 0

    rng = random.Random(options.seed)
    faults = (FAULTS * options.faults)[: options.faults]
    rng.shuffle(faults)
    launcher = launch_job(options.corpus, run, steps, process_count)
    try:
        for number, (kind, during_save) in enumerate(faults, 1):
            after_step = max(number * STEPS_BETWEEN_FAULTS - rng.randrange(10), len(run.metrics()))
            inject_fault(kind, during_save, launcher, run, after_step, rng)
            if kind == "SIGTERM":
                assert launcher.wait(RECOVERY_TIMEOUT_SECONDS) == 143
                if options.resize:
                    process_count = 4 if process_count == 2 else 2
                launcher = launch_job(options.corpus, run, steps, process_count)
        assert launcher.wait(RECOVERY_TIMEOUT_SECONDS) == 0
    finally:
        if launcher.poll() is None:
            for process in [*launcher.children(), launcher]:
                process.kill()

    assert_same_results(run, reference_run, options.resize)
    outcome = "the same batches" if options.resize else "identical weights"
    print(f"After {len(faults)} faults in {steps} steps: {outcome}")


if __name__ == "__main__":
    main()
