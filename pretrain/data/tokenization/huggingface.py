"""Tokenizers in the Hugging Face `tokenizer.json` format, such as WordPiece and byte-level BPE."""

import json
import re
from collections.abc import Sequence

import numpy as np
import tokenizers

from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.template import SpecialTokenTemplate

# Byte-level BPE represents a printable byte by the same code point, and the other bytes by code points from U+0100.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_CHARACTER_TO_BYTE = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE_BYTES)))
}


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer backed by the `tokenizers` library."""

    file_name = "tokenizer.json"

    def __init__(self, serialized_model: bytes, special_tokens: dict[str, str]) -> None:
        self._backend = backend = tokenizers.Tokenizer.from_buffer(serialized_model)
        # Published files often enable truncation, padding or BPE dropout, each of which would alter a corpus.
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None
        backend.encode_special_tokens = True
        id_to_token = {token_id: token for token, token_id in backend.get_vocab().items()}
        pieces = [id_to_token.get(token_id, "") for token_id in range(max(id_to_token) + 1)]
        control_ids = {token_id for token_id, token in backend.get_added_tokens_decoder().items() if token.special}
        reserved_ids = set(backend.get_added_tokens_decoder() if control_ids else id_to_token)
        super().__init__(serialized_model, pieces, control_ids, reserved_ids, special_tokens)
        self.is_word_level = isinstance(backend.model, tokenizers.models.WordLevel)
        if isinstance(backend.model, tokenizers.models.Unigram):  # it has no attribute for its unknown token
            self._model_unknown_id = json.loads(serialized_model)["model"].get("unk_id")
        elif unknown_token := backend.model.unk_token:
            self._model_unknown_id = backend.token_to_id(unknown_token)
        elif not (getattr(backend.model, "byte_fallback", False) and backend.token_to_id("<0x00>") is not None):
            self.deletes_unknown_text = "ByteLevel" not in f"{backend.normalizer!r}{backend.pre_tokenizer!r}"

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def _encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([int(token_id) for token_id in ids])

    def get_token_bytes(self) -> list[bytes]:
        definition = json.loads(self.to_json())
        is_byte_level = "ByteLevel" in json.dumps([definition["pre_tokenizer"], definition["decoder"]])
        subword_prefix = definition["model"].get("continuing_subword_prefix")

        def convert_to_bytes(token: str) -> bytes:
            if is_byte_level and all(character in _CHARACTER_TO_BYTE for character in token):
                return bytes(_CHARACTER_TO_BYTE[character] for character in token)
            if subword_prefix:
                is_continuation = token.startswith(subword_prefix) or token in ".,;:!?…"
                return (token.removeprefix(subword_prefix) if is_continuation else " " + token).encode()
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                return bytes([int(token[1:-1], 16)])
            return token.replace("\u2581", " ").encode()

        return [convert_to_bytes(token) for token in self.pieces]

    def get_prompt_prefix(self) -> list[int]:
        encoding = self._backend.encode("a")
        return encoding.ids[: encoding.special_tokens_mask.index(0)] if 0 in encoding.special_tokens_mask else []

    def get_special_token_template(self) -> SpecialTokenTemplate:
        return SpecialTokenTemplate.from_backend(self._backend)

    def _append_special_tokens(self, tokens: Sequence[str]) -> Tokenizer:
        backend = tokenizers.Tokenizer.from_buffer(self.serialized_model)
        backend.add_special_tokens(list(tokens))
        return HuggingFaceTokenizer(backend.to_str().encode(), self.special_tokens)

    def to_json(self) -> str:
        return self._backend.to_str()  # the installed library's format, with truncation, padding and dropout disabled
