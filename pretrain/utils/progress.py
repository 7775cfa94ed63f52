"""The callback through which long-running functions report progress, independently of any terminal."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ProgressUpdate:
    """The argument of a `progress` callback: `done` of `total` units of the work named `stage` are complete."""

    stage: str
    done: float
    total: float
    metrics: dict[str, float] = field(default_factory=dict)
    """During training, the record that was just written to `metrics.jsonl`. Otherwise empty."""


ProgressCallback = Callable[[ProgressUpdate], None]


def ignore_progress(update: ProgressUpdate) -> None:
    """Discard the update. This is the default `ProgressCallback`."""
