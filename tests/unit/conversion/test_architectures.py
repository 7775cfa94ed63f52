"""The architecture registry, and the selection of an architecture for export."""

from typing import get_args
from unittest import mock

import pytest

from pretrain.config.model import ModelConfig, ModelFamily
from pretrain.config.run import load_config
from pretrain.conversion.architectures.llama import Llama
from pretrain.conversion.architectures.registry import ARCHITECTURES
from pretrain.conversion.huggingface.config import build_hf_config, validate_family
from pretrain.errors import UserError


def test_registry_names_equal_the_model_family_choices():
    assert set(ARCHITECTURES) == set(get_args(ModelFamily))


def test_build_hf_config_selects_a_newly_registered_architecture():
    class PostNormLlama(Llama):
        model_type = "post-norm-llama"
        class_name = "PostNormLlamaForCausalLM"

        def from_hf_config(self, hf_config):
            return super().from_hf_config(hf_config) | {"norm_place": "post", "family": None}

    llama_values = {"positions": "rotary", "norm": "rms", "gated": True, "vocab_size": 100, "max_positions": 64}
    with mock.patch.dict(ARCHITECTURES, {PostNormLlama.model_type: PostNormLlama()}):
        pre_norm_config = build_hf_config(ModelConfig(**llama_values), False, 0)
        post_norm_config = build_hf_config(ModelConfig(**llama_values, norm_place="post"), False, 0)
    assert pre_norm_config["architectures"] == ["LlamaForCausalLM"]
    assert post_norm_config["architectures"] == ["PostNormLlamaForCausalLM"]


@pytest.mark.parametrize(("model_type", "hf_positions"), [("bert", 64), ("roberta", 66), ("xlm-roberta", 66)])
def test_max_positions_in_roberta_exclude_the_padding_offset(model_type, hf_positions):
    architecture = ARCHITECTURES[model_type]
    hf_config = architecture.to_hf_config(ModelConfig(causal=False, max_positions=64), pad_token_id=1)
    assert hf_config["max_position_embeddings"] == hf_positions
    assert architecture.from_hf_config(hf_config)["max_positions"] == 64


@pytest.mark.parametrize("model_type", ["roberta", "xlm-roberta"])
def test_roberta_with_a_null_pad_token_id_raises_a_user_error(model_type):
    with pytest.raises(UserError, match=r"pad_token_id=None.*expected an integer"):
        ARCHITECTURES[model_type].from_hf_config({"pad_token_id": None})


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        ("gpt2-tiny", {}, {"gpt2"}),
        ("llama-tiny", {}, {"llama"}),
        ("llama-tiny", {"model.qk_norm": True, "model.window": 8}, {"qwen3"}),
        ("llama-tiny", {"model.norm_place": "post"}, set()),
        ("gpt2-tiny", {"model.backbone": "lstm", "model.positions": "none"}, set()),
        ("bert-tiny", {"objective.next_sentence": True}, {"bert"}),
        ("bert-tiny", {"objective.next_sentence": False}, {"bert", "roberta", "xlm-roberta"}),
        ("t5-tiny", {}, {"t5"}),
        ("word2vec", {}, set()),
    ],
)
def test_validate_family_accepts_only_the_families_that_represent_the_model(preset, overrides, expected):
    config = load_config(preset, overrides)[0]
    for family in [None, *ARCHITECTURES]:
        arguments = config.model.model_copy(update={"family": family}), config.objective.next_sentence
        if family in {None, *expected}:
            validate_family(*arguments)
            continue
        fix = f"Set model.family={min(expected)}" if expected else "Set model.family=null"
        with pytest.raises(UserError, match=f"model.family={family} cannot represent .*{fix}"):
            validate_family(*arguments)
