"""Metric naming conventions. A name with a slash, such as `f1/person`, is a per-label metric."""

CONFUSION_PREFIX = "confusion/"
"""The prefix of a confusion matrix cell. The indices of the true label and the predicted label follow it."""


def filter_aggregate_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Return `metrics` without the per-label metrics and the confusion matrix cells."""
    return {name: value for name, value in metrics.items() if "/" not in name}
