"""The base class of all configs, and conversion between configs and dictionaries with dotted keys."""

import enum
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any

import pydantic

from pretrain.config.parsing import coerce_value, list_allowed_types, normalize_key
from pretrain.errors import UserError, suggest_closest

FlatConfig = dict[str, Any]
"""Config values by dotted key, such as `{"model.width": 256}`."""


class Tag(enum.Enum):
    """Field metadata, written `Annotated[int, Tag.X]`. A tag on a section applies to all of its keys."""

    FIXED_ON_RESUME = enum.auto()  # a change would alter the steps that a run has completed
    TRAINING_ONLY = enum.auto()  # no effect on what trained parameters compute
    EXPORT_ONLY = enum.auto()  # no effect on pretraining, so it may change on resume
    INFERENCE = enum.auto()  # `evaluate` and `predict` may override it


class BaseConfig(pydantic.BaseModel):
    """A frozen, validated config section. Unknown keys are errors, and a field's docstring is its reference entry."""

    # Without validate_default, a default and the same value written explicitly could differ in type and fingerprint.
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _coerce_text(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        return coerce_value(value, annotation) if isinstance(value, str) else value


def _split_numbers(value: Any) -> Any:
    if isinstance(value, str):
        value = value.strip("[]").split(";" if ";" in value else ",")
    if isinstance(value, list):
        return [coerce_value(item, float) if isinstance(item, str) else item for item in value]
    return value


COMMA_SEPARATED = pydantic.BeforeValidator(_split_numbers)
"""Lets a tuple of numbers be written `0.7,0.3` or `0,7;0,3`."""

Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Seed = Annotated[int, pydantic.Field(ge=0, lt=2**32)]
# These limits are far above any published model. They reject a mistyped size before it is used to allocate anything.
Count = Annotated[int, pydantic.Field(gt=0, le=2**16)]
Size = Annotated[int, pydantic.Field(gt=0, le=2**24)]


def list_keys(config_class: type[BaseConfig], tag: Tag | None = None) -> list[str]:
    """Return the dotted keys of a config class and its nested sections; with `tag`, only the keys that have it."""
    keys = []
    for name, field in config_class.model_fields.items():
        is_selected = tag is None or tag in field.metadata
        types = [allowed for allowed in list_allowed_types(field.annotation) if isinstance(allowed, type)]
        if sections := [allowed for allowed in types if issubclass(allowed, BaseConfig)]:
            keys += [f"{name}.{key}" for key in list_keys(sections[0], None if is_selected else tag)]
        elif is_selected:
            keys.append(name)
    return keys


def validate_keys(keys: Iterable[str], valid_keys: Collection[str], owner: str) -> None:
    """Raise a UserError that names `owner` if one of the normalized `keys` is not in `valid_keys`."""
    for key in keys:
        if key not in map(normalize_key, valid_keys):
            raise UserError(f"'{key}' is not a config key of {owner}. {suggest_closest(key, valid_keys)}")


def flatten_config(nested: Mapping[str, Any], prefix: str = "") -> FlatConfig:
    values: FlatConfig = {}
    for key, value in nested.items():
        values |= flatten_config(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return values


def unflatten_config(values: FlatConfig) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *section_names, name = key.split(".")
        section = nested
        for section_name in section_names:
            if not isinstance(section := section.setdefault(section_name, {}), dict):
                raise UserError(f"'{key}' is set, but '{section_name}' also has a single value. Remove one.")
        section[name] = value
    return nested


def build_config[C: BaseConfig](config_class: type[C], values: FlatConfig) -> C:
    """Validate `values` and return them as a config. Sections may be nested, optional or items of a list.

    Raises:
        UserError: If a key is unknown or missing, or a value is invalid.
    """
    valid_keys = {normalize_key(key): key for key in list_keys(config_class)}
    valid_values = {}
    for key, value in values.items():
        is_section = key in config_class.model_fields or any(name.startswith(f"{key}.") for name in valid_keys)
        if valid_key := valid_keys.get(normalize_key(key)):
            valid_values[valid_key] = value
        elif not is_section or value is not None:  # a section is null in YAML if all of its lines are commented out
            raise UserError(f"Unknown key '{key}'. {suggest_closest(key, valid_keys.values())}")
    try:
        return config_class.model_validate(unflatten_config(valid_values))
    except pydantic.ValidationError as validation_error:
        error = validation_error.errors()[0]
        key = ".".join(map(str, error["loc"]))
        if error["type"] == "missing":
            raise UserError(f"The required key '{key}' is missing. Add it.") from validation_error
        reason = error["msg"].removeprefix("Value error, ")
        raise UserError(f"{key}={valid_values.get(key, error['input'])} is not valid. {reason}.") from validation_error
