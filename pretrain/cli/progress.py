"""Console output: a progress bar on a terminal or plain progress lines elsewhere, log messages, and metrics."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import rich.progress
from rich.console import Console

from pretrain.distributed.environment import is_primary_process
from pretrain.utils.metric_names import filter_aggregate_metrics
from pretrain.utils.progress import ProgressCallback, ProgressUpdate, ignore_progress

PLAIN_OUTPUT_INTERVAL_SECONDS = 10


class _ConsoleHandler(logging.Handler):
    """Writes log records and progress updates to one console, so that they do not overwrite each other."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console
        self._stage = ""
        self._stage_start_time = self._stage_start_done = self._last_print_time = 0.0
        self.progress_bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}"),
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.fields[status]}", markup=False),
            console=console,
            transient=True,
            expand=True,
            redirect_stdout=False,
            disable=not console.is_interactive,
        )
        self._task_id = self.progress_bar.add_task("", visible=False, status="")

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = ("Warning: ", "yellow") if record.levelno >= logging.WARNING else ("", None)
        self._print_line(prefix + record.getMessage(), style)

    def show_update(self, update: ProgressUpdate) -> None:
        now, metrics = time.monotonic(), update.metrics
        if update.stage != self._stage:
            self._stage, self._stage_start_done = update.stage, update.done
            self._stage_start_time = self._last_print_time = now
        status = f"{update.done / max(update.total, 1):.0%}"
        if metrics:
            throughput = f"{metrics['tokens_per_second']:,.0f} tokens/s  MFU {metrics['mfu']:.0%}"
            status = f"step {update.done}/{update.total}  loss {metrics['loss']:.3f}  {throughput}"
        if self._stage_start_done < update.done < update.total:
            seconds_per_unit = (now - self._stage_start_time) / (update.done - self._stage_start_done)
            status += f"  {timedelta(seconds=round(seconds_per_unit * (update.total - update.done)))} left"

        if self.console.is_interactive:
            state = {"completed": update.done, "total": update.total, "visible": update.done < update.total}
            self.progress_bar.update(self._task_id, description=update.stage, status=status, **state)  # type: ignore[arg-type]
        elif metrics or now - self._last_print_time > PLAIN_OUTPUT_INTERVAL_SECONDS:
            self._print_line(status if metrics else f"{update.stage}: {status}")
            self._last_print_time = now
        if names := [name for name in filter_aggregate_metrics(metrics) if name.startswith("eval_")]:
            summary = "  ".join(f"{name.removeprefix('eval_')} {metrics[name]:.3f}" for name in names)
            self._print_line(f"step {metrics['step']}  validation {summary}", "bold")

    def _print_line(self, line: str, style: str | None = None) -> None:
        self.console.print(line, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_metrics(metrics: dict[str, float], as_json: bool) -> None:
    """Print the result of a command on stdout, as an aligned table or as JSON."""
    lines = (f"{name:<{max(map(len, metrics))}}  {round(value, 4):,}" for name, value in metrics.items())
    print(json.dumps(metrics) if as_json else "\n".join(lines))


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Show the `pretrain` logger on stderr, and yield a callback for the `progress` argument of the API functions.

    In a multi-process job, all processes except the primary show only warnings.
    """
    handler = _ConsoleHandler(Console(file=sys.stderr, force_jupyter=False))
    logger = logging.getLogger("pretrain")
    with ExitStack() as cleanup:
        cleanup.callback(setattr, logger, "propagate", logger.propagate)
        cleanup.callback(logger.setLevel, logger.level)
        cleanup.callback(logger.removeHandler, handler)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO if is_primary_process() else logging.WARNING)
        logger.propagate = False
        if handler.console.is_interactive:
            cleanup.enter_context(handler.progress_bar)
        yield handler.show_update if is_primary_process() else ignore_progress
