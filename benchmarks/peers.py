"""Train Llama 4x256 on the CPU in pretrain, MaxText and Levanter, and print their step and start-up times.

    python benchmarks/peers.py BOOKS OUT --maxtext PYTHON --levanter PYTHON

BOOKS is a directory of .txt.gz files. Each PYTHON is that of a peer's environment, and either may be omitted. The
configs are for `maxtext` 0.2.7, with the decoupled-requirements.txt that it ships and "jax<0.12.2", and for
`marin-levanter` 0.2.227, both on Python 3.12. Other versions may have other cloud services to switch off.

pretrain and Levanter read the books, with one tokenizer, from tokens that an untimed first run stores. MaxText would
tokenize as it trains, so it gets its synthetic batch, which favors it. Each framework is timed externally, by when it
logs each step. The peers have the fastest configs found on a CPU with bf16: micro-batches, no scan, no remat.
"""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

LAYERS = 4
WIDTH = 256
HEADS = 4
MLP_WIDTH = 704
VOCAB_SIZE = 8192
BATCH_SIZE = 16
MICRO_BATCH_SIZE = 2
SEQ_LEN = 256
LEARNING_RATE = 6e-4
STEPS = 20
WARM_UP_STEPS = 2
OFFLINE_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "DECOUPLE_GCLOUD": "TRUE",
}
# pretrain disables malloc trimming during training, so the peers do too.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def configure_pretrain(directory, run, steps):
    """Return the arguments for Python, the file in which steps are logged, and the text that marks each step."""
    overrides = f"""
        steps={steps} batch_size={BATCH_SIZE} seq_len={SEQ_LEN} optimizer.learning_rate={LEARNING_RATE}
        log_every=1 eval_tokens=1
        model.layers={LAYERS} model.width={WIDTH} model.heads={HEADS} model.kv_heads={HEADS} model.mlp_width={MLP_WIDTH}
    """
    arguments = ["-m", "pretrain", "train", "llama-1b", "--data", directory / "store", "--out", run / "run"]
    return arguments + overrides.split(), run / "run/metrics.jsonl", '"loss"'


def configure_maxtext(directory, run, steps):
    overrides = f"""
        steps={steps} max_target_length={SEQ_LEN} learning_rate={LEARNING_RATE} run_name=run
        base_num_decoder_layers={LAYERS} base_emb_dim={WIDTH} base_mlp_dim={MLP_WIDTH} vocab_size={VOCAB_SIZE}
        base_num_query_heads={HEADS} base_num_kv_heads={HEADS} head_dim={WIDTH // HEADS} logits_via_embedding=true
        dataset_type=synthetic enable_dropout=false enable_checkpointing=false enable_tensorboard=false
        hardware=cpu skip_jax_distributed_system=true enable_goodput_recording=false monitor_goodput=false
        per_device_batch_size={MICRO_BATCH_SIZE} gradient_accumulation_steps={BATCH_SIZE // MICRO_BATCH_SIZE}
        dtype=bfloat16 scan_layers=false remat_policy=none attention=dot_product
    """
    paths = [f"base_output_directory={run}", f"jax_cache_dir={run / 'compile-cache'}"]
    return ["-m", "maxtext.trainers.pre_train.train", *overrides.split(), *paths], run / "log", "completed step:"


def configure_levanter(directory, run, steps):
    tokenizer = str(directory / "store/tokenizer")  # any name that is not a directory is looked up in Marin's buckets
    books = {"source": {"type": "url", "train_urls": [str(directory / "books.jsonl")]}}
    data = {"tokenizer": tokenizer, "cache_dir": str(directory / "levanter-tokens"), "components": {"books": books}}
    model = {"type": "llama", "tokenizer": tokenizer, "max_seq_len": SEQ_LEN, "tie_word_embeddings": True}
    model |= {"num_layers": LAYERS, "hidden_dim": WIDTH, "intermediate_dim": MLP_WIDTH}
    model |= {"num_heads": HEADS, "num_kv_heads": HEADS}
    model |= {"scan_layers": False, "gradient_checkpointing": False, "attn_backend": "vanilla"}
    trainer = {"num_train_steps": steps, "train_batch_size": BATCH_SIZE, "require_accelerator": False}
    trainer |= {"distributed": {"initialize_jax_distributed": False}, "tracker": {"type": "json_logger"}}
    trainer |= {"log_jaxprs": False, "log_xla_hlo": False, "watch": {"watch_targets": []}}
    trainer |= {"mp": "p=f32,c=bfloat16", "per_device_parallelism": MICRO_BATCH_SIZE}
    config = {"data": data, "model": model, "trainer": trainer, "optimizer": {"learning_rate": LEARNING_RATE}}
    (run / "config.yaml").write_text(json.dumps(config))
    return ["-m", "levanter.main.train_lm", "--config_path", run / "config.yaml"], run / "log", '"train/loss"'


def prepare_data(books, directory):
    overrides = [f"tokenizer.vocab_size={VOCAB_SIZE}", "data.bad_bytes=replace"]
    command = [sys.executable, "-m", "pretrain", "prepare", "llama-1b", "--data", books, "--out", directory / "store"]
    subprocess.run(command + overrides, check=True, stdout=subprocess.DEVNULL)
    texts = (gzip.decompress(file.read_bytes()).decode(errors="replace") for file in sorted(books.glob("*.txt.gz")))
    lines = (json.dumps({"text": text.replace("\r\n", "\n")}) + "\n" for text in texts)
    (directory / "books.jsonl").write_text("".join(lines))
    shutil.rmtree(directory / "levanter-tokens", ignore_errors=True)  # it would not notice other books


def measure_step_times(configure, python, directory, steps):
    """Return the seconds from the command to each step, in a new run directory and with an empty compile cache."""
    run = directory / configure.__name__.removeprefix("configure_")
    shutil.rmtree(run, ignore_errors=True)
    run.mkdir()
    arguments, progress_file, step_marker = configure(directory, run, steps)
    # Without MARIN_PREFIX, Levanter asks the cloud's metadata server where its scratch files belong.
    paths = {"JAX_COMPILATION_CACHE_DIR": str(run / "compile-cache"), "MARIN_PREFIX": str(run)}
    env = os.environ | OFFLINE_ENVIRONMENT | paths | ({} if configure is configure_pretrain else MALLOC_ENVIRONMENT)
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    times = []
    start_time = time.perf_counter()
    with (run / "log").open("w") as log:
        process = subprocess.Popen([python, "-u", *arguments], stdout=log, stderr=log, cwd=run, env=env)
    while process.poll() is None:
        time.sleep(0.005)
        step_count = progress_file.read_bytes().count(step_marker.encode()) if progress_file.exists() else 0
        times += [time.perf_counter() - start_time] * (step_count - len(times))
    if process.returncode or len(times) < steps:
        sys.exit(f"The run failed; see {run / 'log'}")
    return times[:steps]


def get_version(python, package):
    script = f"import importlib.metadata; print(importlib.metadata.version({package!r}))"
    return subprocess.check_output([python, "-c", script], text=True).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("books", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--maxtext", metavar="PYTHON", type=os.path.abspath)
    parser.add_argument("--levanter", metavar="PYTHON", type=os.path.abspath)
    options = parser.parse_args()
    directory = options.out.resolve()
    prepare_data(options.books, directory)
    frameworks = [("pretrain", configure_pretrain, sys.executable), ("maxtext", configure_maxtext, options.maxtext)]
    frameworks += [("marin-levanter", configure_levanter, options.levanter)]
    print("| Package | Version | jax | Median step, ms | Command to first step, s |\n|---|---|---|---|---|")
    for package, configure, python in frameworks:
        if python:
            measure_step_times(configure, python, directory, 2)  # stores the tokens, and Python's bytecode
            times = measure_step_times(configure, python, directory, STEPS)
            step_ms = 1000 * np.median(np.diff(times[WARM_UP_STEPS - 1 :]))
            versions = f"{get_version(python, package)} | {get_version(python, 'jax')}"
            print(f"| {package} | {versions} | {step_ms:,.0f} | {times[0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
