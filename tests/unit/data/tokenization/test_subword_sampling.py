from hypothesis import given
from hypothesis import strategies as st

from pretrain.data.tokenization.subword_sampling import SubwordSampler
from pretrain.utils.prng import RandomStream
from tests.support.corpus import generate_document


@given(st.integers(0, 99), st.integers(0, 2**64 - 1))
def test_sample_ids_preserves_text_and_depends_only_on_key(tokenizer, seed, key):
    text = generate_document(seed) + " 🙂"
    ids = tokenizer.encode(text)
    sampler = SubwordSampler(tokenizer, 0.5)
    sampled_ids = sampler.sample_ids(ids, RandomStream(key))
    assert tokenizer.decode(sampled_ids) == text
    assert len(sampled_ids) > len(ids)
    assert sampled_ids == sampler.sample_ids(ids, RandomStream(key))
    assert sampled_ids != sampler.sample_ids(ids, RandomStream(key ^ 1))
