"""Word-level tokenizers, which lowercase the text, drop punctuation and encode rare words as `<unk>`."""

from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from pretrain.data.tokenization.huggingface import HuggingFaceTokenizer

SPECIAL_TOKENS = ["<unk>", "</s>"]


def train_word_tokenizer(texts: Iterable[str], vocab_size: int, min_count: int) -> HuggingFaceTokenizer:
    """Build a vocabulary of the words that occur at least `min_count` times, in order of decreasing frequency."""
    backend = Tokenizer(models.WordLevel({}, unk_token=SPECIAL_TOKENS[0]))
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[^\p{L}\p{M}\p{N}]+"), "removed")
    trainer = trainers.WordLevelTrainer(
        vocab_size=vocab_size, min_frequency=min_count, special_tokens=SPECIAL_TOKENS, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return HuggingFaceTokenizer(backend.to_str().encode(), {})


def create_empty_tokenizer() -> HuggingFaceTokenizer:
    """Return a tokenizer with only special tokens, for a model that has no text input or output."""
    return train_word_tokenizer([], len(SPECIAL_TOKENS), 1)
