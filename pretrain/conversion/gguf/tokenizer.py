"""Writes a tokenizer as GGUF metadata. llama.cpp has its own implementation of each tokenizer type that it supports."""

import json
import logging

import gguf

from pretrain.conversion.gguf.sentencepiece import convert_sentencepiece
from pretrain.conversion.source import ModelSource
from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.chat_template import ChatTemplate
from pretrain.data.tokenization.conversation import Conversation
from pretrain.errors import UserError

log = logging.getLogger(__name__)

_WORD_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SYMBOL_PATTERN = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# The pre-tokenizer steps of a byte-level tokenizer -> llama.cpp's name for that pre-tokenizer.
PRE_TOKENIZERS: dict[tuple[str | None, ...], str] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORD_PATTERN + r"\p{N}" + _SYMBOL_PATTERN, "bytes"): "qwen2",
    (_WORD_PATTERN + r"\p{N}{1,3}" + _SYMBOL_PATTERN, "bytes"): "llama-bpe",
}


def build_token_list(tokenizer: Tokenizer, vocab_size: int) -> list[str]:
    """Return one token for each of the model's `vocab_size` embedding rows, with placeholders for unused rows."""
    pieces = tokenizer.pieces + [""] * (vocab_size - tokenizer.vocab_size)
    return [piece or f"[UNUSED{index}]" for index, piece in enumerate(pieces)]


def write_tokenizer(writer: gguf.GGUFWriter, source: ModelSource) -> None:
    """Add the tokenizer and its chat templates to `writer`. Raise a UserError if llama.cpp does not implement it.

    llama.cpp inserts BOS and spaces in the same way in a chat and in plain text. Where the tokenizer does not, the keys
    reproduce the prompts of `generate`: chats after instruction tuning, and otherwise plain text.
    """
    tokenizer, vocab_size = source.tokenizer, source.config.vocab_size
    unused_count = vocab_size - tokenizer.vocab_size
    prompt_ids = [*tokenizer.get_prompt_prefix(), *tokenizer.encode("a")]
    if source.head_metadata:
        prompt_ids = ChatTemplate(tokenizer).encode_prompt(Conversation([{"role": "user", "content": "a"}]))
    if vocabulary := convert_sentencepiece(tokenizer):
        is_chat = bool(source.head_metadata and tokenizer.is_special[prompt_ids[0]])
        has_space_prefix = vocabulary.has_space_after_special_token if is_chat else vocabulary.has_initial_space
        if tokenizer.chat_template and has_space_prefix != vocabulary.has_space_after_special_token:
            log.warning("In a chat, llama.cpp inserts a space after each special token, and this tokenizer does not")
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(has_space_prefix)
        writer.add_token_scores(vocabulary.scores + [0.0] * unused_count)
        token_types = vocabulary.token_types
    else:
        token_types = _write_byte_level_bpe(writer, tokenizer)
    writer.add_token_list(build_token_list(tokenizer, vocab_size))
    writer.add_token_types(token_types + [int(gguf.TokenType.UNUSED)] * unused_count)
    writer.add_bos_token_id(tokenizer.special_ids.bos)
    writer.add_eos_token_id(tokenizer.special_ids.eos)
    if tokenizer.special_ids.unk is not None:
        writer.add_unk_token_id(tokenizer.special_ids.unk)
    writer.add_add_bos_token(bool(tokenizer.get_prompt_prefix()) and prompt_ids[0] == tokenizer.special_ids.bos)
    writer.add_add_eos_token(False)
    templates = {"default": tokenizer.chat_template} | tokenizer.named_chat_templates
    writer.add_chat_template([{"name": name, "template": template} for name, template in templates.items() if template])


def _write_byte_level_bpe(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> list[int]:
    """Write the byte-level BPE keys, and return the token types."""
    serialized = json.loads(tokenizer.to_json())
    pre_tokenizer = serialized["pre_tokenizer"] or {"type": None}
    steps = tuple(map(_get_step_name, pre_tokenizer.get("pretokenizers", [pre_tokenizer])))
    normalizer = (serialized["normalizer"] or {}).get("type")
    # NFC is accepted because Qwen's own GGUF files also leave that normalization to the caller.
    if serialized["model"]["type"] != "BPE" or steps not in PRE_TOKENIZERS or normalizer not in (None, "NFC"):
        raise UserError(
            "llama.cpp would produce different token ids: it requires SentencePiece BPE with byte fallback and no "
            "normalization, or byte-level BPE with the pre-tokenizer of GPT-2, SmolLM, Qwen or Llama 3. "
            "Use --format hf."
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[steps])
    merges = serialized["model"]["merges"]
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    token_types = [gguf.TokenType.NORMAL] * tokenizer.vocab_size
    for token in serialized["added_tokens"]:
        token_types[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    return list(map(int, token_types))


def _get_step_name(step: dict) -> str | None:
    """Return a pre-tokenizer step's name in PRE_TOKENIZERS, or None if it has options that llama.cpp lacks."""
    if step.get("add_prefix_space") or step.get("individual_digits") is False:
        return None
    if step["type"] == "ByteLevel" and not step.get("use_regex", True):
        return "bytes"
    return step["pattern"].get("Regex") if step["type"] == "Split" else step["type"]
