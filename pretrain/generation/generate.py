"""Generates continuations of a batch of prompts, by sampling or by beam search."""

import itertools
from collections.abc import Collection, Iterator, Sequence

import jax
import numpy as np

from pretrain.config.generation import GenerationConfig
from pretrain.generation.beam_search import run_beam_search
from pretrain.generation.decode_state import DecodeState, Prompts, build_padded_inputs
from pretrain.generation.sampling import TokenSampler
from pretrain.models.language_model import LanguageModel
from pretrain.models.types import ModelInputs


@jax.jit
def _compute_logits(model: LanguageModel, inputs: ModelInputs) -> jax.Array:
    return model.compute_logits(model.backbone(inputs).hidden)[0]


def compute_padded_logits(
    model: LanguageModel, token_ids: Sequence[int], source_ids: Sequence[int] | None = None
) -> np.ndarray:
    """Return the logits [len(token_ids), vocab_size]. Inputs are padded to a power of two to limit recompilation."""
    source = None if source_ids is None else build_padded_inputs([source_ids])
    inputs = build_padded_inputs([token_ids])._replace(source=source)
    return np.asarray(_compute_logits(model, inputs))[: len(token_ids)]


def generate_ids(
    model: LanguageModel, prompts: Prompts, config: GenerationConfig, stop_token_ids: Collection[int], start_id: int = 0
) -> Iterator[Sequence[int | None]]:
    """Generate tokens for a batch of prompts.

    Args:
        model: A decoder or an encoder-decoder.
        prompts: The token ids of each prompt.
        config: Selects sampling or beam search, and the maximum number of tokens.
        stop_token_ids: The tokens that end a sequence. They are not yielded.
        start_id: The first decoder input of an encoder-decoder.

    Yields:
        The next token of each prompt, or None once that prompt has stopped or reached `model.max_positions`.
    """
    state = DecodeState(model, prompts, start_id, config.max_tokens, config.beams)
    if config.beams > 1:
        yield from itertools.zip_longest(*run_beam_search(state, config, stop_token_ids))
        return
    sampler = TokenSampler(config.temperature, config.top_k, config.top_p)
    is_active = np.ones(len(prompts), bool)
    for step in range(state.max_new_tokens.max()):
        tokens = state.decode_step(sampler, np.uint32(config.seed), step)
        is_active &= ~np.isin(tokens, list(stop_token_ids)) & (step < state.max_new_tokens)
        if not is_active.any():
            return
        yield [token if active else None for token, active in zip(tokens.tolist(), is_active, strict=True)]
        state.append_tokens(tokens, is_active)


def collect_sequences(steps: Iterator[Sequence[int | None]], prompt_count: int) -> list[list[int]]:
    """Transpose the steps of `generate_ids` into one list of token ids for each prompt."""
    columns = list(steps)
    return [[token for column in columns if (token := column[row]) is not None] for row in range(prompt_count)]
