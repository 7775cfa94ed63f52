"""The speed of fine-tuning, prediction and generation. The models have published shapes and nearly random weights."""

import itertools
import json
import random
import re
import statistics
from dataclasses import replace
from functools import partial

from bench import READING_OVERRIDES, measure_seconds, run_baseline, run_cli, run_in_process

import pretrain
from pretrain.config.data import DataConfig
from pretrain.data.readers.corpus import CorpusReader
from pretrain.data.readers.discovery import find_sources
from pretrain.data.token_store.holdout import read_chunks

BATCH_SIZE = 32
FINETUNE_STEPS = 30
PREDICTION_COUNT = 2048
NEW_TOKEN_COUNT = 64
ONE_STEP_OVERRIDES = "steps=1 eval_tokens=1 optimizer.learning_rate=1e-6"
MINILM_OVERRIDES = "model.layers=6 model.width=384 model.attention_dropout=0.1 seq_len=256"


def read_texts(corpus):
    config = DataConfig(bad_bytes=READING_OVERRIDES["data.bad_bytes"])
    return (chunk.text for chunk in read_chunks(find_sources([str(corpus)], config)[0].files, CorpusReader(config)))


def sample_sentences(corpus, count):
    matches = (match for text in read_texts(corpus) for match in re.findall(r"[A-Z][^.!?]{20,300}[.!?]", text))
    return random.Random(0).sample([" ".join(match.split()) for match in itertools.islice(matches, 100_000)], count)


def export_model(bench, preset, vocab_size, overrides):
    overrides = f"{ONE_STEP_OVERRIDES} batch_size={bench.device_count} {overrides}"
    run = bench.train_preset(preset, vocab_size, "model", overrides)
    model_directory = bench.clear_directory("model-hf")
    run_cli("export", run.path, "--out", model_directory)
    return model_directory


def write_examples(bench, count):
    path = bench.output_directory / f"sentences-{count}.jsonl"
    examples = ({"text": text, "label": len(text) % 2} for text in sample_sentences(bench.corpus, count))
    path.write_text("".join(json.dumps(example) + "\n" for example in examples))
    return path


def compare_finetuning(bench):
    model = export_model(bench, "bert-base", 30_522, MINILM_OVERRIDES)
    train_file = write_examples(bench, BATCH_SIZE * FINETUNE_STEPS)
    test_file = write_examples(bench, PREDICTION_COUNT)

    def measure_finetuning():
        run = pretrain.Run(bench.clear_directory("tuned"))
        overrides = ["epochs=1", "log_every=1", "data.holdout=0"]
        run_cli("finetune", "classification", "--from", model, "--train", train_file, "--out", run.path, *overrides)
        step_seconds = [end["seconds"] - start["seconds"] for start, end in itertools.pairwise(run.metrics())]
        return BATCH_SIZE / statistics.mean(sorted(step_seconds)[:-2])  # the slowest steps compile

    modes = ("eager", "compiled")
    baselines = {mode: partial(run_baseline, "measure_finetuning", model, train_file, mode) for mode in modes}
    bench.compare_throughput("Fine-tuning, 6x384", "examples/s", {"pretrain": measure_finetuning}, baselines)
    measure = partial(_measure_prediction, bench.output_directory / "tuned", test_file)
    _compare_in_each_dtype(bench, "Prediction, 6x384", "examples/s", measure, "measure_prediction", model, test_file)


def compare_generation(bench):
    model = export_model(bench, "gpt2-124m", 50_257, "seq_len=256")
    for batch_size in (1, 16):
        prompts = [" ".join(text.split()[:12]) for text in sample_sentences(bench.corpus, batch_size)]
        measure = partial(_measure_generation, model, prompts)
        workload = f"Generation, `gpt2-124m`, batch {batch_size}"
        _compare_in_each_dtype(bench, workload, "tokens/s", measure, "measure_generation", model, prompts)


def _compare_in_each_dtype(bench, workload, unit, measure, *baseline_arguments):
    dtypes = ("float32", "bfloat16")
    variants = {f"pretrain in {dtype}": partial(run_in_process, measure, dtype) for dtype in dtypes}
    baselines = {f"baseline in {dtype}": partial(run_baseline, *baseline_arguments, dtype) for dtype in dtypes}
    bench.compare_throughput(workload, unit, variants, baselines)


def _measure_prediction(run_directory, data_file, dtype):
    predict = partial(pretrain.load(run_directory).predict, data_file, {"dtype": dtype})
    return len(predict()) / measure_seconds(predict)


def _measure_generation(model_directory, prompts, dtype):
    from pretrain.api.load import Model
    from pretrain.inference.loading import open_model

    model = Model(replace(open_model(model_directory), eos_token_ids=(-1,)))  # never stops early
    generate = partial(model.generate, prompts, max_tokens=NEW_TOKEN_COUNT, temperature=0, dtype=dtype)
    generate()
    return len(prompts) * NEW_TOKEN_COUNT / measure_seconds(generate)
