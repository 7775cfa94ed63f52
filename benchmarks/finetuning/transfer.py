"""Measure the benefit of pretraining: fine-tune a small BERT from a pretrain run, and from random initialization.

    python benchmarks/finetuning/transfer.py CORPUS TRAIN TEST OUT

TRAIN and TEST are files for the `ner` head. Each model gets the learning rate that is best on its validation examples.
"""

import statistics
import sys
from pathlib import Path

import pretrain

PRETRAIN_OVERRIDES = {
    "steps": 3000,
    "batch_size": 128,
    "seq_len": 32,  # on longer rows, so small a BERT needs many more steps to start attending to adjacent tokens
    "objective.next_sentence": False,
    "optimizer.name": "muon",
    "optimizer.learning_rate": 3e-3,
    "data.bad_bytes": "replace",
    "eval_every": 1000,
    "checkpoint.every": 1000,
}
FINETUNE_OVERRIDES = {"epochs": 10, "seq_len": 32, "model.dropout": 0.1}
LEARNING_RATES = (3e-4, 1e-3, 3e-3)
SEEDS = (0, 1, 2)


def main(corpus, train_file, test_file, output_directory):
    bert = pretrain.train("bert-tiny", corpus, output_directory / "bert", PRETRAIN_OVERRIDES)

    def evaluate_source_model(name, source_model, overrides):
        def finetune_tagger(learning_rate, seed):
            run_overrides = FINETUNE_OVERRIDES | overrides | {"optimizer.learning_rate": learning_rate, "seed": seed}
            run_directory = output_directory / f"{name}-{learning_rate}-{seed}"
            return pretrain.finetune("ner", source_model, train_file, run_directory, run_overrides)

        def measure_validation_f1(learning_rate):
            return max(record.get("eval_f1", 0) for record in finetune_tagger(learning_rate, 0).metrics())

        best = max(LEARNING_RATES, key=measure_validation_f1)
        scores = [100 * pretrain.load(finetune_tagger(best, seed)).evaluate(test_file)["f1"] for seed in SEEDS]
        details = ", ".join(f"{score:.1f}" for score in scores)
        print(f"{name}: F1 {statistics.mean(scores):.1f} ({details}) at a learning rate of {best:g}", flush=True)

    evaluate_source_model("pretrained", bert, {})
    evaluate_source_model("random", "bert-tiny", {"tokenizer.path": bert.path})


if __name__ == "__main__":
    main(*sys.argv[1:4], Path(sys.argv[4]))
