"""Compile training steps for H100s that need not exist, and compare XLA's memory use with the planner's estimate.

make .venv/cuda-compiler
JAX_PLATFORMS=cpu PYTHONPATH=.venv/cuda-compiler python benchmarks/memory.py [CASE ...]
"""

import json
import sys

import jax
from ahead_of_time import compile_for_h100

CASES = {
    "llama-8b": ("llama-8b", 64, {}),
    "llama-8b-long": ("llama-8b", 32, {"seq_len": 65_536, "batch_size": 16, "mesh.context": 4}),
    "llama-8b-tensor": ("llama-8b", 16, {"seq_len": 4096, "mesh.tensor": 4}),
    "llama-1b": ("llama-1b", 16, {}),
    "llama-1b-muon": ("llama-1b", 4, {"seq_len": 2048, "optimizer.name": "muon", "model.layers": 12}),
    "gpt2-124m": ("gpt2-124m", 4, {}),
    "gpt2-wide": ("gpt2-124m", 1, {"model.width": 1600, "model.heads": 25, "model.dropout": 0.1}),
    "bert-base": ("bert-base", 1, {}),
    "encoder-base": ("encoder-base", 1, {}),
    "gpt2-portable": ("gpt2-124m", 8, {"attention": "portable", "model.layers": 8, "seq_len": 512}),
}


def measure_memory(preset, device_count, overrides):
    plan_report, train_step, compiled = compile_for_h100(preset, device_count, overrides)
    memory = compiled.memory_analysis()
    state = jax.tree.leaves(train_step.abstract_state)
    state_shardings = zip(state, jax.tree.leaves(compiled.output_shardings[0]), strict=True)
    replicated_sizes = [array.size for array, sharding in state_shardings if sharding.is_fully_replicated]
    return {
        "mesh": plan_report.mesh,
        "rows": plan_report.micro_batch,
        "remat": plan_report.remat,
        "estimate": plan_report.memory_gib["total"],
        "xla": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30,
        "largest_unsharded": max(replicated_sizes, default=0),
        "all_to_all": "all-to-all" in compiled.as_text(),
    }


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        print(json.dumps({"case": name} | measure_memory(*CASES[name])), flush=True)
