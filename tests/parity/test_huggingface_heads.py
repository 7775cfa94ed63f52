"""Fine-tuned models and their metrics against `transformers`, sentence-transformers, seqeval and torchmetrics."""

import json

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import pretrain
from pretrain import UserError
from pretrain.conversion.architectures.base import HEAD_CLASS_SUFFIXES
from pretrain.conversion.architectures.registry import ARCHITECTURES
from pretrain.conversion.verification import compute_logits_by_layer
from pretrain.inference.loading import open_model
from pretrain.tasks.metrics.entities import compute_entity_scores
from pretrain.tasks.metrics.squad import Answer, score_answer
from tests.support.corpus import generate_document
from tests.support.finetuning import CONVERGENCE_OVERRIDES, finetune_tiny, flatten_numbers, generate_examples
from tests.support.huggingface import (
    HF_MODELS,
    TOKEN_IDS,
    TOKENIZER_KEYS,
    assert_logits_close,
    compute_hf_logits,
    get_transformers_4_environment,
    load_with_auto_class,
    randomize_params,
    torch,
)
from tests.support.processes import run_cli_checked
from tests.support.runs import get_metric_values

pytestmark = pytest.mark.torch

TEXTS = ["river captain stone harbour", "Garden  [SEP] </s> window, Їжак!", generate_document(0, 12)]
STORY = (
    "Ada Lovelace met Charles Babbage in London in 1833. Years later, Zoë O'Neill of Acme Corp. flew from New York to "
    "Kyiv to talk about their Analytical Engine, which was never built because the British state withdrew its money."
)


def get_auto_class(output_type):
    return getattr(transformers, "AutoModel" + HEAD_CLASS_SUFFIXES[output_type].removeprefix("Model"))


def save_random_model(model_type, output_type, directory, tokenizer, **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TOKENIZER_KEYS | HF_MODELS[model_type][1] | overrides)
    hf_model = get_auto_class(output_type).from_config(config).eval()
    randomize_params(hf_model)
    hf_model.save_pretrained(directory)
    tokenizer.save(directory)
    return hf_model


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "modernbert", "gpt2", "llama", "qwen3"])
def test_head_outputs_after_import_and_export_match_transformers(model_type, tokenizer, tmp_path):
    for output_type in HEAD_CLASS_SUFFIXES:
        overrides = {"num_labels": 2 if output_type == "span" else 3}
        if model_type == "modernbert":
            overrides["classifier_pooling"] = "mean"
        directory = tmp_path / output_type
        original = save_random_model(model_type, output_type, directory, tokenizer, **overrides)
        assert type(original).__name__ == ARCHITECTURES[model_type].get_head_class_name(output_type)
        source = open_model(directory)
        expected = compute_hf_logits(original, TOKEN_IDS)
        actual = compute_logits_by_layer(source, np.array([TOKEN_IDS]))[0]
        if output_type == "embedding":
            assert_logits_close(actual, expected[-1] if source.config.causal else expected.mean(0))
        else:
            assert_logits_close(actual[:, 0] if output_type == "span" else actual, expected)
        exported = load_with_auto_class(get_auto_class(output_type), pretrain.export(directory, tmp_path / "export"))
        assert_logits_close(compute_hf_logits(exported, TOKEN_IDS), expected)


@pytest.mark.parametrize(
    ("head", "preset", "has_pairs"),
    [
        ("classification", "bert-tiny", True),
        ("classification", "gpt2-tiny", True),
        ("multilabel", "bert-tiny", False),
        ("regression", "llama-tiny", False),
    ],
)
def test_classification_pipeline_on_an_export_gives_the_same_labels_and_scores(head, preset, has_pairs, tmp_path):
    pair_field = {"text_pair": "winter stone " * 3} if has_pairs else {}
    overrides = {"optimizer.learning_rate": 0.02}
    if head != "regression":
        overrides["head.labels"] = "wet,dry" if has_pairs else "stone,river,garden"
    records = [example | pair_field for example in generate_examples(head)]
    run = finetune_tiny(head, preset, tmp_path, overrides, records=records)
    directory = pretrain.export(run, tmp_path / "hf")
    inputs = [{"text": text} | pair_field for text in TEXTS]
    pipeline = transformers.pipeline("text-classification", str(directory), top_k=None, truncation=True, batch_size=2)
    predictions = pretrain.load(run).predict(inputs)
    for prediction, hf_labels in zip(predictions, pipeline(inputs if has_pairs else TEXTS), strict=True):
        expected = {entry["label"]: entry["score"] for entry in hf_labels}
        assert prediction.get("scores", prediction) == pytest.approx(expected, rel=1e-4)
    reimported_predictions = pretrain.load(directory).predict(inputs)
    assert flatten_numbers(reimported_predictions) == pytest.approx(flatten_numbers(predictions), rel=1e-5)


def test_ner_pipeline_on_an_export_finds_the_same_entities(tmp_path):
    run = finetune_tiny("ner", "bert-tiny", tmp_path, CONVERGENCE_OVERRIDES | {"steps": 50})
    pipeline = transformers.pipeline("ner", str(pretrain.export(run, tmp_path / "hf")), aggregation_strategy="simple")
    text = TEXTS[0]
    [prediction] = pretrain.load(run).predict([text])
    hf_entities = pipeline(text)
    expected = [("PER", "captain"), ("LOC", "harbour")]
    assert [(entity["type"], entity["text"]) for entity in prediction["entities"]] == expected
    assert [
        (entity["entity_group"], text[entity["start"] : entity["end"]].strip()) for entity in hf_entities
    ] == expected
    expected_scores = [entity["score"] for entity in hf_entities]
    assert [entity["score"] for entity in prediction["entities"]] == pytest.approx(expected_scores, rel=1e-4)


@pytest.mark.parametrize(("preset", "pooling"), [("bert-tiny", None), ("bert-tiny", "first"), ("llama-tiny", None)])
def test_sentence_transformers_on_an_export_gives_the_same_embeddings(preset, pooling, tmp_path):
    from sentence_transformers import SentenceTransformer

    run = finetune_tiny("embedding", preset, tmp_path, {"head.pooling": pooling, "optimizer.learning_rate": 0.02})
    reference_model = SentenceTransformer(str(pretrain.export(run, tmp_path / "hf")))
    reference_model.save(str(tmp_path / "resaved"))
    for model in (run, tmp_path / "hf", tmp_path / "resaved"):
        embeddings = [prediction["embedding"] for prediction in pretrain.load(model).predict(TEXTS)]
        np.testing.assert_allclose(embeddings, reference_model.encode(TEXTS), atol=1e-5)
    modules = json.loads((tmp_path / "hf" / "modules.json").read_text())
    (tmp_path / "hf" / "modules.json").write_text(json.dumps([*modules, {"type": "a.Dense", "path": "3"}]))
    with pytest.raises(UserError, match="unsupported sentence-transformers features: Dense"):
        pretrain.load(tmp_path / "hf")


def test_chat_pipeline_on_an_export_gives_the_same_response(tmp_path):
    overrides = CONVERGENCE_OVERRIDES | {"steps": 50, "seq_len": 64, "lora.rank": 8}
    run = finetune_tiny("instruct", "gpt2-tiny", tmp_path, overrides)
    pipeline = transformers.pipeline("text-generation", str(pretrain.export(run, tmp_path / "hf")))
    [hf_output] = pipeline([{"role": "user", "content": TEXTS[0]}], do_sample=False, max_new_tokens=8)
    [prediction] = pretrain.load(tmp_path / "hf").predict(TEXTS[:1], {"head.max_tokens": 8})
    assert prediction["response"] == hf_output["generated_text"][-1]["content"] != ""


def build_hf_targets(head, records, batch, labels):
    """Return the label arguments of the `transformers` class for `head`, for the tokenized `batch` of `records`."""
    if head == "classification":
        return {"labels": torch.tensor([labels.index(record["label"]) for record in records])}
    if head == "ner":
        tag_ids = torch.full_like(batch.input_ids, -100)
        for row, record in enumerate(records):
            for index, tag in enumerate(record["tags"]):
                word_start = sum(len(word) + 1 for word in record["tokens"][:index])
                tag_ids[row, batch.char_to_token(row, word_start)] = labels.index(tag)
        return {"labels": tag_ids}
    starts = [record["context"].find("silver") for record in records]
    return {
        name: torch.tensor(
            [batch.char_to_token(row, start + offset, 1) if start >= 0 else 0 for row, start in enumerate(starts)]
        )
        for name, offset in {"start_positions": 0, "end_positions": len("silver candle") - 1}.items()
    }


@pytest.mark.parametrize(
    ("head", "output_type", "labels"),
    [
        ("classification", "sequence", ["dry", "wet"]),
        ("ner", "token", ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]),
        ("qa", "span", ["a", "b"]),
    ],
)
def test_finetuning_on_packed_rows_matches_pytorch_on_padded_rows(head, output_type, labels, tokenizer, tmp_path):
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    save_random_model("bert", output_type, tmp_path / "raw", tokenizer, id2label=dict(enumerate(labels)), **no_dropout)
    start_directory = pretrain.export(tmp_path / "raw", tmp_path / "start")
    records = generate_examples(head, 12)
    overrides = {"batch_size": 12, "seq_len": 64, "data.holdout": 0}
    overrides |= {"optimizer.learning_rate": 1e-3, "optimizer.weight_decay": 0}
    run = finetune_tiny(head, start_directory, tmp_path, overrides, records=records)

    hf_model = load_with_auto_class(get_auto_class(output_type), start_directory)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(start_directory)
    if head == "ner":
        texts = [[" ".join(record["tokens"]) for record in records]]
    else:
        texts = [[record[key] for record in records] for key in ("question", "context", "text") if key in records[0]]
    batch = hf_tokenizer(*texts, padding=True, return_tensors="pt")
    targets = build_hf_targets(head, records, batch, labels)
    if head == "qa":  # transformers would include the padding positions in the softmax
        padding_penalty = 1e9 * (1 - batch.attention_mask[..., None])
        hf_model.qa_outputs.register_forward_hook(lambda module, inputs, logits: logits - padding_penalty)
    optimizer = torch.optim.Adam(hf_model.parameters())
    losses = []
    for learning_rate in get_metric_values(run, "learning_rate"):
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.zero_grad()
        loss = hf_model(**batch, **targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(hf_model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    assert get_metric_values(run, "loss") == pytest.approx(losses, rel=1e-3)


@given(st.lists(st.tuples(*[st.sampled_from(["O", "B-X", "I-X", "B-Y", "I-Y", "E-X", "S-Y"])] * 2), min_size=1))
def test_entity_f1_matches_seqeval(tag_pairs):
    from seqeval.metrics import f1_score

    gold, predicted = ([list(tags)] for tags in zip(*tag_pairs, strict=True))
    assert compute_entity_scores(gold, predicted)["f1"] == pytest.approx(f1_score(gold, predicted, zero_division=0))


@given(st.lists(st.lists(st.sampled_from(["The", "a", "Cat,", "cat", "sat.", "U.S."])).map("x {}".format), min_size=2))
def test_answer_scores_match_the_squad_metric(texts):
    from torchmetrics.functional.text import squad

    expected = squad({"id": 0, "prediction_text": texts[0]}, {"id": 0, "answers": {"text": texts[1:]}})
    actual = score_answer(texts[0], [Answer(text, None) for text in texts[1:]])
    assert actual == pytest.approx([float(expected[name]) / 100 for name in ("exact_match", "f1")], abs=1e-6)


@pytest.mark.slow
def test_published_classifier_matches_the_pipeline():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = [STORY, "A joy.", "Dull, and far too long"]
    hf_predictions = transformers.pipeline(model=name, task="text-classification")(texts)
    for actual, expected in zip(pretrain.load(name).predict(texts), hf_predictions, strict=True):
        assert (actual["label"], actual["score"]) == (expected["label"], pytest.approx(expected["score"], abs=1e-5))


@pytest.mark.slow
def test_published_ner_model_matches_the_pipeline():
    hf_entities = transformers.pipeline("ner", "dslim/bert-base-NER", aggregation_strategy="first")(STORY)
    entities = pretrain.load("dslim/bert-base-NER").predict([STORY])[0]["entities"]
    expected_spans = [(entity["entity_group"], entity["start"], entity["end"]) for entity in hf_entities]
    assert [(entity["type"], entity["start"], entity["end"]) for entity in entities] == expected_spans
    assert len(entities) > 5
    expected_scores = [entity["score"] for entity in hf_entities]
    assert [entity["score"] for entity in entities] == pytest.approx(expected_scores, abs=1e-4)


@pytest.mark.slow
def test_published_qa_model_and_its_export_match_the_pipeline(tmp_path):
    """Only `transformers` 4 has the question answering pipeline."""
    environment = get_transformers_4_environment()
    name = "distilbert/distilbert-base-cased-distilled-squad"
    inputs = [
        {"question": question, "context": context}
        for question in ("Who met Babbage?", "When did they meet?")
        for context in (STORY, generate_document(0, 150) + " " + STORY)
    ]
    script = (
        "import sys, json, transformers; pipeline = transformers.pipeline('question-answering', sys.argv[1]); "
        "print(json.dumps(pipeline(json.loads(sys.argv[2]))))"
    )
    answers = [(prediction["answer"], prediction["start"]) for prediction in pretrain.load(name).predict(inputs)]
    for model in (name, pretrain.export(name, tmp_path / "hf")):
        result = run_cli_checked(model, json.dumps(inputs), program=("-c", script), env=environment)
        assert answers == [(prediction["answer"], prediction["start"]) for prediction in json.loads(result.stdout)]


@pytest.mark.slow
def test_published_sentence_encoder_matches_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [STORY, STORY * 9, "A joy."]
    embeddings = [prediction["embedding"] for prediction in pretrain.load(name).predict(texts)]
    np.testing.assert_allclose(embeddings, SentenceTransformer(name).encode(texts), atol=1e-5)
