"""Unknown tokens are counted, and too many are an error."""

import numpy as np
import pytest
import tokenizers

from pretrain.data.tokenization.huggingface import HuggingFaceTokenizer
from pretrain.data.tokenization.sentencepiece import SentencePieceTokenizer
from pretrain.data.tokenization.unknown_tokens import check_unknown_tokens
from pretrain.data.tokenization.word_level import train_word_tokenizer
from pretrain.errors import UserError
from pretrain.retrieval.first_stage import EmbeddingRetriever, WordVectorRetriever
from tests.support.tokenizer_layouts import build_definition, train_sentencepiece_model

GREEK_TEXT = "καλημέρα κόσμε"


@pytest.fixture
def wordpiece():
    return HuggingFaceTokenizer(build_definition("wordpiece").encode(), {"unk": "[UNK]"})


def test_check_unknown_tokens_counts_only_text_tokens(wordpiece, caplog):
    ids = [wordpiece.special_ids.cls, *wordpiece.encode("river river river κόσμε"), wordpiece.special_ids.sep, -1]
    check_unknown_tokens(wordpiece, [ids, [], np.array(ids)], "train")
    assert caplog.messages == ["train: 2 tokens (25.00%) are out of vocabulary, and become the unknown token [UNK]"]


def test_check_unknown_tokens_unknown_script_raises_only_if_strict(wordpiece, caplog):
    for tokenizer in (wordpiece, SentencePieceTokenizer(train_sentencepiece_model("t5"), {})):
        with pytest.raises(UserError, match=r"train: 2 tokens .* The limit is 33%"):
            check_unknown_tokens(tokenizer, [tokenizer.encode(GREEK_TEXT)], "train")
        check_unknown_tokens(tokenizer, [tokenizer.encode(GREEK_TEXT)], "prompt", strict=False)
    assert len(caplog.messages) == 2


def test_check_unknown_tokens_byte_level_ignores_declared_unknown_token(caplog):
    tokenizer = HuggingFaceTokenizer(build_definition("byte-level").encode(), {"unk": "<|endoftext|>"})
    check_unknown_tokens(tokenizer, [tokenizer.encode(GREEK_TEXT), [tokenizer.special_ids.unk]], "train")
    assert not caplog.messages


def test_check_unknown_tokens_bpe_without_unknown_token_raises():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"</s>": 0, "a": 1}, []))
    tokenizer = HuggingFaceTokenizer(backend.to_str().encode(), {})
    assert tokenizer.encode("ab") == [1]
    with pytest.raises(UserError, match=r"deletes the characters .* Set model\.unk_token"):
        check_unknown_tokens(tokenizer, [[1]], "train")


def test_build_index_uncovered_questions_raise(wordpiece, caplog):
    with pytest.raises(UserError, match="FAQ questions: 2 tokens"):
        EmbeddingRetriever(wordpiece, pytest.fail, "key").build_index([GREEK_TEXT])
    tokenizer = train_word_tokenizer(["river stone"], 10, 1)
    retriever = WordVectorRetriever(tokenizer, np.eye(4, dtype=np.float32), "key")
    with pytest.raises(UserError, match="The limit is 90%"):
        retriever.build_index([GREEK_TEXT])
    retriever.set_index(retriever.build_index([f"river {GREEK_TEXT}"]))
    retriever.score_queries(["stone κόσμε"])
    assert [message.partition(" are")[0] for message in caplog.messages] == [
        "FAQ questions: 2 tokens (66.67%)",
        "queries: 1 tokens (50.00%)",
    ]
