"""Reads presets, YAML files and `key=value` overrides into dictionaries with dotted keys."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pretrain.config.base import FlatConfig, flatten_config, unflatten_config
from pretrain.config.parsing import normalize_key
from pretrain.errors import UserError, suggest_closest
from pretrain.utils.files import to_local_path

PRESET_DIRECTORY = Path(__file__).parent.parent / "presets"
MAX_FILE_BYTES = 2**18
# YAML aliases let a small file expand to any size, so these limits apply after expansion.
MAX_VALUE_COUNT, MAX_CHARACTERS, MAX_DEPTH = 10_000, 2**20, 8
MAX_KEY_LENGTH = 500
MAX_CHAIN_LENGTH = 32
MERGE_TAG = "tag:yaml.org,2002:merge"
DURATION_KEYS = ("steps", "epochs")

Overrides = Mapping[str, Any] | Iterable[str]
"""`{"model.width": 256}`, `{"model": {"width": 256}}` or `["model.width=256"]`."""


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESET_DIRECTORY.glob("*.yaml"))


def get_preset_summaries() -> dict[str, str]:
    """Return the comment on the first line of each preset, by preset name."""
    texts = {name: (PRESET_DIRECTORY / f"{name}.yaml").read_text() for name in list_presets()}
    return {name: text.partition("\n")[0].lstrip("# ") for name, text in texts.items()}


def is_config_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def is_preset(name: str | os.PathLike[str]) -> bool:
    """Whether a `--from` argument names a preset or a config file instead of a trained model."""
    path = to_local_path(name)
    return not path.is_dir() and (name in list_presets() or is_config_file(path.name))


def load_config_chain(
    config: str | os.PathLike[str], verbatim_sections: Collection[str] = (), children: tuple[Path, ...] = ()
) -> list[tuple[Path, FlatConfig]]:
    """Read a preset or YAML file and the files that it `extends`.

    Args:
        config: A preset name or a path.
        verbatim_sections: Sections with user-defined keys, such as environment variables, which are not normalized.
        children: The files that extend this one, for relative paths and to detect cycles.

    Returns:
        The path and the values of each file, parents first.
    """
    directory = children[-1].parent if children else Path()
    path = PRESET_DIRECTORY / f"{config}.yaml" if config in list_presets() else directory / to_local_path(config)
    if not os.path.isfile(path):  # noqa: PTH113 (in Python 3.12, Path.is_file raises if the name is too long)
        raise UserError(f"'{config}' is not a preset or a file. {suggest_closest(str(config), list_presets())}")
    if any(path.samefile(child) for child in children):
        raise UserError(f"{path} extends itself. Remove one 'extends' line.")
    if len(children) >= MAX_CHAIN_LENGTH:
        raise UserError(f"{children[0]} extends a chain of more than {MAX_CHAIN_LENGTH} files. Merge some of them.")
    values = _YamlReader(path, verbatim_sections).read_file()
    parent = values.pop("extends", None)
    parents = load_config_chain(str(parent), verbatim_sections, (*children, path)) if parent else []
    return [*parents, (path, values)]


@dataclass
class _YamlReader:
    """Keeps scalars as text until the field's type is known, since YAML would misread `1e-3`, `no` and `007`."""

    path: Path
    verbatim_sections: Collection[str]
    value_count: int = 0
    character_count: int = 0

    def read_file(self) -> FlatConfig:
        if self.path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{self.path} is too large for a config (over {MAX_FILE_BYTES:,} bytes). Check the path.")
        try:
            with self.path.open("rb") as file:
                root = yaml.compose(file, yaml.SafeLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f"{self.path} is not valid YAML: {' '.join(str(error).split())}") from error
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{self.path} contains no config keys. Write lines such as 'extends: gpt2-tiny'.")
        return self._read_mapping(root, depth=0)

    def _read_mapping(self, node: yaml.MappingNode, depth: int) -> FlatConfig:
        values: FlatConfig = {}
        for names, value in self._iterate_leaves(node, (), depth):
            section, _, name = ".".join(names).partition(".")
            is_verbatim = name and normalize_key(section) in self.verbatim_sections
            key = f"{normalize_key(section)}.{name}" if is_verbatim else normalize_key(".".join(names))
            if key in values:
                raise UserError(f"{self.path} sets '{key}' twice. Remove one.")
            values[key] = value
        return values

    def _iterate_leaves(self, node: yaml.Node, names: tuple[str, ...], depth: int) -> Iterator[tuple[Any, Any]]:
        """Yield the key path and the value of every scalar and list under `node`."""
        self._count_node(node, depth)
        _validate_key_length(".".join(names))
        if isinstance(node, yaml.MappingNode):
            for name, child in self._list_entries(node, depth):
                yield from self._iterate_leaves(child, (*names, name), depth + 1)
        elif isinstance(node, yaml.SequenceNode):
            yield names, [self._read_item(item, depth + 1) for item in node.value]
        else:
            yield names, None if node.tag.endswith(":null") else node.value

    def _list_entries(self, node: yaml.MappingNode, depth: int) -> list[tuple[str, yaml.Node]]:
        """Return the entries of a mapping, then those of its merge key (`<<`) that no earlier entry overrides."""
        # SafeConstructor.flatten_mapping would expand nested merges without a limit, and keep overridden entries.
        entries = []
        merged_nodes: list[yaml.Node] = []
        for key, child in node.value:
            if key.tag == MERGE_TAG:
                merged_nodes += child.value if isinstance(child, yaml.SequenceNode) else [child]
            else:
                entries.append((key.value if isinstance(key, yaml.ScalarNode) else f"a {key.id}", child))
        names = {name for name, _ in entries}
        for merged_node in merged_nodes:
            if not isinstance(merged_node, yaml.MappingNode):
                raise UserError(f"{self.path}, line {node.start_mark.line + 1}: '<<' needs a mapping, such as *name.")
            self._count_node(merged_node, depth + 1)
            merged_entries = self._list_entries(merged_node, depth + 1)
            self.value_count += len(merged_entries)
            entries += [(name, child) for name, child in merged_entries if name not in names]
            names.update(name for name, _ in merged_entries)
        return entries

    def _count_node(self, node: yaml.Node, depth: int) -> None:
        self.value_count += 1
        self.character_count += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self.value_count > MAX_VALUE_COUNT or self.character_count > MAX_CHARACTERS or depth > MAX_DEPTH:
            limits = f"{MAX_VALUE_COUNT:,} values, {MAX_CHARACTERS:,} characters or {MAX_DEPTH} levels"
            raise UserError(f"{self.path} exceeds the limit of {limits}, with its aliases expanded.")

    def _read_item(self, node: yaml.Node, depth: int) -> Any:
        if isinstance(node, yaml.MappingNode):
            return unflatten_config(self._read_mapping(node, depth))
        return next(self._iterate_leaves(node, (), depth))[1]


def _validate_key_length(key: str) -> None:
    if len(key) > MAX_KEY_LENGTH:
        raise UserError(f"The config key '{key[:40]}...' is longer than {MAX_KEY_LENGTH} characters. Correct it.")


def parse_overrides(overrides: Overrides) -> FlatConfig:
    """Convert a mapping or `key=value` strings to values by normalized, dotted key."""
    values = flatten_config(overrides) if isinstance(overrides, Mapping) else dict(map(_split_override, overrides))
    return {normalize_key(key): str(value) if isinstance(value, Path) else value for key, value in values.items()}


def _split_override(argument: str) -> tuple[str, str | None]:
    key, separator, text = argument.partition("=")
    if not separator:
        raise UserError(f"'{argument}' is not key=value. If it is a source, give it its own --data, or quote the glob.")
    return normalize_key(key), None if text == "null" else text


def has_duration(values: FlatConfig) -> bool:
    """Whether `steps` or `epochs` is set. Setting both is a UserError."""
    durations = [f"{key}={values[key]}" for key in DURATION_KEYS if values.get(key) is not None]
    if len(durations) > 1:
        raise UserError(f"Both {' and '.join(durations)} are set. Give one of them.")
    return bool(durations)


def merge_configs(base: FlatConfig, overrides: FlatConfig) -> FlatConfig:
    """Apply `overrides` to `base`. An override of `steps` also removes `epochs`, and vice versa."""
    replaced_keys = DURATION_KEYS if has_duration(overrides) else ()
    return {key: value for key, value in base.items() if key not in replaced_keys} | overrides
