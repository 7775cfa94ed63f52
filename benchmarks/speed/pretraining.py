"""Training speed with the same model, rows and dropout in pretrain and in the baseline."""

import statistics
from functools import partial

from bench import run_baseline

WARM_UP_STEPS = 2
SMALL = "model.layers=4 model.width=256 model.heads=4 seq_len=256 batch_size=16 steps=14"
LLAMA = "model.kv_heads=4 model.mlp_width=null"
LLAMA_124M = f"model.layers=12 model.width=768 model.heads=12 seq_len=1024 {LLAMA}"
DROPOUT = "model.dropout=0.1 model.attention_dropout=0.1"
NO_DROPOUT = "model.dropout=0"

# Each case has a preset, a vocabulary size, overrides, and the baseline's micro-batch size.
CPU_CASES = {
    "BERT 4x256, dropout": ("bert-base", 8192, f"{SMALL} {DROPOUT}", 16),
    "BERT 4x256": ("bert-base", 8192, f"{SMALL} {NO_DROPOUT}", 16),
    "GPT-2 4x256, dropout": ("gpt2-124m", 8192, f"{SMALL} {DROPOUT}", 16),
    "GPT-2 4x256": ("gpt2-124m", 8192, SMALL, 16),
    "Llama 4x256": ("llama-1b", 8192, f"{SMALL} {LLAMA}", 16),
    "`bert-base`, dropout": ("bert-base", 30_522, f"batch_size=4 steps=5 {DROPOUT}", 4),
    "`gpt2-124m`": ("gpt2-124m", 50_257, "batch_size=2 steps=5", 2),
    "Llama 12x768": ("llama-1b", 50_257, f"batch_size=2 steps=5 {LLAMA_124M}", 2),
}
ACCELERATOR_CASES = {
    "`gpt2-124m`": ("gpt2-124m", 50_257, "steps=8", 32),
    "`bert-base`": ("bert-base", 30_522, "steps=12", 64),
    "`llama-1b`": ("llama-1b", 128_256, "batch_size=32 steps=6", 2),
}


def compare_pretraining(bench):
    cases = CPU_CASES if bench.platform == "cpu" else ACCELERATOR_CASES
    for name, case in cases.items():
        if bench.name_filter in name:
            _compare_case(bench, name, *case)


def _compare_case(bench, name, preset, vocab_size, overrides, baseline_micro_batch_size):
    mfu_values = []

    def measure_pretrain():
        """Return tokens per second for each device, since the baseline uses only one."""
        run = bench.train_preset(preset, vocab_size, "speed", f"log_every=1 eval_tokens=1 {overrides}")
        records = run.metrics()[WARM_UP_STEPS:]
        mfu_values.append(statistics.median(record["mfu"] for record in records))
        return statistics.median(record["tokens_per_second"] for record in records) / bench.device_count

    arguments = bench.output_directory / "speed", bench.prepare_store(vocab_size), baseline_micro_batch_size
    baselines = {mode: partial(run_baseline, "measure_like_run", *arguments, mode) for mode in ("eager", "compiled")}
    variants = {"pretrain": measure_pretrain}
    bench.compare_throughput(
        name, "tokens/s", variants, baselines, lambda: [f"MFU {statistics.median(mfu_values):.0%}"]
    )
