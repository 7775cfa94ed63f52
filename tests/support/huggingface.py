"""Small random `transformers` models with non-default configs, and helpers to compare outputs with them.

Importing this module skips the importing test module if PyTorch is not installed.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import transformers

torch = pytest.importorskip("torch")

_SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 24,
    "num_attention_heads": 4,
    "intermediate_size": 40,
    "max_position_embeddings": 70,
}
_BERT = _SIZES | {"type_vocab_size": 3, "hidden_act": "relu", "layer_norm_eps": 0.01, "hidden_dropout_prob": 0.2}
_LLAMA = _SIZES | {"num_key_value_heads": 2, "head_dim": 10, "rms_norm_eps": 0.01, "rope_theta": 77.0}
_MODERNBERT = _SIZES | {
    "local_attention": 6,
    "global_attn_every_n_layers": 2,
    "global_rope_theta": 77.0,
    "local_rope_theta": 9.0,
    "norm_eps": 0.01,
    "hidden_activation": "silu",
    "classifier_activation": "relu",
    "cls_token_id": 4,
    "sep_token_id": 5,
}
_GPT2 = {"n_layer": 3, "n_embd": 24, "n_head": 4, "n_inner": 40, "n_positions": 70, "layer_norm_epsilon": 0.01}
_BIASED = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
_UNTIED = {"tie_word_embeddings": False}

# Test case name -> (`transformers` class, config).
HF_MODELS = {
    "bert": ("BertForPreTraining", _BERT),
    "bert untied": ("BertForMaskedLM", _BERT | _UNTIED),
    "roberta": ("RobertaForMaskedLM", _BERT | {"pad_token_id": 1}),
    "xlm-roberta untied": ("XLMRobertaForMaskedLM", _BERT | _UNTIED),
    "distilbert": (
        "DistilBertForMaskedLM",
        {"n_layers": 3, "dim": 24, "n_heads": 4, "hidden_dim": 40, "activation": "relu"},
    ),
    "modernbert": ("ModernBertForMaskedLM", _MODERNBERT),
    "modernbert untied": ("ModernBertForMaskedLM", _MODERNBERT | _UNTIED | _BIASED),
    "gpt2": ("GPT2LMHeadModel", _GPT2),
    "gpt2 untied": ("GPT2LMHeadModel", _GPT2 | _UNTIED | {"activation_function": "relu", "embd_pdrop": 0.3}),
    "llama": ("LlamaForCausalLM", _LLAMA | {"tie_word_embeddings": True}),
    "llama untied": ("LlamaForCausalLM", _LLAMA | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "qwen3": (
        "Qwen3ForCausalLM",
        _LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "vocab_size": 420},
    ),
}
# The config keys that describe the `tokenizer` fixture.
TOKENIZER_KEYS = {"vocab_size": 401, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
TOKEN_IDS = np.random.default_rng(0).integers(7, 401, 60).tolist()
EDGE_CASE_TEXT = "def f():\n    return 'Їжак'  # 🙂\n\n\tRiver <s> stone."


def randomize_params(model):
    """Draw every parameter at random, including biases and norm scales."""
    with torch.no_grad():
        for name, param in model.named_parameters():
            param.normal_(1 if param.ndim == 1 and name.endswith("weight") else 0, 0.25)


def load_with_auto_class(auto_class, directory, **options):
    """Load a model, and assert that it has no missing, unexpected or mismatched tensors."""
    model, loading_info = auto_class.from_pretrained(directory, output_loading_info=True, **options)
    assert not any(loading_info.values()), loading_info
    return model.eval()


def load_hf_language_model(directory):
    """Load an encoder or a decoder in float32, with the Auto class that matches its `architectures` key."""
    class_name = transformers.AutoConfig.from_pretrained(directory).architectures[0]
    auto_class = transformers.AutoModelForCausalLM
    if "PreTraining" in class_name:
        auto_class = transformers.AutoModelForPreTraining
    elif "Masked" in class_name:
        auto_class = transformers.AutoModelForMaskedLM
    return load_with_auto_class(auto_class, directory, dtype=torch.float32)


def compute_hf_logits(hf_model, token_ids):
    with torch.no_grad():
        return hf_model(torch.tensor([token_ids]))[0][0].numpy()


def generate_hf_tokens(hf_model, prompt_ids, token_count):
    """Return the greedy continuation of `prompt_ids`."""
    options = {"do_sample": False, "max_new_tokens": token_count, "attention_mask": torch.ones(1, len(prompt_ids))}
    return hf_model.generate(torch.tensor([prompt_ids]), **options)[0, len(prompt_ids) :].tolist()


def assert_logits_close(actual, expected, tolerance=1e-4):
    assert abs(actual - expected).max() <= tolerance * abs(expected).max()


def get_transformers_4_environment():
    """Return the environment in which a subprocess imports `transformers` 4, or skip the test."""
    directory = os.environ.get("TRANSFORMERS_4") or pytest.skip("`make integration` installs transformers 4")
    return {"PYTHONPATH": str(Path(directory).absolute())}
