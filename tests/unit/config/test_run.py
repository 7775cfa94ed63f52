import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain import UserError
from pretrain.config.loading import get_preset_summaries, list_presets
from pretrain.config.mesh import MeshConfig
from pretrain.config.run import PretrainConfig, load_config
from pretrain.conversion.huggingface.config import build_hf_config
from pretrain.models.factory import build_abstract_model
from pretrain.models.task_model import Readout
from pretrain.sharding.mesh import resolve_mesh_shape
from pretrain.tasks.heads.registry import load_heads, validate_model_type
from pretrain.training.finetune_setup import build_finetune_config, load_head_overrides

PUBLISHED_SIZES = {
    "gpt2-124m": 124_439_808,
    "bert-base": 110_106_428,
    "bert-large": 336_226_108,
    "llama-1b": 1_235_814_400,
    "llama-8b": 8_030_261_248,
    "t5-small": 60_506_624 - 128 * 512,  # the published ones have 100 sentinels and 28 unused rows
    "t5-base": 222_903_552 - 128 * 768,
}


@pytest.mark.parametrize("preset", list_presets())
def test_preset_has_published_parameter_count(preset):
    config, _ = load_config(preset)
    model = config.model.resolve_sizes(config.tokenizer.vocab_size, config.seq_len)
    readout = None if model.has_text else Readout(kind="embedding")
    size = build_abstract_model(model, next_sentence=config.objective.next_sentence, readout=readout).param_count
    for head in load_heads():
        if head_overrides := load_head_overrides(head, preset):
            validate_model_type(head, build_finetune_config(load_heads()[head], preset, head_overrides).model)
    if documented_size := re.search(r"([\d.]+)([MB]) parameters", get_preset_summaries()[preset]):
        assert size == pytest.approx(float(documented_size[1]) * {"M": 1e6, "B": 1e9}[documented_size[2]], rel=0.05)
    elif preset in PUBLISHED_SIZES:
        assert size == PUBLISHED_SIZES[preset]
    elif model.layers:
        assert size < (2e6 if preset.endswith("tiny") else 1e7)
    if family := {"decoder": "qwen3", "encoder": "modernbert"}.get(preset.partition("-")[0]):
        assert build_hf_config(model, False, 0)["model_type"] == family


def test_default_learning_rate_depends_on_width():
    def get_learning_rate(*overrides):
        return load_config("decoder-tiny", overrides)[0].resolve_learning_rate().optimizer.learning_rate

    assert (get_learning_rate("model.width=400"), get_learning_rate("model.width=1600")) == (0.005, 0.0025)
    assert get_learning_rate("model.width=400", "optimizer.learning_rate=1e-3") == 1e-3
    assert get_learning_rate("model.width=768", "optimizer.name=adamw") == 6e-4


def test_explicit_defaults_equal_implicit_defaults():
    assert repr(PretrainConfig().apply_overrides({})) == repr(PretrainConfig())


def test_overrides_take_precedence_over_extended_files(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: llama-tiny\nseed: 5\nmodel:\n  layers: 3\n")
    lines = ["extends: base.yaml", "optimizer.learning_rate: 1e-3", "data: {column: no, weights: [1, 3]}"]
    (tmp_path / "custom.yaml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    config, explicit_keys = load_config(tmp_path / "custom.yaml", ["seed=7", "epochs=2"])
    assert (config.seed, config.model.layers, config.model.norm) == (7, 3, "rms")
    assert (config.optimizer.learning_rate, config.data.column, config.data.weights) == (1e-3, "no", (1, 3))
    assert (config.steps, config.epochs) == (None, 2)
    assert "model.layers" in explicit_keys and "model.norm" not in explicit_keys


@given(st.text(min_size=1).filter(lambda text: text != "null"), st.floats(1e-9, 10))
def test_override_text_and_floats_round_trip(text, rate):
    config, _ = load_config("gpt2-tiny", [f"data.column={text}", f"optimizer.learning_rate={rate}"])
    assert (config.data.column, config.optimizer.learning_rate) == (text, rate)


SPELLINGS = {
    "steps": (20_000, ["20000", "2e4", "20_000", "2.0E+4"]),
    "optimizer.learning_rate": (0.001, ["1e-3", "0.001", "0,001", "1,0E-03", ".001"]),
    "optimizer.name": ("muon", ["muon", "Muon"]),
    "optimizer.schedule": ("stable_decay", ["stable_decay", "Stable-Decay"]),
    "dtype": ("bfloat16", ["bfloat16", "BF16"]),
    "model.bias": (False, ["false", "No", "OFF", "0"]),
    "data.weights": ([0.7, 0.3], ["0.7,0.3", "[0.7, 0.3]", "0,7; 0,3"]),
    "data.column": ("007", ["007"]),
    "tracking.wandb": ("NO", ["NO"]),
}


@given(st.sets(st.sampled_from(list(SPELLINGS)), min_size=1), st.data())
def test_file_and_overrides_in_any_spelling_give_equal_configs(tmp_path_factory, keys, data):
    def draw_choice(*choices):
        return data.draw(st.sampled_from(choices))

    lines, overrides = ["# My run", "", "Extends: gpt2-tiny", "mesh:", "  # tensor: 2"], []
    for key in sorted(keys):
        name = draw_choice(
            str, str.upper, str.title, lambda key: key.replace("_", "-"), lambda key: key.replace("_", " ")
        )(key)
        value = draw_choice(*SPELLINGS[key][1])
        lines += [f"{name.replace('.', draw_choice('.', ':' + chr(10) + '  '))}: {value}", *draw_choice([], [""])]
        overrides.append(f"{name}={value}")
    path = tmp_path_factory.getbasetemp() / "any.YAML"
    path.write_text("\n".join(lines), draw_choice("utf-8", "utf-8-sig", "utf-16"), newline=draw_choice("\n", "\r\n"))
    expected = load_config("gpt2-tiny")[0].to_flat_dict() | {key: SPELLINGS[key][0] for key in keys}
    assert load_config(path)[0].to_flat_dict() == load_config("gpt2-tiny", overrides)[0].to_flat_dict() == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.widht=3"], "Unknown key 'model.widht'. Did you mean 'model.width'"),
        (["learning_rate=1"], "Did you mean 'optimizer.learning_rate'"),
        (["steps=many"], "steps=many is not valid"),
        (["steps=10.000"], "decimal or a thousands separator"),
        (["optimizer.clip=1,000"], "decimal or a thousands separator"),
        (["steps=1.25e1"], "valid integer"),
        (["model.family=gpt3"], "model.family=gpt3 is not valid.*'gpt2'"),
        (["steps=0"], "greater than 0"),
        (["optimizer.learning_rate=nan"], "finite"),
        (["optimizer.name=sgd"], "'adamw' or 'muon'"),
        (["model.heads=5"], "multiple of model.heads=5"),
        (["model.backbone=lstm", "model.window=4"], "needs model.backbone=transformer"),
        (["model.encoder_layers=2", "model.causal=false"], "needs model.causal=true"),
        (["finetune.ner.epochs=1"], "Unknown key"),
        (["steps=1", "epochs=1"], "Give one"),
        (["data.encoding=klingon"], "not a text encoding"),
        (["profile_steps=12-10"], "range of steps"),
        (["b.txt"], "its own --data"),
    ],
)
def test_invalid_override_raises(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("gpt2-tiny", overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1\nsteps: 2", "sets 'steps' twice"),
        ("steps: [", "not valid YAML"),
        ("", "contains no config keys"),
        pytest.param("#" * 2**19, "too large for a config", id="large"),
        pytest.param("a: " + "[" * 3000, "not valid YAML", id="deep"),
        ("a: &a {b: *a}", "8 levels"),
        ("steps: &a [*a]", "8 levels"),
        ("steps: [1]", "steps=.* is not valid"),
        pytest.param(
            "a0: &a0 {}\n"
            + "".join(f"a{n + 1}: &a{n + 1} {{{', '.join(f'{k}: *a{n}' for k in range(30))}}}\n" for n in range(7)),
            "10,000 values",
            id="aliases",
        ),
        ("extends: custom.yaml", "extends itself"),
        ("extends: gpt-tiny", "Did you mean 'gpt2-tiny'"),
    ],
)
def test_invalid_file_raises(tmp_path, text, message):
    (tmp_path / "custom.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "custom.yaml")


@pytest.mark.parametrize(
    ("explicit_axes", "device_count", "shape"),
    [
        ({}, 1, (1, 1, 1)),
        ({}, 32, (4, 8, 1)),
        ({}, 6, (3, 2, 1)),
        ({"tensor": 2}, 8, (1, 4, 2)),
        ({"data": 8}, 8, (8, 1, 1)),
    ],
)
def test_unset_mesh_axes_use_all_devices(explicit_axes, device_count, shape):
    assert resolve_mesh_shape(MeshConfig(**explicit_axes), device_count, max_fsdp=8)[:3] == shape
