"""The entry point of the `pretrain` command."""

import atexit
import gc
import importlib.metadata
import sys
import traceback
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

from pretrain.cli.commands import clusters, models, retrieval, runs
from pretrain.cli.options import PluginsOption
from pretrain.distributed.shutdown import exit_job
from pretrain.errors import Interrupted, PretrainError, get_exit_status, summarize_error
from pretrain.launchers.attachments import restore_attachments
from pretrain.launchers.local import exit_on_parent_death

app = Typer(
    help="Pretrain, fine-tune and export BERT, GPT, Llama and T5 models, on one CPU or on many accelerator hosts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

list_app = Typer()  # a separate group, so that --help shows `list` last
for command_group in (runs.app, models.app, retrieval.app, clusters.app, list_app):
    app.add_typer(command_group)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(importlib.metadata.version("pretrain"))
        raise Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    pass


@list_app.command("list")
def list_components(
    category: Annotated[Literal["presets", "heads", "objectives"], Argument(help="The type of component to list.")],
    plugins: PluginsOption = None,
) -> None:
    """List the available presets, heads or objectives."""
    if category == "presets":
        from pretrain.config.loading import get_preset_summaries

        summaries = get_preset_summaries()
    else:
        from pretrain.tasks.heads.registry import load_heads
        from pretrain.tasks.objectives.registry import OBJECTIVES

        registry = load_heads(plugins or ()) if category == "heads" else OBJECTIVES
        summaries = {name: (registry[name].__doc__ or "").partition("\n")[0] for name in registry}
    for name, summary in summaries.items():
        print(f"{name:<{max(map(len, summaries))}}  {summary}")


def main() -> None:
    """Run the command in `sys.argv`, and convert exceptions to messages and exit statuses."""
    # Importing JAX and tracing a model create millions of long-lived objects. Scanning them for reference cycles, at
    # startup or at exit, would add a second to every command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    exit_on_parent_death()
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    try:
        app(restore_attachments(sys.argv[1:]), prog_name="pretrain")
    except Interrupted as interruption:
        exit_job(interruption.exit_status, str(interruption))
    except PretrainError as error:
        exit_job(get_exit_status(error), f"Error: {error}")
    except OSError as error:  # such as a full disk
        exit_job(1, f"Error: {error}")
    except Exception as error:
        if type(error).__module__.startswith(("gcsfs", "google.auth")):
            exit_job(1, f"Error: Cannot access a bucket ({summarize_error(error)}). Check its name and credentials.")
        exit_job(1, traceback.format_exc().rstrip())
