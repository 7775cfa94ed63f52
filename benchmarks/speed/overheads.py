"""The time before the first step, and the time to save a checkpoint or an export."""

import os
import statistics
import subprocess
import sys
import time
from unittest import mock

from bench import measure_seconds, print_result, run_cli, run_in_process
from inference import ONE_STEP_OVERRIDES

import pretrain


def measure_start_up(bench):
    store = bench.prepare_store(4096)
    seconds_by_cache_state = {"cold": [], "warm": []}
    for _ in range(bench.round_count):
        with mock.patch.dict(os.environ, JAX_COMPILATION_CACHE_DIR=str(bench.clear_directory("compile-cache"))):
            for seconds in seconds_by_cache_state.values():
                seconds.append(_measure_first_step(store, pretrain.Run(bench.clear_directory("start"))))
    for state, seconds in seconds_by_cache_state.items():
        print_result(f"Command to first step, `decoder-tiny`, {state} compile cache", "s", statistics.median(seconds))


def _measure_first_step(store, run):
    arguments = ["-m", "pretrain", "train", "decoder-tiny", "--data", store, "--out", run.path, "log_every=1"]
    start_time = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL) as process:
        while not run.metrics():
            assert process.poll() is None, f"The run exited with status {process.returncode} before its first step"
            time.sleep(0.02)
        seconds = time.perf_counter() - start_time
        process.terminate()
    return seconds


def measure_saving(bench):
    overrides = f"{ONE_STEP_OVERRIDES} batch_size={bench.device_count} seq_len=128"
    run = bench.train_preset("gpt2-124m", 50_257, "saved", overrides)
    seconds = run_in_process(_measure_checkpoint_stall, run, bench.clear_directory("saves"))
    print_result("Wait for a checkpoint, `gpt2-124m`", "s", *seconds, "against one copy")
    for export_format in ("hf", "stablehlo"):
        directory = bench.clear_directory("exported")
        seconds = measure_seconds(run_cli, "export", run.path, "--format", export_format, "--out", directory)
        print_result(f"Export as `{export_format}`, with its check", "s", seconds)


def _measure_checkpoint_stall(run, directory):
    """Return the seconds for which saving the parameters and two moments blocks, and those of one copy to the host."""
    import jax
    import numpy as np

    from pretrain.config.checkpoint import CheckpointConfig
    from pretrain.kernels.cpu.runtime import disable_malloc_trim
    from pretrain.runs.checkpointing.manager import CheckpointManager

    params = pretrain.load(run).weights
    save_seconds = []
    copy_seconds = []

    def build_state():
        keys = ("weights", "momentum", "variance")
        return jax.block_until_ready({key: jax.tree.map(lambda param: param + 1, params) for key in keys})

    with disable_malloc_trim(), CheckpointManager(directory, "run", CheckpointConfig()) as manager:
        for step in range(1, 5):
            copy_seconds.append(measure_seconds(jax.tree.map, np.array, build_state()))
            save_seconds.append(measure_seconds(manager.save, step, build_state(), {}, {}, None))
            manager.wait_until_finished()
    return statistics.median(save_seconds[1:]), statistics.median(copy_seconds[1:])
