"""GGUF exports against a real llama.cpp server."""

import json
import random
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager

import jax
import pytest
import tokenizers
from tokenizers import pre_tokenizers

import pretrain
from pretrain.conversion.gguf.tokenizer import PRE_TOKENIZERS
from tests.support.corpus import generate_document
from tests.support.llama_models import (
    CHAT_TEMPLATE,
    STOP_TOKEN_IDS,
    update_json,
    write_llama_model,
    write_llama_weights,
)
from tests.support.processes import find_free_port, wait_until
from tests.support.runs import train_tiny

pytestmark = pytest.mark.slow

EDGE_CASE_TEXT = "River  stone:\n    'Їжак' 🙂\n\n\tWindow <s> 12"
RUN_OVERRIDES = {
    "steps": 60,
    "checkpoint.every": 30,
    "eval_every": 60,
    "optimizer.learning_rate": 3e-3,
    "model.max_positions": 128,
    "model.width": 128,
    "model.layers": 2,
    "model.init_std": 0.2,  # large weights make the output depend on attention, and so on the order of RoPE features
}


@contextmanager
def run_llama_server(model_path):
    """Start llama-server on loopback, and yield a function that posts JSON fields to an endpoint."""
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp is not on the PATH")
    port = find_free_port()
    log_path = model_path.with_suffix(".log")

    def post_request(endpoint, **fields):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{endpoint}", json.dumps(fields).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    def is_ready():
        assert server.poll() is None, log_path.read_text()
        try:
            post_request("tokenize", content="a")
        except OSError:
            return False
        return True

    arguments = ["llama-server", "-m", model_path, "--host", "127.0.0.1", "--port", str(port)]
    arguments += ["--offline", "-c", "128", "-np", "1"]
    with log_path.open("w") as log, subprocess.Popen(arguments, stdout=log, stderr=log) as server:
        try:
            wait_until(is_ready, timeout=60)
            yield post_request
        finally:
            server.kill()


def assert_llama_cpp_matches(model_name, output_path, dtype, prompt):
    model = pretrain.load(model_name)
    with run_llama_server(pretrain.export(model_name, output_path, "gguf", dtype=dtype)) as post_request:
        for text in (EDGE_CASE_TEXT, generate_document(1, 3), prompt):
            response = post_request("tokenize", content=text, add_special=True, parse_special=False)
            assert response["tokens"] == model.encode(text)
        completion = post_request("completion", prompt=prompt, n_predict=16, temperature=0, n_probs=5)
    if dtype == "f16":
        assert completion["content"] == model.generate(prompt, temperature=0, max_tokens=16) != ""
    expected = jax.nn.log_softmax(model.logits(prompt)[-1])
    tolerance = 0.02 if dtype == "f16" else 0.1
    for candidate in completion["completion_probabilities"][0]["top_logprobs"]:
        assert candidate["logprob"] == pytest.approx(float(expected[candidate["id"]]), abs=tolerance)


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [("llama-tiny", {}), ("llama-tiny", {"model.qk_norm": True, "model.tie_embeddings": False}), ("gpt2-tiny", {})],
    ids=["llama", "qwen3", "gpt2"],
)
def test_gguf_export_of_a_run_gives_the_same_ids_and_text(store, tmp_path, preset, overrides):
    run = train_tiny(preset, store, tmp_path / "run", RUN_OVERRIDES | overrides)
    for dtype in ("f16", "q8_0"):
        assert_llama_cpp_matches(run, tmp_path / "model.gguf", dtype, "River stone window. Garden letter")


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_gguf_export_of_a_published_model_gives_the_same_ids_and_text(name, tmp_path):
    assert_llama_cpp_matches(name, tmp_path / "model.gguf", "f16", "The best way to learn a language is")


@pytest.mark.parametrize("prepend_scheme", [None, "first", "never"])
def test_gguf_export_of_a_llama_2_tokenizer_json_gives_the_ids_of_tokenizers(tokenizer, tmp_path, prepend_scheme):
    directory = write_llama_model(tmp_path / "model", tokenizer, prepend_scheme=prepend_scheme)
    backend = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    backend.encode_special_tokens = True
    rng = random.Random(0)
    parts = [*tokenizer.get_token_bytes()[270:], *(text.encode() for text in EDGE_CASE_TEXT)]
    texts = ["a" + b"".join(rng.choices(parts, k=30)).decode() for _ in range(100)]
    with run_llama_server(pretrain.export(directory, tmp_path / "model.gguf", "gguf")) as post_request:
        for text in [EDGE_CASE_TEXT, generate_document(1, 3), *texts]:
            response = post_request("tokenize", content=text, add_special=True, parse_special=False)
            assert response["tokens"] == backend.encode(text).ids


@pytest.mark.parametrize("name", ["qwen2", "llama-bpe"])
def test_gguf_export_of_a_regex_pre_tokenizer_gives_the_ids_of_tokenizers(tmp_path, name):
    rng = random.Random(0)
    texts = ["".join(rng.choices([*EDGE_CASE_TEXT, *"0123", "'S", "'ll", "\r\n", "..."], k=40)) for _ in range(100)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=name == "llama-bpe"))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = byte_level  # merges that cross word boundaries make the ids depend on the pattern
    options = {"initial_alphabet": byte_level.alphabet(), "special_tokens": ["<|endoftext|>"], "show_progress": False}
    backend.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=600, **options))
    pattern = next(steps[0] for steps, value in PRE_TOKENIZERS.items() if value == name)
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    backend.save(str(tmp_path / "tokenizer.json"))
    write_llama_weights(tmp_path, backend.get_vocab_size())
    with run_llama_server(pretrain.export(tmp_path, tmp_path / "model.gguf", "gguf")) as post_request:
        for text in texts:
            assert post_request("tokenize", content=text, add_special=True)["tokens"] == backend.encode(text).ids


def test_gguf_export_stops_and_samples_as_its_generation_config_says(tokenizer, tmp_path):
    sampling = {"temperature": 0.5, "top_k": 7, "top_p": 0.75}
    stop_token_ids = [3, *STOP_TOKEN_IDS[:5]]
    generation_config = sampling | {"eos_token_id": stop_token_ids, "do_sample": True, "repetition_penalty": 1.25}
    directory = write_llama_model(tmp_path / "model", tokenizer, generation_config)
    with run_llama_server(pretrain.export(directory, tmp_path / "model.gguf", "gguf")) as post_request:
        for token_id in [3, *STOP_TOKEN_IDS]:
            completion = post_request("completion", prompt="River", n_predict=3, logit_bias=[[token_id, 100]])
            assert completion["stop_type"] == ("eos" if token_id in stop_token_ids else "limit")
    samplers = ["penalties", "temperature", "top_k", "top_p", "min_p"]
    expected = sampling | {"min_p": 0, "repeat_penalty": 1.25, "repeat_last_n": 128, "samplers": samplers}
    assert {key: completion["generation_settings"][key] for key in expected} == expected


@pytest.mark.parametrize("prepend_scheme", [None, "first"])
def test_gguf_export_of_an_instruct_model_gives_the_same_chat_ids(tokenizer, tmp_path, prepend_scheme):
    directory = write_llama_model(tmp_path / "model", tokenizer, None, prepend_scheme, CHAT_TEMPLATE)
    head = {"name": "instruct", "settings": {}}
    update_json(directory / "config.json", lambda config: config.update(pretrain_head=head))
    backend = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    with run_llama_server(pretrain.export(directory, tmp_path / "model.gguf", "gguf")) as post_request:
        prompt = post_request("apply-template", messages=[{"role": "user", "content": "River stone"}])["prompt"]
        token_ids = post_request("tokenize", content=prompt, add_special=True)["tokens"]
    expected = backend.encode("<|stop_0|>user: River stone<|stop_1|><|stop_0|>assistant:", add_special_tokens=False)
    assert token_ids == expected.ids
