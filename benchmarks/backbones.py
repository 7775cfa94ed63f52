"""Compare attention, recurrence and convolution at about equal size, and print one table.

    python benchmarks/backbones.py DATA OUT [--parts NAME ...]

DATA contains the State of the Union addresses, SST-2, WNUT-17 and Multi30k, at the paths below. Every model starts from
random initialization. OUT keeps the runs, so the same command resumes where it stopped.
"""

import argparse
import math
import shutil
import statistics
from pathlib import Path

import pretrain
from pretrain.cli.progress import show_progress

# The translation preset of each backbone, and the overrides that give one stack about 1.7M parameters at width 256.
BACKBONES = {
    "Attention": ("transformer-small", "backbone=transformer layers=2 heads=4 mlp_width=1152 positions=rotary"),
    "Recurrence": ("rnmt-plus", "backbone=lstm layers=3"),
    "Convolution": ("convs2s", "backbone=conv layers=3 kernel_size=4"),
}
FINETUNE_OVERRIDES = "optimizer.name=muon optimizer.learning_rate=2e-3 model.dropout=0.3 tokenizer.vocab_size=4096"


def get_model_overrides(backbone):
    return [f"model.{override}" for override in BACKBONES[backbone][1].split()]


def train_language_model(backbone, data_directory, run_directory, overrides):
    store = pretrain.prepare("lstm-lm", data_directory / "pretrain/en/sotu", run_directory.parent / "store")
    overrides = [*get_model_overrides(backbone), *overrides.split()]
    with show_progress() as progress:
        return pretrain.train("lstm-lm", store.path, run_directory, overrides, progress=progress)


def finetune_and_evaluate(head, preset, files, run_directory, overrides=()):
    """Return the run, and the test metrics of the checkpoint that is best on the validation set."""
    train_file, validation_file, test_file = files
    with show_progress() as progress:
        run = pretrain.finetune(
            head, preset, train_file, run_directory, overrides, eval=validation_file, progress=progress
        )
    return run, pretrain.load(run).evaluate(test_file)


def format_param_count(run):
    return f"{sum(param.size for param in pretrain.load(run).weights.values()) / 1e6:.1f}M"


def measure_perplexity(backbone, data_directory, run_directory):
    run = train_language_model(backbone, data_directory, run_directory, "steps=400 eval_every=400")
    perplexity = math.exp(run.metrics()[-1]["eval_loss"])
    return {"Language model's parameters": format_param_count(run), "Perplexity": f"{perplexity:.1f}"}


def measure_sentiment(backbone, data_directory, run_directory):
    files = [data_directory / f"classification/sst2/stsa.binary.{split}" for split in ("train", "dev", "test")]
    overrides = [*get_model_overrides(backbone), *FINETUNE_OVERRIDES.split(), "epochs=3"]
    overrides += ["data.separator=space", "columns.label=1", "columns.text=2"]
    _, metrics = finetune_and_evaluate("classification", "cnn-classifier", files, run_directory, overrides)
    return {"SST-2 accuracy": f"{100 * metrics['accuracy']:.1f}"}


def measure_entities(backbone, data_directory, run_directory):
    file_names = ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated")
    files = [data_directory / "ner/wnut17" / name for name in file_names]
    overrides = [*get_model_overrides(backbone), *FINETUNE_OVERRIDES.split(), "epochs=6"]
    _, metrics = finetune_and_evaluate("ner", "bilstm-crf", files, run_directory, overrides)
    return {"WNUT-17 F1": f"{100 * metrics['f1']:.1f}"}


def measure_translation(backbone, data_directory, run_directory):
    prefixes = [data_directory / "translation/multi30k" / split for split in ("train", "val", "test_2016_flickr")]
    files = [f"{prefix}.en.gz,{prefix}.de.gz" for prefix in prefixes]
    run, metrics = finetune_and_evaluate("seq2seq", BACKBONES[backbone][0], files, run_directory)
    return {
        "Translator's parameters": format_param_count(run),
        "BLEU": f"{metrics['bleu']:.1f}",
        "chrF": f"{100 * metrics['chrf']:.1f}",
        "Minutes to train it": f"{run.metrics()[-1]['seconds'] / 60:.0f}",
    }


def measure_speed(backbone, data_directory, run_directory):
    results = {}
    for seq_len in (128, 1024):
        shutil.rmtree(run_directory, ignore_errors=True)
        overrides = f"seq_len={seq_len} batch_size={4096 // seq_len} steps=14 log_every=1 eval_tokens=1"
        records = train_language_model(backbone, data_directory, run_directory, overrides).metrics()[2:]
        throughput = statistics.median(record["tokens_per_second"] for record in records)
        results[f"Tokens/s, rows of {seq_len:,}"] = f"{throughput:,.0f}"
    return results


PARTS = {
    "perplexity": measure_perplexity,
    "sentiment": measure_sentiment,
    "entities": measure_entities,
    "translation": measure_translation,
    "speed": measure_speed,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    print(f"| | {' | '.join(BACKBONES)} |\n|---|---|---|---|")
    for part in options.parts:
        columns = [PARTS[part](backbone, options.data, options.out / f"{part}-{backbone}") for backbone in BACKBONES]
        for row in columns[0]:
            print(f"| {row} | {' | '.join(column[row] for column in columns)} |", flush=True)


if __name__ == "__main__":
    main()
