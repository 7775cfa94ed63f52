"""Pretrain, fine-tune and export language models in JAX. The public functions mirror the CLI commands."""

import importlib
from typing import TYPE_CHECKING, Any

from pretrain.errors import Interrupted, PretrainError, UserError

if TYPE_CHECKING:
    from pretrain.api.export import export as export
    from pretrain.api.finetune import finetune as finetune
    from pretrain.api.load import load as load
    from pretrain.api.plan import plan as plan
    from pretrain.api.prepare import prepare as prepare
    from pretrain.api.preview import preview as preview
    from pretrain.api.report import report as report
    from pretrain.api.retrieve import retrieve as retrieve
    from pretrain.api.train import train as train
    from pretrain.config.base import BaseConfig as BaseConfig
    from pretrain.data.finetuning.fields import Field as Field
    from pretrain.data.finetuning.packing import EncodedSequence as EncodedSequence
    from pretrain.launchers.local import launch_local as launch_local
    from pretrain.launchers.registry import open_cluster as open_cluster
    from pretrain.models.task_model import Readout as Readout
    from pretrain.runs.directory import Run as Run
    from pretrain.tasks.heads.base import Head as Head
    from pretrain.tasks.heads.registry import register_head as register_head
    from pretrain.tasks.heads.sequence import SequenceHead as SequenceHead

# Imported on first access, since importing JAX takes seconds and several commands do not need it.
_API_FUNCTIONS = ("export", "finetune", "load", "plan", "prepare", "preview", "report", "retrieve", "train")
_LAZY_MODULES = {name: f"api.{name}" for name in _API_FUNCTIONS} | {
    "open_cluster": "launchers.registry",
    "launch_local": "launchers.local",
    "Head": "tasks.heads.base",
    "register_head": "tasks.heads.registry",
    "SequenceHead": "tasks.heads.sequence",
    "Readout": "models.task_model",
    "BaseConfig": "config.base",
    "EncodedSequence": "data.finetuning.packing",
    "Field": "data.finetuning.fields",
    "Run": "runs.directory",
}
__all__ = ["Interrupted", "PretrainError", "UserError", *_LAZY_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'pretrain' has no attribute '{name}'")
    return getattr(importlib.import_module(f"pretrain.{_LAZY_MODULES[name]}"), name)
