"""Checks, before training, that a head's `goal` can select the best checkpoint, and finds its direction."""

import logging
import math
import warnings
from collections.abc import Iterator

import jax
import numpy as np
import optax

from pretrain.data.finetuning.packing import EncodedSequence, collate_rows, flatten_examples
from pretrain.errors import UserError
from pretrain.tasks.base import Task
from pretrain.tasks.heads.base import Head, Outputs, Scores
from pretrain.tasks.heads.encoding import EncodedDataset

log = logging.getLogger(__name__)

SAMPLE_EXAMPLE_COUNT = 128
FITTING_STAGES, STEPS_PER_STAGE = 4, 20

BUILTIN_METRIC_DIRECTIONS = {
    **dict.fromkeys(("loss", "rmse"), False),
    **dict.fromkeys(("accuracy", "f1", "macro_f1", "micro_f1", "matthews", "precision", "recall", "exact_match"), True),
    **dict.fromkeys(("pearson", "spearman", "mrr", "recall@1", "recall@5", "recall@10", "bleu", "chrf"), True),
}
"""Whether each metric of the built-in heads is maximized."""


def resolve_goal_direction(head: Head, validation: EncodedDataset) -> bool:
    """Return whether `head.goal` is maximized.

    Unless the head sets `greater_is_better`, the direction is measured: the head scores random outputs, and then
    outputs that minimize its loss. If that is inconclusive, the goal must have the name of a built-in metric.

    Raises:
        UserError: If the goal is not one of the head's metrics, or if its direction is unknown.
    """
    goal, head_class = head.goal, type(head)
    if not validation.examples or head_class.__module__.startswith(f"{__package__}."):
        return head.greater_is_better
    if goal == "loss" and not head.requires_global_batch:
        return head.greater_is_better
    stride = math.ceil(len(validation.examples) / SAMPLE_EXAMPLE_COUNT)
    scores = _simulate_training(head, EncodedDataset(validation.examples[::stride], validation.sequences[::stride]))
    if scores and goal not in scores[0] and stride > 1:  # A per-label metric may need an example that is not sampled.
        scores = _simulate_training(head, validation)
    if scores and not any(goal in stage_scores for stage_scores in scores):
        names = ", ".join(list(scores[-1])[:10]) or "none"
        raise UserError(f"{head_class.__name__}.goal='{goal}' is not one of its metrics: {names}. Correct it.")
    if head_class.greater_is_better is not Task.greater_is_better or "greater_is_better" in vars(head):
        return head.greater_is_better
    values = [value for stage_scores in scores if math.isfinite(value := stage_scores.get(goal, math.nan))]
    if len(values) > 1 and not math.isclose(values[0], values[-1]):
        return bool(values[-1] > values[0])
    if goal not in BUILTIN_METRIC_DIRECTIONS:
        raise UserError(
            f"It is unknown whether {head_class.__name__}.goal='{goal}' is maximized or minimized. Set "
            "greater_is_better = True or False in the class."
        )
    return BUILTIN_METRIC_DIRECTIONS[goal]


def _simulate_training(head: Head, dataset: EncodedDataset) -> list[Scores]:
    """Return the head's metrics for outputs of increasing quality, or nothing if that needs a real model."""
    sequences, example_indices = flatten_examples(dataset.sequences)
    simulate_outputs = _fit_outputs if head.readout() else _simulate_generation
    scores = []
    try:
        with warnings.catch_warnings(action="ignore"):  # Extreme logits may overflow.
            for sequence_outputs in simulate_outputs(head, sequences, example_indices):
                outputs: list[Outputs] = [[] for _ in dataset.examples]
                for index, pair in zip(example_indices, sequence_outputs, strict=True):
                    outputs[index].append(pair)
                scores.append(head.score(dataset.examples, outputs))
    except Exception:  # A plugin's code may need the model, or outputs of another shape.
        log.debug("The head cannot score simulated outputs", exc_info=True)
    return scores


def _fit_outputs(head: Head, sequences: list[EncodedSequence], example_indices: list[int]) -> Iterator[Outputs]:
    """Yield a random output for each sequence, and then the outputs after each stage of minimizing the loss."""
    readout, length = head.readout(), max(len(sequence.ids) for sequence in sequences)
    assert readout is not None
    batch = collate_rows(sequences, example_indices, [[index] for index in range(len(sequences))], length)
    batch |= {name: batch[name][:, :1] for name in ("example", *sequences[0].per_sequence)}  # A row uses one slot.
    device_batch = jax.tree.map(jax.numpy.asarray, batch)
    shape = len(sequences), length if readout.is_per_token else 1, len(readout.labels) or head.context.model.width
    outputs = jax.numpy.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))
    optimizer = optax.rprop(0.1, max_step_size=1e12)  # Its step size adapts to targets of any scale.

    def apply_step(_: int, carry: tuple[jax.Array, optax.OptState]) -> tuple[jax.Array, optax.OptState]:
        gradient = jax.grad(lambda values: head.compute_loss_sum(None, values, device_batch))(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return carry[0] + updates, state

    run_stage = jax.jit(lambda carry: jax.lax.fori_loop(0, STEPS_PER_STAGE, apply_step, carry))
    state = optimizer.init(outputs)
    for stage in range(FITTING_STAGES + 1):
        if stage:
            outputs, state = run_stage((outputs, state))
        rows = np.asarray(head.postprocess_outputs(None, outputs, device_batch))
        if not np.isfinite(rows).all():
            return
        yield [
            (sequence, row[: len(sequence.ids)] if readout.is_per_token else row[0])
            for sequence, row in zip(sequences, rows, strict=True)
        ]


def _simulate_generation(head: Head, sequences: list[EncodedSequence], example_indices: list[int]) -> Iterator[Outputs]:
    """Yield another sequence's targets as the generated ids of each sequence, and then its own."""
    if head.scores_generated_text:
        targets = [np.asarray(item.per_token["targets"])[np.asarray(item.per_token["scored"])] for item in sequences]
        for id_arrays in (targets[1:] + targets[:1], targets):
            yield [(EncodedSequence(ids.tolist()), ids) for ids in id_arrays]
    else:
        yield [(sequence, None) for sequence in sequences]  # type: ignore[misc]
