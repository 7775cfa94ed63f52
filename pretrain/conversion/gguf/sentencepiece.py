"""Converts a SentencePiece BPE tokenizer, from `tokenizer.model` or `tokenizer.json`, to llama.cpp's "llama" type."""

import json
from typing import NamedTuple

import tokenizers
from gguf import TokenType

from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.sentencepiece import METASPACE, SentencePieceTokenizer

BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
# Case folding, Unicode normalization, whitespace removal and pre-tokenization each change or split this text.
_PROBE_TEXT = "A  b\tc\n12, \ufb01 \u00e9 e\u0301 \u4e2d\u6587 "


class SentencePieceVocabulary(NamedTuple):
    """The score and the GGUF type of each token, and where the tokenizer inserts a space."""

    scores: list[float]
    token_types: list[int]
    has_initial_space: bool
    has_space_after_special_token: bool


def convert_sentencepiece(tokenizer: Tokenizer) -> SentencePieceVocabulary | None:
    """Return None unless `tokenizer` is SentencePiece BPE with byte fallback and no normalization."""
    if not isinstance(tokenizer, SentencePieceTokenizer):
        return _convert_tokenizer_json(tokenizer)
    trainer, normalizer = tokenizer.proto.trainer_spec, tokenizer.proto.normalizer_spec
    is_lossless = trainer.byte_fallback and not (normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces)
    if trainer.model_type != trainer.BPE or not is_lossless:
        return None
    scores = [piece.score for piece in tokenizer.proto.pieces]
    token_types = [piece.type for piece in tokenizer.proto.pieces]  # GGUF uses SentencePiece's numbering
    return SentencePieceVocabulary(scores, token_types, normalizer.add_dummy_prefix, normalizer.add_dummy_prefix)


def _convert_tokenizer_json(tokenizer: Tokenizer) -> SentencePieceVocabulary | None:
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    model = json.loads(tokenizer.to_json())["model"]
    has_options = any(map(model.get, ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")))
    if model["type"] != "BPE" or not model["byte_fallback"] or has_options or BYTE_TOKENS - model["vocab"].keys():
        return None
    text = backend.normalizer.normalize_str(_PROBE_TEXT) if backend.normalizer else _PROBE_TEXT
    words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
    if [word.removeprefix(METASPACE) for word in words] != [_PROBE_TEXT.replace(" ", METASPACE)]:
        return None

    token_types = [TokenType.BYTE if piece in BYTE_TOKENS else TokenType.NORMAL for piece in tokenizer.pieces]
    for token_id, token in backend.get_added_tokens_decoder().items():
        token_types[token_id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    if tokenizer.special_ids.unk not in (None, tokenizer.special_ids.bos, tokenizer.special_ids.eos):
        token_types[tokenizer.special_ids.unk or 0] = TokenType.UNKNOWN
    # llama.cpp merges any two adjacent tokens that spell a third, in the order of that token's score.
    pieces = {piece for piece, kind in zip(tokenizer.pieces, token_types, strict=True) if kind == TokenType.NORMAL}
    splits = ((piece[:index], piece[index:]) for piece in pieces for index in range(1, len(piece)))
    if {split for split in splits if pieces.issuperset(split)} - set(map(tuple, model["merges"])):
        return None
    scores = {left + right: -1.0 - rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}

    eos_token = tokenizer.pieces[tokenizer.special_ids.eos]
    tokens = backend.encode(f"a{eos_token}a", add_special_tokens=False).tokens
    return SentencePieceVocabulary(
        [scores.get(piece, 0.0) for piece in tokenizer.pieces],
        list(map(int, token_types)),
        has_initial_space=words[0].startswith(METASPACE),
        has_space_after_special_token="".join(tokens).endswith(f"{METASPACE}a"),
    )
