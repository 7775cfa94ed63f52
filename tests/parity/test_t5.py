"""T5 import and export against `transformers`: logits, greedy decoding and beam search."""

import json
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import pretrain
from pretrain import UserError
from pretrain.models.layers.position_encodings import compute_relative_buckets
from tests.support.corpus import generate_document
from tests.support.finetuning import CONVERGENCE_OVERRIDES, finetune_tiny, generate_examples
from tests.support.huggingface import (
    EDGE_CASE_TEXT,
    TOKEN_IDS,
    assert_logits_close,
    get_transformers_4_environment,
    load_with_auto_class,
    torch,
)
from tests.support.processes import run_cli_checked
from tests.support.runs import train_tiny

pytestmark = pytest.mark.torch

T5_CONFIG = {"d_model": 24, "d_kv": 10, "d_ff": 40, "num_heads": 3, "num_layers": 3, "num_decoder_layers": 2}
T5_CONFIG |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20, "layer_norm_epsilon": 0.01}
FLAN_OVERRIDES = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
VARIANTS = {"t5": {}, "flan": FLAN_OVERRIDES, "tied-unscaled": {"scale_decoder_outputs": False}}
TARGET_IDS = TOKEN_IDS[:29]


def save_random_t5(directory, tokenizer, **overrides):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=410, eos_token_id=3, decoder_start_token_id=0, **T5_CONFIG, **overrides)
    hf_model = transformers.T5ForConditionalGeneration(config).eval()
    if overrides.get("tie_word_embeddings") is False:
        hf_model.lm_head.weight = torch.nn.Parameter(hf_model.lm_head.weight.clone())
    with torch.no_grad():
        for param in hf_model.parameters():
            param.normal_(param.ndim == 1, 0.4)
        hf_model.lm_head.weight[3] *= 3  # makes EOS probable, so that generated texts have many lengths
    hf_model.save_pretrained(directory)
    tokenizer.save(directory)
    return hf_model


def load_hf_t5(directory):
    return load_with_auto_class(transformers.AutoModelForSeq2SeqLM, directory)


def compute_t5_logits(hf_model, source_ids, target_ids):
    with torch.no_grad():
        output = hf_model(torch.tensor([source_ids]), decoder_input_ids=torch.tensor([[0, *target_ids]]))
    return output.logits[0].numpy()


def generate_hf_text(hf_model, tokenizer, source_ids, **options):
    return tokenizer.decode(hf_model.generate(torch.tensor([source_ids]), do_sample=False, **options)[0].tolist())


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("bucket_count", "max_distance"), [(32, 128), (64, 256), (8, 20), (32, 4096)])
def test_relative_buckets_of_every_offset_match_transformers(bucket_count, max_distance, causal):
    offsets = np.arange(-max_distance - 9, 1 if causal else max_distance + 9)
    compute_hf_buckets = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    expected = compute_hf_buckets(torch.tensor(offsets), not causal, bucket_count, max_distance)
    assert compute_relative_buckets(offsets, bucket_count, max_distance, causal).tolist() == expected.tolist()


@pytest.mark.parametrize("overrides", VARIANTS.values(), ids=VARIANTS)
def test_logits_after_import_and_export_match_transformers(overrides, tokenizer, tmp_path):
    expected = compute_t5_logits(save_random_t5(tmp_path / "original", tokenizer, **overrides), TOKEN_IDS, TARGET_IDS)
    assert_logits_close(pretrain.load(tmp_path / "original").logits(TOKEN_IDS, TARGET_IDS), expected)
    exported = load_hf_t5(pretrain.export(tmp_path / "original", tmp_path / "export"))
    assert_logits_close(compute_t5_logits(exported, TOKEN_IDS, TARGET_IDS), expected)


def test_greedy_decoding_and_beam_search_match_transformers(tokenizer, tmp_path):
    hf_model = save_random_t5(tmp_path, tokenizer, **FLAN_OVERRIDES)
    model = pretrain.load(tmp_path)
    prompts = [generate_document(seed, 1) for seed in range(8)]
    distinct_outputs = set()
    for beams, penalty in [(1, 1.0), (3, 0.0), (3, 1.0), (3, 2.5)]:
        options = {"max_new_tokens": 20} | ({"num_beams": beams, "length_penalty": penalty} if beams > 1 else {})
        texts = model.generate(prompts, max_tokens=20, beams=beams, length_penalty=penalty)
        assert texts == [generate_hf_text(hf_model, tokenizer, model.encode(prompt), **options) for prompt in prompts]
        distinct_outputs.add(tuple(texts))
    assert len(distinct_outputs) == 4


def test_import_of_an_untied_t5_does_not_use_the_output_matrix_as_embeddings(tokenizer, tmp_path):
    expected = compute_t5_logits(save_random_t5(tmp_path, tokenizer, **FLAN_OVERRIDES), TOKEN_IDS, TARGET_IDS)
    path = tmp_path / "model.safetensors"
    tensors = load_file(path)
    shared = tensors.pop("shared.weight")
    save_file(tensors, path)
    with pytest.raises(UserError, match=r"is missing .* such as shared\.weight"):
        pretrain.load(tmp_path)
    save_file(tensors | {"encoder.embed_tokens.weight": shared, "decoder.embed_tokens.weight": shared + 1}, path)
    with pytest.raises(UserError, match=r"decoder\.embed_tokens\.weight differs from encoder"):
        pretrain.load(tmp_path)
    save_file(tensors | {"encoder.embed_tokens.weight": shared}, path)
    assert_logits_close(pretrain.load(tmp_path).logits(TOKEN_IDS, TARGET_IDS), expected)


def test_export_of_pretrained_and_finetuned_runs_matches_in_transformers(store, corpus, tmp_path):
    overrides = {"model.encoder_layers": 1, "model.max_positions": 64, "steps": 4, "eval_every": 4}
    run = train_tiny("t5-tiny", store, tmp_path / "t5", overrides)
    model = pretrain.load(run)
    directory = pretrain.export(run, tmp_path / "hf")
    hf_model = load_hf_t5(directory)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    text = EDGE_CASE_TEXT.replace("<s>", "")
    token_ids = hf_tokenizer(text).input_ids
    assert token_ids == model.encode(text)
    assert hf_tokenizer("River <extra_id_1>").input_ids[-2:] == [499, 3]
    assert_logits_close(model.logits(token_ids, TOKEN_IDS[:9]), compute_t5_logits(hf_model, token_ids, TOKEN_IDS[:9]))
    assert model.evaluate(corpus / "002.txt")["loss"] > 0
    assert model.generate("A [MASK] B", max_tokens=3).endswith(" B")
    with pytest.raises(UserError, match="only learned to fill in spans"):
        model.generate("River")

    overrides = CONVERGENCE_OVERRIDES | {"steps": 50, "head.prefix": "say: ", "head.beams": 2, "lora.rank": 4}
    directory = pretrain.export(finetune_tiny("seq2seq", run, tmp_path, overrides), tmp_path / "finetuned")
    hf_model = load_hf_t5(directory)
    texts = [example["source"] for example in generate_examples("seq2seq", 3)]
    expected = [generate_hf_text(hf_model, model.tokenizer, hf_tokenizer(f"say: {text}").input_ids) for text in texts]
    assert [prediction["target"] for prediction in pretrain.load(directory).predict(texts)] == expected
    assert json.loads((directory / "generation_config.json").read_text())["num_beams"] == 2


@pytest.mark.slow
def test_export_in_transformers_4_gives_the_same_logits(tokenizer, tmp_path):
    environment = get_transformers_4_environment()
    expected = []
    for name, overrides in VARIANTS.items():
        hf_model = save_random_t5(tmp_path / "original", tokenizer, **overrides)
        expected.append(compute_t5_logits(hf_model, TOKEN_IDS, TARGET_IDS))
        pretrain.export(tmp_path / "original", tmp_path / name)
    script = f"""if True:
        import torch, transformers as hf
        assert hf.__version__ < "5"
        inputs = dict(input_ids=torch.tensor([{TOKEN_IDS}]), decoder_input_ids=torch.tensor([[0, *{TARGET_IDS}]]))
        models = [hf.T5ForConditionalGeneration.from_pretrained(name) for name in {list(VARIANTS)}]
        print([model(**inputs).logits[0].tolist() for model in models])
    """
    result = run_cli_checked(program=("-c", script), cwd=tmp_path, env=environment)
    assert_logits_close(np.array(json.loads(result.stdout)), np.array(expected))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_published_t5_after_import_and_export_matches_transformers(name, tmp_path):
    model = pretrain.load(name)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    hf_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    # No trailing space: Flan-T5's tokenizer.json keeps one, and AutoTokenizer does not.
    text = " ".join(["The committee met in 1999, and naïvely agreed to: 1. adjourn."] * 9)
    token_ids = hf_tokenizer(text).input_ids
    expected = compute_t5_logits(hf_model, token_ids, token_ids[:-1])
    print(f"{name}: {abs(model.logits(text, text) - expected).max() / abs(expected).max():.1e}")
    assert_logits_close(model.logits(text, text), expected)

    prompts = [
        "translate English to German: The house is wonderful, but old.",
        "Who wrote it?",
        "summarize: A cat sat.",
    ]
    for beams in (1, 4):
        inputs = hf_tokenizer(prompts, padding=True, return_tensors="pt")
        output_ids = hf_model.generate(**inputs, num_beams=beams, max_new_tokens=30)
        texts = hf_tokenizer.batch_decode(output_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert model.generate(prompts, beams=beams, max_tokens=30) == texts

    directory = pretrain.export(name, tmp_path / "hf")
    text += " Is <extra_id_0> so?"
    assert transformers.AutoTokenizer.from_pretrained(directory)(text).input_ids == hf_tokenizer(text).input_ids
    assert_logits_close(compute_t5_logits(load_hf_t5(directory), token_ids, token_ids[:-1]), expected)
    shutil.rmtree(directory)
