"""Tiny pretraining runs, and readers of their output."""

from pathlib import Path
from unittest import mock

import numpy as np

import pretrain

TINY_OVERRIDES = {
    "steps": 6,
    "batch_size": 8,
    "seq_len": 32,
    "dtype": "float32",
    "log_every": 1,
    "eval_every": 3,
    "eval_tokens": 640,
    "checkpoint.every": 2,
    "model.layers": 1,
    "model.width": 32,
    "model.dropout": 0.1,
    "tokenizer.vocab_size": 401,  # a prime, so that no mesh axis divides it
    "data.holdout": 0.1,
}


def get_backbone_overrides(name):
    """Return overrides that give any tiny preset this backbone. The LSTM has additive attention, as in RNMT+."""
    if name == "transformer":
        return {}
    attention = "additive" if name == "lstm" else "dot"
    return {"model.backbone": name, "model.positions": "none", "model.cross_attention": attention}


def use_devices(count):
    """Return a context manager in which runs use `count` of the eight CPU devices."""
    return mock.patch("pretrain.sharding.hardware.get_device_counts", return_value=(count, count))


def train_tiny(preset, data, output_directory, overrides=(), device_count=1, **options):
    overrides = dict(overrides)
    defaults = {key: value for key, value in TINY_OVERRIDES.items() if not (key == "steps" and "epochs" in overrides)}
    with use_devices(device_count):
        return pretrain.train(preset, getattr(data, "path", data), output_directory, defaults | overrides, **options)


def build_train_arguments(preset, data, output_directory, overrides=()):
    assignments = [f"{key}={value}" for key, value in (TINY_OVERRIDES | dict(overrides)).items()]
    return ["train", preset, "--data", str(getattr(data, "path", data)), "--out", str(output_directory), *assignments]


def get_metric_values(run, name):
    return [record[name] for record in pretrain.Run(run).metrics() if name in record]


def list_checkpoint_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-????????"))


def assert_same_params(first_run, second_run):
    expected, actual = (pretrain.load(run).weights for run in (first_run, second_run))
    assert expected.keys() == actual.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def read_directory(directory):
    """Return the contents of every file under `directory`, by relative path."""
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}
