"""Alignment between text and tokens in the NER and QA heads, with ideal model outputs."""

import string

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain import UserError
from pretrain.config.model import ModelConfig
from pretrain.conversion.head_metadata import get_default_template
from pretrain.data.finetuning.examples import Example
from pretrain.data.tokenization.loading import load_tokenizer
from pretrain.tasks.heads.base import HeadContext
from pretrain.tasks.heads.registry import load_heads
from pretrain.tasks.metrics.squad import Answer

EDGE_CASE_WORDS = ["river", "U.S.", "naïve", "e\u0301", "漢字", "🙂", "\u200b", "x" * 30, "[SEP]", "don't"]
TAGS = ["O", "B-X", "I-X"]


@pytest.fixture(scope="module", params=["sentencepiece", "wordpiece"])
def create_head(request, tokenizer, tmp_path_factory):
    if request.param == "wordpiece":  # its normalizer removes accents and zero-width characters
        directory = tmp_path_factory.mktemp("wordpiece")
        subwords = [f"##{letter}" for letter in string.ascii_lowercase]
        vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *subwords, *".'[]漢"]
        (directory / "vocab.txt").write_text("\n".join(vocabulary))
        (directory / "tokenizer_config.json").write_text("{}")
        tokenizer = load_tokenizer(directory)

    def create_head(name, seq_len, **head_config):
        head_class = load_heads()[name]
        model_config = ModelConfig(causal=False).resolve_sizes(tokenizer.vocab_size, seq_len)
        template = get_default_template(model_config, tokenizer, False)
        return head_class(head_class.Config(**head_config), HeadContext(model_config, tokenizer, template, seq_len, 1))

    return create_head


def build_ideal_ner_outputs(head, example, tag_count):
    return [(sequence, np.eye(tag_count)[sequence.per_token["targets"]]) for sequence in head.encode(example)]


@given(st.lists(st.tuples(st.sampled_from(EDGE_CASE_WORDS), st.sampled_from(TAGS)), min_size=1), st.integers(8, 40))
def test_ner_predict_with_any_length_gives_one_tag_per_word(create_head, tagged_words, seq_len):
    head = create_head("ner", seq_len, labels=TAGS)
    words, tags = map(list, zip(*tagged_words, strict=True))
    example = Example("", {"tokens": words, "tags": tags})
    outputs = build_ideal_ner_outputs(head, example, len(TAGS))
    assert max(len(sequence.ids) for sequence, _ in outputs) <= seq_len
    expected = [tag if head.tokenizer.encode(word) else "O" for word, tag in tagged_words]
    assert head.predict(example, outputs)["tags"] == expected


def test_ner_score_with_tokenless_entity_counts_false_negative(create_head):
    head = create_head("ner", 16, labels=["O", "B-X"])
    example = Example("", {"tokens": ["", *["river"] * 30, "stone"], "tags": ["B-X", *["O"] * 30, "B-X"]})
    assert head.score([example], [build_ideal_ner_outputs(head, example, 2)])["recall"] == 0.5


@given(
    st.lists(st.tuples(st.sampled_from(EDGE_CASE_WORDS), st.sampled_from([" ", "  ", "\n", " \t"])), min_size=1),
    st.data(),
)
def test_qa_predict_with_sliding_windows_recovers_answer(create_head, words_and_spaces, data):
    head = create_head("qa", 64, overlap=28, longest_answer=64)
    answer_index = data.draw(st.integers(0, len(words_and_spaces)))
    answer = data.draw(st.sampled_from(["stone", "Ünï  漢 go", "a.b"]))
    prefix = "".join(word + space for word, space in words_and_spaces[:answer_index])
    suffix = "".join(word + space for word, space in words_and_spaces[answer_index:])
    context = f"{prefix}{answer} {suffix}"
    example = Example("", {"question": "a", "context": context, "answers": [Answer(answer, len(prefix))]})
    sequences = head.encode(example)
    outputs = [(sequence, 9 * np.eye(len(sequence.ids))[sequence.per_sequence["ends"]].T) for sequence in sequences]
    prediction = head.predict(example, outputs)
    assert (prediction["answer"], prediction["start"]) == (answer, len(prefix))
    for sequence in sequences:
        offsets = sequence.metadata[1]
        contains_answer = offsets[0, 0] <= len(prefix) and offsets[-1, 1] >= len(prefix + answer)
        assert contains_answer or sequence.per_sequence["ends"] == [0, 0]


def test_qa_encode_with_wrong_offset_corrects_it_only_if_unambiguous(create_head):
    head = create_head("qa", 64)

    def encode_answer_span(context, start):
        example = Example("a.json, question 7", {"question": "a", "context": context, "answers": [Answer("go", start)]})
        return head.encode(example)[0].per_sequence["ends"]

    assert encode_answer_span("we go on", 0) == encode_answer_span("we go on", 3)
    assert head.warning_counts.total() == 1
    with pytest.raises(UserError, match=r"a.json, question 7: the answer 'go' is not at offset 20"):
        encode_answer_span("go" + " on" * 15 + " go", 20)
    with pytest.raises(UserError, match="is not in its context"):
        encode_answer_span("we stay", 3)
