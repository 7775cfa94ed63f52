"""Regenerate the reference sections of the documentation from the source. Run it with `make docs`.

A generated section lies between the lines `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is a key of
`build_sections()`.
"""

import ast
import inspect
import itertools
import pkgutil
import re
import textwrap
from functools import cache
from pathlib import Path

import typer.main

from pretrain.cli.main import app
from pretrain.config.base import BaseConfig
from pretrain.config.data import TableConfig
from pretrain.config.loading import get_preset_summaries
from pretrain.config.parsing import list_allowed_types
from pretrain.config.retrieval import RetrievalConfig
from pretrain.config.run import BaseRunConfig, FinetuneConfig, PretrainConfig
from pretrain.data.finetuning.labels import LabelConfig
from pretrain.launchers.base import Launcher
from pretrain.launchers.registry import LAUNCHERS
from pretrain.tasks.heads.registry import BUILTIN_HEADS, load_heads

SECTION_PATTERN = re.compile(r"<!-- generated: ([\w.]+) -->\n.*?<!-- end -->", re.DOTALL)
KEY_TABLE_HEADER = ("Key", "Default", "Description")
RECOMMENDED_FAMILIES = ("decoder", "encoder")
PRESET_SIZES = ("tiny", "small", "124m", "base", "large", "1b", "8b")

API_FUNCTIONS = (
    "train",
    "finetune",
    "prepare",
    "preview",
    "plan",
    "report",
    "load",
    "export",
    "retrieve",
    "launch_local",
    "open_cluster",
    "register_head",
    "demo.write_corpus",
)
# Only the stable methods of each class.
API_METHODS = {
    "pretrain:Run": "metrics",
    "pretrain.api.load:Model": "generate stream predict evaluate encode logits attention token_vectors",
    "pretrain.retrieval.retriever:Retriever": "ask evaluate",
    "pretrain.launchers.base:Launcher": "describe launch status logs stop",
    "pretrain:SequenceHead": "target loss prediction scores",
    "pretrain:Head": "readout encode predict score",
}


def format_table(header, rows):
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (header, *rows)]
    lines = [f"| {line} |" for line in lines]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def append_choices(description, choices):
    if not choices:
        return description
    return f"{description} Choices: {', '.join(f'`{choice}`' for choice in choices)}."


@cache
def read_field_docstrings(config_class):
    """Map each field, including inherited ones, to the string literal that follows it in the source."""
    docstrings = {}
    for base_class in reversed(config_class.__mro__[: config_class.__mro__.index(BaseConfig)]):
        statements = ast.parse(inspect.getsource(base_class)).body[0].body
        for statement, next_statement in itertools.pairwise(statements):
            if isinstance(statement, ast.AnnAssign) and isinstance(next_statement, ast.Expr):
                docstrings[statement.target.id] = " ".join(next_statement.value.value.split())
    return docstrings


def get_config_sections(config_class):
    fields = config_class.model_fields
    return {name: type(field.default) for name, field in fields.items() if isinstance(field.default, BaseConfig)}


def format_field_default(field):
    if field.is_required():
        return "required"
    value = field.default_factory() if field.default_factory else field.default
    if value in (None, "", (), {}):
        return ""
    text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return f"`{text.lower()}`"


def build_key_rows(config_class, prefix="", excluded_class=BaseConfig):
    """Yield a table row for each field that is neither a nested section nor a field of `excluded_class`.

    Raises:
        KeyError: If a field has no docstring.
    """
    for name, field in config_class.model_fields.items():
        if name in get_config_sections(config_class) or name in excluded_class.model_fields:
            continue
        choices = [choice for choice in list_allowed_types(field.annotation) if isinstance(choice, str)]
        description = append_choices(read_field_docstrings(config_class)[name], choices)
        yield f"`{prefix}{name}`", format_field_default(field), description


def build_preset_table():
    def get_sort_key(name):
        family, _, size = name.partition("-")
        return family not in RECOMMENDED_FAMILIES, family, PRESET_SIZES.index(size) if size in PRESET_SIZES else -1

    summaries = get_preset_summaries()
    names = sorted(summaries, key=get_sort_key)
    rows = [(f"[`{name}`](../../configs/{name}.yaml)", summaries[name]) for name in names]
    return format_table(("Preset", "Description"), rows)


def build_head_table():
    config_classes = {name: load_heads()[name].Config for name in BUILTIN_HEADS}
    labeled_heads = [f"`{name}`" for name in BUILTIN_HEADS if issubclass(config_classes[name], LabelConfig)]
    rows = [(", ".join(labeled_heads), *row) for row in build_key_rows(LabelConfig, "head.")]
    for name, config_class in config_classes.items():
        rows += [(f"`{name}`", *row) for row in build_key_rows(config_class, "head.", LabelConfig)]
    return format_table(("Head", *KEY_TABLE_HEADER), rows)


def build_key_tables():
    rows = {"config.run": build_key_rows(PretrainConfig), "cluster": build_key_rows(Launcher)}
    for name, config_class in get_config_sections(PretrainConfig).items():
        rows[f"config.{name}"] = build_key_rows(config_class, f"{name}.")
    for name, launcher_class in LAUNCHERS.items():
        rows[f"cluster.{name}"] = build_key_rows(launcher_class, excluded_class=Launcher)
    rows["config.finetune"] = [
        *build_key_rows(FinetuneConfig, excluded_class=BaseRunConfig),
        *build_key_rows(get_config_sections(FinetuneConfig)["lora"], "lora."),
        *build_key_rows(TableConfig, "data."),
    ]
    rows["config.retrieval"] = list(build_key_rows(RetrievalConfig))
    for name in ("terms", "columns"):
        rows["config.retrieval"] += build_key_rows(get_config_sections(RetrievalConfig)[name], f"{name}.")
    return {name: format_table(KEY_TABLE_HEADER, table_rows) for name, table_rows in rows.items()}


def format_command(name, command):
    """Format one command's help as a usage line, a description and a table of its arguments."""
    usage = ["pretrain", name]
    rows = []
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            syntax = parameter.metavar or parameter.name.upper()
        elif parameter.is_flag:
            syntax = parameter.opts[0]
        else:
            syntax = f"{parameter.opts[0]} {parameter.metavar or parameter.name.upper()}"
        if parameter.required or parameter.param_type_name == "argument":
            usage.append(syntax)
        if parameter.required:
            default = "required"
        elif parameter.default is None or parameter.default is False:
            default = ""
        else:
            default = f"`{parameter.default}`"
        rows.append((f"`{syntax}`", default, parameter.help))
    table = format_table(("Argument", "Default", "Description"), rows)
    return f"## `{name}`\n\n```text\n{' '.join(usage)}\n```\n\n{inspect.cleandoc(command.help)}\n\n{table}"


def format_docstring(docstring):
    """Convert a Google-style docstring to Markdown, with a list for each of `Args` and `Raises`."""
    description, *sections = re.split(r"^(Args|Returns|Yields|Raises):\n", docstring, flags=re.MULTILINE)
    paragraphs = [description.strip()]
    for title, body in itertools.batched(sections, 2):
        entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body).strip())]
        if title in ("Args", "Raises"):
            prefix = "- Raises " if title == "Raises" else "- "
            paragraphs.append("\n".join(re.sub(r"^([*\w]+):", rf"{prefix}`\1`:", entry) for entry in entries))
        else:
            paragraphs.append(f"{title}: {' '.join(entries)}")
    return "\n\n".join(paragraphs)


def format_function(name, function):
    """Format a function as a heading, its signature without annotations, and its docstring."""
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    # The repr of a default callback would contain its memory address.
    arguments = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))
    return f"### `{name}`\n\n```text\n{name}{arguments}\n```\n\n{format_docstring(inspect.getdoc(function))}"


def build_api_sections():
    functions = {f"pretrain.{name}": pkgutil.resolve_name(f"pretrain.{name}") for name in API_FUNCTIONS}
    sections = {"api.functions": "\n\n".join(itertools.starmap(format_function, functions.items()))}
    for path, method_names in API_METHODS.items():
        api_class = pkgutil.resolve_name(path)
        methods = {f"{api_class.__name__}.{name}": getattr(api_class, name) for name in method_names.split()}
        sections[f"api.{api_class.__name__}"] = "\n\n".join(itertools.starmap(format_function, methods.items()))
    return sections


@cache
def build_sections():
    """Return the Markdown of every generated section, by name."""
    commands = typer.main.get_command(app).commands
    return {
        "presets": build_preset_table(),
        "config.head": build_head_table(),
        "commands": "\n\n".join(itertools.starmap(format_command, commands.items())),
        **build_key_tables(),
        **build_api_sections(),
    }


def regenerate_page(text):
    """Return the Markdown `text` with its generated sections up to date."""
    return SECTION_PATTERN.sub(
        lambda match: f"<!-- generated: {match[1]} -->\n{build_sections()[match[1]]}\n\n<!-- end -->", text
    )


if __name__ == "__main__":
    for page_path in Path(__file__).parent.rglob("*.md"):
        page_path.write_text(regenerate_page(page_path.read_text()))
