"""The time that the recommended recipes need to reach the validation loss of classic GPT-2 and BERT, both in pretrain.

Every point is a complete run with its own schedule. Times exclude compilation, evaluation and saving.
"""

import itertools
import statistics
from functools import cache

import numpy as np
from bench import print_result, run_cli, run_in_process

import pretrain

SIZES = {  # the vocabulary size, the classic run's steps, and overrides
    "tiny": (4096, 960, "model.layers=2 model.width=128 seq_len=128"),
    "small": (8192, 400, "model.layers=4 model.width=256 seq_len=256"),
}
# Without next-sentence pairs, BERT has the same validation targets as our encoder, and spends all its text on them.
CLASSIC_RECIPES = {"decoder": ("gpt2-tiny", ""), "encoder": ("bert-tiny", "objective.next_sentence=false")}
INITIAL_LEARNING_RATE = 1e-3
STEP_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)  # of the classic run's steps
SEEDS = (0, 1, 2)


def compare_recipes(bench):
    panels = {}
    for size, model_type in itertools.product(SIZES, CLASSIC_RECIPES):
        preset = f"{model_type}-{size}"
        if bench.name_filter not in preset:
            continue
        classic_run, learning_rate = _tune_classic_recipe(bench, model_type, size)
        target_loss = _get_final_loss(classic_run)
        runs = _train_until_loss(bench, preset, size, target_loss)
        panels[preset] = classic_run, runs
        losses = [_get_final_loss(run) for run in reversed(runs)]
        durations = [_get_loss_curve(run)[0][-1] for run in reversed(runs)]
        seconds = np.interp(target_loss, losses, durations) if losses[0] <= target_loss else None
        points = ", ".join(f"{_get_final_loss(run):.2f} after {run.metrics()[-1]['step']}" for run in runs)
        notes = f"`{CLASSIC_RECIPES[model_type][0]}` at {learning_rate:g}: {target_loss:.2f}; ours {points} steps"
        print_result(f"`{preset}`, time to the classic loss", "s", seconds, _get_loss_curve(classic_run)[0][-1], notes)
        if model_type == "encoder" and bench.ner_files:
            _compare_transfer(bench, preset, runs[-1], classic_run)
    if panels:
        _plot_loss_curves(panels, bench.output_directory / "loss-against-time.svg")


def _train_run(bench, preset, size, steps, label, overrides=""):
    vocab_size, _, shape = SIZES[size]
    schedule = f"steps={steps} log_every={steps // 5} eval_every={steps // 5} checkpoint.every={steps}"
    overrides = f"{shape} {schedule} eval_tokens=30000 {overrides}"
    return bench.train_preset(preset, vocab_size, f"{preset}-{size}-{label}", overrides)


def _tune_classic_recipe(bench, model_type, size):
    """Double or halve the learning rate until neither helps. Return the best run and its learning rate."""
    preset, overrides = CLASSIC_RECIPES[model_type]

    @cache
    def train_at(learning_rate):
        run_overrides = f"{overrides} optimizer.learning_rate={learning_rate}"
        return _train_run(bench, preset, size, SIZES[size][1], learning_rate, run_overrides)

    learning_rate = INITIAL_LEARNING_RATE
    while True:
        candidates = (learning_rate, learning_rate / 2, learning_rate * 2)
        best = min(candidates, key=lambda candidate: _get_final_loss(train_at(candidate)))
        if best == learning_rate:
            return train_at(best), best
        learning_rate = best


def _train_until_loss(bench, preset, size, target_loss):
    """Train increasingly long runs of the unmodified preset, until one reaches `target_loss`."""
    runs = []
    for fraction in STEP_FRACTIONS:
        steps = round(fraction * SIZES[size][1])
        runs.append(_train_run(bench, preset, size, steps, steps))
        if _get_final_loss(runs[-1]) <= target_loss and fraction >= 1 / 4:
            break
    return runs


def _get_final_loss(run):
    return run.metrics()[-1]["eval_loss"]


def _get_loss_curve(run):
    """Return [2, evaluations]: the seconds of training before each evaluation, and its loss."""
    records = run.metrics()
    token_counts = np.diff([record["tokens"] for record in records], prepend=0)
    times = np.cumsum(token_counts / [record["tokens_per_second"] for record in records])
    points = zip(times, records, strict=True)
    return np.array([(time, record["eval_loss"]) for time, record in points if "eval_loss" in record]).T


def _compare_transfer(bench, preset, *runs):
    """Fine-tune each run for NER with the same recipe, and compare their F1."""
    train_file, test_file = bench.ner_files

    def measure_f1(run, seed):
        run_directory = bench.clear_directory("tagger")
        overrides = f"epochs=4 seq_len=64 seed={seed} optimizer.learning_rate=1e-3 model.dropout=0.1".split()
        run_cli("finetune", "ner", "--from", run.path, "--train", train_file, "--out", run_directory, *overrides)
        return 100 * run_in_process(_evaluate_f1, run_directory, test_file)

    scores_by_run = [[measure_f1(run, seed) for seed in SEEDS] for run in runs]
    notes = " against ".join(", ".join(f"{score:.1f}" for score in scores) for scores in scores_by_run)
    print_result(f"`{preset}`, its longest run as a tagger", "F1", *map(statistics.mean, scores_by_run), notes)


def _evaluate_f1(run_directory, test_file):
    return pretrain.load(run_directory).evaluate(test_file)["f1"]


def _plot_loss_curves(panels, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((3 * len(panels), 3.2), layout="constrained")
    subplots = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (preset, (classic_run, runs)) in zip(subplots, panels.items(), strict=True):
        axes.plot(*_get_loss_curve(classic_run), "o-", color="gray", label="classic: its best run")
        axes.axhline(_get_final_loss(classic_run), color="gray", linestyle=":")
        axes.plot(*np.array([_get_loss_curve(run)[:, -1] for run in runs]).T, "s-", label="recommended: whole runs")
        axes.set(title=preset, xlabel="seconds of training", xlim=0)
    figure.axes[0].set_ylabel("validation loss")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
