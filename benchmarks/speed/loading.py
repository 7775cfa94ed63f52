"""The speed of `prepare` against the tokenizer alone, its peak memory, and the speed of building rows on one core."""

import itertools
import os
import re
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import sentencepiece
from bench import READING_OVERRIDES, measure_seconds, print_result, run_in_process
from inference import read_texts

import pretrain
from pretrain.data.token_store.store import TRAIN_SPLIT, TokenStore

BATCH_SIZE = 256


def compare_loading(bench):
    store = TokenStore(bench.prepare_store(30_522))
    chunks = list(read_texts(bench.corpus))
    corpus_megabytes = sum(len(text.encode()) for text in chunks) / 1e6
    processor = sentencepiece.SentencePieceProcessor(model_proto=store.tokenizer.serialized_model)
    functions = [
        lambda: _prepare_store(bench.corpus, store.path, bench.clear_directory("prepared")),
        lambda: processor.encode(chunks, return_type="numpy", num_threads=os.cpu_count()),
    ]
    rounds = [
        [corpus_megabytes / measure_seconds(function) for function in functions] for _ in range(bench.round_count)
    ]
    throughput, tokenizer_throughput = np.median(rounds, axis=0)
    print_result(
        "`prepare`", "MB/s", throughput, tokenizer_throughput, "against SentencePiece alone, on text in memory"
    )
    document = bench.output_directory / "document.txt"
    for megabytes in (100, 1000):
        chunk_count = round(len(chunks) * megabytes / corpus_megabytes)
        with document.open("w") as file:
            file.writelines(itertools.islice(itertools.cycle(chunks), chunk_count))
        peak_memory, seconds = run_in_process(_measure_prepare, document, store.path, bench.clear_directory("prepared"))
        print_result(f"`prepare`, one document of {megabytes:,} MB", "MB/s", megabytes / seconds, tokenizer_throughput)
        print_result(f"`prepare`, memory for one document of {megabytes:,} MB", "MB", peak_memory)
        document.unlink()
    for preset in ("gpt2-124m", "bert-base"):
        checked, unchecked = (run_in_process(_measure_rows, preset, store.path, flag) for flag in (True, False))
        print_result(f"Rows for `{preset}`, one core", "tokens/s", checked, unchecked, "against no checksums")


def _prepare_store(corpus, tokenizer_path, store_directory):
    pretrain.prepare("bert-base", corpus, store_directory, READING_OVERRIDES | {"tokenizer.path": tokenizer_path})


def _measure_prepare(*arguments):
    """Return the process's peak resident memory in MB, and the seconds."""
    seconds = measure_seconds(_prepare_store, *arguments)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000, seconds


def _measure_rows(preset, store_path, has_checksums):
    from pretrain.config.run import load_config
    from pretrain.tasks.objectives.registry import create_objective

    config, _ = load_config(preset)
    store = TokenStore(store_path)
    objective = create_objective(config.objective, store.tokenizer, config.seq_len)
    shards = [replace(shard, has_checksums=has_checksums) for shard in store.get_shards(TRAIN_SPLIT)[0]]
    dataset = objective.create_dataset([shards], seed=0)
    seconds = [measure_seconds(dataset.build_rows, step * BATCH_SIZE + np.arange(BATCH_SIZE)) for step in range(30)]
    return BATCH_SIZE * config.seq_len / statistics.median(seconds)
