"""The state of a run, and its form in a checkpoint. The keys in `to_dict` belong to the stored format."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import jax

from pretrain.config.training import OptimizerConfig
from pretrain.errors import UserError
from pretrain.models.params import Params
from pretrain.runs.metrics_writer import MetricsRecord
from pretrain.training.lr_schedule import LearningRateSchedule

STATE_KEYS = ("weights", "momentum", "variance", "updates")  # the stored names of the fields of TrainState


class TrainState(NamedTuple):
    """The arrays that a training step updates. All are fp32, except the int32 count."""

    params: Params
    momentum: Params  # the first moment of each trainable parameter
    variance: Params  # the second moment of each parameter that AdamW trains
    update_count: jax.Array  # excludes skipped steps

    def to_dict(self) -> dict[str, Any]:
        return dict(zip(STATE_KEYS, self, strict=True))

    @classmethod
    def from_dict(cls, tree: dict[str, Any]) -> "TrainState":
        return cls(*(tree[key] for key in STATE_KEYS))


@dataclass
class TrainingCounters:
    """Running totals, as Python integers, which cannot overflow. The field names are keys of `metrics.jsonl`."""

    step: int = 0
    tokens: int = 0
    dropped_tokens: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class BestMetricConfig:
    """How validation metrics select the best checkpoint and trigger early stopping."""

    metric_name: str
    greater_is_better: bool
    save_on_improvement: bool = False
    patience: int | None = None

    def get_signed_metric(self, metrics: dict[str, float]) -> float | None:
        """Return the metric with a sign that makes greater better, or None if it is absent or not finite."""
        if metrics and self.metric_name not in metrics:
            raise UserError(f"The head's goal '{self.metric_name}' is not one of its metrics: {', '.join(metrics)}.")
        value = metrics.get(self.metric_name, math.nan)
        if not math.isfinite(value):
            return None
        return value if self.greater_is_better else -value


@dataclass
class BestMetricTracker:
    best_value: float | None = None
    evaluations_since_best: int = 0

    def record_metric(self, signed_metric: float | None) -> bool:
        """Record one evaluation, and return whether it is the best so far."""
        is_best = signed_metric is not None and (self.best_value is None or signed_metric > self.best_value)
        self.best_value = signed_metric if is_best else self.best_value
        self.evaluations_since_best = 0 if is_best else self.evaluations_since_best + 1
        return is_best

    def should_stop_early(self, patience: int | None) -> bool:
        return patience is not None and self.evaluations_since_best >= patience


@dataclass
class TrainerProgress:
    """The host-side state that a checkpoint stores beside its arrays."""

    schedule: LearningRateSchedule
    counters: TrainingCounters = field(default_factory=TrainingCounters)
    tracker: BestMetricTracker = field(default_factory=BestMetricTracker)
    pending_eval_metrics: MetricsRecord | None = None
    """The last step's training metrics, if SIGTERM interrupted its evaluation. A resumed run evaluates first."""
    interval_maxima: dict[str, float] = field(default_factory=dict)
    """`max_loss` and `max_gradient_norm` of the steps since the last logged record."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "totals": asdict(self.counters),
            "schedule": self.schedule.to_list(),
            "standing": {"best": self.tracker.best_value, "evaluations_since": self.tracker.evaluations_since_best},
            "unscored": self.pending_eval_metrics,
            "maxima": dict(self.interval_maxima),
        }

    @classmethod
    def from_dict(cls, manifest: dict[str, Any], optimizer_config: OptimizerConfig) -> "TrainerProgress":
        schedule = LearningRateSchedule(optimizer_config, manifest["schedule"])
        tracker = BestMetricTracker(manifest["standing"]["best"], manifest["standing"]["evaluations_since"])
        counters = TrainingCounters(**manifest["totals"])
        return cls(schedule, counters, tracker, manifest.get("unscored"), dict(manifest.get("maxima", {})))
