"""Load a tokenizer from a file, a directory or the Hugging Face Hub, or train one."""

from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from pretrain.config.data import TokenizerConfig
from pretrain.data.tokenization.added_tokens import (
    ADDED_TOKENS_FILE,
    CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    get_named_tokens,
    read_optional_json,
)
from pretrain.data.tokenization.auto_tokenizer import MERGES_FILE, MODEL_FILES, AutoTokenizerLoader
from pretrain.data.tokenization.base import FORMAT_VERSION, METADATA_FILE, Tokenizer
from pretrain.data.tokenization.sentencepiece import train_sentencepiece
from pretrain.data.tokenization.template_files import (
    CHAT_TEMPLATE_FILE,
    DEFAULT_TEMPLATE_NAME,
    NAMED_TEMPLATE_DIRECTORY,
    PROCESSOR_TEMPLATE_FILE,
    read_chat_templates,
)
from pretrain.data.tokenization.version_1 import load_model_file, load_version_1_tokenizer
from pretrain.data.tokenization.word_level import SPECIAL_TOKENS, train_word_tokenizer
from pretrain.errors import UserError
from pretrain.utils.files import read_versioned_json
from pretrain.utils.hub import resolve_model_path

_OPTION_FILES = (CONFIG_FILE, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE)
_TEMPLATE_FILES = (CHAT_TEMPLATE_FILE, PROCESSOR_TEMPLATE_FILE, f"{NAMED_TEMPLATE_DIRECTORY}/*.jinja")
TOKENIZER_FILES = (*MODEL_FILES, MERGES_FILE, "config.json", *_OPTION_FILES, *_TEMPLATE_FILES, METADATA_FILE)
_FORMAT_ERRORS = (OSError, ValueError, RuntimeError, KeyError, TypeError, DecodeError)


def train_tokenizer(texts: Sequence[str], config: TokenizerConfig) -> Tokenizer:
    """Train a tokenizer of type `config.kind`. Raise UserError if `texts` is insufficient for `config`."""
    if config.kind != "word":
        return train_sentencepiece(texts, config.kind, config.vocab_size)
    tokenizer = train_word_tokenizer(texts, config.vocab_size, config.min_count)
    if tokenizer.vocab_size == len(SPECIAL_TOKENS):
        raise UserError(f"No word occurs tokenizer.min_count={config.min_count} times. Lower it, or provide more text.")
    return tokenizer


def load_tokenizer(name: str | Path, *, use_version_1: bool = False) -> Tokenizer:
    """Load a tokenizer. Hugging Face files give the same ids as in `transformers.AutoTokenizer`.

    Args:
        name: A model file, a directory that contains one, a run directory, a token store or a Hub name.
        use_version_1: Load Hugging Face files as version 1 runs and token stores did: the model file alone, for any
            tokenizer class, and without named chat templates.

    Raises:
        UserError: If `name` does not exist or has no supported tokenizer.
    """
    path = resolve_model_path(name, TOKENIZER_FILES)
    if (path / "tokenizer" / METADATA_FILE).is_file():
        path /= "tokenizer"
    directory = path if (path / METADATA_FILE).is_file() or path.is_dir() else path.parent
    try:
        if (path / METADATA_FILE).is_file():
            tokenizer = _load_saved_tokenizer(path)
        else:
            model_file = _find_model_file(path) if directory == path else path
            if use_version_1 and model_file.name != "vocab.json":  # version 1 did not read that file
                return load_version_1_tokenizer(model_file)
            tokenizer = _import_tokenizer(model_file, is_directory=directory == path)
        tokenizer.named_chat_templates = read_chat_templates(directory)
    except Exception as error:
        if type(error) is not Exception and not isinstance(error, _FORMAT_ERRORS):  # `tokenizers` raises the base class
            raise
        if directory == path:
            file_names = ", ".join(file_name for file_name in TOKENIZER_FILES if (path / file_name).is_file())
            raise UserError(f"A tokenizer file in {name} is invalid ({error}). Check {file_names}.") from error
        raise UserError(f"{name} is not a SentencePiece model or a tokenizer.json ({error}).") from error
    tokenizer.chat_template = tokenizer.named_chat_templates.pop(DEFAULT_TEMPLATE_NAME, None)
    return tokenizer


def _load_saved_tokenizer(directory: Path) -> Tokenizer:
    metadata = read_versioned_json(directory / METADATA_FILE, FORMAT_VERSION)
    tokenizer = load_model_file(directory / metadata["file"], metadata["names"])
    if named_tokens := get_named_tokens(read_optional_json(directory / CONFIG_FILE)):
        tokenizer.template_variables = {key: token["content"] for key, token in named_tokens.items()}
    return tokenizer


def _import_tokenizer(model_file: Path, is_directory: bool) -> Tokenizer:
    directory = model_file.parent
    # The other files of a directory describe only a model file with a standard name, and never one that `save` wrote.
    if model_file.name not in MODEL_FILES or (directory / METADATA_FILE).is_file():
        return load_version_1_tokenizer(model_file)
    has_options = any((directory / name).is_file() for name in _OPTION_FILES)
    has_options = has_options or "model_type" in read_optional_json(directory / "config.json")
    if not has_options and not model_file.name.startswith("vocab."):
        return load_version_1_tokenizer(model_file)
    return AutoTokenizerLoader(directory, None if is_directory else model_file).build_tokenizer()


def _find_model_file(directory: Path) -> Path:
    for name in MODEL_FILES:
        if (directory / name).is_file():
            return directory / name
    raise UserError(
        f"{directory} has no tokenizer.json or SentencePiece model. To create one, load the directory with "
        "transformers.AutoTokenizer and call save_pretrained."
    )
