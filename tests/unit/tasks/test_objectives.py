"""The config keys and the validation variant of each objective."""

import pytest

from pretrain import UserError
from pretrain.config.objective import ObjectiveConfig
from pretrain.tasks.objectives.registry import OBJECTIVES, create_objective

NON_DEFAULT_VALUES = {
    "mask_rate": 0.3,
    "whole_word": True,
    "next_sentence": True,
    "span_length": 2,
    "window": 2,
    "negatives": 2,
    "subsample": 0,
}


@pytest.mark.parametrize(
    ("name", "valid_keys"),
    [
        ("causal", ()),
        ("masked", ("mask_rate", "whole_word", "next_sentence")),
        ("spans", ("mask_rate", "span_length")),
        ("skip_gram", ("window", "negatives", "subsample")),
        ("cbow", ("window", "negatives", "subsample")),
    ],
)
def test_validate_config_accepts_only_keys_of_that_objective(name, valid_keys):
    for key, value in NON_DEFAULT_VALUES.items():
        config = ObjectiveConfig(name=name, **{key: value})
        if key in valid_keys:
            OBJECTIVES[name].validate_config(config)
        else:
            with pytest.raises(UserError, match=f"{key} has no effect on the {name} objective"):
                OBJECTIVES[name].validate_config(config)


def test_create_validation_objective_resets_only_mask_rate(tokenizer):
    objective = create_objective(ObjectiveConfig(name="masked", mask_rate=0.4, next_sentence=True), tokenizer, 32)
    validation_objective = objective.create_validation_objective()
    assert validation_objective.config == ObjectiveConfig(name="masked", mask_rate=0.15, next_sentence=True)
    assert validation_objective.stride == 29
    assert objective.config.mask_rate == 0.4
