"""LSTM and GRU cells, and their scan along packed rows. Arrays are time-major: [seq_len, batch, ...]."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pretrain.kernels.cpu.ops import cast_to_dtype, swap_axes
from pretrain.kernels.matmul import einsum, multiply_transposed

RnnState = tuple[Array, ...]
"""Each fp32 [batch, size]. The first is the hidden state, which is also the output."""


class RnnCell(NamedTuple):
    gate_count: int
    state_count: int
    step: Callable[[Array, Array, RnnState], RnnState]
    """Computes the next state from the projected input and hidden state, each [batch, gate_count * size]."""


def _step_lstm(input_gates: Array, hidden_gates: Array, state: RnnState) -> RnnState:
    input_gate, forget_gate, candidate, output_gate = jnp.split(input_gates + hidden_gates, 4, axis=-1)
    # The forget gate has a constant bias of 1, so that an untrained cell retains its state.
    cell_state = _apply_sigmoid(forget_gate + 1) * state[1] + _apply_sigmoid(input_gate) * jnp.tanh(candidate)
    return _apply_sigmoid(output_gate) * jnp.tanh(cell_state), cell_state


def _step_gru(input_gates: Array, hidden_gates: Array, state: RnnState) -> RnnState:
    input_reset, input_update, input_candidate = jnp.split(input_gates, 3, axis=-1)
    hidden_reset, hidden_update, hidden_candidate = jnp.split(hidden_gates, 3, axis=-1)
    update_gate = _apply_sigmoid(input_update + hidden_update)
    candidate = jnp.tanh(input_candidate + _apply_sigmoid(input_reset + hidden_reset) * hidden_candidate)
    return (update_gate * state[0] + (1 - update_gate) * candidate,)


def _apply_sigmoid(x: Array) -> Array:
    return 0.5 * jnp.tanh(0.5 * x) + 0.5  # faster than jax.nn.sigmoid


RNN_CELLS = {"lstm": RnnCell(4, 2, _step_lstm), "gru": RnnCell(3, 1, _step_gru)}


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def run_rnn(
    cell: RnnCell, dtype: str, reverse: bool, inputs: Array, weight: Array, continue_mask: Array, state: RnnState
) -> tuple[Array, RnnState]:
    """Scan a recurrent cell over the sequence axis.

    Args:
        cell: One of `RNN_CELLS`.
        dtype: The dtype of the recurrent matmul.
        reverse: Whether to scan from the last token to the first.
        inputs: The projected inputs, fp32 [seq_len, batch, gate_count * size].
        weight: The recurrent weight, [size, gate_count * size].
        continue_mask: [seq_len, batch, 1]; false at the first token of a document, where the state is reset to zero.
        state: The initial state.

    Returns:
        The outputs, fp32 [seq_len, batch, size], and the final state.
    """
    return _run_forward(cell, dtype, reverse, inputs, weight, continue_mask, state)[0]


def _run_forward(
    cell: RnnCell, dtype: str, reverse: bool, inputs: Array, weight: Array, continue_mask: Array, state: RnnState
) -> tuple[tuple[Array, RnnState], Any]:
    weight = cast_to_dtype(weight, dtype)

    def scan_token(state: RnnState, token: tuple[Array, Array]) -> tuple[RnnState, Any]:
        input_gates, continues = token
        previous_state = tuple(jnp.where(continues, array, 0) for array in state)
        hidden_gates = einsum("bi,io->bo", cast_to_dtype(previous_state[0], dtype), weight, jnp.float32)
        state = cell.step(input_gates, hidden_gates, previous_state)
        return state, (state[0], hidden_gates, previous_state)

    state, (outputs, *saved) = jax.lax.scan(scan_token, state, (inputs, continue_mask), reverse=reverse)
    return (outputs, state), (weight, continue_mask, inputs, *saved)


def _run_backward(cell: RnnCell, dtype: str, reverse: bool, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    """Compute the weight gradient as one large matmul after the scan, where autodiff would add one for each token."""
    weight, continue_mask, inputs, hidden_gates, previous_states = saved
    transposed_weight = swap_axes(weight)

    def scan_token(d_state: RnnState, token: Any) -> tuple[RnnState, Any]:
        d_output, continues, *arguments = token
        d_input, d_gates, d_previous = jax.vjp(cell.step, *arguments)[1]((d_state[0] + d_output, *d_state[1:]))
        d_hidden = d_previous[0] + einsum("bo,oi->bi", cast_to_dtype(d_gates, dtype), transposed_weight, jnp.float32)
        return tuple(jnp.where(continues, array, 0) for array in (d_hidden, *d_previous[1:])), (d_input, d_gates)

    tokens = cotangents[0], continue_mask, inputs, hidden_gates, previous_states
    d_state, (d_inputs, d_gates) = jax.lax.scan(scan_token, cotangents[1], tokens, reverse=not reverse)
    operands = (cast_to_dtype(jax.lax.collapse(array, 0, 2), dtype) for array in (previous_states[0], d_gates))
    return d_inputs, multiply_transposed(*operands), None, d_state


run_rnn.defvjp(_run_forward, _run_backward)
