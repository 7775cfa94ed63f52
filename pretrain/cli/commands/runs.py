"""Commands that create, preview, plan and compare training runs."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import pretrain
from pretrain.cli.options import ConfigArgument, DataOption, JsonOption, OverridesArgument, PluginsOption
from pretrain.cli.progress import show_progress
from pretrain.distributed.environment import is_primary_process

app = Typer()

RunDirectoryOption = Annotated[str, Option(metavar="RUN", help="Write checkpoints and metrics to this run directory.")]


@app.command()
def train(
    config: ConfigArgument,
    data: DataOption,
    out: RunDirectoryOption,
    start_from: Annotated[str | None, Option("--from", metavar="MODEL", help="Initialize from this model.")] = None,
    overrides: OverridesArgument = None,
) -> None:
    """Pretrain a model. Run the same command again to resume from the latest checkpoint."""
    with show_progress() as progress:
        run = pretrain.train(config, data, out, overrides or (), start_from=start_from, progress=progress)
    _print_output_path(run.path)


@app.command()
def finetune(
    head: Annotated[str, Argument(metavar="HEAD", help="The task head, from the output of 'pretrain list heads'.")],
    start_from: Annotated[
        str, Option("--from", metavar="MODEL", help="Start from this model, or from a randomly initialized preset.")
    ],
    train: Annotated[list[str], Option(metavar="FILE", help="Train on these labeled examples. Can be repeated.")],
    out: RunDirectoryOption,
    eval: Annotated[
        list[str] | None, Option(metavar="FILE", help="Validate on these examples. Default: a split of --train.")
    ] = None,
    plugins: PluginsOption = None,
    overrides: OverridesArgument = None,
) -> None:
    """Fine-tune a model for a task. Run the same command again to resume from the latest checkpoint."""
    with show_progress() as progress:
        run = pretrain.finetune(
            head, start_from, train, out, overrides or (), eval=eval, plugins=plugins or (), progress=progress
        )
    _print_output_path(run.path)


@app.command()
def prepare(
    config: ConfigArgument,
    data: DataOption,
    out: Annotated[str, Option(metavar="STORE", help="Write the token store to this directory.")],
    split_version: Annotated[int | None, Option(metavar="N", help="1 rebuilds the store of a version 1 run.")] = None,
    overrides: OverridesArgument = None,
) -> None:
    """Tokenize a corpus into a token store. Several runs can share one store."""
    with show_progress() as progress:
        store = pretrain.prepare(config, data, out, overrides or (), split_version=split_version, progress=progress)
    _print_output_path(store.path)


@app.command()
def preview(
    config: Annotated[str, Argument(metavar="CONFIG", help="A preset or YAML config or, with --head, a model.")],
    data: DataOption,
    head: Annotated[str | None, Option("--head", metavar="HEAD", help="Preview fine-tuning with this head.")] = None,
    rows: Annotated[int, Option(min=1, help="Show this number of rows.")] = 2,
    plugins: PluginsOption = None,
    overrides: OverridesArgument = None,
) -> None:
    """Show the first training rows. The output has their documents, masked tokens and targets."""
    with show_progress() as progress:
        text = pretrain.preview(
            config, data, overrides or (), head=head, rows=rows, plugins=plugins or (), progress=progress
        )
    print(text)


@app.command()
def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="The run directories, which may still be training.")],
    out: Annotated[str, Option(metavar="FILE", help="Write the report to this HTML file.")] = "report.html",
) -> None:
    """Write an HTML report that compares runs."""
    print(pretrain.report(runs, out))


@app.command()
def plan(
    config: ConfigArgument,
    devices: Annotated[str, Option(metavar="KIND:COUNT", help="Plan for these devices, as in h100:64 or v5p:256.")],
    mfu: Annotated[float, Option(min=0.01, max=1, help="Assume this model FLOPs utilization (MFU).")] = 0.4,
    as_json: JsonOption = False,
    overrides: OverridesArgument = None,
) -> None:
    """Estimate the memory use and duration of a run. The devices do not have to be available."""
    plan_report = pretrain.plan(config, devices, overrides or (), mfu=mfu)
    print(json.dumps(dataclasses.asdict(plan_report)) if as_json else plan_report)


def _print_output_path(path: Path) -> None:
    if is_primary_process():
        print(path)
