import pytest
import yaml

from pretrain.config.base import flatten_config, list_keys
from pretrain.config.loading import load_config_chain
from pretrain.config.run import PretrainConfig, load_config
from pretrain.errors import UserError
from pretrain.launchers.registry import open_cluster

LONG_TEXT = "x" * 200_000


def repeat_text(text, count):
    return ", ".join([text] * count)


@pytest.mark.parametrize(
    "text",
    [
        "a: &a {x: p, y: q}\nb: {<<: *a, y: r}",
        "a: &a {x: p, y: q}\nb: {y: r, <<: *a}",
        "a: &a {x: p}\nb: &b {x: q, y: r}\nc: {<<: [*a, *b]}",
        "a: &a {x: {y: p, z: q}}\nb: &b {<<: *a, x: {y: r}}\nc: {<<: *b}",
        "<<: {a: p, b: q}\nb: r\nc: [{<<: {x: p}, y: q}]",
    ],
)
def test_load_config_chain_with_merge_keys_matches_pyyaml(tmp_path, text):
    (tmp_path / "custom.yaml").write_text(text)
    assert load_config_chain(tmp_path / "custom.yaml")[0][1] == flatten_config(yaml.safe_load(text))


INVALID_FILES = {
    "scalar": f"a: &a {LONG_TEXT}\nsteps: [{repeat_text('*a', 5000)}]",
    "key": f"? &a {LONG_TEXT}\n: {{*a : {{*a : 1}}}}",
    "dotted_key": f"? {'a.' * 100_000}\n: 1",
    "lists": "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [{repeat_text(f'*a{n}', 30)}]\n" for n in range(6)),
    "merges": "a0: &a0 {}\n"
    + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{repeat_text(f'*a{n}', 30)}]}}\n" for n in range(6)),
    "recursive_merge": "a: &a {<<: *a}",
    "scalar_merge": "model: {<<: 1}",
    "value": f"kind: ssh\nsteps: {LONG_TEXT}",
    "parent": f"extends: {LONG_TEXT}",
}


@pytest.mark.parametrize("name", INVALID_FILES)
@pytest.mark.parametrize("read_file", [load_config, open_cluster])
def test_oversized_or_invalid_file_raises_briefly(tmp_path, read_file, name):
    (tmp_path / "custom.yaml").write_text(INVALID_FILES[name])
    with pytest.raises(UserError) as error:
        read_file(tmp_path / "custom.yaml")
    assert len(str(error.value)) < 2000


def test_load_config_with_long_extends_chain_raises(tmp_path):
    for index in range(40):
        (tmp_path / f"{index}.yaml").write_text(f"extends: {index + 1}.yaml")
    with pytest.raises(UserError, match="more than 32 files"):
        load_config(tmp_path / "0.yaml")


SIZE_KEYS = """batch_size seq_len accumulation mesh.data mesh.fsdp mesh.tensor mesh.context objective.window
objective.negatives model.layers model.encoder_layers model.width model.heads model.kv_heads model.head_width
model.mlp_width model.kernel_size model.vocab_size model.window model.relative_reach model.relative_buckets
model.max_positions model.token_types model.image_size model.patch_size"""


def test_load_config_with_huge_size_raises():
    for key in SIZE_KEYS.split():
        assert key in list_keys(PretrainConfig)
        with pytest.raises(UserError, match=f"{key}=.* is not valid.* less than"):
            load_config("gpt2-tiny", [f"{key}=1e10"])
