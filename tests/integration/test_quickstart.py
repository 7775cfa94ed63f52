"""The entry points for a new user: the demo, the notebooks and the installed wheel."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import run_cli_checked
from tests.support.runs import get_metric_values

REPOSITORY_ROOT = Path(__file__).parents[2]
USER_ENVIRONMENT = {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "1"}  # overrides the variables that conftest.py sets
NOTEBOOK_OUTPUT_PATTERNS = {
    "pretrain_a_gpt": "bits_per_byte",
    "find_entities": "'Maria': 'PER', 'Berlin': 'LOC'.*<Figure",
    "shard_and_plan": r"replicated (\[\d\.\d\d).*sharded \1.*1: False.*4: True",
    "export_to_transformers": "Qwen3ForCausalLM.*'same ids': True, 'same logits': True",
}
pytestmark = pytest.mark.slow


def test_demo_trains_generates_exports_and_finetunes(tmp_path):
    result = run_cli_checked(program=("-m", "pretrain.demo"), cwd=tmp_path, env=USER_ENVIRONMENT)
    [output_directory] = (tmp_path / "runs").iterdir()
    for preset in ("encoder-tiny", "decoder-tiny"):
        losses = get_metric_values(output_directory / preset, "eval_loss")
        assert losses == sorted(losses, reverse=True)
        assert losses[-1] < losses[0] - 0.1
    assert re.search(r"Sample: Return the\W*\w", result.stdout)
    assert get_metric_values(output_directory / "code-or-prose", "eval_accuracy")[-1] > 0.9
    assert "code: total = sum" in result.stdout
    assert (output_directory / "decoder-tiny-hf" / "model.safetensors").exists()


@pytest.mark.parametrize("path", sorted((REPOSITORY_ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_prints_expected_output(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    for name, value in USER_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    output_text = "\n".join(output.get("text") or output["data"].get("text/plain", "") for output in outputs)
    assert re.search(NOTEBOOK_OUTPUT_PATTERNS[path.stem], output_text, re.DOTALL), output_text


def test_wheel_without_checkout_or_network_runs_main_commands(tmp_path):
    """`.ci/run` runs the same script on an installation from git, in a separate environment."""
    build_command = [sys.executable, "-m", "build", "--outdir", tmp_path, REPOSITORY_ROOT]
    subprocess.run(build_command, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = REPOSITORY_ROOT / "tests" / "support" / "check_installation.py"
    run_cli_checked(program=(script,), env={"PYTHONPATH": str(tmp_path / "site")})
