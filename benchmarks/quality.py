"""Compare the validation loss of the tiny presets on real text with that of n-gram baselines.

    python benchmarks/quality.py CORPUS OUT

Each baseline is fitted on the run's training text, and scored on exactly the run's validation targets.
"""

import sys
from pathlib import Path

import jax
import numpy as np

import pretrain
from pretrain.cli.progress import show_progress
from pretrain.config.run import load_config
from pretrain.data.token_store.store import TRAIN_SPLIT, VALIDATION_SPLIT
from pretrain.tasks.objectives.registry import create_objective
from pretrain.utils.batch import IGNORE_INDEX
from pretrain.utils.integers import ceil_div

STEPS = {"bert-tiny": 3000, "gpt2-tiny": 800, "llama-tiny": 500}
OVERRIDES = {"batch_size": 32, "optimizer.name": "muon", "optimizer.learning_rate": 3e-3, "eval_every": 1000}


def build_rows(objective, store, split, max_rows=None):
    dataset = objective.create_dataset(store.get_shards(split), seed=0)
    return dataset.build_rows(np.arange(dataset.row_count)[:max_rows])


def get_bigrams(batch):
    has_target = batch["targets"] != IGNORE_INDEX
    return batch["tokens"][has_target], batch["targets"][has_target]


def compute_kneser_ney_loss(train_batch, validation_batch, vocab_size):
    """Return the loss of an interpolated Kneser-Ney bigram model, at the best discount for the validation set."""
    train_contexts, train_targets = get_bigrams(train_batch)
    contexts, targets = get_bigrams(validation_batch)
    counts = np.bincount(train_contexts * vocab_size + train_targets, minlength=vocab_size**2).reshape(vocab_size, -1)
    continuation_counts = (counts > 0).sum(0) + 1
    backoff_probs = (continuation_counts / continuation_counts.sum())[targets]
    context_counts = counts.sum(1)[contexts]
    successor_counts = (counts > 0).sum(1)[contexts]

    def compute_loss(discount):
        mass = (counts[contexts, targets] - discount).clip(0) + discount * successor_counts * backoff_probs
        return -np.log(np.where(context_counts > 0, mass / context_counts.clip(1), backoff_probs)).mean()

    return min(map(compute_loss, np.linspace(0.5, 1, 11)))


def compute_unigram_loss(train_batch, validation_batch, vocab_size):
    train_targets, targets = (b["targets"][b["targets"] != IGNORE_INDEX] for b in (train_batch, validation_batch))
    counts = np.bincount(train_targets, minlength=vocab_size) + 1
    return -np.log(counts / counts.sum())[targets].mean()


def main(corpus, output_directory):
    with show_progress() as progress:
        store_directory = output_directory / "store"
        store = pretrain.prepare("gpt2-tiny", corpus, store_directory, ["data.bad_bytes=replace"], progress=progress)
    for preset, steps in STEPS.items():
        overrides = OVERRIDES | {"steps": steps, "log_every": 100}
        with show_progress() as progress:
            run = pretrain.train(preset, store.path, output_directory / preset, overrides, progress=progress)
        config, _ = load_config(preset, overrides)
        objective = create_objective(config.objective, store.tokenizer, config.seq_len)
        batch = build_rows(objective, store, VALIDATION_SPLIT, ceil_div(config.eval_tokens, config.seq_len))
        baseline_inputs = build_rows(objective, store, TRAIN_SPLIT), batch, store.tokenizer.vocab_size
        metrics = run.metrics()[-1]
        print(f"{preset}: {metrics['tokens']:,} tokens in {metrics['seconds']:.0f} s")
        if objective.model_type == "decoder":
            print(f"  loss {metrics['eval_loss']:.3f}, bigram {compute_kneser_ney_loss(*baseline_inputs):.3f}")
            continue
        print(f"  loss {metrics['eval_mlm_loss']:.3f}, unigram {compute_unigram_loss(*baseline_inputs):.3f}")
        # A tenth of the targets appear unchanged in the input, which helps the model and not the unigram baseline.
        model = pretrain.load(run)
        input_ids = np.take_along_axis(batch["tokens"], batch["target_positions"], 1)
        batch["targets"][input_ids != model.tokenizer.special_ids.mask] = IGNORE_INDEX
        counts = objective.compute_metric_counts(batch)
        loss = jax.jit(objective.compute_metric_sums)(model.module, batch, None)["mlm_loss"] / counts["mlm_loss"]
        print(f"  at [MASK] alone {loss:.3f}, unigram {compute_unigram_loss(*baseline_inputs):.3f}")
        print(f"  next-sentence accuracy {metrics['eval_nsp_accuracy']:.1%} on {counts['nsp_loss']:,} pairs")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
