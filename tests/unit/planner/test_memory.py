import pytest

from pretrain.config.model import LoraConfig
from pretrain.config.run import load_config
from pretrain.models.factory import build_abstract_model
from pretrain.planner.memory import MemoryModel
from pretrain.sharding.hardware import build_topology
from pretrain.sharding.mesh import MeshShape

OVERRIDES = {"model.layers": 1, "model.width": 32, "model.bias": False, "seq_len": 16}
MATRIX_SIZE = 12 * 32 * 32
EMBEDDING_SIZE = (50 + 16) * 32
VECTOR_SIZE = 3 * 32
ADAPTER_SIZE = 2 * (4 * (32 + 32) + 2 * (32 + 128))


@pytest.mark.parametrize(
    ("optimizer", "rank", "fsdp", "expected_value_count"),
    [
        ("adamw", None, 1, 3 * (MATRIX_SIZE + EMBEDDING_SIZE + VECTOR_SIZE)),
        ("adamw", None, 4, 3 * ((MATRIX_SIZE + EMBEDDING_SIZE) / 4 + VECTOR_SIZE)),
        ("muon", None, 1, 2 * MATRIX_SIZE + 3 * (EMBEDDING_SIZE + VECTOR_SIZE)),
        ("adamw", 2, 1, MATRIX_SIZE + EMBEDDING_SIZE + VECTOR_SIZE + 3 * ADAPTER_SIZE),
    ],
)
def test_memory_model_state_counts_every_parameter_and_its_moments(optimizer, rank, fsdp, expected_value_count):
    overrides = OVERRIDES | {"model.max_positions": 16, "optimizer.name": optimizer}
    config = load_config("gpt2-tiny", overrides)[0].resolve_sizes(50)
    abstract_model = build_abstract_model(config.resolved_model, lora=LoraConfig(rank=rank))
    memory_model = MemoryModel(config, abstract_model, build_topology("h100", fsdp), 1.0, [])
    estimate = memory_model.estimate(MeshShape(fsdp=fsdp), 1, False)
    assert estimate.state == 4 * expected_value_count
