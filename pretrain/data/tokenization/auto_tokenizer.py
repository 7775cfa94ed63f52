"""Load the tokenizer files of a Hugging Face directory with the result that `transformers.AutoTokenizer` gives."""

import base64
import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from pretrain.data.tokenization.added_tokens import (
    CONFIG_FILE,
    ROLES,
    AddedVocabulary,
    Token,
    create_token,
    read_optional_json,
    read_token_declarations,
)
from pretrain.data.tokenization.base import DEFAULT_SPECIAL_TOKENS
from pretrain.data.tokenization.huggingface import HuggingFaceTokenizer
from pretrain.data.tokenization.sentencepiece_conversion import (
    convert_sentencepiece,
    list_reserved_tokens,
    list_sentinels,
)
from pretrain.data.tokenization.tokenizer_classes import (
    CLASS_ALIASES,
    DEFAULT_CLASSES,
    GENERIC_CLASS,
    TOKENIZER_CLASSES,
    PipelineInputs,
    create_template,
)
from pretrain.errors import UserError

MODEL_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.txt",
    "vocab.json",
)
MERGES_FILE = "merges.txt"
_COMPONENTS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_EMPTY_DEFINITION = json.loads(tokenizers.Tokenizer(tokenizers.models.BPE()).to_str())
_CONVERSION_HINT = (
    "Load the tokenizer with transformers.AutoTokenizer, save its backend_tokenizer as tokenizer.json, and set "
    f"tokenizer_class to PreTrainedTokenizerFast in {CONFIG_FILE}."
)


class AutoTokenizerLoader:
    """Combines the model file of a directory with its tokenizer class, options and added tokens."""

    def __init__(self, directory: Path, model_file: Path | None = None) -> None:
        """Read the files. `model_file` defaults to the one that `transformers` selects.

        Raises:
            UserError: If a file is missing, or if the class or an option is unsupported.
        """
        self._directory, self._config_path = directory, directory / CONFIG_FILE
        self._options = read_optional_json(self._config_path)
        self._model_config = read_optional_json(directory / "config.json")
        self._class_name = self._resolve_class_name()
        self._path = model_file or self._find_model_file()
        self._content = self._path.read_bytes()
        if self._class_name == "Llama" and self._path.name == "tokenizer.json" and b'"ByteLevel"' in self._content:
            self._class_name = GENERIC_CLASS
        self._class = TOKENIZER_CLASSES.get(self._class_name)
        self._proto = ModelProto.FromString(self._content) if self._path.suffix == ".model" else None
        self._definition = self._read_definition()
        self._declarations = read_token_declarations(directory, self._options, self._definition["added_tokens"])
        for key in ("fast_tokenizer_files", "fix_mistral_regex", "init_inputs"):
            if self._options.get(key):
                raise UserError(f"{self._config_path} sets {key}, which is not supported. {_CONVERSION_HINT}")

    def build_tokenizer(self) -> HuggingFaceTokenizer:
        """Build the tokenizer. If `tokenizer.json` already defines it, that file determines the fingerprint."""
        named_tokens = self._get_named_tokens()
        added_tokens = self._build_added_tokens(named_tokens)
        role_tokens = {
            key.removesuffix("_token"): (token["content"], added_tokens[token["content"]]["id"])
            for key, token in named_tokens.items()
        }
        definition = self._definition | self._build_components(role_tokens)
        self._remove_unused_defaults(added_tokens, role_tokens, definition)
        if added_tokens != {token["content"]: token for token in definition["added_tokens"]}:
            definition["added_tokens"] = sorted(added_tokens.values(), key=lambda token: token["id"])

        is_unchanged = self._path.name == "tokenizer.json" and definition == self._definition
        model_type = self._model_config.get("model_type")
        if self._class and not is_unchanged and model_type and model_type not in DEFAULT_CLASSES:
            # For some model types, `transformers` overrides the declared class.
            problem = f"The tokenizer class for model_type={model_type} in {self._directory / 'config.json'} is unknown"
            raise UserError(f"{problem}. {_CONVERSION_HINT}")
        content = self._content if is_unchanged else json.dumps(definition, ensure_ascii=False).encode()
        if self._path.name == "vocab.txt":  # the library's serialization, on which stored fingerprints depend
            content = tokenizers.Tokenizer.from_buffer(content).to_str().encode()
        tokenizer = HuggingFaceTokenizer(content, self._assign_roles(role_tokens, definition["model"]))
        tokenizer.template_variables |= {key: token["content"] for key, token in named_tokens.items()}
        for key in self._declarations.disabled_names - {"eos_token"}:
            tokenizer.template_variables.pop(key, None)
        for key in [key for key, text in tokenizer.template_variables.items() if text not in tokenizer.pieces]:
            del tokenizer.template_variables[key]
        return tokenizer

    def _assign_roles(self, role_tokens: dict[str, tuple[str, int]], model: dict[str, Any]) -> dict[str, str]:
        """Return the token of each role, such that `Tokenizer` does not escape the model's unknown token."""
        roles = {role: text for role, (text, _) in role_tokens.items()}
        unknown_token = model.get("unk_token") if model.get("unk_id") is None else model["vocab"][model["unk_id"]][0]
        if unknown_token and not model.get("byte_fallback"):
            roles["unk"] = unknown_token
            if roles.get("pad") == unknown_token:
                del roles["pad"]
        elif not unknown_token and self._class_name != "Llama" and "unk_token" not in self._declarations.named:
            roles.pop("unk", None)
        return roles

    def _resolve_class_name(self) -> str:
        model_type = self._model_config.get("model_type")
        default_name = DEFAULT_CLASSES.get(model_type or "")
        declared_name = self._options.get("tokenizer_class") or self._model_config.get("tokenizer_class")
        if default_name and (not declared_name or default_name == GENERIC_CLASS or model_type == "qwen2"):
            return default_name
        if not declared_name:
            if model_type and model_type not in DEFAULT_CLASSES:
                problem = f"{self._config_path} has no tokenizer_class, and that of model_type={model_type} is unknown"
                raise UserError(f"{problem}. {_CONVERSION_HINT}")
            has_only_wordpiece = [name for name in MODEL_FILES if (self._directory / name).is_file()] == ["vocab.txt"]
            return "Bert" if has_only_wordpiece else GENERIC_CLASS
        name = declared_name.removesuffix("Fast").removesuffix("Tokenizer")
        name = CLASS_ALIASES.get(name, name)
        if name != GENERIC_CLASS and name not in TOKENIZER_CLASSES:
            path = self._config_path if self._options.get("tokenizer_class") else self._directory / "config.json"
            raise UserError(f"{path} sets tokenizer_class={declared_name}, which is not supported. {_CONVERSION_HINT}")
        return name

    def _find_model_file(self) -> Path:
        tokenizer_class = TOKENIZER_CLASSES.get(self._class_name)
        class_files = [tokenizer_class.vocabulary_file] if tokenizer_class else list(MODEL_FILES[2:4])
        names = dict.fromkeys(["tokenizer.json", "tokenizer.model", *class_files])
        for name in names:
            if (self._directory / name).is_file():
                return self._directory / name
        raise UserError(f"{self._directory} has no {' or '.join(names)}. {_CONVERSION_HINT}")

    def _read_definition(self) -> dict[str, Any]:
        """Return the model file in the format of `tokenizer.json`."""
        if self._path.name == "tokenizer.json":
            definition = {"added_tokens": []} | json.loads(self._content)
        elif self._proto:
            if self._class_name == "Camembert":
                raise UserError(f"{self._path} needs a tokenizer.json for CamembertTokenizer. {_CONVERSION_HINT}")
            named_tokens = read_token_declarations(self._directory, self._options, []).named
            definition = convert_sentencepiece(self._proto, self._class_name, self._options, named_tokens)
        elif not self._class:
            raise UserError(f"{self._path} needs a tokenizer_class in {self._config_path}. {_CONVERSION_HINT}")
        elif self._path.name == "vocab.txt":
            if not self._config_path.is_file():
                raise UserError(f"{self._path} needs a {CONFIG_FILE} in its directory, which specifies do_lower_case.")
            if not self._options.get("do_basic_tokenize", True):
                raise UserError(f"{self._config_path} sets do_basic_tokenize=false. Provide a tokenizer.json.")
            vocabulary = tokenizers.models.WordPiece.read_file(str(self._path))
            definition = _EMPTY_DEFINITION | {"model": {"type": "WordPiece", "vocab": _sort_by_id(vocabulary)}}
        else:
            if not (merges_path := self._directory / MERGES_FILE).is_file():
                raise UserError(f"{self._path} needs a {MERGES_FILE} in its directory.")
            vocabulary, merges = tokenizers.models.BPE.read_file(str(self._path), str(merges_path))
            definition = _EMPTY_DEFINITION | {
                "model": {"type": "BPE", "vocab": _sort_by_id(vocabulary), "merges": merges}
            }
        model = definition["model"]
        implied_type = "BPE" if "merges" in model else "Unigram" if isinstance(model["vocab"], list) else "WordPiece"
        if self._class and (model_type := model.get("type", implied_type)) != self._class.model_type:
            raise UserError(
                f"{self._path} has a {model_type} model, but {self._class_name}Tokenizer needs a "
                f"{self._class.model_type} model. Set tokenizer_class to PreTrainedTokenizerFast in {CONFIG_FILE}."
            )
        return definition

    def _get_named_tokens(self) -> dict[str, Token]:
        """Return the declared special tokens and the defaults of the class, with those of ROLES first."""
        defaults = self._class.default_tokens if self._class else {}
        if self._proto and not self._class:
            spec = self._proto.trainer_spec
            roles = [role for role in ("bos", "eos", "unk") if getattr(spec, f"{role}_id") >= 0]
            defaults = {role: getattr(spec, f"{role}_piece") for role in roles}
        keys = [f"{role}_token" for role in ROLES]
        tokens = {f"{role}_token": create_token(text) for role, text in defaults.items()} | self._declarations.named
        return {
            key: tokens[key] for key in [*keys, *tokens] if key in tokens.keys() - self._declarations.disabled_names
        }

    def _get_extra_tokens(self) -> list[Token]:
        if self._declarations.extra is not None:
            return self._declarations.extra
        tokens = (
            list_reserved_tokens(self._proto, self._class_name) if self._proto else self._declarations.fallback_extra
        )
        if tokens is None:
            tokens = list(map(create_token, self._class.default_extra_tokens if self._class else ()))
        if self._class_name == "T5":
            return [*tokens, *map(create_token, list_sentinels(self._options))]
        return tokens

    def _build_added_tokens(self, named_tokens: dict[str, Token]) -> dict[str, Token]:
        vocabulary = self._definition["model"]["vocab"]
        model_size = len(vocabulary)
        if isinstance(vocabulary, list):
            vocabulary = {text: token_id for token_id, (text, _) in enumerate(vocabulary)}
        added = AddedVocabulary(vocabulary, model_size)
        for token in [] if self._class else self._definition["added_tokens"]:
            added.add_token(token)
        named_texts = {token["content"] for token in named_tokens.values()}
        file_ids = {token["content"]: token["id"] for token in self._definition["added_tokens"]}
        for token_id, token in sorted(self._declarations.by_id.items()):
            text = token["content"]
            if text in added.tokens and create_token(added.tokens[text]) == token:
                continue
            flags = {"special": token["special"] or text in named_texts}
            if self._proto and not self._class and self._proto.normalizer_spec.add_dummy_prefix:
                flags["normalized"] = False
            is_from_model_file = file_ids.get(text) == token_id and "added_tokens_decoder" not in self._options
            path = self._path if is_from_model_file else self._directory / self._declarations.source_file
            added.add_declared_token(token | flags, token_id, path)
        for token in [*named_tokens.values(), *self._get_extra_tokens()]:
            if self._class_name == "Qwen2":  # it resets the flags
                added.add_token(create_token(token["content"]))
            elif token["content"] not in added.tokens:
                added.add_token(token)
        return added.tokens

    def _remove_unused_defaults(
        self, added_tokens: dict[str, Token], role_tokens: dict[str, tuple[str, int]], definition: dict[str, Any]
    ) -> None:
        """Remove the last ids if only a default of the class created them. A model has no embeddings for them."""
        declarations = self._declarations
        declared_tokens = [*declarations.named.values(), *declarations.by_id.values(), *definition["added_tokens"]]
        declared_tokens += [*(declarations.extra or []), *(declarations.fallback_extra or [])]
        required_texts = {token["content"] for token in declared_tokens}
        if "eos" in role_tokens and not required_texts & added_tokens.keys() & set(DEFAULT_SPECIAL_TOKENS["eos"]):
            required_texts.add(role_tokens["eos"][0])
        post_processor = json.dumps(definition.get("post_processor"))
        for token in sorted(added_tokens.values(), key=lambda token: -token["id"]):
            text = token["content"]
            is_required = text in required_texts or json.dumps(text) in post_processor
            if is_required or token["id"] < len(definition["model"]["vocab"]):
                break
            del added_tokens[text]

    def _build_components(self, role_tokens: dict[str, tuple[str, int]]) -> dict[str, Any]:
        """Return the entries of `tokenizer.json` that the class and the options change."""
        components = {name: self._definition.get(name) for name in _COMPONENTS}
        pipeline = tokenizers.Tokenizer.from_str(json.dumps(_EMPTY_DEFINITION | components))
        original = json.loads(pipeline.to_str())
        # Most classes take the post-processor from `tokenizer.json`.
        if self._path.name != "tokenizer.json" or self._class_name in ("GPTNeoX", "CodeLlama"):
            pipeline.post_processor = self._create_post_processor(role_tokens)
        model_options = {}
        if self._class:
            inputs = PipelineInputs(self._options, role_tokens, _find_charsmap(original["normalizer"]))
            try:
                model_options = self._class.configure(pipeline, inputs)
            except KeyError as error:
                raise UserError(f"{self._config_path} needs a {error.args[0]}_token that is not null.") from error
        rebuilt = json.loads(pipeline.to_str())
        changes = {name: rebuilt[name] for name in _COMPONENTS if _describe(rebuilt[name]) != _describe(original[name])}
        if changes.keys() == {"decoder"} and original["decoder"]:
            changes = {}  # a decoder does not affect ids
        model = self._definition["model"]
        if any((model.get(key) or None) != (value or None) for key, value in model_options.items()):
            changes["model"] = model | model_options
        if self._class_name == "Llama" and "<0x00>" not in model["vocab"]:
            raise UserError(
                f"{self._path} has no byte tokens, so LlamaTokenizer would delete unknown characters. Set "
                f"tokenizer_class to PreTrainedTokenizerFast in {CONFIG_FILE}."
            )
        return changes

    def _create_post_processor(
        self, role_tokens: dict[str, tuple[str, int]]
    ) -> tokenizers.processors.PostProcessor | None:
        options = {"add_bos_token": self._class_name == "CodeLlama"}
        if self._path.name != "tokenizer.json":  # `transformers` ignores these two options if that file exists
            options |= self._options
        roles = [role for role in ("bos", "eos") if options.get(f"add_{role}_token") and role in role_tokens]
        parts = ["{bos}"] * ("bos" in roles) + ["$A"] + ["{eos}"] * ("eos" in roles)
        pair = " ".join([*parts, *(f"{part.replace('$A', '$B')}:1" for part in parts)])
        return create_template(" ".join(parts), pair, **{role: role_tokens[role] for role in roles}) if roles else None


def _sort_by_id(vocabulary: dict[str, int]) -> dict[str, int]:
    """Return `vocabulary` in a deterministic order, which the fingerprint requires."""
    return dict(sorted(vocabulary.items(), key=lambda item: (item[1], item[0])))


def _describe(component: dict[str, Any] | None) -> str:
    """Serialize a component without `trim_offsets`, which does not affect ids."""
    return re.sub(r'"trim_offsets": \w+', "", json.dumps(component))


def _find_charsmap(normalizer: dict[str, Any] | None) -> bytes:
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    return next(
        (base64.b64decode(step["precompiled_charsmap"]) for step in steps if step["type"] == "Precompiled"), b""
    )
