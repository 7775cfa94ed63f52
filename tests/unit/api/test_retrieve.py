import csv
import json
import logging
import subprocess

import numpy as np
import pytest
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.metrics.pairwise import cosine_similarity

import pretrain
from pretrain import UserError
from tests.support.corpus import generate_sentences
from tests.support.finetuning import finetune_tiny, generate_examples, write_jsonl
from tests.support.processes import start_cli

FAQ_ROWS = [
    ("How do I reset my password?", "Use the link,\nand wait."),
    ("I forgot my password", "Use the link,\nand wait."),
    ("Where is the harbour?", "North."),
    ("When does the market open?", "At six."),
]
OUT_OF_VOCABULARY_MESSAGE = "No word of the question is in the vocabulary. Rephrase the question."


def write_csv(path, rows, header=("Question", "Answer")):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([header, *rows])
    return path


def write_indexed_faq(path, questions):
    """Write an FAQ in which the answer to each question is its index."""
    return write_csv(path, [(question, index) for index, question in enumerate(questions)])


def get_entry_scores(retriever, question, entry_count):
    """Return the score of each entry of an indexed FAQ, or 0 for an entry that is not in the reply."""
    scores = {int(answer["answer"]): answer["score"] for answer in retriever.ask(question)["answers"]}
    return [scores.get(index, 0) for index in range(entry_count)]


@pytest.fixture(autouse=True)
def temporary_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def faq(tmp_path):
    return write_csv(tmp_path / "faq.csv", FAQ_ROWS)


@pytest.mark.parametrize("recall", ["counts", "tfidf"])
def test_sparse_retriever_scores_match_scikit_learn(recall, tmp_path):
    texts = [sentence[:-1] for sentence in generate_sentences(0, 20) + generate_sentences(1, 20)]
    faq = write_indexed_faq(tmp_path / "faq.csv", texts)
    overrides = {"candidates": 40, "answers": 40, "threshold": 0, "terms.language": None}
    if recall == "counts":
        vectorizers = [CountVectorizer()]
    else:
        vectorizers = [
            TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
            TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True),
        ]
    expected = np.mean([cosine_similarity(vectorizer.fit_transform(texts)) for vectorizer in vectorizers], axis=0)
    for _ in range(2):  # the second retriever loads the cached index
        retriever = pretrain.retrieve(faq, overrides, recall=recall)
        np.testing.assert_allclose([get_entry_scores(retriever, text, 40) for text in texts], expected, atol=1e-5)


def test_ask_with_inflections_and_typos_returns_each_answer_once(faq):
    assert pretrain.retrieve(faq, recall="counts").ask("markets opening")["answers"][0]["answer"] == "At six."
    answers = pretrain.retrieve(faq).ask("reset a FORGOT pasword")["answers"]
    assert [answer["answer"] for answer in answers] == [FAQ_ROWS[0][1]]


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ("Is it wise to keep bees on a roof?", "No FAQ entry is similar enough"),
        ("ёжик?", OUT_OF_VOCABULARY_MESSAGE),
        ("?", OUT_OF_VOCABULARY_MESSAGE),
        (" ", "empty"),
    ],
)
def test_ask_without_match_returns_reason(faq, question, message):
    reply = pretrain.retrieve(faq).ask(question)
    assert not reply["answers"]
    assert message in reply["message"]


def test_index_is_rebuilt_only_if_stale_or_corrupt(faq, tmp_path, caplog):
    def run_query(*overrides):
        """Return whether the index was built, and the best answer."""
        caplog.clear()
        with caplog.at_level(logging.INFO):
            reply = pretrain.retrieve(faq, overrides, index=tmp_path / "index").ask("Where is the harbour?")
        return "Building" in caplog.text, reply["answers"][0]["answer"]

    assert [run_query(), run_query()] == [(True, "North."), (False, "North.")]
    write_csv(faq, [(question, "South.") for question, _ in FAQ_ROWS])
    assert run_query() == (False, "South.")
    write_csv(faq, FAQ_ROWS[::-1])
    assert run_query() == run_query("terms.word_ngrams=1") == (True, "North.")
    [index_file] = (tmp_path / "index").iterdir()
    content = bytearray(index_file.read_bytes())
    content[len(content) // 2] ^= 1
    index_file.write_bytes(content)
    assert run_query("terms.word_ngrams=1") == (True, "North.")


def test_evaluate_with_labeled_questions_returns_rank_metrics(faq, tmp_path):
    rows = [
        ("password", FAQ_ROWS[1][0], 1),
        ("the market harbour open", "north.", 1),
        ("zebra", "North.", 1),
        ("a", "b", 0),
    ]
    labeled_file = write_csv(tmp_path / "a.csv", rows, ("question", "answer", "similar"))
    metrics = pretrain.retrieve(faq).evaluate(labeled_file)
    assert metrics.pop("recall/latency_ms") > 0
    expected = {"recall/recall@1": 1 / 3, "recall/mrr": (1 + 1 / 2) / 3, "examples": 3}
    expected |= dict.fromkeys(["recall/recall@5", "recall/recall@10", "recall/found", "answered"], 2 / 3)
    assert metrics == pytest.approx(expected)
    with pytest.raises(UserError, match="line 2: 'East' is not an answer or a question of the FAQ"):
        pretrain.retrieve(faq).evaluate(write_csv(labeled_file, [("harbour", "East")]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("question,answer\n\n", "is empty"),
        ("question,answer\n ,a\n", "line 2"),
        ("x,y\n1,2\n", "columns.question"),
    ],
)
def test_retrieve_with_invalid_faq_raises(content, message, faq):
    faq.write_text(content)
    with pytest.raises(UserError, match=message):
        pretrain.retrieve(faq)


def test_retrieve_command_answers_stdin_and_files_without_jax(faq, tmp_path):
    with start_cli("retrieve", "--faq", faq, "answers=1", stdin=subprocess.PIPE) as process:
        stdout, _ = process.communicate("harbour\n\nzebra\n")
    assert stdout.splitlines()[1:] == ["North.", "", OUT_OF_VOCABULARY_MESSAGE]
    (tmp_path / "a.txt").write_text("harbour, where?\nzebra\n")
    program = ("-c", "import sys; sys.modules['jax'] = None; from pretrain.cli.main import main; main()")
    with start_cli("retrieve", "--faq", faq, "--questions", tmp_path / "a.txt", program=program) as process:
        replies = list(map(json.loads, process.communicate()[0].splitlines()))
    assert replies == list(pretrain.retrieve(faq).iter_replies(["harbour, where?", "zebra"]))


def test_model_stages_score_like_model_predictions(tmp_path):
    texts = [example["text"] for example in generate_examples("embedding", 8)]
    faq = write_indexed_faq(tmp_path / "faq.csv", texts)
    bi_encoder = finetune_tiny("embedding", "bert-tiny", tmp_path / "a", {"data.holdout": 0, "checkpoint.every": 2})
    records = [example | {"label": index % 2} for index, example in enumerate(generate_examples("embedding"))]
    cross_encoder = finetune_tiny("classification", "bert-tiny", tmp_path / "b", {"data.holdout": 0}, records=records)
    no_filtering = {"answers": 8, "threshold": -1}
    pairs = [{"text": "river", "text_pair": text} for text in texts]

    def predict_cosines():
        return [prediction["score"] for prediction in pretrain.load(bi_encoder).predict(pairs)]

    retriever = pretrain.retrieve(faq, no_filtering, recall=bi_encoder, rerank=bi_encoder)
    assert get_entry_scores(retriever, "river", 8) == pytest.approx(predict_cosines(), abs=1e-5)
    probabilities = [prediction["scores"]["1"] for prediction in pretrain.load(cross_encoder).predict(pairs)]
    retriever = pretrain.retrieve(faq, no_filtering, recall=bi_encoder, rerank=cross_encoder)
    assert get_entry_scores(retriever, "river", 8) == pytest.approx(probabilities, abs=1e-5)
    metrics = retriever.evaluate(write_jsonl(tmp_path / "a.jsonl", [{"question": texts[2], "answer": 2}]))
    assert metrics["recall/mrr"] == metrics["rerank/found"] == 1

    # More training changes the model, which must invalidate the cached index.
    finetune_tiny("embedding", "bert-tiny", tmp_path / "a", {"data.holdout": 0, "steps": 8})
    cosines = predict_cosines()
    retriever = pretrain.retrieve(faq, no_filtering, recall=bi_encoder)
    assert get_entry_scores(retriever, "river", 8) == pytest.approx(cosines, abs=1e-5)

    # This nearly untrained model gives all pairs a high cosine, for which the default threshold must compensate.
    assert min(cosines) > 0.5
    retriever = pretrain.retrieve(faq, rerank=bi_encoder)
    assert retriever.ask(texts[2])["answers"][0]["answer"] == "2"
    assert not retriever.ask("ёжик в тумане, river")["answers"]
    with pytest.raises(UserError, match="--recall takes"):
        pretrain.retrieve(faq, recall=cross_encoder)
