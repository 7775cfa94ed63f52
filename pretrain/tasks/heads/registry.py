"""The registry of fine-tuning heads: built-in heads, entry points of installed packages, and plugin files."""

import importlib
import runpy
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import entry_points
from os import PathLike

from pretrain.config.model import MODEL_TYPES, ModelConfig
from pretrain.config.run import FinetuneConfig, create_finetune_config_class
from pretrain.errors import UserError
from pretrain.tasks.heads.base import Head
from pretrain.utils.files import to_local_path
from pretrain.utils.registry import Registry

BUILTIN_HEADS = ("classification", "multilabel", "regression", "ner", "qa", "embedding", "instruct", "seq2seq")

Plugins = Sequence[str | PathLike[str]]

_HEADS: Registry[type[Head]] = Registry("head")


def register_head[H: type[Head]](name: str) -> Callable[[H], H]:
    """Return a class decorator that registers a `Head` subclass, for `pretrain finetune NAME`."""
    return _HEADS.register(name)  # type: ignore[return-value]


def load_heads(plugins: Plugins = ()) -> Registry[type[Head]]:
    """Return the registry, after importing the built-in and installed heads and running `plugins`.

    Args:
        plugins: Python files. They are executed, so pass only paths that the user named explicitly.
    """
    _import_installed_heads()
    for plugin in plugins:
        if not (path := to_local_path(plugin)).is_file():
            raise UserError(f"The plugin {plugin} is not a file. Check the path.")
        runpy.run_path(str(path), run_name="pretrain_plugin")
    return _HEADS


def build_config_class(head_class: type[Head]) -> type[FinetuneConfig]:
    """Return the subclass of FinetuneConfig that has the head's `head.*` and `columns.*` keys."""
    image_keys = ("image",) if head_class.supports_images else ()
    return create_finetune_config_class(head_class.Config, (*head_class.fields, *image_keys))


def validate_model_type(head_name: str, model_config: ModelConfig) -> None:
    """Raise UserError if the head does not support the model."""
    heads = load_heads()
    compatible_names = [name for name in heads if model_config.model_type in heads[name].model_types]
    description = MODEL_TYPES[model_config.model_type].description
    if model_config.image_size:
        compatible_names = [name for name in compatible_names if heads[name].supports_images]
        description += " of images"
    if head_name not in compatible_names:
        supported = [MODEL_TYPES[model_type] for model_type in heads[head_name].model_types]
        raise UserError(
            f"The {head_name} head requires {' or '.join(entry.description for entry in supported)}, such as "
            f"{supported[0].preset}, but this model is {description}. "
            f"Compatible heads: {', '.join(compatible_names) or 'none'}."
        )


@cache
def _import_installed_heads() -> None:
    for name in BUILTIN_HEADS:
        importlib.import_module(f"{__package__}.{name}")
    for entry_point in entry_points(group="pretrain.heads"):
        entry_point.load()
