"""The SSH agent and its state files, which must stay readable across versions."""

import json
import subprocess

import pytest

from tests.support.processes import run_cli_checked, start_cli


@pytest.mark.parametrize(
    ("arguments", "exit_status", "state", "output"),
    [(["list", "presets"], 0, "finished", "gpt2-tiny"), (["list", "absent"], 2, "ended with status 2", "absent")],
)
def test_agent_after_job_exit_reports_state_and_logs(tmp_path, arguments, exit_status, state, output):
    options = {"program": ("-m", "pretrain.launchers.agent"), "env": {"XDG_CACHE_HOME": str(tmp_path)}}
    request = {"arguments": arguments, "workdir": None, "grace": 5, "environment": {}}
    with start_cli("run", "job-0", stdin=subprocess.PIPE, **options) as agent:
        print(json.dumps(request), file=agent.stdin, flush=True)  # stdin stays open: closing it stops the job
        assert agent.wait(60) == exit_status
        assert output in (agent.stderr if exit_status else agent.stdout).read()
    assert (tmp_path / "pretrain" / "jobs" / "job-0.state").read_text() == state
    assert output in (tmp_path / "pretrain" / "jobs" / "job-0.log").read_text()
    assert run_cli_checked("status", "job-0", **options).stdout == f"{state}\n"
    assert output in run_cli_checked("logs", "job-0", **options).stdout
