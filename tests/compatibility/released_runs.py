"""The API calls that both `write_fixtures.py` and the tests make. Paths are relative to the fixture directory."""

import json

import pretrain

RUN_NAMES = ("masked", "decoder", "lora", "seq2seq")
EXPORT_NAMES = ("decoder", "lora")
SOURCES = ["inputs/latin.txt", "inputs/cyrillic.txt"]
PROMPT = "River stone window."
PREDICTION_INPUTS = [PROMPT, "Зима ходить.", "Captain keeps silver candle!"]
FINAL_STEP = 6
TIMING_KEYS = ("seconds", "tokens_per_second", "mfu")

STORE_OVERRIDES = {"data.document": "line", "data.holdout": 0.2, "tokenizer.vocab_size": 373}
TRAINING_OVERRIDES = {
    "steps": FINAL_STEP,
    "batch_size": 8,
    "seq_len": 32,
    "seed": 7,
    "dtype": "float32",
    "log_every": 1,
    "eval_every": 3,
    "tracking.tensorboard": False,  # the names of event files contain the hostname
}
MODEL_OVERRIDES = {"model.layers": 1, "model.width": 8, "model.heads": 2, "model.mlp_width": 16}
PRETRAINING_OVERRIDES = TRAINING_OVERRIDES | MODEL_OVERRIDES | {"eval_tokens": 256}


def train_run(name, **options):
    """Starts or resumes `runs/NAME`."""
    output_directory = f"runs/{name}"
    match name:
        case "masked":  # sentence pairs, AdamW, a shared token store
            overrides = PRETRAINING_OVERRIDES | {"model.dropout": 0.1, "model.attention_dropout": 0.1}
            return pretrain.train("bert-tiny", "store", output_directory, overrides, **options)
        case "decoder":  # Muon, weighted sources, a token store inside the run
            overrides = PRETRAINING_OVERRIDES | STORE_OVERRIDES | {"data.weights": [0.7, 0.3]}
            return pretrain.train("decoder-tiny", SOURCES, output_directory, overrides, **options)
        case "lora":
            overrides = TRAINING_OVERRIDES | {"lora.rank": 2, "optimizer.learning_rate": 0.01, "data.holdout": 0.2}
            return pretrain.finetune(
                "classification", "runs/masked", "inputs/labels.jsonl", output_directory, overrides, **options
            )
        case "seq2seq":  # the only head that draws from the PRNG stream "forms"
            overrides = TRAINING_OVERRIDES | MODEL_OVERRIDES
            overrides |= {"model.encoder_layers": 1, "model.head_width": 4, "tokenizer.path": "store"}
            overrides |= {"head.split_rate": 0.3, "head.beams": 1, "head.max_tokens": 4}
            return pretrain.finetune("seq2seq", "t5-tiny", "inputs/pairs.jsonl", output_directory, overrides, **options)
    raise ValueError(f"name must be one of {RUN_NAMES}, not {name!r}")


def compute_outputs(model):
    """Returns a classifier's predictions, or a language model's logits at the last position of `PROMPT`."""
    if model.head == "classification":
        return model.predict(PREDICTION_INPUTS)
    return model.logits(PROMPT, PROMPT if model.head == "seq2seq" else ())[-1].tolist()


def drop_timings(record):
    return {key: value for key, value in record.items() if key not in TIMING_KEYS}


def read_results(run):
    """Returns the reproducible parts of the metrics and of the final checkpoint's manifest."""
    manifest = json.loads((run.path / f"checkpoints/step-{FINAL_STEP:08}/checkpoint.json").read_bytes())
    checkpoint = {key: manifest[key] for key in ("step", "scores", "merit", "schedule", "standing", "unscored")}
    return {
        "metrics": [drop_timings(record) for record in run.metrics()],
        "checkpoint": checkpoint | {"totals": drop_timings(manifest["totals"])},
    }
