"""Classification metrics from per-label counts. scikit-learn's allocate [labels, labels] or copy [examples, labels]."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from pretrain.utils.metric_names import CONFUSION_PREFIX


def compute_f1_scores(
    targets: np.ndarray, predictions: np.ndarray, label_names: Sequence[str]
) -> tuple[float, float, dict[str, float]]:
    """Return the micro F1, the macro F1 and each label's F1. Labels that occur in neither array are excluded.

    Args:
        targets: Label ids [examples], or boolean indicators [examples, labels].
        predictions: In the same form as `targets`.
        label_names: The name of each label id.
    """
    if targets.ndim == 1:
        correct = np.bincount(targets[targets == predictions], minlength=len(label_names))
        totals = np.bincount(np.concatenate([targets, predictions]), minlength=len(label_names))
    else:
        correct, totals = (targets & predictions).sum(0), targets.sum(0) + predictions.sum(0)
    label_ids = np.flatnonzero(totals).tolist()
    label_f1 = {f"f1/{label_names[i]}": float(2 * correct[i] / totals[i]) for i in label_ids}
    micro_f1 = 2 * correct.sum() / max(int(totals.sum()), 1)
    return float(micro_f1), sum(label_f1.values()) / max(len(label_f1), 1), label_f1


def compute_matthews_correlation(targets: np.ndarray, predictions: np.ndarray) -> float:
    """Return the multiclass Matthews correlation of two arrays of label ids, or 0 if either is constant."""
    example_count, label_count = len(targets), max(targets.max(), predictions.max()) + 1
    expected, predicted = (np.bincount(ids, minlength=label_count).astype(float) for ids in (targets, predictions))
    covariance = (targets == predictions).sum() * example_count - expected @ predicted
    variances = (example_count**2 - expected @ expected) * (example_count**2 - predicted @ predicted)
    return float(covariance / math.sqrt(variances)) if variances else 0.0


def count_confusions(target_ids: Iterable[int], predicted_ids: Iterable[int]) -> dict[str, float]:
    """Return the nonzero cells of the confusion matrix, as metrics named by target id and predicted id."""
    counts = Counter(zip(target_ids, predicted_ids, strict=True))
    return {f"{CONFUSION_PREFIX}{target}/{predicted}": count for (target, predicted), count in sorted(counts.items())}
