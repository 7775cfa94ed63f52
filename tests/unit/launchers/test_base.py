"""Job names, by which `status`, `logs` and `stop` find jobs that are already running."""

import re

from hypothesis import given
from hypothesis import strategies as st

from pretrain.launchers.base import get_job_name


def test_get_job_name_matches_released_format():
    # The suffix is the start of `printf 'runs/First one' | sha256sum`.
    assert get_job_name("runs/First one/") == "pretrain-first-one-2e4ab8"


@given(st.text())
def test_get_job_name_for_any_path_is_valid_dns_label(path):
    assert re.fullmatch(r"[a-z]([a-z0-9-]{0,48}[a-z0-9])", get_job_name(path.encode(errors="replace").decode()))
