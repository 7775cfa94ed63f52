from typing import Annotated

import pytest

from pretrain import UserError
from pretrain.config.base import BaseConfig, Tag, build_config, flatten_config, list_keys
from pretrain.config.loading import load_config_chain


class RouterConfig(BaseConfig):
    top_k: int = 1


class ExpertsConfig(BaseConfig):
    count: int
    router: Annotated[RouterConfig, Tag.FIXED_ON_RESUME] = RouterConfig()


class StageConfig(BaseConfig):
    start_step: int
    router: RouterConfig = RouterConfig()


class NestedConfig(BaseConfig):
    experts: ExpertsConfig | None = None
    stages: tuple[StageConfig, ...] = ()


def test_yaml_with_nested_sections_and_lists_of_mappings_round_trips(tmp_path):
    lines = ["experts:", "  count: 8", "  Router: {top-k: 2}", "stages:", "  - Start Step: 1e3", "    router.top_k: 4"]
    (tmp_path / "config.yaml").write_text("\n".join(lines))
    [(_, values)] = load_config_chain(tmp_path / "config.yaml")
    config = build_config(NestedConfig, values)
    assert config.model_dump(mode="json") == {
        "experts": {"count": 8, "router": {"top_k": 2}},
        "stages": [{"start_step": 1000, "router": {"top_k": 4}}],
    }
    assert build_config(NestedConfig, flatten_config(config.model_dump(mode="json"))) == config


def test_optional_section_is_none_until_one_of_its_keys_is_set():
    assert build_config(NestedConfig, {"experts": None}).experts is None
    assert build_config(NestedConfig, {"experts": None, "experts.count": "4"}).experts.count == 4


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"experts.router.topk": 2}, "Did you mean 'experts.router.top_k'"),
        ({"experts.router.top_k": 2}, "'experts.count' is missing"),
        ({"experts.count": 1, "experts.router.top_k": "x"}, "experts.router.top_k=x is not valid"),
        ({"stages": [{"start_step": 1}, {"start_step": "x"}]}, "stages.1.start_step=x is not valid"),
        ({"stages": [{"start_step": 1, "stop": 2}]}, "stages.0.stop=2 is not valid"),
    ],
)
def test_invalid_nested_value_raises_with_full_key(values, message):
    with pytest.raises(UserError, match=message):
        build_config(NestedConfig, values)


def test_section_tag_applies_to_its_keys():
    assert list_keys(NestedConfig) == ["experts.count", "experts.router.top_k", "stages"]
    assert list_keys(NestedConfig, Tag.FIXED_ON_RESUME) == ["experts.router.top_k"]
