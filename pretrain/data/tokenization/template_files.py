"""Read and write chat templates in the layouts of `transformers`."""

from collections.abc import Mapping
from pathlib import Path

from pretrain.data.tokenization.added_tokens import CONFIG_FILE, read_optional_json
from pretrain.errors import UserError
from pretrain.utils.files import write_atomically

CHAT_TEMPLATE_FILE = "chat_template.jinja"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
NAMED_TEMPLATE_DIRECTORY = "additional_chat_templates"
DEFAULT_TEMPLATE_NAME = "default"


def read_chat_templates(directory: Path) -> dict[str, str]:
    """Return the Jinja source of each template by name.

    Jinja files take precedence over `tokenizer_config.json`, and that over a processor's `chat_template.json`.

    Raises:
        UserError: If a `chat_template` entry is malformed.
    """
    paths = {DEFAULT_TEMPLATE_NAME: directory / CHAT_TEMPLATE_FILE}
    paths |= {path.stem: path for path in sorted((directory / NAMED_TEMPLATE_DIRECTORY).glob("*.jinja"))}
    templates = {name: path.read_text("utf-8") for name, path in paths.items() if path.is_file()}
    return templates or _read_entry(directory / CONFIG_FILE) or _read_entry(directory / PROCESSOR_TEMPLATE_FILE)


def write_chat_templates(directory: Path, templates: Mapping[str, str]) -> None:
    """Write each template to a Jinja file."""
    for name, source in templates.items():
        path = directory / CHAT_TEMPLATE_FILE
        if name != DEFAULT_TEMPLATE_NAME:
            path = directory / NAMED_TEMPLATE_DIRECTORY / f"{name}.jinja"
            path.parent.mkdir(exist_ok=True)
        write_atomically(path, source)


def _read_entry(path: Path) -> dict[str, str]:
    templates = read_optional_json(path).get("chat_template") or {}
    if isinstance(templates, str):
        return {DEFAULT_TEMPLATE_NAME: templates}
    if isinstance(templates, list) and all(isinstance(entry, dict) for entry in templates):
        templates = {entry.get("name"): entry.get("template") for entry in templates}
    if not isinstance(templates, dict) or not all(isinstance(text, str) for item in templates.items() for text in item):
        raise UserError(f"chat_template in {path} must be a string, or a list of objects with a name and a template.")
    for name in templates:
        if not name or set(name) & set("/\\\0"):
            raise UserError(f"The chat template name {name!r} in {path} is not a valid file name. Rename it.")
    return templates
