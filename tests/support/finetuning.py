"""Synthetic labeled examples that a tiny model learns in a few steps, and fine-tuning runs on them."""

import json
import random

import pretrain
from tests.support.corpus import LATIN_WORDS
from tests.support.runs import use_devices

WORDS = LATIN_WORDS.split()
LOCATION_WORDS = ("harbour", "market")
PERSON_WORDS = ("captain",)
FINETUNE_OVERRIDES = {"steps": 4, "batch_size": 8, "seq_len": 32, "dtype": "float32", "log_every": 1, "eval_every": 2}
SMALL_MODEL_OVERRIDES = {"model.layers": 1, "model.width": 32, "model.max_positions": 64, "tokenizer.vocab_size": 401}
CONVERGENCE_OVERRIDES = {"steps": 150, "batch_size": 16, "eval_every": 50, "optimizer.learning_rate": 5e-3}


def generate_example(head, seed):
    rng = random.Random(seed)
    words = rng.choices(WORDS[:8], k=rng.randint(2, 7))
    text = " ".join(words)
    if head == "classification":
        return {"text": text, "label": "wet" if "river" in words else "dry"}
    if head == "multilabel":
        return {"text": text, "label": sorted(set(words) & {"river", "stone", "garden"})}
    if head == "regression":
        return {"text": text, "label": 1000.0 + 100 * (words.count("river") - words.count("stone"))}
    if head == "ner":
        return {
            "tokens": words,
            "tags": ["B-LOC" if word in LOCATION_WORDS else "B-PER" if word in PERSON_WORDS else "O" for word in words],
        }
    if head == "embedding":
        return {"text": text, "text_pair": " ".join(WORDS[7 + WORDS.index(word)] for word in words)}
    if head == "seq2seq":
        return {"source": text, "target": " ".join(WORDS[7 + WORDS.index(word)] for word in words)}
    if head == "instruct":
        return {"prompt": text, "response": "wet" if "river" in words else "dry"}
    words.insert(rng.randint(0, len(words)), "silver candle" if seed % 4 else "winter")
    start = (context := " ".join(words)).find("silver")
    return {
        "question": "finds",
        "context": context,
        "answers": [{"text": "silver candle", "answer_start": start}] * (start >= 0),
    }


def generate_examples(head, count=200, first_seed=0):
    return [generate_example(head, seed) for seed in range(first_seed, first_seed + count)]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def finetune_tiny(head, source_model, directory, overrides=(), device_count=1, records=None, **options):
    """Fine-tune in this process, with `directory/run` as the run directory."""
    directory.mkdir(exist_ok=True)
    data = write_jsonl(directory / "train.jsonl", records or generate_examples(head))
    overrides = (
        FINETUNE_OVERRIDES | (SMALL_MODEL_OVERRIDES if str(source_model).endswith("-tiny") else {}) | dict(overrides)
    )
    with use_devices(device_count):
        return pretrain.finetune(head, source_model, data, directory / "run", overrides, **options)


def flatten_numbers(value):
    """Return all numerical values in a prediction, in order."""
    if isinstance(value, dict | list):
        return [
            number
            for item in (value.values() if isinstance(value, dict) else value)
            for number in flatten_numbers(item)
        ]
    return [value] if isinstance(value, int | float) else []
