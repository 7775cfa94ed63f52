"""The portable implementation of the MLP, which is also its reference."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pretrain.kernels.matmul import LinearParams, apply_linear
from pretrain.sharding.logical_axes import constrain_sharding

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 2**-0.5)),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
}


class MlpParams(NamedTuple):
    up: LinearParams
    gate: LinearParams | None
    down: LinearParams


def apply_mlp(x: jax.Array, params: MlpParams, activation: str, dtype: DTypeLike) -> jax.Array:
    """Return down(activation(up(x))), or down(activation(gate(x)) * up(x)), for `x` [batch, seq_len, width]."""
    up = apply_linear(x, params.up, dtype)
    operands = (apply_linear(x, params.gate, dtype), up) if params.gate else (up, 1.0)
    hidden = apply_activation(activation, *operands)
    return apply_linear(constrain_sharding(hidden, "batch", "sequence", "mlp"), params.down, dtype)


@partial(jax.checkpoint, static_argnums=0)  # so that only its inputs are saved for the backward pass
def apply_activation(name: str, x: jax.Array, factor: jax.Array | float) -> jax.Array:
    """Return `ACTIVATIONS[name](x) * factor` in the dtype of `x`, computed in fp32."""
    return (ACTIVATIONS[name](x.astype(jnp.float32)) * factor).astype(x.dtype)
