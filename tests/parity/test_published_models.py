"""Import and export of published language models against `transformers`."""

import shutil

import pytest
import transformers

import pretrain
from tests.support.huggingface import (
    assert_logits_close,
    compute_hf_logits,
    generate_hf_tokens,
    load_hf_language_model,
    torch,
)

pytestmark = pytest.mark.torch

PUBLISHED_MODELS = [
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "answerdotai/ModernBERT-base",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED_MODELS)
def test_published_model_after_import_and_export_matches_transformers(name, tmp_path):
    model = pretrain.load(name)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    auto_class = transformers.AutoModelForCausalLM if model.config.causal else transformers.AutoModelForMaskedLM
    hf_model = auto_class.from_pretrained(name, dtype=torch.float32).eval()
    text = "The committee met in 1999, and naïvely agreed to:\n  1. adjourn. " * 9  # longer than ModernBERT's window
    token_ids = hf_tokenizer(text).input_ids
    expected = compute_hf_logits(hf_model, token_ids)
    assert model.encode(text) == token_ids
    print(f"{name}: {abs(model.logits(token_ids) - expected).max() / abs(expected).max():.1e}")
    assert_logits_close(model.logits(token_ids), expected)
    if model.config.causal:
        prompt = "The best way to learn a language is"
        output_ids = generate_hf_tokens(hf_model, hf_tokenizer(prompt).input_ids, 30)
        expected_text = hf_tokenizer.decode(output_ids, skip_special_tokens=True)
        assert model.generate(prompt, temperature=0, max_tokens=30) == expected_text
    else:
        assert model.generate("Paris is the [MASK] of France.") == "Paris is the capital of France."

    directory = pretrain.export(name, tmp_path / "hf")
    exported_tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    if not model.config.causal:
        text += f"Is {exported_tokenizer.mask_token} so?"
    assert exported_tokenizer(text).input_ids == hf_tokenizer(text).input_ids
    assert exported_tokenizer.chat_template == hf_tokenizer.chat_template
    assert_logits_close(compute_hf_logits(load_hf_language_model(directory), token_ids), expected)
    shutil.rmtree(directory)
