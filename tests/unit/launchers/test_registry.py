"""Parsing of cluster files."""

import pytest

import pretrain
from pretrain import UserError

SECRET = "hunter2-very-secret"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hosts: [a]", "must set 'kind'"),
        ("kind: ssh", "'hosts' is missing"),
        ("kind: slurm\ntime: 5\nnode: 2", "Did you mean 'nodes'"),
        (f"kind: ssh\nhosts: a\nenv: {{HF_TOKEN: {SECRET}}}", "List its name in 'secrets'"),
        (f"kind: ssh\nhosts: a\nenv: [HF_TOKEN={SECRET}]", "NAME: value"),
        (f"kind: ssh\nhosts: a\nsecrets: [HF_TOKEN={SECRET}]", "not a valid environment variable name"),
        (f"kind: ssh\nhosts: a\nsecrets: {{HF_TOKEN: {SECRET}}}", "Did you mean 'secrets'"),
        (f"kind: ssh\nhosts: a\nsecrets:\n- HF_TOKEN: {SECRET}", "not a valid environment variable name"),
    ],
)
def test_open_cluster_with_invalid_file_raises_without_printing_secrets(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message) as error:
        pretrain.open_cluster(tmp_path / "a.yaml")
    assert SECRET not in str(error.value)
