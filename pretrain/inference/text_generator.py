"""Text generation from prompts: continuation, chat responses, translation or infilling, depending on the model."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pretrain.config.base import build_config
from pretrain.config.generation import GenerationConfig
from pretrain.config.model import ResolvedModelConfig
from pretrain.conversion.source import ModelSource
from pretrain.data.finetuning.conversation_examples import parse_prompt_record
from pretrain.data.tokenization.chat_template import ChatTemplate
from pretrain.data.tokenization.unknown_tokens import check_unknown_tokens
from pretrain.errors import UserError
from pretrain.generation.generate import collect_sequences, compute_padded_logits, generate_ids
from pretrain.generation.infilling import SPAN_MASK_PATTERN, fill_masks, fill_spans
from pretrain.kernels.cpu.ops import select_decoding_dtype
from pretrain.models.language_model import LanguageModel
from pretrain.models.params import Params
from pretrain.models.types import ComputeConfig
from pretrain.runs.directory import FORMAT_VERSION, Run
from pretrain.tasks.heads.base import get_max_text_length

log = logging.getLogger(__name__)

Prompt = str | Mapping[str, Any]
"""A text, or a conversation as a record of the `instruct` head, such as {"messages": [...], "tools": [...]}."""

TokenSteps = Iterator[Sequence[int | None]]
"""For each decoding step, the next token id of each prompt, or None if the prompt has finished."""


class TextGenerator:
    """Generates text with a language model, by the method that its type and its head determine."""

    def __init__(self, source: ModelSource, params: Params) -> None:
        self.source, self.config, self.tokenizer, self._params = source, source.config, source.tokenizer, params
        self._models: dict[str, LanguageModel] = {}

    def stream_text(self, prompts: Sequence[Prompt], options: dict[str, Any]) -> Iterator[list[str]]:
        """Return an iterator of each decoding step's new text for each prompt.

        Raises:
            UserError: If a prompt or one of the GenerationConfig `options` is invalid. It is raised by this call,
                before iteration.
        """
        require_language_model(self.source)
        generation_config, metadata = self._resolve_generation_config(options), self.source.head_metadata

        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        if has_conversations := len(texts) < len(prompts):
            self._require_chat_template()
        if (length := max(map(len, texts), default=0)) > get_max_text_length(self.config.max_positions):
            raise UserError(f"The prompt has {length:,} characters, too many for the model. Shorten it.")

        def compute_logits(ids: list[int]) -> np.ndarray:
            check_unknown_tokens(self.tokenizer, [ids], "Prompt", strict=False)
            return compute_padded_logits(self._get_model("float32"), validate_token_ids(self.config, ids))

        def generate_spans(ids: list[int]) -> list[int]:
            check_unknown_tokens(self.tokenizer, [ids], "Prompt", strict=False)
            steps = self._generate_tokens([validate_token_ids(self.config, ids)], generation_config)
            return collect_sequences(steps, 1)[0]

        if not self.config.causal:
            return iter([[fill_masks(prompt, self.tokenizer, compute_logits) for prompt in texts]])
        # An imported T5 has a head with an empty config, and fills spans only if a prompt has a span mask.
        should_fill_spans = not metadata or (not metadata.head_config and any(map(SPAN_MASK_PATTERN.search, texts)))
        if self.config.encoder_config and should_fill_spans:
            return iter([[fill_spans(prompt, self.tokenizer, generate_spans) for prompt in texts]])
        prompt_ids = [validate_token_ids(self.config, self.encode_prompt(prompt)) for prompt in prompts]
        check_unknown_tokens(self.tokenizer, prompt_ids, "Prompt", strict=False)
        decoder_ids = [[self.tokenizer.special_ids.pad]] * len(prompts) if self.config.encoder_config else prompt_ids
        max_new_tokens = self.config.max_positions + 1 - max(map(len, decoder_ids))
        if max_new_tokens < generation_config.max_tokens:
            log.warning(f"The model's {self.config.max_positions} positions leave room for {max_new_tokens} new tokens")
        chat_stop_ids = self._chat_template.stop_token_ids if has_conversations else ()
        steps = self._generate_tokens(prompt_ids, generation_config, chat_stop_ids)
        is_chat = has_conversations or (metadata and not self.config.encoder_config)
        decode = self._chat_template.decode_reply if is_chat else self.tokenizer.decode
        return self._decode_incrementally(decoder_ids, steps, decode)

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """Return the token ids that the model gets for `prompt`, or raise UserError if it is invalid."""
        if isinstance(prompt, str):
            if not (metadata := self.source.head_metadata):
                return self.source.encode_text(prompt)
            if self.config.encoder_config:
                return self.source.encode_text(metadata.head_config.get("prefix", "") + prompt)
            prompt = {"messages": [{"role": "user", "content": prompt}]}
        self._require_chat_template()
        max_length = get_max_text_length(self.config.max_positions)
        try:
            return self._chat_template.encode_prompt(parse_prompt_record(prompt), max_length)
        except ValueError as error:
            raise UserError(f"Invalid conversation: {error}.") from error

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        is_version_1 = self.source.head_metadata is not None and read_format_version(self.source) == 1
        return ChatTemplate(self.tokenizer, is_version_1=is_version_1)

    def _require_chat_template(self) -> None:
        has_template = self.tokenizer.chat_template or self.tokenizer.named_chat_templates or self.source.head_metadata
        if self.config.model_type != "decoder" or not has_template:
            raise UserError("This model has no chat template. Pass a text, or run 'pretrain finetune instruct' first.")

    def _resolve_generation_config(self, options: dict[str, Any]) -> GenerationConfig:
        """Unless `options` ask for sampling, an encoder-decoder uses its head's beam search, or else greedy search."""
        generation_config = build_config(GenerationConfig, options)
        if not self.config.encoder_config:
            return generation_config
        head_config = self.source.head_metadata.head_config if self.source.head_metadata else {}
        keys = ["max_tokens"] if generation_config.is_sampling else ["max_tokens", "beams", "length_penalty"]
        defaults = {key: head_config[key] for key in keys if key in head_config}
        if not generation_config.is_sampling:
            defaults["temperature"] = 0
        return build_config(GenerationConfig, defaults | options)

    def _generate_tokens(
        self, prompt_ids: list[list[int]], config: GenerationConfig, extra_stop_ids: tuple[int, ...] = ()
    ) -> TokenSteps:
        model = self._get_model(select_decoding_dtype(config.dtype, len(prompt_ids)))
        stop_ids = tuple(dict.fromkeys(self.source.stop_token_ids + extra_stop_ids))
        return generate_ids(model, prompt_ids, config, stop_ids, self.tokenizer.special_ids.pad)

    def _decode_incrementally(
        self, prompt_ids: list[list[int]], steps: TokenSteps, decode: Callable[[list[int]], str]
    ) -> Iterator[list[str]]:
        """Detokenize new tokens together with the preceding ones, which determine their leading whitespace."""
        previous_ids = [list(ids) for ids in prompt_ids]
        pending_ids: list[list[int]] = [[] for _ in prompt_ids]

        def flush_text(row: int, is_final: bool) -> str:
            previous_text = decode(previous_ids[row])
            text = decode(previous_ids[row] + pending_ids[row])[len(previous_text) :]
            if not is_final and (not text or text.endswith("\ufffd")):  # A multi-byte character is incomplete.
                return ""
            previous_ids[row], pending_ids[row] = pending_ids[row], []
            return text

        for token_ids in steps:
            for ids, token_id in zip(pending_ids, token_ids, strict=True):
                if token_id is not None:
                    ids.append(token_id)
            yield [flush_text(row, is_final=False) for row in range(len(prompt_ids))]
        yield [flush_text(row, is_final=True) for row in range(len(prompt_ids))]

    def _get_model(self, dtype: str) -> LanguageModel:
        """Return the model with its matrices cast to `dtype`. It is cached, so they are not cast for every token."""
        if dtype not in self._models:
            params = {name: param.astype(dtype) if param.ndim > 1 else param for name, param in self._params.items()}
            self._models[dtype] = self.source.build_abstract_model(ComputeConfig(dtype)).bind(params)
        return self._models[dtype]


def read_format_version(source: ModelSource) -> int:
    """Return the format version of the run that stores the model, or the current one for an imported model."""
    return Run(source.run_directory).format_version if source.run_directory else FORMAT_VERSION


def require_language_model(source: ModelSource) -> None:
    """Raise UserError unless the model takes text and outputs logits over its vocabulary."""
    if source.config.image_size:
        raise UserError("This model reads images, and takes no prompt. Use 'predict'.")
    if source.config.model_type == "word-embedding":
        raise UserError("A word embedding model does not generate text. Use 'evaluate', 'export' or 'retrieve'.")
    if (metadata := source.head_metadata) and metadata.readout:
        raise UserError(f"This model has the {metadata.head_name} head, which does not generate text. Use 'predict'.")


def validate_token_ids(config: ResolvedModelConfig, ids: list[int]) -> list[int]:
    """Return `ids`, or raise UserError if they are empty, too many for the model or outside its vocabulary."""
    if len(ids) > config.max_positions:
        raise UserError(f"The text has {len(ids)} tokens, but the model takes {config.max_positions}. Shorten it.")
    if not ids or min(ids) < 0 or max(ids) >= config.vocab_size:
        raise UserError(f"The model takes one or more ids from 0 to {config.vocab_size - 1}.")
    return ids
