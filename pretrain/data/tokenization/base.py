"""The tokenizer interface, independent of the library that implements it."""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from pretrain.data.tokenization.template import SpecialTokenTemplate
from pretrain.data.tokenization.template_files import DEFAULT_TEMPLATE_NAME, write_chat_templates
from pretrain.errors import UserError
from pretrain.utils.files import write_atomically, write_versioned_json
from pretrain.utils.hashing import compute_fingerprint

FORMAT_VERSION = 1
METADATA_FILE = "pretrain_tokenizer.json"
SENTINEL_TOKENS = [f"<extra_id_{index}>" for index in range(100)]

DEFAULT_SPECIAL_TOKENS = {
    "eos": ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[SEP]"),
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "[CLS]"),
    "cls": ("[CLS]",),
    "sep": ("[SEP]",),
    "mask": ("[MASK]", "<mask>"),
    "pad": ("<pad>", "[PAD]"),
    "unk": ("<unk>", "[UNK]"),
}
"""The conventional tokens of each role, in order of preference."""


class SpecialTokenIds(NamedTuple):
    """The token id of each role. Roles may share an id. The field order is part of `Tokenizer.fingerprint`."""

    bos: int
    eos: int
    cls: int
    sep: int
    pad: int
    mask: int | None
    unk: int | None


class Tokenizer(ABC):
    """Base class of tokenizers.

    Encoding never produces a special id other than `unk`: a literal "</s>" in the input is encoded as ordinary text.

    Attributes:
        serialized_model: The content of the library's model file.
        pieces: The token string of each id.
        special_tokens: The token string of each role that the vocabulary defines, such as {"eos": "</s>"}.
        special_ids: The id of each role, with fallbacks for the undefined roles.
        is_special: bool [vocab_size], true for the special ids.
        named_chat_templates: The Jinja source of each template other than the default one, such as "tool_use".
        template_variables: The special tokens that a chat template can refer to, such as {"eos_token": "</s>"}.
    """

    file_name: str
    """The name of the file in which `serialized_model` is saved."""
    chat_template: str | None = None
    """Jinja source, from an imported model or from instruction tuning."""
    _model_unknown_id: int | None = None
    is_word_level = False
    deletes_unknown_text = False
    """Whether text outside the vocabulary produces no token, so that it cannot be counted."""

    def __init__(
        self, serialized: bytes, pieces: list[str], control_ids: set[int], reserved_ids: set[int], roles: dict[str, str]
    ) -> None:
        """Assign the special token roles.

        Args:
            serialized: The content of the library's model file.
            pieces: The token string of each id.
            control_ids: The ids that the library treats as special.
            reserved_ids: The ids that may get a role from DEFAULT_SPECIAL_TOKENS. Learned tokens are excluded,
                because one may equal "<s>" by chance.
            roles: Explicit token strings by role, which take precedence over the defaults.

        Raises:
            UserError: If no token has the "eos" role.
        """
        self.serialized_model, self.pieces = serialized, pieces
        token_to_id = {token: token_id for token_id, token in enumerate(pieces)}
        self.special_tokens = {
            role: token
            for role, candidates in DEFAULT_SPECIAL_TOKENS.items()
            for token in reversed(candidates)
            if token_to_id.get(token) in reserved_ids
        } | {role: token for role, token in roles.items() if role in DEFAULT_SPECIAL_TOKENS and token in token_to_id}
        self.named_chat_templates: dict[str, str] = {}
        self.template_variables = {f"{role}_token": token for role, token in self.special_tokens.items()}
        role_ids = {role: token_to_id[token] for role, token in self.special_tokens.items()}
        if "eos" not in role_ids:
            raise UserError("The tokenizer has no end-of-text token, such as </s> or [SEP]. Add one to its vocabulary.")
        eos_id, bos_id = role_ids["eos"], role_ids.get("bos", role_ids["eos"])
        fallback_ids = SpecialTokenIds(bos=bos_id, eos=eos_id, cls=bos_id, sep=eos_id, pad=eos_id, mask=None, unk=None)
        self.special_ids = fallback_ids._replace(**role_ids)
        self.is_special = np.zeros(len(pieces), bool)
        self.is_special[[*control_ids, *role_ids.values()]] = True
        self._needs_escape = self.is_special.copy()
        if "unk" in role_ids and list(role_ids.values()).count(role_ids["unk"]) == 1:
            self._needs_escape[role_ids["unk"]] = False

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def unknown_id(self) -> int | None:
        """The id that encodes text outside the vocabulary. None if there is none, as with byte-level BPE."""
        token_id = self._model_unknown_id
        return None if token_id is None or self._needs_escape[token_id] else token_id

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the model file and the special ids. Token stores and runs record it."""
        return compute_fingerprint(xxhash.xxh3_128_hexdigest(self.serialized_model), self.special_ids)

    def is_derived_from(self, base: "Tokenizer") -> bool:
        """Whether this is `base`, or `base` plus the mask token or the sentinel tokens that an objective adds."""
        transforms = (lambda tokenizer: tokenizer, Tokenizer.with_mask_token, Tokenizer.with_sentinel_tokens)
        return any(transform(base).fingerprint == self.fingerprint for transform in transforms)

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, without adding special tokens."""
        return self.encode_batch([text])[0].tolist()

    def encode_batch(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated int32 token ids of `texts`, and the token count of each text."""
        ids_by_text = self._encode(texts)
        ids = np.concatenate(ids_by_text)
        if self._needs_escape[ids].any():
            ids_by_text = list(map(self._escape_special_ids, ids_by_text))
            ids = np.concatenate(ids_by_text)
        return ids, np.array(list(map(len, ids_by_text)))

    def encode_with_offsets(self, text: str) -> tuple[list[int], np.ndarray]:
        """Return the token ids of `text`, and their [tokens, 2] character ranges without leading whitespace."""
        ids, spans = self._encode_with_offsets(text)
        if self._needs_escape[ids].any():
            expansions = [self._escape_special_ids(np.array([token_id])).tolist() for token_id in ids]
            ids = list(itertools.chain.from_iterable(expansions))
            spans = [span for span, expansion in zip(spans, expansions, strict=True) for _ in expansion]
        offsets = np.array(spans, np.int64).reshape(-1, 2)
        if self._offsets_include_spaces:
            for span in offsets:
                token_text = text[span[0] : span[1]]
                span[0] += len(token_text) - len(token_text.lstrip() or token_text)
        # The byte tokens of a multi-byte character have empty ranges, except the last one. Extend them to cover it.
        offsets[:, 1] = np.maximum(offsets[:, 1], offsets[:, 0] + 1).clip(max=len(text))
        return ids, offsets

    @cached_property
    def _offsets_include_spaces(self) -> bool:
        return self._encode_with_offsets("a  b")[1] != [(0, 1), (3, 4)]

    def _escape_special_ids(self, ids: np.ndarray) -> np.ndarray:
        """Replace each special id by the ids of its characters. Some vocabularies match special tokens in text."""
        parts = np.split(ids, max(len(ids), 1))
        for index in np.flatnonzero(self._needs_escape[ids]):
            parts[index] = np.concatenate(self._encode(list(self.pieces[ids[index]])))
        return np.concatenate(parts)

    @cached_property
    def has_implicit_prefix_space(self) -> bool:
        """Whether the first word of a text is encoded as if a space preceded it."""
        return self.encode("one two") == self.encode("one") + self.encode("two")

    @cached_property
    def sentinel_ids(self) -> list[int]:
        """The ids of `<extra_id_0>`, `<extra_id_1>`, ..., which replace masked spans. Empty if there are none."""
        token_to_id = {self.pieces[token_id]: int(token_id) for token_id in np.flatnonzero(self.is_special)}
        return [token_to_id[token] for token in itertools.takewhile(token_to_id.__contains__, SENTINEL_TOKENS)]

    def with_special_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """Return a copy with `tokens` appended as special tokens. Existing ids do not change."""
        tokenizer = self._append_special_tokens(tokens)
        tokenizer.chat_template, tokenizer.named_chat_templates = self.chat_template, self.named_chat_templates
        tokenizer.template_variables |= self.template_variables
        return tokenizer

    def with_mask_token(self) -> "Tokenizer":
        """Return this tokenizer if it has a mask token, and otherwise a copy with `[MASK]` appended."""
        return self.with_special_tokens(["[MASK]"]) if self.special_ids.mask is None else self

    def with_sentinel_tokens(self) -> "Tokenizer":
        """Return this tokenizer if it has sentinels, and otherwise a copy with 100, in T5's descending id order."""
        return self if self.sentinel_ids else self.with_special_tokens(SENTINEL_TOKENS[::-1])

    def get_special_token_template(self) -> SpecialTokenTemplate | None:
        """Return the template that the model file defines, or None if its format has no templates."""
        return None

    def save(self, directory: Path) -> None:
        """Write files that both `load_tokenizer` and `transformers.AutoTokenizer` can load."""
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in {"tokenizer.json": self.to_json().encode(), self.file_name: self.serialized_model}.items():
            write_atomically(directory / name, content)
        templates = (
            {DEFAULT_TEMPLATE_NAME: self.chat_template} if self.chat_template else {}
        ) | self.named_chat_templates
        write_chat_templates(directory, templates)
        config = self.template_variables | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "split_special_tokens": not templates,  # a chat template renders special tokens as text
            "clean_up_tokenization_spaces": False,
        }
        write_atomically(directory / "tokenizer_config.json", json.dumps(config, indent=1))
        metadata = {"file": self.file_name, "names": self.special_tokens}
        write_versioned_json(directory / METADATA_FILE, FORMAT_VERSION, metadata)

    @abstractmethod
    def _encode(self, texts: list[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def _encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Convert token ids to text, skipping special tokens."""

    @abstractmethod
    def get_token_bytes(self) -> list[bytes]:
        """Return the UTF-8 text of each token id, including its leading space if it has one."""

    @abstractmethod
    def get_prompt_prefix(self) -> list[int]:
        """Return the special ids that precede the prompt of a causal model."""

    @abstractmethod
    def _append_special_tokens(self, tokens: Sequence[str]) -> "Tokenizer": ...

    @abstractmethod
    def to_json(self) -> str:
        """Serialize this tokenizer in the Hugging Face `tokenizer.json` format."""
