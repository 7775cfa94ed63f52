"""Cached decoding: the training forward pass, run on a batch of prompts and then on one token at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from pretrain.data.finetuning.packing import EncodedSequence, collate_rows
from pretrain.kernels.cpu.runtime import COMPILER_OPTIONS
from pretrain.models.backbone import Backbone
from pretrain.models.language_model import LanguageModel
from pretrain.models.types import Cache, EncoderOutput, ModelInputs
from pretrain.sharding.logical_axes import constrain_sharding, get_shard_count
from pretrain.utils.integers import MIN_PADDED_LENGTH, round_up_to_power_of_two

INITIAL_CACHE_TOKENS = 256  # the capacity for generated tokens, which doubles whenever it is reached

Prompts = Sequence[Sequence[int]]
"""The token ids that a decoder continues, or the encoder inputs of an encoder-decoder."""


def build_padded_inputs(prompts: Prompts) -> ModelInputs:
    """Put one prompt in each row, padded to a power of two to limit recompilation."""
    sequences = [EncodedSequence(cast(list[int], prompt)) for prompt in prompts]
    length = round_up_to_power_of_two(max(map(len, prompts)), MIN_PADDED_LENGTH)
    batch = collate_rows(sequences, range(len(prompts)), [[index] for index in range(len(prompts))], length)
    return ModelInputs(jnp.asarray(batch["tokens"]), jnp.asarray(batch["positions"]), jnp.asarray(batch["segments"]))


_precompute_cross_kv = jax.jit(Backbone.precompute_cross_kv, compiler_options=COMPILER_OPTIONS)


@partial(jax.jit, donate_argnames="caches", compiler_options=COMPILER_OPTIONS)
def _run_decode_step(
    model: LanguageModel, inputs: ModelInputs, caches: list[Cache], source: EncoderOutput | None, select_tokens: Partial
) -> tuple[Any, list[Cache]]:
    hidden, caches, _ = model.backbone.decode(inputs, caches, source)
    selection = select_tokens(model.compute_logits(hidden[:, -1:])[:, 0])
    return jax.tree.map(constrain_sharding, selection), caches  # replicated, so that every host can read it


@jax.jit
def _gather_rows(tree: Any, rows: jax.Array) -> Any:
    return jax.tree.map(lambda array: array.at[rows].get(mode="promise_in_bounds") if array.ndim else array, tree)


class DecodeState:
    """The caches and pending tokens of a batch of prompts. Each prompt occupies `beams` adjacent rows.

    The decoder of an encoder-decoder starts from `start_id`.

    Attributes:
        max_new_tokens: For each prompt, the smaller of `max_tokens` and the limit from `model.max_positions`.
    """

    def __init__(self, model: LanguageModel, prompts: Prompts, start_id: int, max_tokens: int, beams: int = 1) -> None:
        self._model, self._beams = model, beams
        self._encoder_output = None
        self._prefill_length = round_up_to_power_of_two(max(map(len, prompts)), MIN_PADDED_LENGTH)
        capacity = INITIAL_CACHE_TOKENS
        if model.backbone.encoder:
            self._encoder_output = _precompute_cross_kv(model.backbone, build_padded_inputs(prompts))
            capacity = min(capacity, self._prefill_length)
            prompts, self._prefill_length = [[start_id]] * len(prompts), 1
        self._prompt_lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        self.max_new_tokens = np.minimum(model.backbone.config.max_positions - self._prompt_lengths + 1, max_tokens)
        self._appended_count = 0
        self._prompt_indices = np.arange(len(prompts))  # the prompts that are still in the device batch

        # Prompts are left-padded, so that all rows write to the same cache index.
        padded_prompts = [[0] * (self._prefill_length - len(prompt)) + list(prompt) for prompt in prompts]
        self._tokens = np.array(padded_prompts, np.int32).repeat(beams, 0)
        capacity = min(capacity, int(self.max_new_tokens.max()))
        self._caches = self._allocate_caches(round_up_to_power_of_two(capacity, MIN_PADDED_LENGTH))

    def decode_step(self, select_tokens: Callable[..., Any], *arguments: Any) -> Any:
        """Run the model on the pending tokens, and return `select_tokens(*arguments, logits)` on the host.

        Args:
            select_tokens: Receives the next-token logits [rows, vocab_size]. It must be hashable, because it is
                static under `jax.jit`: equal callables share one compilation.
            *arguments: Scalars, or arrays with one entry for each prompt.

        Returns:
            A pytree of arrays with one entry for each prompt. The entries of dropped prompts are arbitrary.
        """
        indices = self._prompt_indices
        positions = self._get_positions(self._prefill_length + self._appended_count)[:, -self._tokens.shape[1] :]
        inputs = ModelInputs(jax.device_put(self._tokens), jax.device_put(positions.clip(0)), self._segments)
        selector = Partial(select_tokens, *(value[indices] if np.ndim(value) else value for value in arguments))
        selection, self._caches = _run_decode_step(self._model, inputs, self._caches, self._encoder_output, selector)
        batch_indices = np.searchsorted(indices, np.arange(len(self.max_new_tokens))).clip(max=len(indices) - 1)
        return jax.tree.map(lambda array: array[batch_indices], jax.device_get(selection))

    def append_tokens(self, tokens: np.ndarray, is_active: np.ndarray, parents: np.ndarray | None = None) -> None:
        """Set the input of the next `decode_step`.

        Args:
            tokens: [prompts, beams], the next token of each row.
            is_active: [prompts], false for the prompts that have finished.
            parents: [prompts, beams], the beam that each token continues. Default: the token's own beam.
        """
        if parents is not None:
            rows = self._get_row_indices(np.arange(len(self._prompt_indices)), parents[self._prompt_indices])
            self._caches = _gather_rows(self._caches, rows)
        if self._prefill_length + self._appended_count == self._segments.shape[1]:
            self._drop_finished_rows(is_active)  # a larger cache causes a recompilation anyway
            self._caches = jax.tree.map(_copy_into, self._caches, self._allocate_caches(2 * self._appended_count))
        self._tokens = tokens[self._prompt_indices].reshape(-1, 1).astype(np.int32)
        self._appended_count += 1

    def _drop_finished_rows(self, is_active: np.ndarray) -> None:
        """Shrink the batch by factors of 4, so that finished sequences need no further computation."""
        size = len(self._prompt_indices)
        while size % (4 * get_shard_count("batch")) == 0 and is_active.sum() <= size // 4:
            size //= 4
        batch_indices = np.sort(np.argsort(~is_active[self._prompt_indices], kind="stable")[:size])
        self._prompt_indices = self._prompt_indices[batch_indices]
        self._encoder_output = _gather_rows(self._encoder_output, batch_indices)
        self._caches = _gather_rows(self._caches, self._get_row_indices(batch_indices, np.arange(self._beams)))

    def _get_row_indices(self, batch_indices: np.ndarray, beam_indices: np.ndarray) -> np.ndarray:
        return (batch_indices[:, None] * self._beams + beam_indices).ravel().astype(np.int32)

    def _allocate_caches(self, capacity: int) -> list[Cache]:
        """Return empty caches for the prompts and `capacity` generated tokens, and resize the segment ids to match."""
        self._segments = jnp.asarray(self._get_positions(self._prefill_length + capacity) >= 0, jnp.int32)
        return self._model.backbone.init_caches(*self._segments.shape)

    def _get_positions(self, length: int) -> np.ndarray:
        """Return the position [rows, length] at each cache index, which is negative for padding."""
        padding = self._prefill_length - self._prompt_lengths[self._prompt_indices].repeat(self._beams)
        return np.arange(length, dtype=np.int32) - padding[:, None]


def _copy_into(array: jax.Array, destination: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(destination, array, (0,) * array.ndim) if array.ndim else array
