import pytest

from pretrain.config.generation import GenerationConfig
from pretrain.generation import decode_state
from pretrain.generation.generate import collect_sequences, generate_ids
from tests.support.models import TOKENS, get_model


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_ids_with_a_growing_cache_and_a_shrinking_batch_gives_the_same_tokens(beams, monkeypatch):
    model = get_model("transformer gpt2-tiny")
    long_prompt = TOKENS[0].tolist() * 6  # 120 of the 128 positions, which allows 9 new tokens
    prompts = [long_prompt] * 3 + [TOKENS[0, 3:4].tolist()]
    config = GenerationConfig(temperature=0, max_tokens=40, beams=beams)
    expected = collect_sequences(generate_ids(model, prompts, config, stop_token_ids=[]), 4)
    monkeypatch.setattr(decode_state, "INITIAL_CACHE_TOKENS", 32)
    assert collect_sequences(generate_ids(model, prompts, config, stop_token_ids=[]), 4) == expected
    assert list(map(len, expected)) == [9, 9, 9, 40]


def test_generate_ids_stops_and_compiles_once_for_many_prompt_lengths():
    model = get_model("transformer gpt2-tiny")
    greedy = GenerationConfig(temperature=0, max_tokens=20)
    tokens = [token for (token,) in generate_ids(model, [[3]], greedy, [])]
    assert len(list(generate_ids(model, [[3]], greedy, [tokens[4]]))) == tokens.index(tokens[4])
    compilation_count = decode_state._run_decode_step._cache_size()
    for length in (2, 7, 30):
        list(generate_ids(model, [[3] * length], greedy, []))
    assert decode_state._run_decode_step._cache_size() == compilation_count
    assert len(list(generate_ids(model, [[3] * 126], greedy, []))) == 3  # the model has 128 positions
