"""Tokenizer directories give the ids and chat templates that `transformers.AutoTokenizer` gives."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pretrain.data.tokenization.loading import load_tokenizer
from tests.support.tokenizer_layouts import (
    FAMILIES,
    SENTENCES,
    build_definition,
    generate_layouts,
    generate_texts,
    write_layout,
)

SPECIAL_FRAGMENTS = ["</s>", "<s>", "<|end|>", "<extra>", "<image>", "<new_pad>", "<control>", "<mask>"]
SPECIAL_TEXT = "".join(
    f"a {token} b{token}c" for token in [*SPECIAL_FRAGMENTS, "Newword", "newword", "<tool>", "<sep>"]
)


def assert_same_ids(tokenizer, reference, texts):
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    prefix, suffix = (template := tokenizer.get_special_token_template()).prefix, template.suffix
    omitted_tokens = reference.get_vocab().keys() - set(tokenizer.pieces)  # class defaults that no file declares
    for text in texts:
        for token in omitted_tokens:
            text = text.replace(token, "")
        expected = reference.encode(text)
        assert backend.encode(text).ids == expected
        assert backend.encode(text, "a b").ids == reference.encode(text, "a b")
        if not any(token in text for token in SPECIAL_FRAGMENTS):  # `encode` treats those as ordinary text
            assert [*prefix, *tokenizer.encode(text), *suffix] == expected


@pytest.mark.parametrize("model_type", FAMILIES)
@settings(max_examples=20)
@given(data=st.data(), texts=st.lists(generate_texts() | generate_texts(SPECIAL_FRAGMENTS), min_size=4, max_size=4))
def test_load_tokenizer_any_layout_matches_auto_tokenizer(tmp_path_factory, model_type, data, texts):
    directory = write_layout(tmp_path_factory.mktemp("layout"), data.draw(generate_layouts(model_type)))
    texts = [*texts, SPECIAL_TEXT, " " + " ".join(SENTENCES[-4:]) + "  1 漢字 e\u0301 ﬁ Newword <tool> "]
    tokenizer, reference = load_tokenizer(directory), AutoTokenizer.from_pretrained(directory)
    assert_same_ids(tokenizer, reference, texts)
    assert reference.eos_token_id in (None, tokenizer.special_ids.eos) or reference.eos_token not in tokenizer.pieces
    vocabulary = reference.get_vocab()
    assert [vocabulary[piece] for piece in tokenizer.pieces] == list(range(tokenizer.vocab_size))
    omitted_tokens = vocabulary.keys() - set(tokenizer.pieces)
    assert not omitted_tokens & {"Newword", "<tool>", "<|end|>", "<extra>", "<image>", "<new_pad>"}
    variables = {name: token for name, token in reference.special_tokens_map.items() if token in tokenizer.pieces}
    assert variables.items() <= tokenizer.template_variables.items()

    tokenizer.save(directory / "saved")
    restored = load_tokenizer(directory / "saved")
    assert (restored.fingerprint, restored.template_variables) == (tokenizer.fingerprint, tokenizer.template_variables)
    assert load_tokenizer(directory).fingerprint == tokenizer.fingerprint


NAMED_TEMPLATES = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
TEMPLATE_LAYOUTS = {
    "string": ("A", {}),
    "list": (NAMED_TEMPLATES, {}),
    "list without a default": (NAMED_TEMPLATES[1:], {}),
    "object": ({"default": "A", "rag": "B"}, {}),
    "file over list": (NAMED_TEMPLATES, {"chat_template.jinja": "Ç\n".encode()}),
    "directory": ("A", {"chat_template.jinja": b"C", "additional_chat_templates/tool_use.jinja": b"D"}),
    "directory without a default": ("A", {"additional_chat_templates/rag.jinja": b"D"}),
    "string over processor file": ("A", {"chat_template.json": {"chat_template": "E"}}),
}


@pytest.mark.parametrize(("entry", "files"), TEMPLATE_LAYOUTS.values(), ids=TEMPLATE_LAYOUTS)
def test_chat_templates_any_layout_survive_loading_and_saving(tmp_path, entry, files):
    options = {"tokenizer_class": "GPT2Tokenizer", "chat_template": entry}
    write_layout(
        tmp_path, files | {"tokenizer_config.json": options, "tokenizer.json": build_definition("byte-level").encode()}
    )
    expected = AutoTokenizer.from_pretrained(tmp_path).chat_template
    load_tokenizer(tmp_path).with_sentinel_tokens().save(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == expected
    templates = {"default": expected} if isinstance(expected, str) else expected
    restored = load_tokenizer(tmp_path / "saved")
    assert (restored.chat_template, restored.named_chat_templates) == (templates.pop("default", None), templates)
