"""RoPE and sliding-window keys that several architectures share."""

from pretrain.conversion.architectures.base import ConfigValues, HfConfig, create_config_error

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"


def get_rope_parameters(hf_config: HfConfig) -> HfConfig:
    """Return `rope_parameters` (`transformers` 5) or `rope_scaling` (version 4), and validate the version 4 keys."""
    rope_scaling = hf_config.get("rope_scaling") or {}
    parse_rope_theta(rope_scaling | {"partial_rotary_factor": hf_config.get("partial_rotary_factor") or 1}, 0)
    return hf_config.get("rope_parameters") or rope_scaling


def parse_rope_theta(parameters: HfConfig | None, default: float) -> float:
    """Return the RoPE base. Raise a UserError for scaled or partial RoPE."""
    parameters = parameters or {}
    rope_type = parameters.get("rope_type", parameters.get("type", "default"))
    if rope_type != "default":
        raise create_config_error("rope_type", rope_type, "expected default (no RoPE scaling)")
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise create_config_error("partial_rotary_factor", parameters["partial_rotary_factor"], "expected 1")
    return parameters.get("rope_theta", default)


def parse_sliding_window(hf_config: HfConfig, window: int | None, is_sliding: list[bool]) -> ConfigValues:
    """Return `window` and `global_every`. `layer_types`, if set, overrides `is_sliding`, one flag per layer."""
    layer_count = len(is_sliding)
    if hf_config.get("layer_types"):
        is_sliding = [layer_type == SLIDING_ATTENTION for layer_type in hf_config["layer_types"]]
    if not window or not any(is_sliding):
        return {}
    for global_every in [None, *range(2, layer_count + 1)]:
        if is_sliding == [not global_every or index % global_every > 0 for index in range(layer_count)]:
            return {"window": window, "global_every": global_every}
    layer_types = [SLIDING_ATTENTION if flag else FULL_ATTENTION for flag in is_sliding]
    raise create_config_error("layer_types", layer_types, "the full-attention layers must be 0, n, 2n, ...")
