"""Metrics logging to `metrics.jsonl`, TensorBoard and Weights & Biases."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from pretrain.config.checkpoint import TrackingConfig
from pretrain.errors import require_extra, summarize_error
from pretrain.runs.directory import Run
from pretrain.utils.files import AppendOnlyFile, is_gcs_path, write_atomically
from pretrain.utils.metric_names import CONFUSION_PREFIX

log = logging.getLogger(__name__)

TENSORBOARD, WANDB = "TensorBoard", "Weights & Biases"

MetricsRecord = dict[str, float]
MetricsSink = Callable[[MetricsRecord], None]


def validate_tracking_config(config: TrackingConfig) -> None:
    """Raise a UserError if `tracking.wandb` is set and the `wandb` package is not installed."""
    if config.wandb:
        require_extra("wandb", "wandb", "tracking.wandb")


class MetricsWriter(ExitStack):
    """A context manager that writes metrics to every configured destination.

    Existing records after `resume_step` move to `metrics.superseded.jsonl`, because those steps will be trained again.
    A failure of TensorBoard or Weights & Biases is logged once, and is never raised.
    """

    def __init__(self, run: Run, config: TrackingConfig, resume_step: int) -> None:
        super().__init__()
        records = run.metrics()
        if superseded := _encode_records(record for record in records if record["step"] > resume_step):
            path = run.superseded_metrics_file
            write_atomically(path, (path.read_bytes() if path.exists() else b"") + superseded)
        history = _encode_records(record for record in records if record["step"] <= resume_step)
        self._jsonl_file = AppendOnlyFile(run.metrics_file, history)
        self._failed_trackers: set[str] = set()
        self._event_file: AppendOnlyFile | None = None
        self._wandb_run: Any = None
        if config.tensorboard:
            with self._suppress_tracker_error(TENSORBOARD):
                self._event_file = _create_event_file(run, resume_step)
        if config.wandb:
            self._start_wandb_run(run, config.wandb)
        self.callback(self.flush)

    def write_record(self, record: MetricsRecord) -> None:
        """Write the metrics of one step. Confusion matrix counts go to `metrics.jsonl` only."""
        finite = {name: value if math.isfinite(value) else None for name, value in record.items()}  # JSON has no NaN
        self._jsonl_file.write(_encode_records([finite]))
        scalars = {name: value for name, value in record.items() if not name.startswith(f"eval_{CONFUSION_PREFIX}")}
        if self._event_file:
            values = [{"tag": name, "simple_value": value} for name, value in scalars.items() if name != "step"]
            with self._suppress_tracker_error(TENSORBOARD):
                _write_event(self._event_file, step=record["step"], summary={"value": values})
        if self._wandb_run:
            with self._suppress_tracker_error(WANDB):
                self._wandb_run.log(scalars)

    def flush(self) -> None:
        """Upload the buffered records, if the run directory is in a bucket."""
        self._jsonl_file.flush()
        if self._event_file:
            with self._suppress_tracker_error(TENSORBOARD):
                self._event_file.flush()

    def _start_wandb_run(self, run: Run, project: str) -> None:
        metadata = run.read_metadata()
        options = {"id": metadata["id"], "name": run.path.name, "dir": None if is_gcs_path(run.path) else run.path}
        with self._suppress_tracker_error(WANDB):
            import wandb

            self._wandb_run = wandb.init(project=project, resume="allow", **options)
            self.push(self._finish_wandb_run)
            self._wandb_run.config.update(metadata["config"], allow_val_change=True)
            # The built-in step counter of W&B cannot decrease, but the training step does after a resume.
            self._wandb_run.define_metric("*", step_metric="step")

    def _finish_wandb_run(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._suppress_tracker_error(WANDB):
            self._wandb_run.finish(exit_code=int(error_type is not None))

    @contextmanager
    def _suppress_tracker_error(self, tracker: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if tracker not in self._failed_trackers:
                self._failed_trackers.add(tracker)
                log.warning(f"{tracker} failed ({summarize_error(error)}). metrics.jsonl still gets every record.")


def _encode_records(records: Iterable[Mapping[str, object]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _write_event(file: AppendOnlyFile, **fields: object) -> None:
    """Append an `Event` message to a TensorBoard event file."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def _create_event_file(run: Run, resume_step: int) -> AppendOnlyFile:
    """Create a TensorBoard event file. Its START event hides the earlier events of steps after `resume_step`."""
    (run.path / "tensorboard").mkdir(exist_ok=True)
    file = AppendOnlyFile(run.path / "tensorboard" / f"events.out.tfevents.{time.time_ns()}.pretrain")
    _write_event(file, file_version="brain.Event:2")
    _write_event(file, step=resume_step + 1, session_log={"status": "START"})
    return file
