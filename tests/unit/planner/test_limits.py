from types import SimpleNamespace

import pytest

from pretrain.config.run import PretrainConfig
from pretrain.errors import UserError
from pretrain.planner.limits import get_host_memory_bytes, validate_model_memory
from pretrain.planner.memory import MemoryEstimate
from pretrain.sharding.hardware import DeviceTopology


def validate_cpu_activations(host_memory_fraction):
    estimate = MemoryEstimate(0, 0, 0, host_memory_fraction * get_host_memory_bytes())
    memory_model = SimpleNamespace(estimate=lambda *arguments: estimate)
    validate_model_memory(PretrainConfig(), memory_model, None, DeviceTopology(1, 1, None, False, "cpu"))


def test_validate_model_memory_with_an_estimate_near_the_host_memory_warns(caplog):
    validate_cpu_activations(1.5)
    assert "One row of seq_len=512 needs about" in caplog.text


def test_validate_model_memory_with_an_estimate_far_above_the_host_memory_raises():
    with pytest.raises(UserError, match="One row of seq_len=512 needs about"):
        validate_cpu_activations(2.5)
