"""Span corruption: the encoder reads a text with spans replaced by sentinels, and the decoder predicts the spans."""

from pretrain.config.objective import ObjectiveConfig, SpanCorruptionConfig
from pretrain.data.pretraining.sampler import WindowSampler
from pretrain.data.pretraining.span_corruption import SpanCorruptor
from pretrain.data.tokenization.base import Tokenizer
from pretrain.tasks.objectives.base import RowBuilder
from pretrain.tasks.objectives.causal_lm import CausalLM


class SpanCorruption(CausalLM):
    """Span corruption: generate the spans that are masked in the encoder's input, as in T5."""

    model_type = "encoder-decoder"
    Config = SpanCorruptionConfig

    def __init__(self, config: ObjectiveConfig, tokenizer: Tokenizer, seq_len: int) -> None:
        super().__init__(config, tokenizer.with_sentinel_tokens(), seq_len)
        self.stride = seq_len - 1  # Reserve a position for EOS.

    @staticmethod
    def get_target_fraction(config: ObjectiveConfig) -> float:
        return config.mask_rate * (1 + 1 / config.span_length)

    def create_row_builder(self, sampler: WindowSampler) -> RowBuilder:
        config, max_segments = self.config, sampler.max_segments_per_row
        corruptor = SpanCorruptor(self.tokenizer, self.stride, max_segments, config.mask_rate, config.span_length)
        return lambda windows, keys: corruptor.build_batch(sampler.read_windows(windows, self.stride), keys)
