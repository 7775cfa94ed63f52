"""Transfer of a command's config and plug-in files to its hosts, as a snapshot taken at launch."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from pretrain.config.base import FlatConfig
from pretrain.config.loading import PRESET_DIRECTORY, is_config_file, list_presets, load_config_chain, merge_configs
from pretrain.errors import UserError
from pretrain.utils.files import to_local_path

FILES_ENV = "PRETRAIN_FILES"
"""A JSON object that maps each file name, as written in the command, to the file's text."""
MAX_ATTACHMENT_BYTES = 100_000  # Linux limits one environment variable to 128 kB


def parse_arguments(arguments: Sequence[str]) -> Iterator[tuple[str | None, str]]:
    """Yield (option, value) for each argument after the command name. `option` is None for a positional argument."""
    remaining = iter(arguments[1:])
    for argument in remaining:
        option, equals, value = argument.partition("=")
        yield (option, value if equals else next(remaining, "")) if argument.startswith("--") else (None, argument)


def encode_attachments(arguments: Sequence[str]) -> dict[str, str]:
    """Return the environment that carries the command's files. A file that is absent here must exist on the hosts."""
    config = next((value for option, value in parse_arguments(arguments) if option is None), None)
    files = {}
    for option, value in parse_arguments(arguments):
        is_config = value == config if arguments[0] != "finetune" else option == "--from" and is_config_file(value)
        if value not in list_presets() and (path := to_local_path(value)).is_file():
            if option == "--plugin":
                files[value] = path.read_text("utf-8")
            elif is_config:
                files[value] = _merge_config_chain(path)
    if len({Path(name).name for name in files}) < len(files):
        raise UserError(f"Two of the files {', '.join(files)} have the same base name. Rename one.")
    if len(text := json.dumps(files)) > MAX_ATTACHMENT_BYTES:
        raise UserError(f"The attached files exceed {MAX_ATTACHMENT_BYTES:,} bytes. Install plug-ins as a package.")
    return {FILES_ENV: text} if files else {}


def get_attached_files() -> dict[str, str]:
    """Return the text of each file that the launcher attached to this process, by file name."""
    return json.loads(os.environ.get(FILES_ENV, "{}"))


def restore_attachments(arguments: Sequence[str]) -> list[str]:
    """Write the attached files to a temporary directory, and return `arguments` with the paths of those copies."""
    if not (files := get_attached_files()):
        return list(arguments)
    directory = tempfile.mkdtemp(prefix="pretrain-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    restored_arguments = list(arguments[:1])
    for option, value in parse_arguments(arguments):
        if value in files and option in (None, "--plugin", "--from"):
            path = Path(directory, Path(value).name)
            path.write_text(files[value], "utf-8")
            value = str(path)
        restored_arguments.append(f"{option}={value}" if option else value)
    return restored_arguments


def _merge_config_chain(config_path: Path) -> str:
    """Return YAML for a config with its `extends` chain inlined, except for presets, which every host has."""
    merged: FlatConfig = {}
    for path, values in load_config_chain(config_path):
        merged = {"extends": path.stem} if path.parent == PRESET_DIRECTORY else merge_configs(merged, values)
    return yaml.safe_dump(merged, sort_keys=False, allow_unicode=True)
