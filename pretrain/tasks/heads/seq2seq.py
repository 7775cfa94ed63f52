"""Sequence-to-sequence generation from a text or an image."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from pretrain.config.base import BaseConfig
from pretrain.config.generation import GenerationConfig
from pretrain.config.model import DropoutRate
from pretrain.data.finetuning.examples import Dataset, Example
from pretrain.data.finetuning.fields import Field, parse_text
from pretrain.data.finetuning.packing import EncodedSequence
from pretrain.data.tokenization.subword_sampling import SubwordSampler
from pretrain.kernels.dropout import DropoutKeys
from pretrain.sharding.global_batch import DeviceBatch
from pretrain.tasks.base import Metrics
from pretrain.tasks.heads.base import GenerativeHead, Outputs, Prediction, Scores
from pretrain.tasks.heads.registry import register_head
from pretrain.utils.prng import RandomStream

CAPTION_LENGTH = 16  # Typical number of tokens, for the source-to-target length ratio of an image model.


class Seq2SeqConfig(BaseConfig):
    prefix: str = ""
    """Task prefix that is prepended to every source, such as T5's `summarize: `."""
    label_smoothing: DropoutRate = 0.1
    """Label smoothing of the training loss. The validation loss has none."""
    split_rate: DropoutRate = 0.0
    """Subword regularization, similar to BPE-dropout: the probability that a training token is split in two."""
    beams: PositiveInt = 4
    """Beam size (`num_beams`). 1 is greedy decoding."""
    length_penalty: float = 1.0
    """Exponent of length normalization: a beam's log-probability is divided by its length to this power."""
    max_tokens: PositiveInt | None = None
    """Maximum number of generated tokens (`max_new_tokens`). Default: 1.25 times the length of the longest training
    target, or 256 for an imported model."""
    bleu_tokenizer: Literal["13a", "intl", "zh", "char", "none"] = "13a"
    """The tokenizer that sacreBLEU uses for BLEU."""
    stretch: PositiveInt | None = None
    """Source-to-target length ratio of packed rows. Default: the ratio in the training data."""


@register_head("seq2seq")
class Seq2Seq(GenerativeHead):
    """Translation, summarization and captioning with an encoder-decoder, evaluated by BLEU and chrF."""

    fields = {
        "source": Field(parse_text, ("text", "src", "input", "article", "document")),
        "target": Field(
            parse_text, ("label", "text_pair", "tgt", "output", "summary", "highlights", "caption"), is_target=True
        ),
    }
    Config = Seq2SeqConfig
    model_types = ("encoder-decoder",)
    supports_images = True
    goal = "bleu"
    scores_generated_text = True

    @classmethod
    def resolve_config(cls, config: Seq2SeqConfig, dataset: Dataset) -> Seq2SeqConfig:
        if "image" in dataset.examples[0]:
            return config
        source_length = sum(len(example["source"]) + 1 for example in dataset.examples)
        target_length = sum(len(example["target"]) + 1 for example in dataset.examples)
        return config.model_copy(update={"stretch": config.stretch or max(round(source_length / target_length), 1)})

    def encode(self, example: Example) -> list[EncodedSequence]:
        self.warning_counts["target(s) are empty"] += not example["target"].strip()
        [source] = self.encode_input(example)
        target_ids, remaining_count = self.tokenize_prefix(example["target"])
        target_ids.append(self.tokenizer.special_ids.eos)
        truncated_token_count = max(len(target_ids) - self.context.seq_len, 0) + remaining_count
        truncated_token_count += source.truncated_token_count
        return [self._build_sequence(source.ids, target_ids[: self.context.seq_len], truncated_token_count)]

    def encode_input(self, example: Example) -> list[EncodedSequence]:
        if "image" in example:
            return [EncodedSequence(self.encode_image(example))]
        self.warning_counts["source(s) are empty"] += not example["source"].strip()
        return [self.encode_texts(self.config.prefix + example["source"])]

    def get_skip_reason(self, example: Example, sequences: Sequence[EncodedSequence]) -> str | None:
        empty_keys = [key for key in ("source", "target") if key in example and not example[key].strip()]
        return f"have an empty {empty_keys[0]}" if empty_keys else None

    def is_goal_informative(self, examples: Sequence[Example]) -> bool:
        from sacrebleu import BLEU

        if self.goal != "bleu":
            return True
        bleu = BLEU(tokenize=self.config.bleu_tokenizer)  # It is 0 unless a reference has an n-gram of every order.
        return any(len(bleu.tokenizer(example["target"]).split()) >= bleu.max_ngram_order for example in examples)

    def resolve_lengths(self, sequences: Sequence[EncodedSequence]) -> Seq2SeqConfig:
        max_tokens = min(math.ceil(1.25 * max(len(sequence.ids) for sequence in sequences)), self.context.seq_len)
        return self.config.model_copy(update={"max_tokens": self.config.max_tokens or max_tokens})

    def augment_sequence(self, sequence: EncodedSequence, key: int) -> EncodedSequence:
        if not self.config.split_rate:
            return sequence
        sample_ids, random_stream = self._subword_sampler.sample_ids, RandomStream(key)
        source_ids = sequence.source if self.context.model.image_size else sample_ids(sequence.source, random_stream)
        target_ids = sample_ids(sequence.per_token["targets"], random_stream)
        if max(len(source_ids), len(target_ids)) > self.context.seq_len:
            return sequence
        return self._build_sequence(source_ids, target_ids, sequence.truncated_token_count)

    @property
    def generation_config(self) -> GenerationConfig:
        beam_options = self.config.model_dump(include={"beams", "length_penalty"})
        return GenerationConfig(max_tokens=self.config.max_tokens or 256, temperature=0, **beam_options)

    def compute_metric_sums(self, model: Any, batch: DeviceBatch, dropout_keys: DropoutKeys | None) -> Metrics:
        """Return the label-smoothed training loss. Evaluation calls `compute_loss_sum` without smoothing."""
        hidden = self.forward(model, batch, dropout_keys)
        return {"loss": self.compute_loss_sum(model, hidden, batch, self.config.label_smoothing)}

    def predict(self, example: Example, outputs: Outputs) -> Prediction:
        return {"target": self.tokenizer.decode(outputs[0][1].tolist())}

    def score(self, examples: Sequence[Example], outputs: Sequence[Outputs]) -> Scores:
        from sacrebleu import BLEU, CHRF

        hypotheses = [prediction["target"] for prediction in map(self.predict, examples, outputs)]
        references = [[example["target"] for example in examples]]
        bleu = BLEU(tokenize=self.config.bleu_tokenizer, force=True).corpus_score(hypotheses, references)
        return {"bleu": bleu.score, "chrf": CHRF().corpus_score(hypotheses, references).score / 100}

    def _build_sequence(self, source_ids: list[int], target_ids: list[int], truncated_count: int) -> EncodedSequence:
        return EncodedSequence(
            [self.tokenizer.special_ids.pad, *target_ids[:-1]],  # As in T5, PAD is the decoder's start token.
            truncated_token_count=truncated_count,
            per_token={"targets": target_ids, "scored": np.ones(len(target_ids), bool)},
            source=source_ids,
            source_length_ratio=self.config.stretch or max(self.context.model.num_image_tokens // CAPTION_LENGTH, 1),
        )

    @cached_property
    def _subword_sampler(self) -> SubwordSampler:
        return SubwordSampler(self.tokenizer, self.config.split_rate)
