"""Process discovery from Slurm environment variables."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest

from pretrain import UserError
from pretrain.distributed.environment import get_process_info, get_requested_devices

EIGHT_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "SLURM_GPUS_ON_NODE": "8"}


@contextmanager
def mock_slurm_step(tasks_per_node, variables):
    """Set the environment of the last task of a four-node step, on a host without `scontrol`."""
    environment = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NODELIST": "gpu[03-04,09],big1",
        "SLURM_STEP_NUM_TASKS": str(4 * tasks_per_node),
        "SLURM_STEP_TASKS_PER_NODE": f"{tasks_per_node}(x4)",
        "SLURM_NODEID": "3",
        "SLURM_LOCALID": str(tasks_per_node - 1),
        "SLURM_PROCID": str(4 * tasks_per_node - 1),
    }
    with (
        mock.patch.dict(os.environ, environment | variables, clear=True),
        mock.patch("shutil.which", return_value=None),
    ):
        yield


@pytest.mark.parametrize(
    ("tasks_per_node", "variables", "expected_gpu_ids"),
    [
        (1, EIGHT_GPUS, tuple(range(8))),
        (8, EIGHT_GPUS, (7,)),
        (2, EIGHT_GPUS, (4, 5, 6, 7)),
        (8, EIGHT_GPUS | {"CUDA_VISIBLE_DEVICES": "5", "SLURM_GPUS_PER_TASK": "1"}, (0,)),
        (8, EIGHT_GPUS | {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, (7,)),
        (2, {}, None),
    ],
)
def test_get_process_info_in_slurm_step_assigns_rank_and_gpus(tasks_per_node, variables, expected_gpu_ids):
    with mock_slurm_step(tasks_per_node, variables):
        process_info = get_process_info()
        assert get_requested_devices(process_info) == (expected_gpu_ids and ("gpu", len(expected_gpu_ids)))
    assert process_info.process_count == 4 * tasks_per_node
    assert process_info.index == 4 * tasks_per_node - 1
    assert process_info.gpu_ids == expected_gpu_ids
    assert process_info.coordinator.startswith("gpu03:")


def test_get_process_info_with_indivisible_gpu_count_raises():
    with mock_slurm_step(3, EIGHT_GPUS), pytest.raises(UserError, match="3 tasks"):
        get_process_info()
