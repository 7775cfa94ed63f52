"""Previews of pretraining rows and fine-tuning examples."""

import re

import pytest

import pretrain
from tests.support.finetuning import generate_examples, write_jsonl
from tests.support.runs import TINY_OVERRIDES, get_metric_values, train_tiny


@pytest.mark.parametrize(
    ("preset", "expected_texts"),
    [
        ("gpt2-tiny", ["input", "targets"]),
        ("bert-tiny", ["[MASK]", "second part"]),
        ("t5-tiny", ["source", "<extra_id_0>"]),
    ],
)
def test_preview_of_pretraining_shows_documents_masks_and_targets(preset, expected_texts, store, corpus):
    text = pretrain.preview(preset, store.path, TINY_OVERRIDES, rows=8)
    for expected in ["Row 8, document 1", *expected_texts]:
        assert expected in text
    assert text == pretrain.preview(preset, corpus, TINY_OVERRIDES, rows=8)


def test_preview_token_count_matches_first_training_step(store, tmp_path):
    lines = pretrain.preview("gpt2-tiny", store.path, TINY_OVERRIDES, rows=8).splitlines()
    token_count = sum(int(line.split()[4]) for line in lines if "Row " in line)
    assert token_count == get_metric_values(train_tiny("gpt2-tiny", store, tmp_path, {"steps": 1}), "tokens")[0]


@pytest.mark.parametrize(
    ("head", "preset", "record", "targets"),
    [
        ("classification", "bert-tiny", {"text": "river", "label": "wet"}, "wet"),
        ("multilabel", "bert-tiny", {"text": "river", "label": ["wet", "wide"]}, "wet, wide"),
        ("regression", "gpt2-tiny", {"text": "river", "label": 2.5}, r"2\.5"),
        ("ner", "bert-tiny", {"tokens": ["river", "market"], "tags": ["O", "B-LOC"]}, r"1=O  \d=B-LOC"),
        ("qa", "bert-tiny", {"question": "finds", "context": "river stone walks", "answers": ["stone"]}, "▁stone"),
        ("instruct", "gpt2-tiny", {"prompt": "river", "response": "the stone"}, r".*\d=▁stone  \d+=</s>"),
        ("seq2seq", "t5-tiny", {"source": "river", "target": "the stone"}, r"0=.*=▁stone  \d=</s>"),
    ],
)
def test_preview_of_finetuning_shows_example_location_and_targets(head, preset, record, targets, store, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [record, *generate_examples(head, 5)])
    text = pretrain.preview(preset, data, {"tokenizer.path": store.path, "data.holdout": 0}, head=head, rows=9)
    [section] = [section for section in text.split("\n\n") if "a.jsonl, line 1:" in section]
    assert re.fullmatch(f"  targets  {targets}", section.splitlines()[-1])
    assert text.count("Row ") == 6
