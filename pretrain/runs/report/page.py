"""Rendering of the report: one HTML page with no scripts or external resources. The template escapes all text."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from pretrain.config.base import flatten_config
from pretrain.runs.checkpointing.checkpoint import find_best_checkpoint, find_checkpoints
from pretrain.runs.directory import Run
from pretrain.runs.report.charts import PLOT_HEIGHT, PLOT_WIDTH, Chart, Series, build_chart, format_number
from pretrain.utils.metric_names import CONFUSION_PREFIX, filter_aggregate_metrics

REPORT_PREFIX = b'<!doctype html>\n<meta name="generator" content="pretrain">'
MAX_MATRIX_LABELS = 30  # with more labels, the most frequent misclassifications replace the confusion matrix

Record = dict[str, Any]


def render_report(runs: Sequence[Run]) -> str:
    """Return an HTML page that compares the metrics and configs of `runs`."""
    all_metadata, histories = [run.read_metadata() for run in runs], [run.metrics() for run in runs]
    path_components = zip(*(run.path.parent.parts for run in runs), strict=False)
    common_depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, path_components)))
    names = ["/".join(run.path.parts[common_depth:]) for run in runs]
    configs = [_format_config(metadata) for metadata in all_metadata]
    keys = [key for config in configs for key in config]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["format_number"] = format_number
    return environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8")).render(
        runs=list(map(_summarize_run, names, runs, all_metadata, histories)),
        charts=_build_charts(histories, all_metadata),
        config_values={key: [config.get(key, "") for config in configs] for key in keys},
        differing_keys={key for key in keys if len({config[key] for config in configs if key in config}) > 1},
        plot_width=PLOT_WIDTH,
        plot_height=PLOT_HEIGHT,
    )


def _format_config(metadata: Record) -> dict[str, str]:
    """Format a run's config. `tokenizer.*` is omitted for a run with a source model, whose tokenizer it uses."""
    return {
        key: ", ".join(map(str, value)) if isinstance(value, list) else str("" if value is None else value)
        for key, value in flatten_config(metadata["config"]).items()
        if not (metadata["origin"] and key.startswith("tokenizer."))
    }


def _build_charts(histories: list[list[Record]], all_metadata: list[Record]) -> list[Chart]:
    def plot_metric(title: str, x_key: str, y_key: str, allow_log_scale: bool = False) -> Chart | None:
        series = []
        for index, (history, metadata) in enumerate(zip(histories, all_metadata, strict=True)):
            restarts = metadata.get("restarts", ())
            resume_records = [next((record for record in history if record["step"] > step), {}) for step in restarts]
            series.append(Series(index, _extract_points(history, x_key, y_key), "line"))
            series.append(Series(index, _extract_points(history, x_key, f"eval_{y_key}"), "circles"))
            series.append(Series(index, _extract_points(resume_records, x_key, y_key), "rules"))
        return build_chart(title, x_key, series, allow_log_scale)

    charts = [
        plot_metric("Loss", "tokens", "loss", allow_log_scale=True),
        plot_metric("Loss", "seconds", "loss", allow_log_scale=True),
        plot_metric("Learning rate", "step", "learning_rate"),
        plot_metric("Gradient norm", "step", "gradient_norm", allow_log_scale=True),
        plot_metric("Maximum loss", "step", "max_loss", allow_log_scale=True),
        plot_metric("Maximum gradient norm", "step", "max_gradient_norm", allow_log_scale=True),
        plot_metric("Tokens per second", "step", "tokens_per_second"),
    ]
    return [chart for chart in charts if chart]


def _extract_points(records: list[Record], x_key: str, y_key: str) -> np.ndarray:
    """Return a [records, 2] array, with NaN for missing values."""
    return np.array([(record.get(x_key), record.get(y_key)) for record in records], float).reshape(-1, 2)


def _summarize_run(name: str, run: Run, metadata: Record, history: list[Record]) -> dict[str, Any]:
    """Summarize a run at its last evaluation or, if it is fine-tuned, at the best checkpoint, which `load` uses."""
    evaluations = {record["step"]: metrics for record in history if (metrics := _get_eval_metrics(record))}
    checkpoints = find_checkpoints(run.checkpoint_directory, metadata["id"]) if metadata.get("goal") else []
    best = find_best_checkpoint(checkpoints)
    eval_step = best.step if best and best.step in evaluations else max(evaluations, default=None)
    metrics = evaluations.get(eval_step, {})
    head_metadata = metadata.get("tuning") or {}
    return {
        "name": name,
        "task": head_metadata["head"] if head_metadata else metadata["config"]["objective"]["name"],
        "last_record": history[-1] if history else {},
        "restarts": metadata.get("restarts", []),
        "eval_step": eval_step,
        "eval_metrics": filter_aggregate_metrics(metrics),
        "f1_by_label": {key.removeprefix("f1/"): value for key, value in metrics.items() if key.startswith("f1/")},
        **_summarize_confusion(metrics, (head_metadata.get("readout") or {}).get("labels", [])),
    }


def _get_eval_metrics(record: Record) -> dict[str, float]:
    keys = [key for key in record if key.startswith("eval_") and record[key] is not None]
    return {key.removeprefix("eval_"): record[key] for key in keys}


def _summarize_confusion(metrics: dict[str, float], labels: list[str]) -> dict[str, Any]:
    keys = [key for key in metrics if key.startswith(CONFUSION_PREFIX)]
    counts = {tuple(map(int, key.split("/")[1:])): int(metrics[key]) for key in keys}  # by (true, predicted) label ID
    label_ids = sorted({label_id for pair in counts for label_id in pair})
    if len(label_ids) > MAX_MATRIX_LABELS:
        pairs = sorted((pair for pair in counts if pair[0] != pair[1]), key=lambda pair: -counts[pair])
        return {"errors": [(labels[pair[0]], labels[pair[1]], counts[pair]) for pair in pairs[:MAX_MATRIX_LABELS]]}
    return {"matrix": {labels[row]: [counts.get((row, column), 0) for column in label_ids] for row in label_ids}}
