"""Fine-tuning runs, and evaluation, prediction and export of the resulting models."""

import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import pretrain
from pretrain import UserError
from pretrain.inference.head_pipeline import HeadPipeline
from pretrain.sharding.mesh import MeshShape, create_mesh
from pretrain.utils.progress import ignore_progress
from tests.support.finetuning import (
    CONVERGENCE_OVERRIDES,
    FINETUNE_OVERRIDES,
    SMALL_MODEL_OVERRIDES,
    finetune_tiny,
    flatten_numbers,
    generate_examples,
    write_jsonl,
)
from tests.support.processes import run_cli
from tests.support.runs import assert_same_params, get_metric_values, list_checkpoint_steps, read_directory, train_tiny

HEAD_CASES = {
    "classification": ("bert-tiny", "accuracy", {}),
    "multilabel": ("llama-tiny", "micro_f1", {}),
    "regression": ("bert-tiny", "pearson", {}),
    "ner": ("bert-tiny", "f1", {"head.crf": True}),
    "qa": ("bert-tiny", "exact_match", {}),
    "embedding": ("bert-tiny", "recall@10", {}),
    "instruct": ("llama-tiny", None, {"seq_len": 64, "steps": 250}),
}


@pytest.fixture(scope="module")
def get_trained_head(tmp_path_factory):
    """Return a function from a head's name to its run and model, which are trained on first use."""
    cache = {}

    def train_once(head):
        if head not in cache:
            preset, _, overrides = HEAD_CASES[head]
            run = finetune_tiny(
                head,
                preset,
                tmp_path_factory.mktemp(head),
                CONVERGENCE_OVERRIDES | overrides,
                records=generate_examples(head, 600),
            )
            cache[head] = run, pretrain.load(run)
        return cache[head]

    return train_once


@pytest.fixture(scope="module")
def pretrained_run(store, tmp_path_factory):
    return train_tiny("bert-tiny", store, tmp_path_factory.mktemp("pretrained"), {"steps": 2})


@pytest.mark.parametrize("head", HEAD_CASES)
def test_head_after_training_meets_threshold_independently_of_batching(head, get_trained_head, tmp_path):
    _, model = get_trained_head(head)
    _, metric, _ = HEAD_CASES[head]
    test_records = generate_examples(head, 37, first_seed=1000)
    scores = model.evaluate(write_jsonl(tmp_path / "a.jsonl", test_records))
    assert scores["examples"] == 37 and (scores[metric] > 0.9 if metric else scores["loss"] < 0.1)
    assert model.evaluate(write_jsonl(tmp_path / "b.jsonl", test_records[::-1]), {"batch_size": 3}) == pytest.approx(
        scores, abs=1e-4
    )
    batch_predictions = model.predict(tmp_path / "a.jsonl")
    for index in (0, 17, 36):
        [single_prediction] = model.predict([test_records[index]])
        assert flatten_numbers(single_prediction) == pytest.approx(
            flatten_numbers(batch_predictions[index]), rel=1e-4, abs=1e-5
        )
        assert (
            single_prediction.get("response")
            == batch_predictions[index].get("response")
            == test_records[index].get("response")
        )


def test_classification_metrics_with_noisy_labels_match_scikit_learn(get_trained_head, tmp_path):
    _, model = get_trained_head("classification")
    noisy_records = generate_examples("classification", 50)
    noisy_records[::3] = [record | {"label": "wet"} for record in noisy_records[::3]]
    scores = model.evaluate(write_jsonl(tmp_path / "a.jsonl", noisy_records))
    label_lists = [[record["label"] for record in records] for records in (noisy_records, model.predict(noisy_records))]
    expected = (
        metrics.accuracy_score(*label_lists),
        metrics.f1_score(*label_lists, average="macro"),
        metrics.matthews_corrcoef(*label_lists),
    )
    assert (scores["accuracy"], scores["macro_f1"], scores["matthews"]) == pytest.approx(expected) and expected[0] < 1


def test_evaluate_with_different_label_set_keeps_training_label_ids(get_trained_head, tmp_path):
    model = get_trained_head("classification")[1]
    wet_records = [record for record in generate_examples("classification") if record["label"] == "wet"]
    assert model.evaluate(write_jsonl(tmp_path / "a.jsonl", wet_records))["accuracy"] > 0.9
    with pytest.raises(UserError, match=r"Remove the head.labels override"):
        model.evaluate(tmp_path / "a.jsonl", {"head.labels": "wet,dry"})
    with pytest.raises(UserError, match=r"a.jsonl, line 2: the label 'damp' is unknown"):
        model.evaluate(write_jsonl(tmp_path / "a.jsonl", [wet_records[0], {"text": "a", "label": "damp"}]))
    with pytest.raises(UserError, match="does not generate text"):
        model.generate("river")


def test_finetune_with_two_label_spellings_requires_explicit_labels(pretrained_run, tmp_path, caplog):
    rows = [*generate_examples("classification"), {"text": "river", "label": "Wet"}]
    with pytest.raises(UserError, match="'Wet' and 'wet' may be the same label"):
        finetune_tiny("classification", pretrained_run, tmp_path, records=rows)
    finetune_tiny("classification", pretrained_run, tmp_path, {"head.labels": "dry,wet"}, records=rows)
    assert "1 label(s) 'Wet' were read as 'wet'" in caplog.text


def test_finetune_from_finetuned_run_keeps_classifier_only_for_same_labels(get_trained_head, tmp_path):
    run, model = get_trained_head("multilabel")
    no_op_overrides = {"steps": 1, "optimizer.learning_rate": 1e-9}
    same_labels_model = pretrain.load(finetune_tiny("multilabel", run, tmp_path / "a", no_op_overrides))
    assert flatten_numbers(same_labels_model.predict(["river"])) == pytest.approx(
        flatten_numbers(model.predict(["river"])), abs=1e-4
    )
    reordered_model = pretrain.load(
        finetune_tiny("multilabel", run, tmp_path / "b", no_op_overrides | {"head.labels": "stone,river,garden"})
    )
    assert list(reordered_model.predict(["river"])[0]["scores"]) == ["stone", "river", "garden"]
    assert not np.allclose(reordered_model.weights["classifier.weight"], model.weights["classifier.weight"], atol=1e-3)


def test_head_pipeline_on_two_devices_matches_one_device(get_trained_head):
    _, model = get_trained_head("classification")
    records = generate_examples("classification", 37)
    mesh = create_mesh(MeshShape(fsdp=2))
    pipeline = HeadPipeline(model.source, model.source.load(mesh=mesh), mesh, {}, plugins=())
    predictions = list(pipeline.predict(records, ignore_progress))
    assert flatten_numbers(predictions) == pytest.approx(flatten_numbers(model.predict(records)), abs=1e-5)


def test_ner_predict_on_raw_text_returns_character_offsets(get_trained_head, tmp_path):
    (tmp_path / "a.txt").write_text("river captain stone harbour\n\nwindow  garden\n")
    first, empty, _ = get_trained_head("ner")[1].predict(tmp_path / "a.txt")
    spans = [(entity["type"], entity["text"], entity["start"], entity["end"]) for entity in first["entities"]]
    assert spans == [("PER", "captain", 6, 13), ("LOC", "harbour", 20, 27)] and empty == {"entities": []}


def test_generate_after_instruction_tuning_returns_responses(get_trained_head):
    assert get_trained_head("instruct")[1].generate(["river stone", "stone window"], temperature=0) == ["wet", "dry"]


def test_predict_with_training_or_default_schema_gives_same_results(pretrained_run, tmp_path):
    rows = generate_examples("classification", 40)
    (tmp_path / "train").write_text("".join(f"{record['label']} {record['text']}\n" for record in rows))
    (tmp_path / "texts").write_text("".join(f"{record['text']}\n" for record in rows))
    (tmp_path / "a.csv").write_text(
        "id;text\n" + "".join(f"{index};{record['text']}\n" for index, record in enumerate(rows))
    )
    schema_overrides = {"data.separator": "space", "columns.label": 1, "columns.text": 2}
    model = pretrain.load(
        pretrain.finetune(
            "classification",
            pretrained_run,
            tmp_path / "train",
            tmp_path / "run",
            FINETUNE_OVERRIDES | schema_overrides,
        )
    )
    expected = model.predict(rows)
    assert model.predict(tmp_path / "train") == model.predict(tmp_path / "texts") == expected
    assert model.predict(tmp_path / "a.csv") == [
        {"id": str(index)} | prediction for index, prediction in enumerate(expected)
    ]
    assert model.evaluate(tmp_path / "train") == model.evaluate(write_jsonl(tmp_path / "a.jsonl", rows))


def test_pair_model_logs_truncation_and_rejects_single_texts(pretrained_run, tmp_path, caplog):
    pairs = [
        record | {"text_pair": "stone " * (80 if index == 3 else 1)}
        for index, record in enumerate(generate_examples("classification"))
    ]
    with caplog.at_level(logging.INFO, "pretrain"):
        run = finetune_tiny("classification", pretrained_run, tmp_path, {"data.holdout": 0}, records=pairs)
    assert re.search(
        r"1 of 200 examples are truncated to seq_len=32, and lose \d+ tokens. The first is .*line 4", caplog.text
    )
    assert "200 rows; text from text; text_pair from text_pair" in caplog.text and "labels: dry" in caplog.text
    with pytest.raises(UserError, match="no column 'text_pair'"):
        pretrain.load(run).predict(["river"])


@pytest.mark.parametrize("head", ["ner", "embedding"])
def test_finetune_with_mesh_and_accumulation_matches_single_device(head, pretrained_run, tmp_path):
    overrides = {"model.dropout": 0.1, "batch_size": 11, "optimizer.learning_rate": 1e-3, "seq_len": 16}
    baseline_run = finetune_tiny(head, pretrained_run, tmp_path / "a", overrides)
    sharded_run = finetune_tiny(
        head,
        pretrained_run,
        tmp_path / "b",
        overrides | {"mesh.tensor" if head == "ner" else "mesh.context": 2, "accumulation": 2},
        device_count=4,
    )
    for name in ("loss", "gradient_norm", "tokens", "eval_loss" if head == "ner" else "eval_mrr"):
        assert get_metric_values(sharded_run, name) == pytest.approx(get_metric_values(baseline_run, name), rel=1e-4)


@pytest.mark.slow
def test_finetune_with_two_processes_evaluates_each_example_once(pretrained_run, tmp_path):
    # With three examples, one process gets none.
    eval_file = write_jsonl(tmp_path / "eval.jsonl", generate_examples("classification", 3, first_seed=1000))
    baseline_run = finetune_tiny("classification", pretrained_run, tmp_path, {"batch_size": 7}, eval=eval_file)
    files = ["--train", tmp_path / "train.jsonl", "--eval", eval_file, "--out", tmp_path / "two"]
    overrides = [f"{key}={value}" for key, value in (FINETUNE_OVERRIDES | {"batch_size": 7}).items()]
    job = ["finetune", "classification", "--from", pretrained_run.path, *files, *overrides]
    result = run_cli("launch", "local", "--processes", 2, "--", *job)
    assert result.returncode == 0, result.stderr
    for name in ("loss", "eval_loss", "eval_accuracy"):
        assert get_metric_values(tmp_path / "two", name) == pytest.approx(
            get_metric_values(baseline_run, name), rel=1e-4
        )


def test_finetune_resume_reaches_same_params_and_rejects_changes(pretrained_run, store, tmp_path):
    def raise_interrupt(update):
        if update.stage == "Training" and update.done == 3:
            raise KeyboardInterrupt

    overrides = {"model.dropout": 0.1, "checkpoint.every": 2, "data.holdout": 0}
    uninterrupted_run = finetune_tiny("classification", pretrained_run, tmp_path / "a", overrides)
    with pytest.raises(KeyboardInterrupt):
        finetune_tiny("classification", pretrained_run, tmp_path / "b", overrides, progress=raise_interrupt)
    resumed_run = finetune_tiny("classification", pretrained_run, tmp_path / "b", overrides)
    assert_same_params(uninterrupted_run, resumed_run)
    initial_files = read_directory(resumed_run)
    for message, changed_overrides in {
        "lora.rank was None": {"lora.rank": 2},
        "head.labels was": {"head.labels": "wet,dry"},
    }.items():
        with pytest.raises(UserError, match=message):
            finetune_tiny("classification", pretrained_run, tmp_path / "b", overrides | changed_overrides)
    with pytest.raises(UserError, match="the data is not"):
        finetune_tiny(
            "classification",
            pretrained_run,
            tmp_path / "b",
            overrides,
            records=generate_examples("classification", 199),
        )
    with pytest.raises(UserError, match="trains the classification head"):
        train_tiny("bert-tiny", store, resumed_run.path)
    with pytest.raises(UserError, match="is a pretraining run"):
        pretrain.finetune("classification", pretrained_run, tmp_path / "b" / "train.jsonl", pretrained_run.path)
    assert read_directory(resumed_run) == initial_files


def test_finetune_with_patience_stops_early_and_keeps_best_checkpoint(tmp_path):
    inverted_records = [
        record | {"label": {"wet": "dry", "dry": "wet"}[record["label"]]}
        for record in generate_examples("classification", 60)
    ]
    data = write_jsonl(tmp_path / "eval.jsonl", inverted_records)
    overrides = CONVERGENCE_OVERRIDES | {"eval_every": 10, "checkpoint.every": 10, "patience": 5}
    run = finetune_tiny("classification", "bert-tiny", tmp_path, overrides, eval=data)
    scores = get_metric_values(run, "eval_accuracy")
    best_step = 10 * (1 + int(np.argmax(scores)))
    assert list_checkpoint_steps(run) == [best_step, best_step + 40, best_step + 50] and scores[-1] < max(scores)
    assert pretrain.load(run).evaluate(data)["accuracy"] == max(scores)
    assert (
        get_metric_values(finetune_tiny("classification", "bert-tiny", tmp_path, overrides, eval=data), "eval_accuracy")
        == scores
    )


def test_lora_leaves_frozen_params_unchanged_and_merges_on_export(pretrained_run, tmp_path):
    data = write_jsonl(tmp_path / "eval.jsonl", generate_examples("regression", 20, first_seed=1000))
    overrides = {"lora.rank": 2, "optimizer.learning_rate": 0.03, "eval_every": 4}
    run = finetune_tiny("regression", pretrained_run, tmp_path, overrides, device_count=2, eval=data)
    checksums = json.loads((run.checkpoint_directory / "step-00000004" / "checkpoint.json").read_text())["checksums"]
    moments = [name for name in checksums if name.startswith(("momentum/backbone", "variance/backbone"))]
    assert moments and all(".adapter." in name for name in moments)
    initial_params = pretrain.load(pretrained_run).weights
    exported = pretrain.load(pretrain.export(run, tmp_path / "hf"))
    for name in (name for name in exported.weights if name.startswith("backbone.")):
        change = np.asarray(exported.weights[name] - initial_params[name])
        is_adapted = "blocks" in name and change.ndim == 2
        assert np.linalg.matrix_rank(change, 1e-5) == 2 if is_adapted else not change.any()
    assert exported.evaluate(data)["rmse"] == pytest.approx(get_metric_values(run, "eval_rmse")[-1], rel=1e-4)


def test_export_with_crf_supports_only_stablehlo(get_trained_head, tmp_path):
    run = get_trained_head("ner")[0]
    assert (pretrain.export(run, tmp_path / "a", "stablehlo") / "model.mlir").exists()
    for export_format, message in {
        "hf": "No transformers class has a CRF",
        "gguf": "models that generate text",
    }.items():
        with pytest.raises(UserError, match=message):
            pretrain.export(run, tmp_path / "b", export_format)


def test_documented_plugin_head_loads_from_file_and_entry_point(tmp_path):
    guide = (Path(__file__).parents[2] / "docs" / "guides" / "extending.md").read_text()
    [source] = [code for code in re.findall(r"```python\n(.*?)```", guide, re.DOTALL) if "# stars.py" in code]
    (plugin := tmp_path / "stars.py").write_text(source)
    rows = [
        {"text": record["text"], "label": min(1 + record["text"].count("river"), 5)}
        for record in generate_examples("classification", 600)
    ]
    data = write_jsonl(tmp_path / "a.jsonl", rows)
    overrides = [
        f"{key}={value}" for key, value in (FINETUNE_OVERRIDES | SMALL_MODEL_OVERRIDES | CONVERGENCE_OVERRIDES).items()
    ]
    options = ["--plugin", plugin, "--from", "llama-tiny", "--train", data, "--out", tmp_path / "run"]
    result = run_cli("finetune", "stars", *options, *overrides)
    assert result.returncode == 0 and get_metric_values(tmp_path / "run", "eval_within_one")[-1] > 0.9, result.stderr
    with pytest.raises(UserError, match="--plugin"):
        pretrain.load(tmp_path / "run").predict(["river"])

    (package := tmp_path / "stars-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: stars\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[pretrain.heads]\nstars = stars\n")
    result = run_cli("predict", tmp_path / "run", "--data", data, env={"PYTHONPATH": str(tmp_path)})
    predicted_stars = [json.loads(line)["stars"] for line in result.stdout.splitlines()]
    assert np.mean(np.equal(predicted_stars, [record["label"] for record in rows])) > 0.7
