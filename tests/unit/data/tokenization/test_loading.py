"""Tokenizer directories that are refused, and those that keep their stored ids."""

import json

import pytest
import sentencepiece

from pretrain.data.tokenization.huggingface import HuggingFaceTokenizer
from pretrain.data.tokenization.loading import load_tokenizer
from pretrain.errors import UserError
from tests.support.tokenizer_layouts import build_definition, train_sentencepiece_model, write_layout

CONFIG = "tokenizer_config.json"
BYTE_LEVEL = {"tokenizer.json": build_definition("byte-level").encode()}
GPT2 = {"tokenizer_class": "GPT2Tokenizer"}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (BYTE_LEVEL | {CONFIG: {"tokenizer_class": "PhobertTokenizer"}}, f"{CONFIG} sets tokenizer_class=Phobert"),
        (BYTE_LEVEL | {CONFIG: {"tokenizer_class": "BertTokenizer"}}, "tokenizer.json has a BPE model"),
        (BYTE_LEVEL | {CONFIG: {"fix_mistral_regex": True}}, f"{CONFIG} sets fix_mistral_regex"),
        (BYTE_LEVEL | {CONFIG: GPT2, "config.json": {"model_type": "glm"}}, "model_type=glm in .*config.json"),
        (BYTE_LEVEL | {"added_tokens.json": {"new": 9000}}, "added_tokens.json gives 'new' the id 9000"),
        (BYTE_LEVEL | {"special_tokens_map.json": b"{"}, "Cannot read .*special_tokens_map.json"),
        (BYTE_LEVEL | {CONFIG: {"chat_template": [{"name": "default"}]}}, f"chat_template in .*{CONFIG}"),
        (BYTE_LEVEL | {CONFIG: {"chat_template": {"a/b": "text"}}}, "'a/b' .* is not a valid file name"),
        ({"vocab.json": {"a": 0}, CONFIG: GPT2}, "vocab.json needs a merges.txt"),
        ({"vocab.json": {"a": 0}, "merges.txt": b"a b c", CONFIG: GPT2}, "Check vocab.json, merges.txt"),
        ({"vocab.txt": b"[UNK]\n[CLS]\n[SEP]"}, f"vocab.txt needs a {CONFIG}"),
        ({"tokenizer.model": b"IQ== 0\n", CONFIG: LLAMA}, "Check tokenizer.model"),
        (
            {"tokenizer.json": {"model": {"vocab": {"a": 0}, "merges": []}}, CONFIG: LLAMA},
            "tokenizer.json has no byte tokens",
        ),
    ],
)
def test_load_tokenizer_unsupported_layout_names_file(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load_tokenizer(write_layout(tmp_path, files))


def test_load_tokenizer_xlm_roberta_offsets_ids_and_version_1_does_not(tmp_path):
    model = train_sentencepiece_model("unigram")
    write_layout(tmp_path, {"sentencepiece.bpe.model": model, "config.json": {"model_type": "xlm-roberta"}})
    ids = sentencepiece.SentencePieceProcessor(model_proto=model).encode("river stone")
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("river stone") == [token_id + 1 for token_id in ids]
    version_1_tokenizer = load_tokenizer(tmp_path, use_version_1=True)
    assert version_1_tokenizer.encode("river stone") == ids
    assert version_1_tokenizer.serialized_model == model


def test_load_tokenizer_version_1_accepts_unsupported_class(tmp_path):
    write_layout(tmp_path, BYTE_LEVEL | {CONFIG: {"tokenizer_class": "AlbertTokenizer", "chat_template": "A"}})
    tokenizer = load_tokenizer(tmp_path, use_version_1=True)
    assert tokenizer.fingerprint == HuggingFaceTokenizer(BYTE_LEVEL["tokenizer.json"], {}).fingerprint
    assert tokenizer.chat_template == "A"


def test_load_tokenizer_nonstandard_file_name_ignores_unrelated_config(tmp_path):
    model = train_sentencepiece_model("unigram")
    write_layout(tmp_path, {"corpus.model": model, "config.json": b"// not JSON"})
    assert load_tokenizer(tmp_path / "corpus.model").serialized_model == model


def test_load_tokenizer_consistent_files_keep_fingerprint_of_model_file(tmp_path):
    write_layout(tmp_path, BYTE_LEVEL | {CONFIG: {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}})
    assert load_tokenizer(tmp_path).fingerprint == HuggingFaceTokenizer(BYTE_LEVEL["tokenizer.json"], {}).fingerprint


def test_load_tokenizer_processor_file_provides_chat_template(tmp_path):
    write_layout(tmp_path, BYTE_LEVEL | {"chat_template.json": {"chat_template": "A"}})
    assert load_tokenizer(tmp_path).chat_template == "A"


def test_load_tokenizer_unknown_token_as_padding_is_still_produced(tmp_path):
    definition = build_definition("wordpiece")
    options = {"unk_token": "[UNK]", "pad_token": "[UNK]"}
    tokenizer = load_tokenizer(write_layout(tmp_path, {"tokenizer.json": definition.encode(), CONFIG: options}))
    assert tokenizer.encode("漢") == [tokenizer.unknown_id] == [json.loads(definition)["model"]["vocab"]["[UNK]"]]
