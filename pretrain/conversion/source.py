"""A format-independent handle to a stored model, whose parameters are read on demand."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pretrain.config.model import ResolvedModelConfig
from pretrain.conversion.generation_config import get_eos_token_ids
from pretrain.conversion.head_metadata import HeadMetadata, get_default_template
from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.template import SpecialTokenTemplate
from pretrain.models.abstract_model import AbstractModel
from pretrain.models.factory import build_abstract_model
from pretrain.models.params import Params
from pretrain.models.task_model import Readout
from pretrain.models.types import ComputeConfig
from pretrain.sharding.mesh import create_local_mesh

AbstractParams = dict[str, jax.ShapeDtypeStruct]


@dataclass(frozen=True)
class ModelSource:
    """A model in a run directory or a Hugging Face directory: its config, its tokenizer and a parameter reader."""

    config: ResolvedModelConfig
    has_next_sentence_head: bool
    tokenizer: Tokenizer
    tokenizer_directory: Path
    read_params: Callable[[AbstractParams], Params]
    """Reads the requested parameters in float32, each directly into the shards of its sharding."""
    compute_fingerprint: Callable[[], str]
    """Returns a hash of the stored parameters."""
    eos_token_ids: tuple[int, ...] = ()
    """The tokens that end a text or a response of this model, if it specifies any. See `stop_token_ids`."""
    training_seq_len: int | None = None
    training_summary: dict[str, Any] = field(default_factory=dict)
    """Rows for the model card. Empty for an imported model."""
    head_metadata: HeadMetadata | None = None
    param_prefixes: tuple[str, ...] = ("",)
    """The name prefixes of the parameters that `read_params` can provide."""
    generation_config: dict[str, Any] = field(default_factory=dict)
    """The `generation_config.json` of an imported model, or of the model that a run started from."""
    run_directory: Path | None = None
    """The run that stores the model. None for an imported model."""
    step: int | None = None
    """The step of the checkpoint. None for an imported model."""

    @property
    def readout(self) -> Readout | None:
        return self.head_metadata.readout if self.head_metadata else None

    @cached_property
    def template(self) -> SpecialTokenTemplate:
        """The special tokens that the model expects around its input."""
        if self.head_metadata:
            return self.head_metadata.template
        return get_default_template(self.config, self.tokenizer, self.has_next_sentence_head)

    @cached_property
    def abstract_model(self) -> AbstractModel:
        return self.build_abstract_model(ComputeConfig())

    @property
    def max_input_length(self) -> int:
        """The maximum input length in tokens. A model with a readout is limited to its training length."""
        max_positions = self.config.max_positions
        return min(self.training_seq_len, max_positions) if self.readout and self.training_seq_len else max_positions

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        """The tokens that end generation: those of `generation_config` and `eos_token_ids`, or else the EOS token."""
        token_ids = (*get_eos_token_ids(self.generation_config), *self.eos_token_ids)
        return tuple(dict.fromkeys(token_ids)) or (self.tokenizer.special_ids.eos,)

    @property
    def inherited_generation_config(self) -> dict[str, Any]:
        """The `generation_config` of a run that starts from this model. It has all of `stop_token_ids`."""
        if not self.config.causal:
            return {}
        if set(self.stop_token_ids) == {self.tokenizer.special_ids.eos}:  # every run stops at this token
            return self.generation_config
        return self.generation_config | {"eos_token_id": list(self.stop_token_ids)}

    def build_abstract_model(self, compute: ComputeConfig) -> AbstractModel:
        next_sentence = self.has_next_sentence_head
        return build_abstract_model(self.config, compute, next_sentence=next_sentence, readout=self.readout)

    def load(self, names: Iterable[str] | None = None, mesh: jax.sharding.Mesh | None = None) -> Params:
        """Load parameters in float32.

        Args:
            names: The parameters to load. Default: all.
            mesh: The mesh to shard them over. Default: one device of this process, so no other process takes part.
        """
        abstract_params = self.abstract_model.get_abstract_params(create_local_mesh() if mesh is None else mesh)
        return self.read_params(abstract_params if names is None else {name: abstract_params[name] for name in names})

    def encode_text(self, text: str) -> list[int]:
        """Tokenize `text` and add the model's special tokens."""
        return self.add_special_tokens(self.tokenizer.encode(text))

    def add_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Wrap `token_ids` in the template's prefix and suffix. An empty result is replaced by the BOS token."""
        return [*self.template.prefix, *token_ids, *self.template.suffix] or [self.tokenizer.special_ids.bos]


def get_layer_index(param_name: str) -> int | None:
    """Return the index of the block that contains a parameter, or None if it is outside the blocks."""
    match = re.search(r"\.blocks\.(\d+)\.", param_name)
    return int(match[1]) if match else None


def read_by_layer(source: ModelSource, name_groups: Iterable[tuple[str, ...]]) -> Iterator[dict[str, np.ndarray]]:
    """Yield, for each group of parameter names, host arrays that include that group.

    Consecutive groups of one layer are read together. Only one layer, or one other group, is in memory at a time.
    """
    runs = itertools.groupby(name_groups, lambda names: get_layer_index(names[0]) if "blocks" in names[0] else names)
    for _, run in runs:
        groups = list(run)
        arrays = jax.device_get(source.load(itertools.chain(*groups)))
        yield from itertools.repeat(arrays, len(groups))
