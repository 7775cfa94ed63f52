"""Training, loading, encoding and text segmentation, for every supported type of tokenizer."""

import json

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import pretrain
from pretrain import UserError
from pretrain.data.tokenization.huggingface import HuggingFaceTokenizer
from pretrain.data.tokenization.loading import load_tokenizer
from pretrain.data.tokenization.segmentation import TextSegmenter
from pretrain.data.tokenization.sentencepiece import train_sentencepiece
from pretrain.demo import topics
from tests.support.corpus import generate_document, read_segments
from tests.support.runs import TINY_OVERRIDES

TOKENIZER_NAMES = ["bpe", "unigram", "default_sentencepiece", "wordpiece", "byte_level"]
TRAINING_TEXTS = [*list(topics.values())[:25], *(generate_document(seed) for seed in range(20))]
SPECIAL_TOKEN_TEXT = "a <s> b </s><pad> [CLS][SEP] [MASK] <unk> <0x41> <|endoftext|>"
FRAGMENTS = [" ", "  ", "    ", "\n", "\t", "the", "object", "річка", "Ђ", "🙂", "ﬁ", "é", "==", "*"]
TEXT_STRATEGY = st.lists(
    st.sampled_from(FRAGMENTS + SPECIAL_TOKEN_TEXT.split())
    | st.text(st.characters(codec="utf-8", exclude_characters="\u2581"), max_size=4)
).map("".join)


@pytest.fixture(scope="module")
def tokenizer_paths(tmp_path_factory):
    """The path of each of TOKENIZER_NAMES. All but "bpe" and "unigram" are trained directly with their library."""
    directory = tmp_path_factory.mktemp("tokenizers")
    wordpiece = tokenizers.BertWordPieceTokenizer(strip_accents=False)
    wordpiece.train_from_iterator(TRAINING_TEXTS, 900, show_progress=False)
    wordpiece.enable_truncation(16)
    wordpiece.enable_padding(length=16)
    wordpiece.save(str(directory / "wordpiece.json"))
    byte_level = tokenizers.ByteLevelBPETokenizer()
    byte_level.train_from_iterator(TRAINING_TEXTS, 900, show_progress=False, special_tokens=["<|endoftext|>"])
    byte_level.save(str(directory / "byte_level.json"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in TRAINING_TEXTS for line in text.splitlines()),
        model_prefix=directory / "default_sentencepiece",
        vocab_size=500,
        character_coverage=1,
        minloglevel=2,
    )
    for model_type in ("bpe", "unigram"):
        train_sentencepiece(TRAINING_TEXTS, model_type, 900).save(directory / model_type)
    return {path.stem: path for path in directory.iterdir() if path.suffix != ".vocab"}


@pytest.fixture(scope="module")
def tokenizers_by_name(tokenizer_paths):
    return {name: load_tokenizer(path) for name, path in tokenizer_paths.items()}


@given(text=TEXT_STRATEGY, name=st.sampled_from(["bpe", "unigram"]))
def test_trained_tokenizer_round_trips_any_text(tokenizers_by_name, text, name):
    tokenizer = tokenizers_by_name[name]
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not tokenizer.is_special[ids].any()


def test_saved_bpe_tokenizer_in_transformers_gives_same_ids(tokenizer_paths, tokenizers_by_name):
    tokenizer = tokenizers_by_name["bpe"]
    reference = AutoTokenizer.from_pretrained(tokenizer_paths["bpe"])

    @given(TEXT_STRATEGY)
    def assert_same_encoding(text):
        assert reference(text).input_ids == tokenizer.encode(text)
        assert reference.decode(tokenizer.encode(text)) == text

    assert_same_encoding()
    assert reference(list(topics.values())).input_ids == [tokenizer.encode(text) for text in topics.values()]
    assert (reference.bos_token_id, reference.eos_token_id, reference.mask_token_id, len(reference)) == (2, 3, 6, 900)


@pytest.mark.parametrize("name", TOKENIZER_NAMES)
def test_encode_with_literal_special_tokens_gives_no_special_ids(tokenizers_by_name, name):
    tokenizer = tokenizers_by_name[name]
    ids = np.array(tokenizer.encode(SPECIAL_TOKEN_TEXT))
    assert set(ids[tokenizer.is_special[ids]]) <= {tokenizer.special_ids.unk}


def test_encode_with_special_token_in_ordinary_vocabulary_gives_its_characters():
    vocabulary = [("<unk>", 0.0), ("</s>", 0.0), *((character, -5.0) for character in "</s>a")]
    serialized_model = tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, 0)).to_str().encode()
    assert HuggingFaceTokenizer(serialized_model, {}).encode("a</s>") == [6, 2, 3, 4, 5]


@pytest.mark.parametrize("name", TOKENIZER_NAMES)
def test_prepare_with_long_document_matches_library_ids(tokenizer_paths, tmp_path, name):
    text = "\n\n".join(TRAINING_TEXTS)
    (tmp_path / "long.txt").write_text(text)
    overrides = {"tokenizer.path": tokenizer_paths[name], "data.holdout": 0}
    store = pretrain.prepare("gpt2-tiny", tmp_path / "long.txt", tmp_path / "store", overrides)
    if tokenizer_paths[name].suffix == ".json":
        reference = tokenizers.Tokenizer.from_file(str(tokenizer_paths[name]))
        reference.no_truncation()
        expected = reference.encode(text, add_special_tokens=False).ids
    else:
        expected = sentencepiece.SentencePieceProcessor(model_proto=store.tokenizer.serialized_model).encode(text)
    [(ids, _)] = read_segments(store, "train")
    if name in ("unigram", "default_sentencepiece"):
        # Rounding errors break ties in the Viterbi search, and they depend on the preceding text.
        assert store.tokenizer.decode(ids) == store.tokenizer.decode(expected)
        assert len(ids) < 1.001 * len(expected)
    else:
        assert ids == expected


@pytest.mark.parametrize("name", TOKENIZER_NAMES)
def test_find_sentence_starts_in_latin_and_cyrillic_skips_abbreviations(tokenizers_by_name, name):
    expected = ["Mr. Stone met A. Smith at 3.5 miles.", " Was it late?", " Річка тече на вул. Садовій!", " Город спит."]
    tokenizer = tokenizers_by_name[name]
    starts = TextSegmenter(tokenizer).find_sentence_starts(np.array(tokenizer.encode("".join(expected))))
    assert starts.tolist() == [len(tokenizer.encode("".join(expected[:count]))) for count in (1, 2, 3)]


@pytest.mark.parametrize(
    "expected",
    [
        ['He said "Stop."', "\n«Ђак иде.»", " — Так, іде…", " É verdade, e.g. this one."],
        ["A heading", "\n\nSome text, and. more of it"],
        ["all lower case .", " still two sentences"],
        ["这是一句。", "这是另一句。"],
    ],
    ids=["quotes", "heading", "lowercase", "chinese"],
)
def test_find_sentence_starts_in_edge_cases_splits_at_sentences(tokenizers_by_name, expected):
    tokenizer = tokenizers_by_name["bpe"]
    ids = np.array(tokenizer.encode("".join(expected)))
    sentences = np.split(ids, TextSegmenter(tokenizer).find_sentence_starts(ids))
    assert list(map(tokenizer.decode, sentences)) == expected


@pytest.mark.parametrize("name", ["default_sentencepiece", "byte_level"])
def test_with_mask_token_without_one_appends_it(tokenizers_by_name, name):
    original = tokenizers_by_name[name]
    extended = original.with_mask_token()
    assert (original.special_ids.mask, extended.special_ids.mask) == (None, original.vocab_size)
    assert extended.encode(SPECIAL_TOKEN_TEXT) == original.encode(SPECIAL_TOKEN_TEXT)


def test_prepare_with_unknown_tokens_logs_their_count(tokenizer_paths, tmp_path, caplog):
    (tmp_path / "a.txt").write_text("the object 🙂")
    overrides = {"tokenizer.path": tokenizer_paths["wordpiece"]}
    pretrain.prepare("gpt2-tiny", tmp_path / "a.txt", tmp_path / "store", overrides)
    assert "1 tokens (33.33%) are out of vocabulary" in caplog.text


def test_load_tokenizer_with_tokenizer_config_uses_its_special_tokens(tokenizer_paths, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(tokenizer_paths["wordpiece"].read_bytes())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "[PAD]"}, "bos_token": None}))
    assert load_tokenizer(tmp_path).special_ids[:4] == (2, 0, 2, 3)


def test_learned_token_equal_to_default_special_token_is_not_special():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "</s>": 1}, "<s>"))
    backend.add_special_tokens(["<|endoftext|>"])
    tokenizer = HuggingFaceTokenizer(backend.to_str().encode(), {})
    assert (tokenizer.special_ids.bos, tokenizer.special_ids.eos, tokenizer.encode("</s>")) == (2, 2, [1])


@pytest.mark.parametrize("file_name", ["a.model", "a.json"])
def test_load_tokenizer_with_missing_or_invalid_file_raises(tmp_path, file_name):
    with pytest.raises(UserError, match="is not a file"):
        load_tokenizer(tmp_path / file_name)
    (tmp_path / file_name).write_text("{}")
    with pytest.raises(UserError, match="is not a SentencePiece model"):
        load_tokenizer(tmp_path / file_name)


def test_prepare_with_too_small_vocab_size_reports_minimum(corpus, tmp_path):
    with pytest.raises(UserError, match=r"too small: this text needs at least 3\d\d"):
        pretrain.prepare("gpt2-tiny", corpus, tmp_path / "store", TINY_OVERRIDES | {"tokenizer.vocab_size": 270})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "openai-community/gpt2"])
def test_load_tokenizer_from_hub_matches_transformers(name):
    text = "\n".join(TRAINING_TEXTS[-3:]) + SPECIAL_TOKEN_TEXT
    reference = AutoTokenizer.from_pretrained(name, split_special_tokens=True)
    assert load_tokenizer(name).encode(text) == reference(text, add_special_tokens=False).input_ids
