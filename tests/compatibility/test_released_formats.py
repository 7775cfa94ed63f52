"""Loads, resumes and exports what commit 84724a4 wrote.

Stored keys, parameter paths and PRNG stream names can be renamed consistently without failing any other test.
A failure here means that users' existing runs would break: fix the code, and leave the fixtures unchanged.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import pretrain
from tests.compatibility.released_runs import (
    EXPORT_NAMES,
    FINAL_STEP,
    RUN_NAMES,
    SOURCES,
    STORE_OVERRIDES,
    compute_outputs,
    read_results,
    train_run,
)

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "84724a4"
TOLERANCE = 1e-5  # absolute; also relative for parameters, whose rounding errors grow with their magnitude


@pytest.fixture(autouse=True)
def working_copy(tmp_path, monkeypatch):
    """Runs each test in its own copy of the fixtures."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "fixtures"))


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_shard_arrays(store_directory):
    shard_directory = Path(store_directory, "shards")
    paths = [path for path in shard_directory.glob("*/*") if path.suffix not in (".json", ".checksums")]
    return {path.relative_to(shard_directory): path.read_bytes() for path in paths}


def assert_matches(actual, expected, location):
    """Compares JSON values, with `TOLERANCE` for floats. `actual` may have keys that the release did not write."""
    if isinstance(expected, dict):
        assert not expected.keys() - actual.keys(), f"{location} lacks keys"
        for key, value in expected.items():
            assert_matches(actual[key], value, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=0, abs=TOLERANCE), location
    else:
        assert actual == expected, location


def assert_arrays_match(actual, expected):
    assert actual.keys() == expected.keys()
    for path, array in expected.items():
        np.testing.assert_allclose(actual[path], array, rtol=TOLERANCE, atol=TOLERANCE, err_msg=path, strict=True)


def assert_run_matches_release(run, name):
    assert_matches(read_results(run), read_json(f"expected/{name}.json")["results"], "results")
    assert_arrays_match(pretrain.load(run, step=FINAL_STEP).weights, load_file(f"expected/{name}.safetensors"))


def assert_outputs_match_release(model_directory, name):
    outputs = compute_outputs(pretrain.load(model_directory))
    assert_matches(outputs, read_json(f"expected/{name}.json")["outputs"], "outputs")


def test_prepare_reuses_the_released_store():
    manifest = Path("store/store.json").read_bytes()
    pretrain.prepare("bert-tiny", SOURCES, "store", STORE_OVERRIDES)
    assert Path("store/store.json").read_bytes() == manifest


def test_prepare_reproduces_the_released_shards():
    """A run identifies its data by shard names, so it must also resume on a store that was prepared again."""
    pretrain.prepare("bert-tiny", SOURCES, "new-store", STORE_OVERRIDES, split_version=1)
    expected = read_shard_arrays("store")
    assert expected
    assert read_shard_arrays("new-store") == expected


@pytest.mark.parametrize("name", RUN_NAMES)
def test_run_resumes_to_the_recorded_losses_and_parameters(name):
    expected_record = read_json(f"runs/{name}/run.json")
    checkpoint_step = read_json(max(Path(f"runs/{name}").glob("checkpoints/*/checkpoint.json")))["step"]
    run = train_run(name)
    assert_run_matches_release(run, name)
    # Retraining from step 0 would give the same results, but record a different restart step.
    assert_matches(read_json(run.path / "run.json"), expected_record | {"restarts": [checkpoint_step]}, "run.json")


@pytest.mark.parametrize("name", RUN_NAMES)
def test_run_without_a_checkpoint_restarts_from_the_same_initial_parameters(name):
    """Pins the order in which layers draw PRNG keys."""
    shutil.rmtree(f"runs/{name}/checkpoints")
    assert_run_matches_release(train_run(name), name)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_run_and_its_new_export_give_the_recorded_outputs(name):
    assert_outputs_match_release(f"runs/{name}", name)
    assert_outputs_match_release(pretrain.export(f"runs/{name}", "new-export"), name)


@pytest.mark.parametrize("name", EXPORT_NAMES)
def test_released_export_gives_the_recorded_outputs(name):
    assert_outputs_match_release(f"exports/{name}", name)


@pytest.mark.parametrize("name", EXPORT_NAMES)
def test_export_reproduces_and_replaces_the_released_export(name):
    released_directory = FIXTURE_DIRECTORY / "exports" / name
    output_directory = pretrain.export(f"runs/{name}", f"exports/{name}")
    for path in released_directory.glob("*.json"):
        new_values = {"version": 2} if path.name == "pretrain_export.json" else {}  # version 2 adds the hashes
        assert_matches(read_json(output_directory / path.name), read_json(path) | new_values, path.name)
    assert_arrays_match(*(load_file(root / "model.safetensors") for root in (output_directory, released_directory)))


def test_run_without_its_token_store_prepares_it_again_and_resumes():
    shutil.rmtree("runs/decoder/token-store")
    assert_run_matches_release(train_run("decoder"), "decoder")
