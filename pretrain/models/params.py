"""Parameter creation and metadata. Every parameter is fp32, is created sharded and carries a `ParamSpec`."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from pretrain.sharding.logical_axes import LogicalAxes, constrain_sharding, get_partition_spec

Params = dict[str, jax.Array]
"""Parameter values by path, such as `backbone.blocks.0.mlp.up.weight`. Paths do not depend on the mesh or dtype."""


@dataclass(frozen=True)
class ParamSpec:
    """Static metadata of one parameter, so that no caller has to interpret its path or rank.

    Attributes:
        shape: The global shape.
        axes: The logical axis of each dimension.
        role: Selects the optimizer. Muon can train a `hidden_matrix`; AdamW trains every other role. `embedding`
            includes output layers. A `vector` has no weight decay.
        trainable: False if LoRA freezes the parameter.
        is_adapter: Whether the parameter belongs to a LoRA adapter.
        depends_on_labels: Whether a different label set requires reinitializing the parameter.
        is_block_weight: Whether the parameter is the weight of a `Linear` in a block.
    """

    shape: tuple[int, ...]
    axes: LogicalAxes
    role: Literal["hidden_matrix", "token_embedding", "embedding", "vector"]
    trainable: bool = True
    is_adapter: bool = False
    depends_on_labels: bool = False
    is_block_weight: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def get_sharding(self, mesh: Mesh) -> NamedSharding:
        return NamedSharding(mesh, get_partition_spec(*self.axes))


@partial(jax.jit, static_argnames=("shape", "axes"))
def _sample_normal(key: jax.Array, std: float, shape: tuple[int, int], axes: LogicalAxes) -> jax.Array:
    return constrain_sharding(std * jax.random.normal(key, shape), *axes)


def create_matrix_param(shape: tuple[int, int], axes: LogicalAxes, std: float, rngs: nnx.Rngs) -> nnx.Param:
    """Create a normally distributed matrix. It has the role `embedding` if it has a `vocab` axis."""
    spec = ParamSpec(shape, axes, "embedding" if "vocab" in axes else "hidden_matrix")
    return nnx.Param(_sample_normal(rngs.params(), std, shape, axes), spec=spec)


def create_vector_param(size: int, value: float) -> nnx.Param:
    """Create a replicated vector filled with `value`."""
    return nnx.Param(np.full(size, value, np.float32), spec=ParamSpec((size,), (None,), "vector"))


def get_named_params(node: Any) -> dict[str, nnx.Param]:
    """Return the parameters of a module, or of a container of modules and parameters, by path."""
    return {".".join(map(str, path)): value for path, value in nnx.iter_graph(node) if isinstance(value, nnx.Param)}


def update_param_specs(node: Any, **changes: Any) -> None:
    """Set fields of the `ParamSpec` of every parameter in `node`."""
    for param in get_named_params(node).values():
        param.set_metadata(spec=replace(param.spec, **changes))


def count_matmul_params(node: Any) -> int:
    """Count the entries of the hidden matrices in `node`, without LoRA adapters."""
    specs = (param.spec for param in get_named_params(node).values())
    return sum(spec.size for spec in specs if spec.role == "hidden_matrix" and not spec.is_adapter)
