"""The config of text generation."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from pretrain.config.base import BaseConfig, Seed, Size
from pretrain.errors import UserError


class GenerationConfig(BaseConfig):
    max_tokens: Size = 64
    """Maximum number of new tokens."""
    temperature: NonNegativeFloat = 1.0
    """Sampling temperature. 0 is greedy decoding."""
    top_k: Size | None = None
    """Sample only from this many most probable tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling: sample from the fewest tokens whose probabilities sum to at least this value."""
    seed: Seed = 0
    """Random seed for sampling."""
    beams: Annotated[int, Field(gt=0, le=1024)] = 1
    """Beam size. More than 1 selects beam search, which does not sample."""
    length_penalty: float = 1.0
    """A beam's log-probability is divided by its length to this power, so higher values favor longer outputs."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Matmul dtype. bfloat16 is faster for a batch, and may produce different tokens."""

    @property
    def is_sampling(self) -> bool:
        """Whether a sampling key was set explicitly."""
        return bool(self.top_k or self.top_p < 1 or ("temperature" in self.model_fields_set and self.temperature))

    @model_validator(mode="after")
    def _validate_decoding_method(self) -> Self:
        if self.beams > 1 and self.is_sampling:
            raise UserError(f"Beam search does not sample. Omit beams={self.beams}, or temperature, top_k and top_p.")
        return self
