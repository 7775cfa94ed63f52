"""Translation from random initialization, parallel text files, and models that have no Hugging Face class."""

import json
import logging

import jax
import numpy as np
import pytest
import sacrebleu
from safetensors.numpy import load_file

import pretrain
from pretrain import UserError
from tests.support.finetuning import (
    CONVERGENCE_OVERRIDES,
    FINETUNE_OVERRIDES,
    SMALL_MODEL_OVERRIDES,
    finetune_tiny,
    generate_examples,
    write_jsonl,
)
from tests.support.processes import run_cli, run_cli_checked
from tests.support.runs import assert_same_params, get_metric_values

TRANSLATION_OVERRIDES = SMALL_MODEL_OVERRIDES | {
    "model.encoder_layers": 1,
    "model.mlp_width": 64,
    "model.dropout": 0,
    "head.split_rate": 0,
}
TEST_RECORDS = generate_examples("seq2seq", 37, first_seed=1000)


def write_parallel_files(directory, rows, line_ending="\n"):
    for field in ("source", "target"):
        (directory / field).write_text("".join(row[field] + line_ending for row in rows), newline="")
    return f"{directory / 'source'},{directory / 'target'}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    overrides = (
        TRANSLATION_OVERRIDES
        | CONVERGENCE_OVERRIDES
        | {"steps": 300, "eval_every": 150, "optimizer.learning_rate": 0.02}
    )
    return finetune_tiny(
        "seq2seq", "rnmt-plus", tmp_path_factory.mktemp("run"), overrides, records=generate_examples("seq2seq", 900)
    )


@pytest.fixture(scope="module")
def model(run):
    return pretrain.load(run)


def test_seq2seq_after_training_translates_independently_of_batching(run, model):
    translations = [record["target"] for record in model.predict(TEST_RECORDS)]
    assert np.mean(np.equal(translations, [record["target"] for record in TEST_RECORDS])) > 0.8
    assert model.generate(TEST_RECORDS[5]["source"]) == translations[5] and get_metric_values(run, "eval_bleu")[-1] > 85


def test_seq2seq_metrics_with_noisy_targets_match_sacrebleu(model, tmp_path):
    noisy_records = [
        record | {"target": record["target"] + " river" * (index % 3)} for index, record in enumerate(TEST_RECORDS)
    ]
    scores = model.evaluate(write_jsonl(tmp_path / "a.jsonl", noisy_records))
    hypotheses = [prediction["target"] for prediction in model.predict(noisy_records)]
    references = [[record["target"] for record in noisy_records]]
    assert scores["bleu"] == sacrebleu.corpus_bleu(hypotheses, references).score < 90
    assert scores["chrf"] == sacrebleu.corpus_chrf(hypotheses, references).score / 100 and scores["examples"] == 37


def test_seq2seq_with_parallel_files_or_nested_records_matches_flat_records(model, tmp_path):
    expected = model.evaluate(write_jsonl(tmp_path / "a.jsonl", TEST_RECORDS))
    blank_record = {"source": "", "target": " "}
    records_with_blanks = [TEST_RECORDS[0], blank_record, *TEST_RECORDS[1:], blank_record]
    assert model.evaluate(write_parallel_files(tmp_path, records_with_blanks, "\r\n")) == expected
    nested_file = write_jsonl(
        tmp_path / "b.jsonl",
        [{"translation": {"b": record["target"], "a": record["source"]}} for record in TEST_RECORDS],
    )
    assert model.evaluate(nested_file, ["columns.source=translation.a", "columns.target=translation.b"]) == expected
    file_pair = write_parallel_files(tmp_path, TEST_RECORDS)
    assert model.predict(tmp_path / "source") == model.predict(file_pair) == model.predict(TEST_RECORDS)


def test_parallel_files_when_invalid_raise_descriptive_errors(model, tmp_path):
    file_pair = write_parallel_files(tmp_path, TEST_RECORDS)
    with pytest.raises(UserError, match=r"as one argument, as in train\.en,train\.de"):
        model.evaluate([tmp_path / "source", tmp_path / "target"])
    with pytest.raises(UserError, match=r"target\.de' in .* is not a file"):
        model.evaluate(f"{file_pair}.de")
    (tmp_path / "target").write_text("one\ntwo\n")
    result = run_cli("finetune", "seq2seq", "--from", "convs2s", "--train", file_pair, "--out", tmp_path / "run")
    assert result.returncode == 2 and f"source has 37 and {tmp_path / 'target'} has 2" in result.stderr
    assert not (tmp_path / "run").exists()


def test_predict_with_long_source_and_output_warns_of_truncation(model, caplog):
    with caplog.at_level(logging.WARNING):
        model.predict(["river stone " * 40], {"head.max_tokens": 2})
    assert "1 of 1 examples are truncated to seq_len=32" in caplog.text
    assert "1 text(s) are truncated at 2" in caplog.text
    with pytest.raises(UserError, match="Beam search does not sample"):
        model.generate("river", beams=2, temperature=0.5)


@pytest.mark.parametrize(
    ("head", "preset", "message"),
    [
        (
            "seq2seq",
            "bert-tiny",
            "requires an encoder-decoder, such as t5-small, but this model is an encoder. Compatible",
        ),
        ("seq2seq", "lstm-lm", "this model is a decoder"),
        ("ner", "t5-tiny", "requires an encoder or a decoder.* Compatible heads: seq2seq"),
        ("instruct", "cnn-classifier", "requires a decoder"),
    ],
)
def test_finetune_with_incompatible_model_type_raises_error(head, preset, message, tmp_path):
    with pytest.raises(UserError, match=message):
        pretrain.finetune(head, preset, tmp_path / "unread.csv", tmp_path / "run")


def test_export_of_recurrent_model_supports_only_stablehlo(run, model, tmp_path):
    for export_format in ("hf", "gguf"):
        with pytest.raises(UserError, match=r"model.backbone=lstm. Use --format stablehlo"):
            pretrain.export(run, tmp_path / "out", export_format)
    output_directory = pretrain.export(run, tmp_path / "out", "stablehlo")
    program = jax.export.deserialize(bytearray((output_directory / "model.jaxexport").read_bytes()))
    source = np.array([[9, 8, 7, 3, 0]] * 2, np.int32)
    target = np.array([[0, 20, 30]] * 2, np.int32)
    logits = program.call(
        load_file(output_directory / "model.safetensors"), source, np.sign(source), target, target * 0 + 1
    )
    np.testing.assert_allclose(logits[1], model.logits([9, 8, 7, 3], [20, 30]), atol=1e-4)


def test_resume_with_subword_sampling_is_bit_identical(tmp_path):
    def raise_interrupt(update):
        if update.metrics.get("step") == 3:
            raise KeyboardInterrupt

    overrides = TRANSLATION_OVERRIDES | {"head.split_rate": 0.3, "checkpoint.every": 2, "data.holdout": 0}
    rows = generate_examples("seq2seq", 8)  # One batch, so that every step has the same examples.
    uninterrupted_run = finetune_tiny("seq2seq", "convs2s", tmp_path / "a", overrides, records=rows)
    assert len(set(np.diff([0, *get_metric_values(uninterrupted_run, "tokens")]))) > 2
    with pytest.raises(KeyboardInterrupt):
        finetune_tiny("seq2seq", "convs2s", tmp_path / "b", overrides, records=rows, progress=raise_interrupt)
    assert_same_params(uninterrupted_run, finetune_tiny("seq2seq", "convs2s", tmp_path / "b", overrides, records=rows))


@pytest.mark.parametrize(
    ("preset", "head", "metric"),
    [
        ("cnn-classifier", "classification", "accuracy"),
        ("bilstm-crf", "ner", "f1"),
        ("siamese-lstm", "embedding", "recall@10"),
    ],
)
def test_recurrent_and_convolutional_presets_after_training_meet_threshold(preset, head, metric, tmp_path):
    run = finetune_tiny(
        head,
        preset,
        tmp_path,
        SMALL_MODEL_OVERRIDES | CONVERGENCE_OVERRIDES | {"eval_every": 150},
        records=generate_examples(head, 600),
    )
    readout = run.read_metadata()["tuning"]["readout"]
    assert get_metric_values(run, f"eval_{metric}")[-1] > 0.9
    assert readout["crf"] == (head == "ner") and (readout["pooling"] == "max") == (head == "embedding")


def test_finetune_defaults_for_unknown_head_raise_error(tmp_path):
    (tmp_path / "config.yaml").write_text("extends: bilstm-crf\nfinetune.nre.epochs: 2\n")
    with pytest.raises(UserError, match=r"finetune\.nre\.epochs is not finetune\.HEAD\.KEY"):
        finetune_tiny("ner", tmp_path / "config.yaml", tmp_path)


@pytest.mark.slow
def test_seq2seq_with_two_processes_matches_single_process(tmp_path):
    file_pair = write_parallel_files(tmp_path, generate_examples("seq2seq", 300))
    overrides = (
        TRANSLATION_OVERRIDES | FINETUNE_OVERRIDES | {"steps": 20, "eval_every": 20, "optimizer.learning_rate": 0.01}
    )
    job = [
        "finetune",
        "seq2seq",
        "--from",
        "rnmt-plus",
        "--train",
        file_pair,
        *(f"{key}={value}" for key, value in overrides.items()),
    ]
    run_cli_checked(*job, "--out", tmp_path / "one")
    run_cli_checked("launch", "local", "--processes", 2, "--", *job, "--out", tmp_path / "two")
    for name in ("loss", "eval_loss", "eval_chrf"):
        assert get_metric_values(tmp_path / "two", name) == pytest.approx(
            get_metric_values(tmp_path / "one", name), abs=1e-3
        )
    lines = run_cli_checked("predict", tmp_path / "two", "--data", tmp_path / "source").stdout.splitlines()
    assert len(lines) == 300 and json.loads(lines[0]).keys() == {"target"}
