"""Instruction tuning (supervised fine-tuning) on prompts and responses, or on conversations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pretrain.config.base import BaseConfig, Size
from pretrain.config.generation import GenerationConfig
from pretrain.data.finetuning.conversation_examples import FIELDS, build_conversation, build_prompt
from pretrain.data.finetuning.examples import Example
from pretrain.data.finetuning.fields import Field, parse_literal, parse_text
from pretrain.data.finetuning.packing import EncodedSequence
from pretrain.data.tokenization.chat_template import ChatTemplate, get_default_template
from pretrain.data.tokenization.chat_template_v1 import VERSION_1_TEMPLATE, ChatTemplateV1
from pretrain.data.tokenization.conversation import Message, is_response
from pretrain.tasks.heads.base import (
    GenerativeHead,
    Head,
    HeadContext,
    Outputs,
    Prediction,
    Scores,
    get_max_text_length,
)
from pretrain.tasks.heads.registry import register_head

VERSION_1_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
}


class InstructConfig(BaseConfig):
    max_tokens: Size = 256
    """Maximum number of tokens that `predict` generates for a response (`max_new_tokens`)."""


@register_head("instruct")
class Instruct(GenerativeHead):
    """Instruction tuning (SFT) of a decoder on prompts or conversations. The loss covers only the responses."""

    fields = FIELDS
    Config = InstructConfig
    defaults = {"seq_len": 2048, "batch_size": 8}
    model_types = ("decoder",)

    def __init__(self, config: InstructConfig, context: HeadContext) -> None:
        super().__init__(config, context)
        self._version_1_template: ChatTemplateV1 | None = None
        # The tokenizer saves the template with the run.
        if context.format_version == 1:
            self.tokenizer.chat_template = ChatTemplateV1(self.tokenizer).source
        elif not (self.tokenizer.chat_template or self.tokenizer.named_chat_templates):
            self.tokenizer.chat_template = get_default_template(self.tokenizer)
        self.chat_template = ChatTemplate(self.tokenizer, context.start_time, context.format_version == 1)

    @classmethod
    def get_versioned_class(cls, format_version: int) -> type[Head]:
        return InstructV1 if format_version == 1 and cls is Instruct else cls

    def prepare_training(self) -> None:
        """Keep a version 1 run's loss mask, or else replace VERSION_1_TEMPLATE, in which text can form a turn."""
        if self.context.format_version == 1:
            self._version_1_template = ChatTemplateV1(self.tokenizer)
        elif self.tokenizer.chat_template == get_default_template(self.tokenizer, VERSION_1_TEMPLATE):
            self.tokenizer.chat_template = get_default_template(self.tokenizer)
            self.chat_template = ChatTemplate(self.tokenizer, self.context.start_time)

    @classmethod
    def get_split_key(cls, example: Example) -> Any:
        return build_prompt(example).messages

    def encode(self, example: Example) -> list[EncodedSequence]:
        if self._version_1_template:
            return [self._build_sequence(*self._version_1_template.encode(_get_version_1_messages(example)))]
        conversation = build_conversation(example)
        if not any(message["role"] == "assistant" for message in conversation.messages):
            raise example.error("there is no response. Set columns.response, or add an assistant message.")
        if not any(map(is_response, conversation.messages)):
            raise example.error("every response has weight 0. Give one weight 1, or remove the example.")
        try:
            encodings = self.chat_template.encode_responses(conversation)
        except ValueError as error:
            raise example.error(f"{error}.") from error
        sequences = [self._build_sequence(ids, assistant_mask) for ids, assistant_mask in encodings]
        scored_sequences = [sequence for sequence in sequences if sequence.per_token["scored"].any()] or sequences
        truncated_token_count = sum(sequence.truncated_token_count for sequence in sequences)
        return [
            replace(sequence, truncated_token_count=0 if index else truncated_token_count)
            for index, sequence in enumerate(scored_sequences)
        ]

    def get_skip_reason(self, example: Example, sequences: Sequence[EncodedSequence]) -> str | None:
        if all(map(_is_empty, filter(is_response, build_conversation(example).messages))):
            return "have only empty responses"
        return super().get_skip_reason(example, sequences)

    def encode_input(self, example: Example) -> list[EncodedSequence]:
        limit = self.context.model.max_positions
        try:
            ids = self.chat_template.encode_prompt(build_prompt(example), get_max_text_length(limit))
        except ValueError as error:
            raise example.error(f"{error}.") from error
        if len(ids) > limit:
            raise example.error(f"the prompt has {len(ids)} tokens, more than model.max_positions={limit}. Shorten it.")
        return [EncodedSequence(ids)]

    @property
    def generation_config(self) -> GenerationConfig:
        return GenerationConfig(max_tokens=self.config.max_tokens, temperature=0)

    def predict(self, example: Example, outputs: Outputs) -> Prediction:
        return {"response": self.chat_template.decode_reply(outputs[0][1].tolist())}

    def score(self, examples: Sequence[Example], outputs: Sequence[Outputs]) -> Scores:
        return {}

    def _build_sequence(self, ids: list[int], assistant_mask: list[bool]) -> EncodedSequence:
        # The last token of the last response is a target, but not an input.
        length = min(len(assistant_mask) - 1 - assistant_mask[::-1].index(True), self.context.seq_len)
        per_token = {"targets": np.array(ids[1 : length + 1]), "scored": np.array(assistant_mask[1 : length + 1])}
        truncated_token_count = sum(assistant_mask[length + 1 :])
        return EncodedSequence(ids[:length], truncated_token_count=truncated_token_count, per_token=per_token)


def _is_empty(message: Message) -> bool:
    text = message["content"].replace("<think>", "").replace("</think>", "") + message.get("reasoning_content", "")
    return not text.strip() and "tool_calls" not in message


def _parse_version_1_messages(value: Any) -> list[Message]:
    turns = parse_literal(value)
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError('it is not a list such as [{"role": "user", "content": "..."}]')
    messages: list[Message] = []
    for turn in turns:
        if (role := str(turn.get("role", turn.get("from"))).lower()) not in VERSION_1_ROLES:
            raise ValueError(f"the role '{role}' is not one of {', '.join(VERSION_1_ROLES)}")
        messages.append({"role": VERSION_1_ROLES[role], "content": parse_text(turn.get("content", turn.get("value")))})
    return messages


class InstructV1(Instruct):
    """The instruct head of a version 1 run, which must resume on the same examples and batches."""

    fields = {key: FIELDS[key] for key in ("messages", "system", "prompt", "context", "response")} | {
        "messages": Field(_parse_version_1_messages, FIELDS["messages"].aliases, optional=True),
        "prompt": replace(FIELDS["prompt"], parse=parse_text),
        "response": replace(FIELDS["response"], parse=parse_text),
    }

    @classmethod
    def get_split_key(cls, example: Example) -> Any:
        messages = _get_version_1_messages(example)
        return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _get_version_1_messages(example: Example) -> list[Message]:
    """Return the example's `messages`, which take precedence over its other fields, or else its prompt and response."""
    if not (messages := example.get("messages")):
        return build_conversation(example).messages
    if example.get("system") and messages[0]["role"] != "system":
        return [{"role": "system", "content": example["system"]}, *messages]
    return messages
