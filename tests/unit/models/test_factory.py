"""Parameter paths are a stored format: checkpoints and exports are keyed by them."""

import pytest

from pretrain.config.model import LoraConfig, ModelConfig
from pretrain.models.factory import build_abstract_model
from pretrain.models.task_model import Readout


def add_prefix(prefix, paths):
    return {f"{prefix}.{path}" for path in paths}


def build_param_specs(model_values, **options):
    defaults = {"layers": 1, "width": 8, "heads": 2, "bias": False, "positions": "none"}
    return build_abstract_model(ModelConfig(**defaults | model_values).resolve_sizes(50, 16), **options).param_specs


def get_stack_paths(*block_paths):
    return add_prefix("blocks.0", {"mixer_norm.scale"}.union(*block_paths)) | {"final_norm.scale"}


PROJECTIONS = {"query.weight", "key.weight", "value.weight", "output.weight"}
TRANSFORMER = add_prefix("mixer", PROJECTIONS) | {"mlp.up.weight", "mlp.down.weight", "mlp_norm.scale"}
CROSS_ATTENTION = add_prefix("cross", PROJECTIONS) | {"cross_norm.scale"}
RNN = {"mixer.forwards.input.weight", "mixer.forwards.feedback", "mixer.output.weight"}
BIDIRECTIONAL_RNN = RNN | {"mixer.backwards.input.weight", "mixer.backwards.feedback"}
CONVOLUTION = {"mixer.up.weight", "mixer.gate.weight", "mixer.output.weight"}
TOKENS = {"tokens.weight"}
PATCHES = {"patches.first", "patches.projection.weight", "patches.projection.bias"}
CLASSIFIER = {"classifier.weight", "classifier.bias"}
TRANSFORM = {"transform.weight", "transform_norm.scale"}
LABELS = ("a", "b")

BACKBONES = {
    "lstm": ({"backbone": "lstm"}, TOKENS | get_stack_paths(RNN)),
    "bidirectional gru": ({"backbone": "gru", "causal": False}, TOKENS | get_stack_paths(BIDIRECTIONAL_RNN)),
    "conv": ({"backbone": "conv"}, TOKENS | get_stack_paths(CONVOLUTION)),
    "word2vec": ({"layers": 0, "norm_place": "post"}, TOKENS),
    "vit": (
        {"causal": False, "image_size": 12, "patch_size": 4, "positions": "learned"},
        PATCHES | {"positions.weight"} | get_stack_paths(TRANSFORMER),
    ),
    "shaw positions and qk norm": (
        {"positions": "relative", "qk_norm": True},
        TOKENS | get_stack_paths(TRANSFORMER, {"mixer.offset_keys", "mixer.query_norm.scale", "mixer.key_norm.scale"}),
    ),
    "t5": (
        {"encoder_layers": 1, "positions": "buckets"},
        TOKENS
        | {"bucket_scores", "encoder.bucket_scores"}
        | get_stack_paths(TRANSFORMER, CROSS_ATTENTION)
        | add_prefix("encoder", get_stack_paths(TRANSFORMER)),
    ),
    "additive attention": (
        {"backbone": "lstm", "encoder_layers": 1, "cross_attention": "additive"},
        TOKENS
        | get_stack_paths(RNN, CROSS_ATTENTION, {"cross.importance"})
        | add_prefix("encoder", get_stack_paths(BIDIRECTIONAL_RNN)),
    ),
}


@pytest.mark.parametrize("name", BACKBONES)
def test_backbone_param_paths_equal_the_stored_paths(name):
    model_values, expected = BACKBONES[name]
    assert set(build_param_specs(model_values, readout=Readout(kind="embedding"))) == add_prefix("backbone", expected)


@pytest.mark.parametrize(
    ("model_values", "options", "expected"),
    [
        ({"tie_embeddings": False}, {}, {"output.weight"}),
        ({"causal": False}, {}, TRANSFORM | {"output_bias"}),
        (
            {"causal": False},
            {"next_sentence": True},
            TRANSFORM | {"output_bias", "pooler.weight", "next_sentence.weight", "next_sentence.bias"},
        ),
    ],
)
def test_language_model_param_paths_equal_the_stored_paths(model_values, options, expected):
    assert {path for path in build_param_specs(model_values, **options) if not path.startswith("backbone.")} == expected


@pytest.mark.parametrize(
    ("causal", "readout", "expected"),
    [
        (True, Readout(kind="sequence", labels=LABELS), {"classifier.weight"}),
        (False, Readout(kind="sequence", labels=LABELS, neck="tanh"), CLASSIFIER | {"pooler.weight"}),
        (False, Readout(kind="sequence", labels=LABELS, neck="relu"), CLASSIFIER | {"pooler.weight"}),
        (False, Readout(kind="sequence", labels=LABELS, neck="norm"), CLASSIFIER | TRANSFORM),
        (False, Readout(kind="token", labels=LABELS, crf=True), CLASSIFIER | {"transitions"}),
        (True, Readout(kind="span", labels=LABELS), CLASSIFIER),
        (False, Readout(kind="embedding", neck="tanh"), {"pooler.weight"}),
    ],
)
def test_task_model_param_paths_equal_the_stored_paths(causal, readout, expected):
    specs = build_param_specs({"causal": causal}, readout=readout)
    assert {path for path in specs if not path.startswith("backbone.")} == expected


def test_param_specs_with_lora_and_a_crf_have_the_expected_metadata():
    readout = Readout(kind="token", labels=LABELS, crf=True)
    specs = build_param_specs({"backbone": "lstm", "positions": "learned"}, readout=readout, lora=LoraConfig(rank=2))

    def select_paths(field, value=True):
        return {path for path, spec in specs.items() if getattr(spec, field) == value}

    mixer = "backbone.blocks.0.mixer"
    linear_layers = {f"{mixer}.forwards.input", f"{mixer}.output"}
    weights = {f"{layer}.weight" for layer in linear_layers}
    adapters = {f"{layer}.adapter.{name}" for layer in linear_layers for name in ("down", "up")}
    assert select_paths("role", "hidden_matrix") == weights | adapters | {f"{mixer}.forwards.feedback"}
    assert select_paths("role", "token_embedding") == {"backbone.tokens.weight"}
    assert select_paths("role", "embedding") == {"backbone.positions.weight", "classifier.weight"}
    assert select_paths("is_block_weight") == weights
    assert select_paths("is_adapter") == adapters
    assert select_paths("depends_on_labels") == CLASSIFIER | {"transitions"}
    assert select_paths("trainable") == adapters | CLASSIFIER | {"transitions"}
