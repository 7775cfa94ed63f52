"""Loading and exporting trained runs, in the cases that need no PyTorch."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import pretrain
from pretrain import PretrainError, UserError
from pretrain.conversion.huggingface.exporter import export_huggingface
from pretrain.inference.loading import open_model
from tests.support.corpus import generate_document
from tests.support.processes import run_cli
from tests.support.runs import get_metric_values, read_directory, train_tiny

RUN_OVERRIDES = {
    "steps": 60,
    "checkpoint.every": 30,
    "eval_every": 60,
    "optimizer.learning_rate": 0.01,
    "model.max_positions": 128,
}


@pytest.fixture(scope="module")
def decoder(store, tmp_path_factory):
    return train_tiny("llama-tiny", store, tmp_path_factory.mktemp("decoder"), RUN_OVERRIDES)


@pytest.fixture(scope="module")
def encoder(store, tmp_path_factory):
    return train_tiny("bert-tiny", store, tmp_path_factory.mktemp("encoder"), RUN_OVERRIDES)


def test_cli_export_generate_and_evaluate_match_the_api(decoder, corpus, tmp_path):
    assert run_cli("export", decoder.path, "--format", "hf", "--out", tmp_path).stdout == f"{tmp_path}\n"
    model = pretrain.load(decoder)
    options = {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "max_tokens": 9}
    flags = [argument for key, value in options.items() for argument in (f"--{key.replace('_', '-')}", value)]
    result = run_cli("generate", tmp_path, "--prompt", "Річка", *flags)
    assert result.stdout == f"Річка{model.generate('Річка', **options)}\n"
    metrics = json.loads(run_cli("evaluate", tmp_path, "--data", corpus, "--json", "seq_len=32", "batch_size=7").stdout)
    assert metrics == pytest.approx(model.evaluate(corpus), rel=1e-5)
    assert metrics["examples"] == 60


def test_generate_in_bfloat16_matches_float32(decoder):
    model = pretrain.load(decoder)
    prompts = ["Річка", "River stone"]
    expected = model.generate(prompts, temperature=0, max_tokens=3, dtype="float32")
    assert all(expected)
    assert model.generate(prompts, temperature=0, max_tokens=3, dtype="bfloat16") == expected


def test_evaluate_on_an_encoder_reports_mlm_and_nsp_metrics(encoder, corpus, caplog):
    model = pretrain.load(encoder)
    metrics = model.evaluate(corpus)
    assert metrics["mlm_loss"] == pytest.approx(np.mean(get_metric_values(encoder, "mlm_loss")[-10:]), abs=0.3)
    assert 0 < metrics["mlm_accuracy"] < 0.5
    assert 0.4 < metrics["nsp_accuracy"] < 0.7
    assert "Sentence pairs displaced" in caplog.text
    mlm_metrics = model.evaluate(corpus, {"objective.next_sentence": False})
    assert mlm_metrics.keys() == {"loss", "mlm_loss", "mlm_accuracy", "tokens", "examples"}
    assert "nsp_accuracy" not in model.evaluate(corpus / "000.txt")
    assert "NSP is not evaluated" in caplog.text


def test_api_with_invalid_arguments_raises_and_writes_nothing(decoder, encoder, corpus, tmp_path):
    output_path = tmp_path / "out"
    for call_api, message in [
        (lambda: pretrain.load(encoder).generate("no mask"), r"Put \[MASK\]"),
        (lambda: pretrain.load(decoder).generate(generate_document(0, 200)), "the model takes 128"),
        (lambda: pretrain.load(decoder).stream("a", top_p=2), "top_p=2 is not valid"),
        (lambda: pretrain.load(decoder).logits([401]), "ids from 0 to 400"),
        (lambda: pretrain.load(decoder).evaluate(corpus, ["seq_len=129"]), "exceeds"),
        (lambda: pretrain.load(decoder).evaluate(corpus, ["steps=1"]), "not a config key of evaluation"),
        (lambda: pretrain.load(tmp_path / "absent"), "not a file or a directory"),
        (lambda: pretrain.export(encoder, output_path, "gguf"), "is an encoder"),
        (lambda: pretrain.export(decoder, output_path, "onnx"), "no format 'onnx'"),
        (lambda: pretrain.export(decoder, output_path, dtype="q8_0"), "no dtype 'q8_0'"),
        (lambda: train_tiny("gpt2-tiny", corpus, output_path, start_from=encoder), "is an encoder"),
        (
            lambda: train_tiny("gpt2-tiny", corpus, output_path, {"model.width": 64}, start_from=decoder),
            "model.width is 32",
        ),
    ]:
        with pytest.raises(UserError, match=message):
            call_api()
    assert not list(tmp_path.iterdir())


def test_train_from_a_run_on_a_mesh_starts_at_its_loss(decoder, store, tmp_path):
    overrides = {"steps": 1, "optimizer.learning_rate": 1e-9}
    run = train_tiny("gpt2-tiny", store, tmp_path, overrides, device_count=2, start_from=decoder)
    assert get_metric_values(run, "eval_loss") == pytest.approx(get_metric_values(decoder, "eval_loss"), abs=1e-4)


def test_train_from_a_run_without_an_nsp_head_initializes_only_that_head(store, tmp_path):
    first_run = train_tiny("bert-tiny", store, tmp_path / "first", {"steps": 1, "objective.next_sentence": False})
    overrides = {"steps": 1, "seed": 1, "objective.next_sentence": True, "optimizer.learning_rate": 1e-9}
    second_run = train_tiny("bert-tiny", store, tmp_path / "second", overrides, start_from=first_run)
    first_params = pretrain.load(first_run).weights
    second_params = pretrain.load(second_run).weights
    assert {name.split(".")[0] for name in second_params.keys() - first_params.keys()} == {"pooler", "next_sentence"}
    assert all(np.allclose(second_params[name], first_params[name], atol=1e-6) for name in first_params)


@pytest.mark.parametrize("model_type", ["decoder", "encoder"])
def test_stablehlo_export_accepts_any_batch_size_and_length(model_type, request, tmp_path):
    run = request.getfixturevalue(model_type)
    directory = pretrain.export(run, tmp_path, "stablehlo")
    model = pretrain.load(run)
    program = jax.export.deserialize(bytearray((directory / "model.jaxexport").read_bytes()))
    assert ".py" not in (directory / "model.mlir").read_text()
    for batch_size, length in [(1, 9), (3, 20)]:
        tokens = np.random.default_rng(0).integers(7, 401, (batch_size, length), np.int32)
        inputs = [tokens, np.broadcast_to(np.arange(length) >= 2, tokens.shape).astype(np.int32)]
        if model_type == "encoder":
            inputs.append(np.zeros_like(tokens))
        logits = program.call(load_file(directory / "model.safetensors"), *inputs)
        np.testing.assert_allclose(logits[-1, 2:], model.logits(tokens[-1, 2:].tolist()), atol=1e-4)


def test_export_without_a_matching_class_names_the_unsupported_key(decoder, tmp_path):
    source = open_model(decoder)
    post_norm_source = replace(source, config=source.config.model_copy(update={"norm_place": "post"}))
    with pytest.raises(UserError, match=r"LlamaForCausalLM, does not support its model\.norm_place"):
        export_huggingface(post_norm_source, tmp_path / "out", "float32", 1e9)


@pytest.mark.parametrize("format", ["hf", "gguf", "stablehlo"])
def test_export_replaces_only_an_unmodified_export(decoder, tmp_path, format):
    output_path = pretrain.export(decoder, tmp_path / "out", format, step=30)
    first_export = read_directory(tmp_path)
    pretrain.export(decoder, output_path, format)
    assert read_directory(tmp_path).keys() == first_export.keys()
    assert read_directory(tmp_path) != first_export
    (output_path if format == "gguf" else output_path / "notes.txt").write_text("user data")
    expected = read_directory(tmp_path), read_directory(decoder)
    for path in (output_path, decoder.path):
        with pytest.raises(UserError, match="did not export"):
            pretrain.export(decoder, path, format)
    assert (read_directory(tmp_path), read_directory(decoder)) == expected


@pytest.mark.parametrize(("format", "module"), [("hf", "huggingface.exporter"), ("gguf", "gguf.export")])
def test_export_with_an_incorrect_conversion_fails_and_keeps_the_previous_export(decoder, tmp_path, format, module):
    pretrain.export(decoder, tmp_path / "out", format)
    expected = read_directory(tmp_path)

    def convert_with_reversed_queries(source, mappings):
        for mapping in mappings:
            array = mapping.build_tensor(jax.device_get(source.load(mapping.param_names)))
            yield mapping, array[::-1] if "query" in mapping.param_names[0] else array

    with (
        mock.patch(f"pretrain.conversion.{module}.convert_tensors", convert_with_reversed_queries),
        pytest.raises(PretrainError, match="Export verification failed"),
    ):
        pretrain.export(decoder, tmp_path / "out", format)
    assert read_directory(tmp_path) == expected
    assert len(list(tmp_path.iterdir())) == 1


def test_export_of_a_corrupt_checkpoint_raises_and_writes_nothing(decoder, tmp_path):
    run_directory = shutil.copytree(decoder.path, tmp_path / "run")
    for path in run_directory.glob("checkpoints/*60/arrays/state/ocdbt.process_0/d/*"):
        content = bytearray(path.read_bytes())
        content[500::2000] = bytes(byte ^ 1 for byte in content[500::2000])
        path.write_bytes(content)
    with pytest.raises(UserError, match="is corrupt"):
        pretrain.export(run_directory, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_export_reads_one_block_at_a_time(store, tmp_path):
    source = open_model(train_tiny("gpt2-tiny", store, tmp_path / "run", {"model.layers": 3, "steps": 1}))
    read_params = mock.Mock(wraps=source.read_params)
    export_huggingface(replace(source, read_params=read_params), tmp_path / "out", "float32", 1e4)
    reads = [call.args[0] for call in read_params.call_args_list]
    assert max(len({name.split(".")[2] for name in names if "blocks" in name}) for names in reads) == 1


def test_gguf_export_in_q8_0_quantizes_matrices_and_keeps_norms_exact(decoder, tmp_path):
    reader = gguf.GGUFReader(pretrain.export(decoder, tmp_path / "model.gguf", "gguf", dtype="q8_0"))
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    params = pretrain.load(decoder).weights
    matrix = tensors["blk.0.ffn_up.weight"]
    assert matrix.tensor_type.name == "Q8_0"
    dequantized = gguf.dequantize(matrix.data, matrix.tensor_type)
    np.testing.assert_allclose(dequantized, params["backbone.blocks.0.mlp.up.weight"].T, atol=2e-3)
    np.testing.assert_array_equal(tensors["output_norm.weight"].data, params["backbone.final_norm.scale"])
