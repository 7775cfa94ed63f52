"""The special and added tokens of a Hugging Face directory, merged from its files as `transformers` merges them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pretrain.errors import UserError
from pretrain.utils.files import read_json

CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
"""In the order in which the tokens that a vocabulary lacks get their ids."""

Token = dict[str, Any]
"""An entry of `added_tokens` in `tokenizer.json`, with or without its id."""


def create_token(value: str | dict[str, Any], **overrides: bool) -> Token:
    """Complete the flags of a token. One that is given as a string is special."""
    fields = ({"content": value, "special": True} if isinstance(value, str) else value) | overrides
    flags = {name: bool(fields.get(name)) for name in ("single_word", "lstrip", "rstrip", "special")}
    return {"content": fields["content"], "normalized": fields.get("normalized", not flags["special"]), **flags}


def read_optional_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, or return an empty one if the file does not exist."""
    return read_json(path) if path.is_file() else {}


def get_named_tokens(config: dict[str, Any]) -> dict[str, Token]:
    """Return the special tokens that have a name in `config`, by that name, such as "eos_token"."""
    values = {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(extra_tokens := config.get("extra_special_tokens"), dict):
        values |= extra_tokens
    return {
        key: create_token(value, special=True)
        for key, value in values.items()
        if value and isinstance(value, str | dict)
    }


@dataclass
class TokenDeclarations:
    """The tokens that the files of a directory declare."""

    named: dict[str, Token]
    disabled_names: set[str]
    """The names that are set to null, which removes the default of the tokenizer class."""
    extra: list[Token] | None
    """The unnamed special tokens. If None, `fallback_extra` applies."""
    fallback_extra: list[Token] | None = None
    by_id: dict[int, Token] = field(default_factory=dict)
    source_file: str = CONFIG_FILE
    """The file that gives the ids in `by_id`."""


def read_token_declarations(directory: Path, config: dict[str, Any], file_tokens: list[Token]) -> TokenDeclarations:
    """Merge `config`, which is `tokenizer_config.json`, with the older files and `tokenizer.json`'s `file_tokens`."""
    # `added_tokens_decoder` supersedes the other files.
    has_decoder = "added_tokens_decoder" in config
    token_map = {} if has_decoder else read_optional_json(directory / SPECIAL_TOKENS_FILE)
    named = get_named_tokens(config | token_map) | get_named_tokens({"extra_special_tokens": config.get(_EXTRA_KEY)})
    disabled_names = {key for key, value in (config | token_map).items() if value is None}
    extra = _get_token_list(config, _EXTRA_KEY) or _get_token_list(config, _ADDITIONAL_KEY)
    if (map_extra := _get_token_list(token_map, _EXTRA_KEY)) is not None:
        extra = [*(extra or []), *map_extra]
    elif extra is None and config.get(_EXTRA_KEY) == []:
        extra = []
    declarations = TokenDeclarations(named, disabled_names, extra, _get_token_list(token_map, _ADDITIONAL_KEY))
    if has_decoder:
        declarations.by_id = {int(key): create_token(token) for key, token in config["added_tokens_decoder"].items()}
        return declarations
    role_tokens = [token for key, token in named.items() if key.removesuffix("_token") in ROLES]
    special_texts = {token["content"] for token in [*role_tokens, *(extra or [])]}
    for text, token_id in read_optional_json(directory / ADDED_TOKENS_FILE).items():
        declarations.by_id[token_id] = create_token(text, special=text in special_texts)
        declarations.source_file = ADDED_TOKENS_FILE
    declarations.by_id |= {token["id"]: create_token(token) for token in file_tokens}
    return declarations


_EXTRA_KEY, _ADDITIONAL_KEY = "extra_special_tokens", "additional_special_tokens"


def _get_token_list(config: dict[str, Any], key: str) -> list[Token] | None:
    return list(map(create_token, config[key])) if isinstance(config.get(key), list) else None


class AddedVocabulary:
    """Assigns ids to added tokens as `tokenizers` does: the id in the model's vocabulary, or else the next one."""

    def __init__(self, vocabulary: dict[str, int], model_size: int) -> None:
        self.tokens: dict[str, Token] = {}
        self._vocabulary, self._next_id = vocabulary, model_size

    def add_token(self, token: Token) -> int:
        """Add `token`, or replace the flags of the added token with the same text. Return its id."""
        text = token["content"]
        token_id = self.tokens[text]["id"] if text in self.tokens else self._vocabulary.get(text, self._next_id)
        self._next_id = max(self._next_id, token_id + 1)
        self.tokens[text] = token | {"id": token_id}
        return token_id

    def add_declared_token(self, token: Token, declared_id: int, path: Path) -> None:
        """Add a token to which the file `path` gives an id. Raise UserError if it gets another id."""
        if (token_id := self.add_token(token)) != declared_id:
            raise UserError(
                f"{path} gives {token['content']!r} the id {declared_id}, but the vocabulary gives it the id "
                f"{token_id}. Use tokenizer files that were saved together."
            )
