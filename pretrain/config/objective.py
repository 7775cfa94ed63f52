"""Configs of the pretraining objectives."""

from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeFloat

from pretrain.config.base import BaseConfig, Count, Size
from pretrain.config.parsing import normalize_key

DEFAULT_MASK_RATE = 0.15


class BaseObjectiveConfig(BaseConfig):
    name: Annotated[str, AfterValidator(normalize_key)] = "causal"
    """`causal` (next-token prediction), `masked` (MLM), `spans` (T5 span corruption), `skip_gram` or `cbow`."""


class MaskingConfig(BaseObjectiveConfig):
    mask_rate: Annotated[float, Field(gt=0, lt=1)] = DEFAULT_MASK_RATE
    """`masked`, `spans`: fraction of tokens to mask. Validation always uses 0.15, so that runs are comparable."""


class MaskedLMConfig(MaskingConfig):
    whole_word: bool = False
    """`masked`: whole-word masking, which masks all tokens of a word together."""
    next_sentence: bool = False
    """`masked`: add next-sentence prediction (NSP)."""


class SpanCorruptionConfig(MaskingConfig):
    span_length: Annotated[float, Field(ge=1)] = 3.0
    """`spans`: mean length of a masked span, in tokens."""


class Word2VecConfig(BaseObjectiveConfig):
    window: Size = 5
    """Word2Vec: maximum context distance in words. Each word draws its window size from 1 to this value."""
    negatives: Count = 5
    """Word2Vec: negative samples per positive pair."""
    subsample: NonNegativeFloat = 1e-3
    """Word2Vec: frequency threshold above which words are subsampled. 0 disables subsampling."""


class ObjectiveConfig(Word2VecConfig, SpanCorruptionConfig, MaskedLMConfig):
    """The `objective.*` section: the keys of all objectives, each of which accepts only those of its `Config`."""
