"""The examples that a fine-tuning run trains and validates on, and the memory that encoding and scoring take."""

import random
import tracemalloc

import numpy as np
import pytest
from sklearn import metrics

from pretrain import UserError
from pretrain.data.finetuning.examples import Example
from pretrain.tasks.heads.base import get_max_text_length
from pretrain.tasks.heads.encoding import validate_loss_coverage
from pretrain.tasks.metrics.classification import compute_f1_scores, compute_matthews_correlation
from tests.support.finetuning import WORDS
from tests.support.heads import build_setup

LONG_TEXT = " ".join(WORDS[:8] * 10)


def generate_texts(count, seed=0):
    """Return distinct texts of three words."""
    triples = [f"{first} {second} {third}" for first in WORDS[:8] for second in WORDS[:8] for third in WORDS[:8]]
    return random.Random(seed).sample(triples, count)


def label_texts(texts):
    return [{"text": text, "label": "ab"[index % 2]} for index, text in enumerate(texts)]


def create_questions(contexts):
    return [{"question": "finds", "context": context, "answers": context.split()[0]} for context in contexts]


def list_values(dataset, key="text"):
    return [example[key] for example in dataset.examples]


TEXTS = generate_texts(100)


@pytest.mark.parametrize("transform", [str, str.upper, lambda text: f" {text.replace(' ', '\u00a0 ')}"])
def test_overlap_with_few_shared_texts_is_removed_from_training(tmp_path, transform):
    validation_texts = [*map(transform, TEXTS[:3]), *TEXTS[80:]]
    setup = build_setup(tmp_path, "classification", label_texts(TEXTS[:80]), label_texts(validation_texts))
    assert list_values(setup.train_dataset) == TEXTS[3:80]
    assert len(setup.validation_dataset.examples) == 23


def test_overlap_with_most_of_training_is_removed_from_validation(tmp_path):
    setup = build_setup(tmp_path, "classification", label_texts(TEXTS[:10]), label_texts(TEXTS[2:40]))
    assert list_values(setup.train_dataset) == TEXTS[:10]
    assert list_values(setup.validation_dataset) == TEXTS[10:40]


def test_overlap_with_same_file_raises_error_except_in_version_1(tmp_path):
    records = label_texts(["", *TEXTS])
    with pytest.raises(UserError, match="100 of 101 validation examples have the same input as 100 of 100 training"):
        build_setup(tmp_path, "classification", records, records)
    setup = build_setup(tmp_path, "classification", records, records, format_version=1)
    assert len(setup.train_dataset.examples) == len(setup.validation_dataset.examples) == 101


def test_overlap_after_truncation_is_removed_from_training(tmp_path):
    train, validation = [f"{LONG_TEXT} river", *TEXTS[:20]], [f"{LONG_TEXT} stone", *TEXTS[20:25]]
    setup = build_setup(tmp_path, "classification", label_texts(train), label_texts(validation))
    assert list_values(setup.train_dataset) == TEXTS[:20]


@pytest.mark.parametrize("seed", range(3))
def test_holdout_with_variants_and_rare_labels_shares_no_text_and_trains_every_label(tmp_path, seed):
    texts = generate_texts(200, seed)
    records = label_texts([*texts[:100], *(f"{text.title()} " for text in texts[:100])])
    records += [{"text": text, "label": f"rare {index}"} for index, text in enumerate(texts[100:])]
    setup = build_setup(tmp_path, "classification", records)
    train, validation = (
        {text.lower().strip() for text in list_values(dataset)}
        for dataset in (setup.train_dataset, setup.validation_dataset)
    )
    assert validation and train.isdisjoint(validation) and train | validation == set(texts)
    assert len(set(list_values(setup.train_dataset, "label"))) == 102


def test_overlap_of_scored_pairs_ignores_order_and_allows_shared_sentences(tmp_path):
    train = [{"text": TEXTS[index], "text_pair": TEXTS[index + 20], "label": index} for index in range(20)]
    validation = [record | {"text_pair": TEXTS[50]} for record in train]
    validation.append({"text": TEXTS[20], "text_pair": TEXTS[0], "label": 0})
    assert list_values(build_setup(tmp_path, "embedding", train, validation).train_dataset) == TEXTS[1:20]


def test_overlap_of_conversations_includes_continuations_but_not_shared_greeting(tmp_path):
    def create_conversation(*texts):
        turns = enumerate(["river", "stone", *texts])
        return {"messages": [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in turns]}

    train = [create_conversation(*TEXTS[:4]), *(create_conversation(text, text) for text in TEXTS[10:20])]
    validation = [create_conversation(*TEXTS[:2]), create_conversation(*[TEXTS[10]] * 2, *TEXTS[30:32])]
    setup = build_setup(tmp_path, "instruct", train, validation, {"seq_len": 256, "model.max_positions": 256})
    assert [int(example.location.split()[-1]) for example in setup.train_dataset.examples] == list(range(3, 12))


UNUSABLE_CASES = {
    "classification": (label_texts(TEXTS[:20]), {"text": " ", "label": "a"}, "an empty text"),
    "embedding": (
        [{"text": text, "text_pair": text[::-1]} for text in TEXTS[:20]],
        {"text": "river", "text_pair": ""},
        "an empty text",
    ),
    "seq2seq": (
        [{"source": text, "target": text} for text in TEXTS[:20]],
        {"source": "river", "target": ""},
        "an empty target",
    ),
    "qa": (
        create_questions(TEXTS[:20]),
        {"question": "finds", "context": LONG_TEXT, "answers": LONG_TEXT},
        "an answer in no window of seq_len=32",
    ),
    "instruct": (
        [{"prompt": "river", "response": text} for text in TEXTS[:20]],
        {"prompt": LONG_TEXT, "response": "stone"},
        "no target within seq_len",
    ),
}


@pytest.mark.parametrize("head", UNUSABLE_CASES)
def test_unusable_examples_are_skipped_if_few_and_rejected_if_many(tmp_path, head):
    records, unusable_record, reason = UNUSABLE_CASES[head]
    overrides = {"data.holdout": 0} | ({"seq_len": 64} if head == "instruct" else {})
    setup = build_setup(tmp_path, head, [*records, unusable_record], overrides=overrides)
    assert [example.location.split()[-1] for example in setup.train_dataset.examples] == list(map(str, range(1, 21)))
    with pytest.raises(UserError, match=f"10 of 30 examples have {reason}.* line 21"):
        build_setup(tmp_path, head, records + [unusable_record] * 10, overrides=overrides)


@pytest.mark.parametrize(
    ("head", "records", "overrides", "message"),
    [
        ("classification", [{"text": text, "label": "a"} for text in TEXTS], {"head.labels": "a,b"}, "same label"),
        ("multilabel", [{"text": text, "label": ["a", "b"]} for text in TEXTS], {}, "same label"),
        ("ner", [{"tokens": [text], "tags": ["O"]} for text in TEXTS], {"head.labels": "O,B-X"}, "same label"),
        ("qa", [record | {"answers": []} for record in create_questions(TEXTS)], {}, "has an answer"),
        ("embedding", [{"text": text, "text_pair": "river"} for text in TEXTS], {}, "same text_pair"),
        ("embedding", UNUSABLE_CASES["embedding"][0], {"batch_size": 1}, "batch_size=1"),
        ("classification", label_texts([f"{LONG_TEXT} {text}" for text in TEXTS]), {}, "truncated to seq_len=32"),
    ],
)
def test_training_data_without_signal_raises_error(tmp_path, head, records, overrides, message):
    with pytest.raises(UserError, match=message):
        build_setup(tmp_path, head, records, overrides=overrides)


def test_loss_without_targets_in_many_examples_raises_error(tmp_path):
    records, unusable_record, _ = UNUSABLE_CASES["instruct"]
    arguments = tmp_path, "instruct", records, [unusable_record], {"seq_len": 64}
    with pytest.raises(UserError, match="Validation: the loss excludes 1 of 1 examples"):
        build_setup(*arguments)
    setup = build_setup(*arguments, format_version=1)
    with pytest.raises(UserError, match="Evaluation: the loss excludes 1 of 1 examples"):
        validate_loss_coverage(setup.head, setup.validation_dataset, "Evaluation")


def test_constant_goal_is_replaced_by_loss(tmp_path):
    train = [{"text": text, "label": index} for index, text in enumerate(TEXTS[:20])]
    head = build_setup(tmp_path, "regression", train, [{"text": text, "label": 1} for text in TEXTS[20:25]]).head
    assert (head.goal, head.greater_is_better) == ("loss", False)
    for suffix, expected in (("", "loss"), (" river", "bleu")):
        records = [{"source": text, "target": text + suffix} for text in TEXTS]
        assert build_setup(tmp_path, "seq2seq", records).head.goal == expected


def test_custom_goal_is_kept_when_bleu_is_constant(tmp_path, monkeypatch):
    monkeypatch.setattr("pretrain.tasks.heads.seq2seq.Seq2Seq.goal", "chrf")
    assert build_setup(tmp_path, "seq2seq", [{"source": text, "target": text} for text in TEXTS]).head.goal == "chrf"


def test_qa_with_long_training_answers_can_predict_them(tmp_path):
    context = " ".join(WORDS[:8] * 5)
    records = [{"question": text, "context": context, "answers": context} for text in TEXTS[:10]]
    overrides = {"seq_len": 256, "model.max_positions": 256}
    setup = build_setup(tmp_path, "qa", records, overrides=overrides)
    [sequence] = setup.train_dataset.sequences[0]
    outputs = [(sequence, 9 * np.eye(len(sequence.ids))[sequence.per_sequence["ends"]].T)]
    assert setup.head.predict(setup.train_dataset.examples[0], outputs)["answer"] == context
    assert build_setup(tmp_path, "qa", records, None, overrides, format_version=1).config.head.longest_answer == 30
    assert (
        build_setup(tmp_path, "qa", records, None, overrides | {"head.longest_answer": 5}).config.head.longest_answer
        == 5
    )


@pytest.mark.parametrize("head_name", ["classification", "embedding", "seq2seq", "qa"])
def test_encode_with_long_text_tokenizes_only_prefix(tmp_path, monkeypatch, head_name):
    records = UNUSABLE_CASES[head_name][0]
    head = build_setup(tmp_path, head_name, records).head
    example = build_setup(tmp_path, head_name, records).train_dataset.examples[0]
    keys = example.keys() & {"text", "text_pair", "source", "target", "question"}
    expected = head.encode(Example("", example | dict.fromkeys(keys, LONG_TEXT)))
    text_lengths, encode = [], head.tokenizer.encode
    monkeypatch.setattr(head.tokenizer, "encode", lambda text: text_lengths.append(len(text)) or encode(text))
    sequences = head.encode(Example("", example | dict.fromkeys(keys, " ".join([LONG_TEXT] * 2000))))
    assert [(item.ids, item.source) for item in sequences] == [(item.ids, item.source) for item in expected]
    assert max(text_lengths) == get_max_text_length(32)
    text_count = 2 if head_name == "seq2seq" else 1
    assert sequences[0].truncated_token_count == pytest.approx(text_count * 2000 * len(encode(LONG_TEXT)), rel=0.01)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(10))
def test_classification_metrics_match_scikit_learn(seed):
    rng, names = np.random.default_rng(seed), list("abcdefghijkl")
    targets, predictions = rng.integers(0, seed + 1, (2, 30))
    assert compute_matthews_correlation(targets, predictions) == pytest.approx(
        metrics.matthews_corrcoef(targets, predictions)
    )
    for arrays in ((targets, predictions), rng.random((2, 30, len(names))) < 0.3):
        expected = [metrics.f1_score(*arrays, average=average) for average in ("micro", "macro")]
        assert compute_f1_scores(*arrays, names)[:2] == pytest.approx(expected)


def test_classification_metrics_with_many_labels_use_linear_memory():
    targets, names = np.arange(10_000), list(map(str, range(10_000)))
    tracemalloc.start()
    try:
        scores = compute_f1_scores(targets, targets, names)[1], compute_matthews_correlation(targets, targets)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert scores == (1, 1) and peak_bytes < 5e6
