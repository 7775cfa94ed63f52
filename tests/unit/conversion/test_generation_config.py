"""Stop tokens and sampling defaults, from import through training to export."""

import logging

import gguf
import pytest
import transformers

import pretrain
from pretrain import UserError
from pretrain.inference.loading import open_model
from pretrain.utils.files import read_json
from tests.support.finetuning import finetune_tiny
from tests.support.llama_models import CHAT_TEMPLATE, STOP_TOKEN_IDS, update_json, write_llama_model
from tests.support.runs import train_tiny

GENERATION_CONFIG = {
    "eos_token_id": [3, *STOP_TOKEN_IDS[2:5]],
    "do_sample": True,
    "temperature": 0.5,
    "top_p": 0.75,
    "repetition_penalty": 1.25,
    "no_repeat_ngram_size": 3,
}


@pytest.fixture
def model_directory(tokenizer, tmp_path):
    return write_llama_model(tmp_path / "model", tokenizer, GENERATION_CONFIG, chat_template=CHAT_TEMPLATE)


def export_gguf_metadata(model):
    reader = gguf.GGUFReader(pretrain.export(model, model.parent / "model.gguf", "gguf"))
    return {key: field.contents() for key, field in reader.fields.items() if not key.startswith("tokenizer.ggml.to")}


def test_hf_export_of_an_import_keeps_the_generation_config(model_directory, tmp_path):
    directory = pretrain.export(model_directory, tmp_path / "out")
    assert read_json(directory / "generation_config.json").items() >= GENERATION_CONFIG.items()
    assert read_json(directory / "config.json")["eos_token_id"] == GENERATION_CONFIG["eos_token_id"]


def test_stablehlo_export_keeps_the_generation_config(model_directory, tmp_path):
    directory = pretrain.export(model_directory, tmp_path / "out", "stablehlo")
    assert read_json(directory / "generation_config.json") == GENERATION_CONFIG


def test_import_without_a_generation_file_reads_the_decoding_keys_of_the_model_config(model_directory):
    (model_directory / "generation_config.json").unlink()
    update_json(model_directory / "config.json", lambda config: config.update(GENERATION_CONFIG))
    assert open_model(model_directory).generation_config == GENERATION_CONFIG


@pytest.mark.parametrize("values", [{"eos_token_id": "</s>"}, {"temperature": "low"}])
def test_import_with_a_value_of_the_wrong_type_names_the_key(tokenizer, tmp_path, values):
    with pytest.raises(UserError, match=f"sets {min(values)}="):
        open_model(write_llama_model(tmp_path / "model", tokenizer, values))


@pytest.mark.slow
def test_export_after_training_and_tuning_keeps_the_generation_config(model_directory, corpus, tmp_path, caplog):
    overrides = {"steps": 1, "tokenizer.vocab_size": 407}
    run = train_tiny("llama-tiny", corpus, tmp_path / "run", overrides, start_from=model_directory)
    with caplog.at_level(logging.INFO):
        directory = pretrain.export(run, tmp_path / "out")
    assert "Exported the checkpoint of step 1" in caplog.text
    assert read_json(directory / "generation_config.json").items() >= GENERATION_CONFIG.items()

    tuned_run = finetune_tiny("instruct", run, tmp_path / "tuned", {"steps": 1, "seq_len": 128, "data.holdout": 0})
    expected = GENERATION_CONFIG | {"eos_token_id": [*GENERATION_CONFIG["eos_token_id"], STOP_TOKEN_IDS[1]]}
    hf_config = transformers.GenerationConfig.from_pretrained(pretrain.export(tuned_run, directory))
    assert hf_config.to_dict().items() >= expected.items()


def test_gguf_export_has_the_stop_tokens_and_sampling_defaults(model_directory, caplog):
    metadata = export_gguf_metadata(model_directory)
    stop_token_ids = [metadata[f"tokenizer.ggml.{name}_token_id"] for name in ("eos", "eot", "eom", "fim_pad")]
    assert stop_token_ids == GENERATION_CONFIG["eos_token_id"]
    expected = {"temp": 0.5, "top_k": 50, "top_p": 0.75, "min_p": 0, "penalty_repeat": 1.25, "penalty_last_n": 128}
    assert {key: metadata[f"general.sampling.{key}"] for key in expected} == expected
    assert "GGUF has no key for no_repeat_ngram_size" in caplog.text


@pytest.mark.parametrize(("values", "expected"), [({"do_sample": False, "temperature": 0.5}, 0), ({}, None)])
def test_gguf_export_of_a_model_that_does_not_sample_has_no_positive_temperature(tokenizer, tmp_path, values, expected):
    metadata = export_gguf_metadata(write_llama_model(tmp_path / "model", tokenizer, values))
    assert metadata.get("general.sampling.temp") == expected


def test_gguf_export_with_too_many_stop_tokens_raises(tokenizer, tmp_path):
    with pytest.raises(UserError, match="eos_token_id has 6"):
        export_gguf_metadata(write_llama_model(tmp_path / "model", tokenizer, {"eos_token_id": STOP_TOKEN_IDS}))


def test_gguf_export_has_every_named_chat_template(tokenizer, tmp_path):
    templates = [{"name": "default", "template": CHAT_TEMPLATE}, {"name": "tool_use", "template": "{{ tools }}"}]
    metadata = export_gguf_metadata(write_llama_model(tmp_path / "model", tokenizer, chat_template=templates))
    assert metadata["tokenizer.chat_template"] == CHAT_TEMPLATE
    assert metadata["tokenizer.chat_template.tool_use"] == "{{ tools }}"


@pytest.mark.parametrize(
    "update",
    [
        lambda definition: definition["normalizer"]["normalizers"].append({"type": "NFKC"}),
        lambda definition: definition.update(pre_tokenizer={"type": "Digits", "individual_digits": True}),
        lambda definition: definition["model"].update(byte_fallback=False),
        lambda definition: definition["model"]["merges"].pop(),
    ],
    ids=["normalizer", "pre-tokenizer", "no byte fallback", "missing merge"],
)
def test_gguf_export_of_a_tokenizer_that_llama_cpp_cannot_reproduce_raises(model_directory, update):
    update_json(model_directory / "tokenizer.json", update)
    with pytest.raises(UserError, match="would produce different token ids"):
        export_gguf_metadata(model_directory)
