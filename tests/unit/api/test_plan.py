"""Plans for devices that are not present."""

import json

import pytest

import pretrain
from pretrain import UserError
from tests.support.processes import run_cli_checked


def test_plan_for_gpt2_agrees_with_published_counts():
    report = json.loads(run_cli_checked("plan", "gpt2-124m", "--devices", "A100:8", "--mfu", 0.5, "--json").stdout)
    assert report["parameters"] == 124_439_808
    assert report["fits"]
    assert report["tokens"] == 20_000 * 512 * 1024
    six_n_d_hours = 6 * report["parameters"] * report["tokens"] / (0.5 * 312e12) / 3600
    assert six_n_d_hours < report["device_hours"] < 1.1 * six_n_d_hours  # the difference is attention
    assert report["memory_gib"]["state"] == pytest.approx(12 * report["parameters"] / 8 / 2**30, rel=0.01)


@pytest.mark.parametrize(
    ("preset", "devices", "fsdp", "remat", "fits"),
    [
        ("llama-1b", "h200:64", 8, False, True),
        ("llama-8b", "h100:64", 8, True, True),
        ("llama-8b", "a100-40gb:64", 32, True, True),
        ("llama-8b", "v5p:256", 256, False, True),
        ("llama-8b", "v5e:8", 8, True, False),
    ],
)
def test_plan_increases_fsdp_and_enables_remat_only_if_needed(preset, devices, fsdp, remat, fits):
    report = pretrain.plan(preset, devices, {"model.layers": 80} if "40gb" in devices else {})
    assert (report.mesh["fsdp"], report.remat, report.fits) == (fsdp, remat, fits)
    assert (report.memory_gib["total"] <= 0.85 * report.usable_gib) == fits
    assert ("mesh.context" in str(report)) != fits


@pytest.mark.parametrize(
    ("devices", "overrides", "message"),
    [
        ("h100", {}, "KIND:COUNT"),
        ("b900:8", {}, "The kinds are"),
        ("h100:48", {}, "must be divisible by the 48 devices"),
        ("h100:16", {"mesh.context": 16}, "kv_heads=8 must be divisible"),
    ],
)
def test_plan_with_invalid_devices_raises_user_error(devices, overrides, message):
    with pytest.raises(UserError, match=message):
        pretrain.plan("llama-8b", devices, overrides)
