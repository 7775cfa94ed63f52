"""Batched beam search. Its results equal those of `transformers` with `early_stopping=False`."""

import heapq
from collections.abc import Collection
from dataclasses import dataclass

import jax
import numpy as np

from pretrain.config.generation import GenerationConfig
from pretrain.generation.decode_state import DecodeState

MIN_BEAM_SCORE = -1e9


@dataclass(frozen=True)
class _TopCandidates:
    count: int

    def __call__(self, scores: jax.Array, logits: jax.Array) -> tuple[jax.Array, ...]:
        """Return the log-probability, parent beam and token of the best continuations, each [prompts, count]."""
        log_probs = jax.nn.log_softmax(logits).reshape(*scores.shape, -1) + scores[:, :, None]
        top_scores, indices = jax.lax.top_k(log_probs.reshape(len(scores), -1), self.count)
        return top_scores, *divmod(indices, logits.shape[-1])


def run_beam_search(state: DecodeState, config: GenerationConfig, stop_token_ids: Collection[int]) -> list[list[int]]:
    """Return, for each prompt, the sequence that maximizes log-probability / length ** `config.length_penalty`.

    The sequences do not include their stop token.
    """
    beams = config.beams
    prompts = np.arange(len(state.max_new_tokens))[:, None]
    scores = np.where(np.arange(beams) == 0, 0, MIN_BEAM_SCORE).astype(np.float32)[None].repeat(len(prompts), 0)
    sequences = np.zeros((len(prompts), beams, 0), int)
    finished: list[list[tuple[float, list[int]]]] = [[(MIN_BEAM_SCORE, [])] * beams for _ in prompts]
    is_active = np.ones(len(prompts), bool)

    for length in range(1, state.max_new_tokens.max() + 1):
        # With this many candidates, `beams` of them continue even if every beam proposes every stop token.
        scores, parents, tokens = state.decode_step(_TopCandidates(beams * (1 + len(stop_token_ids))), scores)
        sequences = np.concatenate([sequences[prompts, parents], tokens[:, :, None]], axis=2)
        is_stop = np.isin(tokens, list(stop_token_ids))
        can_grow = length < state.max_new_tokens
        penalty = length**config.length_penalty
        for row, rank in np.argwhere(is_active[:, None] & (is_stop | ~can_grow[:, None])[:, :beams]):
            sequence = sequences[row, rank, : length - is_stop[row, rank]].tolist()
            finished[row] = heapq.nlargest(beams, [*finished[row], (scores[row, rank] / penalty, sequence)])

        continuing = prompts, np.argsort(is_stop, axis=1, kind="stable")[:, :beams]
        scores, sequences = scores[continuing], sequences[continuing]
        is_active &= can_grow & (scores[:, 0] / penalty > [hypotheses[-1][0] for hypotheses in finished])
        if not is_active.any():
            break
        state.append_tokens(tokens[continuing], is_active, parents[continuing])
    return [hypotheses[0][1] for hypotheses in finished]
