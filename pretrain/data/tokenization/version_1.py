"""Load tokenizer files as format version 1 did, so that its runs and token stores keep their ids and fingerprints."""

from pathlib import Path

from tokenizers import BertWordPieceTokenizer

from pretrain.data.tokenization.added_tokens import (
    ADDED_TOKENS_FILE,
    CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    read_optional_json,
)
from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.huggingface import HuggingFaceTokenizer
from pretrain.data.tokenization.sentencepiece import SentencePieceTokenizer
from pretrain.data.tokenization.template_files import CHAT_TEMPLATE_FILE


def load_version_1_tokenizer(model_file: Path) -> Tokenizer:
    """Load `model_file` with its own pipeline, and with the special token roles that its directory declares."""
    config = read_optional_json(model_file.with_name(CONFIG_FILE))
    roles = {
        key.removesuffix("_token"): token["content"] if isinstance(token, dict) else token
        for values in (read_optional_json(model_file.with_name(SPECIAL_TOKENS_FILE)), config)
        for key, token in values.items()
        if key.endswith("_token") and isinstance(token, str | dict)
    }
    tokenizer: Tokenizer
    if model_file.name == "vocab.txt":
        backend = BertWordPieceTokenizer(
            str(model_file),
            lowercase=config.get("do_lower_case", True),
            strip_accents=config.get("strip_accents"),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        )
        token_to_id = read_optional_json(model_file.with_name(ADDED_TOKENS_FILE))
        backend.add_tokens(sorted(token_to_id, key=token_to_id.__getitem__))
        tokenizer = HuggingFaceTokenizer(backend.to_str().encode(), roles)
    else:
        tokenizer = load_model_file(model_file, roles)
    if (template_path := model_file.with_name(CHAT_TEMPLATE_FILE)).is_file():
        tokenizer.chat_template = template_path.read_text("utf-8")
    elif isinstance(config.get("chat_template"), str):
        tokenizer.chat_template = config["chat_template"]
    return tokenizer


def load_model_file(path: Path, roles: dict[str, str]) -> Tokenizer:
    """Load a `tokenizer.json` or a SentencePiece model as it is, with the special token of each role in `roles`."""
    tokenizer_class = HuggingFaceTokenizer if path.suffix == ".json" else SentencePieceTokenizer
    return tokenizer_class(path.read_bytes(), roles)
