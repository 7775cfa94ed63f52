"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ConfigArgument = Annotated[str, Argument(metavar="CONFIG", help="The name of a preset or the path of a YAML config.")]
ModelArgument = Annotated[
    str, Argument(metavar="MODEL", help="A run directory, a Hugging Face model directory or a Hub model name.")
]
OverridesArgument = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Override config keys, as in batch_size=32.")
]
DataOption = Annotated[
    list[str],
    Option("--data", metavar="SOURCE", help="Read a file, directory, glob, token store or tfds:NAME. Can be repeated."),
]
StepOption = Annotated[
    int | None, Option(help="Load the checkpoint of this step. Default: the latest, or the best of a fine-tuning run.")
]
PluginsOption = Annotated[
    list[Path] | None,
    Option("--plugin", metavar="FILE", help="Import a Python file that registers custom heads. Can be repeated."),
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
