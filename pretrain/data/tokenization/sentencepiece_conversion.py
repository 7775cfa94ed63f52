"""Convert a SentencePiece model to the `tokenizer.json` that `transformers` derives from it."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from pretrain.data.tokenization.added_tokens import Token, create_token
from pretrain.data.tokenization.base import SENTINEL_TOKENS
from pretrain.data.tokenization.tokenizer_classes import (
    GENERIC_CLASS,
    METASPACE,
    TOKENIZER_CLASSES,
    create_byte_fallback_decoder,
)

Piece = ModelProto.SentencePiece


def convert_sentencepiece(
    proto: ModelProto, class_name: str, options: Mapping[str, Any], named_tokens: Mapping[str, Token]
) -> dict[str, Any]:
    """Return the content of `tokenizer.json` for a tokenizer class, before the class configures it.

    Args:
        proto: The SentencePiece model.
        class_name: A key of TOKENIZER_CLASSES, or GENERIC_CLASS.
        options: The content of `tokenizer_config.json`.
        named_tokens: The declared special tokens, by names such as "eos_token".
    """
    is_generic, trainer = class_name == GENERIC_CLASS, proto.trainer_spec
    pipeline = _build_pipeline(proto, options.get("legacy", True))
    if trainer.model_type == TrainerSpec.UNIGRAM:
        scored_tokens = [(entry.piece, entry.score) for entry in proto.pieces]
        if class_name == "XLMRoberta":  # fairseq's dictionary has its own four special tokens
            texts = {f"{role}_token": text for role, text in TOKENIZER_CLASSES[class_name].default_tokens.items()}
            texts |= {key: token["content"] for key, token in named_tokens.items()}
            *first_tokens, mask = [(texts[f"{role}_token"], 0.0) for role in ("bos", "pad", "eos", "unk", "mask")]
            scored_tokens = [*first_tokens, *scored_tokens[3:], mask]
        elif class_name == "T5":
            scored_tokens += [(text, 0.0) for text in reversed(list_sentinels(options))]
        model = {"type": "Unigram", "vocab": scored_tokens, "unk_id": trainer.unk_id}
    elif trainer.model_type == TrainerSpec.BPE:
        entries = list(proto.pieces)
        vocabulary = {entry.piece: token_id for token_id, entry in enumerate(entries)}
        if is_generic:  # the other classes rank merges by id
            entries = sorted((entry for entry in entries if entry.type == Piece.NORMAL), key=lambda entry: -entry.score)
        model = {"type": "BPE", "vocab": vocabulary, "merges": _list_merges(entry.piece for entry in entries)}
        has_user_tokens = any(entry.type == Piece.USER_DEFINED for entry in proto.pieces)
        model |= {"unk_token": trainer.unk_piece, "fuse_unk": True, "ignore_merges": has_user_tokens}
    else:
        raise ValueError(f"its model_type is {TrainerSpec.ModelType.Name(trainer.model_type)}, not BPE or UNIGRAM")
    return json.loads(pipeline.to_str()) | {"model": model | {"byte_fallback": trainer.byte_fallback}}


def list_sentinels(options: Mapping[str, Any]) -> list[str]:
    """Return the sentinel tokens that T5's class adds, given the content of `tokenizer_config.json`."""
    return [f"<extra_id_{index}>" for index in range(options.get("extra_ids", len(SENTINEL_TOKENS)))]


def list_reserved_tokens(proto: ModelProto, class_name: str) -> list[Token]:
    """Return the pieces that become added tokens: control symbols and, for a BPE class, user-defined symbols."""
    is_bpe_class = class_name != GENERIC_CLASS and TOKENIZER_CLASSES[class_name].model_type == "BPE"
    return [
        create_token(entry.piece, special=entry.type == Piece.CONTROL, normalized=False)
        for entry in proto.pieces
        if entry.type == Piece.CONTROL or (entry.type == Piece.USER_DEFINED and is_bpe_class)
    ]


def _list_merges(ranked_tokens: Iterable[str]) -> list[tuple[str, str]]:
    tokens = dict.fromkeys(ranked_tokens)
    splits = ((token[:index], token[index:]) for token in tokens for index in range(1, len(token)))
    return [(left, right) for left, right in splits if left in tokens and right in tokens]


def _build_pipeline(proto: ModelProto, legacy: bool) -> Tokenizer:
    """Return a tokenizer with an empty model. If `legacy`, a space is also prepended after each added token."""
    spec = proto.normalizer_spec
    normalizer_steps: list[normalizers.Normalizer] = []
    pre_tokenizer_steps: list[pre_tokenizers.PreTokenizer] = []
    if spec.precompiled_charsmap:
        normalizer_steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        normalizer_steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.escape_whitespaces:
        normalizer_steps.append(normalizers.Replace(" ", METASPACE))
    if spec.add_dummy_prefix:
        pre_tokenizer_steps.append(pre_tokenizers.Metaspace(METASPACE, "always" if legacy else "first", split=False))
        if legacy:  # Metaspace prepends nothing to a text that starts with a space
            normalizer_steps.append(normalizers.Replace(Regex(rf"\A{METASPACE}"), 2 * METASPACE))
    if user_tokens := [entry.piece for entry in proto.pieces if entry.type == Piece.USER_DEFINED]:
        pattern = "|".join(map(re.escape, sorted(user_tokens, key=len, reverse=True)))
        pre_tokenizer_steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    pipeline = Tokenizer(models.BPE())
    pipeline.normalizer = normalizers.Sequence(normalizer_steps)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(pre_tokenizer_steps) if pre_tokenizer_steps else None
    pipeline.decoder = create_byte_fallback_decoder(spec.add_dummy_prefix)
    return pipeline
