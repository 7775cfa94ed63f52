"""Encode a conversation with a Jinja chat template, and mark the tokens of the assistant's responses."""

import os.path
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial

from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.chat_encoding import ChatEncoder
from pretrain.data.tokenization.chat_fields import FieldLocation, find_omitted_fields
from pretrain.data.tokenization.chat_rendering import Rendering, Span, render_conversation
from pretrain.data.tokenization.chat_template_v1 import ChatTemplateV1, is_version_1_conversation
from pretrain.data.tokenization.conversation import Conversation, Message, is_response

# Every turn ends with a special token, which data cannot produce. So the text of a message cannot form a turn.
DEFAULT_TEMPLATE = r"""
{%- if tools %}{{ 'Tools:\n' + tools | tojson + eos_token }}{% endif %}
{%- if documents %}{{ 'Documents:\n' + documents | tojson + eos_token }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize }}
    {%- if message.name and message.role == 'user' %}{{ ' ' + message.name | tojson }}{% endif %}
    {{- ':\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": ' + call.function.name | tojson }}
        {{- ', "arguments": ' + call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"""

PARTIAL_TAG_PATTERN = re.compile(r"[<\[][^<>\[\]\s]*\Z")
REASONING_FIELDS = ("reasoning", "reasoning_content")
PROBE_TEXT = "probe_response"


@dataclass
class _Sequence:
    """A rendered conversation that ends with a response, and the spans of the responses that it supervises."""

    rendering: Rendering
    spans: list[Span]
    omitted_fields: list[FieldLocation]


def get_default_template(tokenizer: Tokenizer, body: str = DEFAULT_TEMPLATE) -> str:
    """Return the source of the template for a tokenizer that has none."""
    return "{{ bos_token }}" + body if tokenizer.get_prompt_prefix() else body


class ChatTemplate:
    """The chat templates of a tokenizer, or DEFAULT_TEMPLATE if it has none.

    The ids are those of `apply_chat_template` in `transformers`, except that a special token in the data is encoded as
    ordinary text.

    Args:
        tokenizer: Provides the templates and their variables.
        time: The time that a template's `strftime_now` formats. Default: the current time.
        is_version_1: Whether a version 1 run trained the model, so that `encode_prompt` must give that run's ids.
    """

    def __init__(self, tokenizer: Tokenizer, time: datetime | None = None, is_version_1: bool = False) -> None:
        self.tokenizer, self._time, self._encoder = tokenizer, time, ChatEncoder(tokenizer)
        self._sources = dict(tokenizer.named_chat_templates)
        if tokenizer.chat_template or not self._sources:
            self._sources["default"] = tokenizer.chat_template or get_default_template(tokenizer)
        self._terminators: dict[str, str] = {}
        self._version_1_template = ChatTemplateV1(tokenizer) if is_version_1 else None

    def encode_prompt(self, conversation: Conversation, max_length: int | None = None) -> list[int]:
        """Return the token ids of `conversation`, followed by those that start the assistant's next turn.

        Raises:
            ValueError: If the template rejects the conversation or omits one of its fields, or if the rendered text
                has more than `max_length` characters.
        """
        source, escaped = self._prepare_conversation(conversation)
        text = self._render_prompt(source, escaped)
        if max_length and len(text) > max_length:
            raise ValueError(f"the prompt has {len(text):,} characters, too many for the model. Shorten it")
        _validate_fields(escaped, find_omitted_fields(escaped, partial(self._render_prompt, source)))
        if self._version_1_template and is_version_1_conversation(conversation):
            return self._version_1_template.encode(conversation.messages, add_generation_prompt=True)[0]
        return self._encoder.encode(text)[0]

    def encode_responses(self, conversation: Conversation) -> list[tuple[list[int], list[bool]]]:
        """Encode `conversation` for training, so that each response follows the prompt that it has in inference.

        Returns:
            Token ids, and a mask that is true for each response through the token that ends it. The first sequence
            ends with the last response. There are further ones only if the template rewrites earlier turns, such as
            by removing their reasoning.

        Raises:
            ValueError: If the template rejects the conversation or omits one of its fields.
        """
        source, conversation = self._prepare_conversation(conversation)
        sequences: list[_Sequence] = []
        for index in reversed(range(len(conversation.messages))):
            if not is_response(conversation.messages[index]):
                continue
            prefix = replace(conversation, messages=conversation.messages[: index + 1])
            try:
                rendering, span = self._render_last_response(source, prefix)
            except ValueError:
                if index == 0 and sequences:  # Most templates have no prompt for an opening greeting.
                    break
                raise
            if sequences and (shared_span := self._find_response(source, sequences[-1], index, rendering.text, span)):
                sequences[-1].spans.append(shared_span)
                continue
            omitted_fields = find_omitted_fields(prefix, lambda marked: self._render_turns(source, marked)[0].text)
            _validate_fields(prefix, omitted_fields, index)
            sequences.append(_Sequence(rendering, [span], omitted_fields))
        return [self._encode_sequence(source, sequence) for sequence in sequences]

    def decode_reply(self, ids: Sequence[int]) -> str:
        """Convert token ids to text. Special tokens without a role, such as [TOOL_CALLS], are part of a reply."""
        omitted_ids = {*self.tokenizer.special_ids, *self.stop_token_ids}
        return self._encoder.decode([token_id for token_id in map(int, ids) if token_id not in omitted_ids])

    @cached_property
    def stop_token_ids(self) -> tuple[int, ...]:
        """The ids of the tokens that end a response or a tool call. EOS stands in if the template has none."""
        special_ids = self._encoder.special_ids
        tokens = [self._get_terminator(source) for source in self._sources.values()]
        call = {"id": "call00001", "type": "function", "function": {"name": PROBE_TEXT, "arguments": {}}}
        for source in self._sources.values():
            with suppress(ValueError):  # The template does not support tool calls.
                text = self._render_probe(source, {"content": "", "tool_calls": [call]})
                if self._get_terminator(source) not in text:
                    tokens += [token for token in special_ids if text.rstrip().endswith(token)]
        return tuple(dict.fromkeys(special_ids.get(token, self.tokenizer.special_ids.eos) for token in tokens))

    def _prepare_conversation(self, conversation: Conversation) -> tuple[str, Conversation]:
        """Select the template as `transformers` does, and escape the data."""
        name = "tool_use" if conversation.tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise ValueError(
                f"the model has no default chat template, only {', '.join(self._sources)}. Add a chat_template.jinja "
                "to its directory"
            )
        source, escape = self._sources[name], self._encoder.escape_data
        messages = escape(conversation.messages)
        for message in messages:
            if message["role"] == "developer" and "developer" not in source:  # OpenAI's other name for "system"
                message["role"] = "system"
        tools, documents = escape(conversation.tools) or None, escape(conversation.documents) or None
        variables = self.tokenizer.template_variables | escape(conversation.variables)
        return source, Conversation(messages, tools, documents, variables)

    def _render(self, source: str, conversation: Conversation, add_generation_prompt: bool = False) -> Rendering:
        return render_conversation(source, conversation, add_generation_prompt, self._time or datetime.now())

    def _render_prompt(self, source: str, conversation: Conversation) -> str:
        return self._render(source, conversation, add_generation_prompt=True).text

    def _render_turns(self, source: str, conversation: Conversation) -> tuple[Rendering, int]:
        """Render a conversation that ends with a response, and return the index at which the response starts."""
        history = replace(conversation, messages=conversation.messages[:-1])
        rendering, prompt = self._render(source, conversation), self._render_prompt(source, history)
        if rendering.text.startswith(prompt):
            return rendering, len(prompt)
        shared_text = _get_common_prefix(prompt, rendering.text)
        # A generation prompt may end with text that a complete turn lacks, such as "<think>".
        if len(shared_text) >= len(_get_common_prefix(prompt, self._render(source, history).text).rstrip()):
            return rendering, len(PARTIAL_TAG_PATTERN.sub("", shared_text))
        # Mistral's templates render the system message only if a user message is last.
        if len(history.messages) > 1 and history.messages[0]["role"] == "system":
            rendering, start = self._render_turns(source, replace(conversation, messages=conversation.messages[1:]))
            return Rendering(prompt + rendering.text[start:], []), len(prompt)
        # The template rewrites the history once a response follows, so only the end of the prompt is unchanged.
        last_message = history.messages[-1]
        anchored_messages = [*history.messages[:-1], last_message | {"content": last_message["content"] + PROBE_TEXT}]
        anchored_prompt = self._render_prompt(source, replace(history, messages=anchored_messages))
        text = self._render(source, replace(history, messages=[*anchored_messages, conversation.messages[-1]])).text
        anchor = anchored_prompt[anchored_prompt.rfind(PROBE_TEXT) :]
        if PROBE_TEXT not in anchor or anchor not in text:
            raise ValueError("the chat template renders a response without its generation prompt. Use another template")
        return Rendering(prompt + text.partition(anchor)[2], []), len(prompt)

    def _render_last_response(self, source: str, conversation: Conversation) -> tuple[Rendering, Span]:
        rendering, start = self._render_turns(source, conversation)
        terminator = self._get_terminator(source)
        if terminator and (index := rendering.text.rfind(terminator, start)) >= 0:
            return rendering, (start, index + len(terminator))
        return rendering, (start, len(rendering.text.rstrip() if terminator else rendering.text))

    def _find_response(self, source: str, sequence: _Sequence, index: int, text: str, span: Span) -> Span | None:
        """Return the span in `sequence` of message `index`, or None if its prompt or its fields differ there.

        `text` is the conversation up to that message, and `span` is the message's span in it.
        """
        (start, stop), sequence_text = span, sequence.rendering.text
        if any(location.message_index == index for location in sequence.omitted_fields):
            return None
        if sequence_text.startswith(text[:stop]):
            return span
        terminator = self._get_terminator(source)
        if terminator and sequence_text.startswith(text[:start]):
            # A template may add an empty reasoning block to the last response only.
            stop_in_sequence = sequence_text.find(terminator, start) + len(terminator)
            if stop_in_sequence > start and text[start:stop].endswith(sequence_text[start:stop_in_sequence]):
                return start, stop_in_sequence
        return None

    def _encode_sequence(self, source: str, sequence: _Sequence) -> tuple[list[int], list[bool]]:
        text, blocks = sequence.rendering
        # The {% generation %} block of a response may extend its span, as in `return_assistant_tokens_mask`.
        spans = sequence.spans + [
            block for block in blocks if any(block[0] < stop and start < block[1] for start, stop in sequence.spans)
        ]
        if not self._get_terminator(source):  # Without a stop token in the loss, the model would never stop.
            ids, mask = self._encoder.encode(text, spans)
            return [*ids, self.tokenizer.special_ids.eos], [*mask, True]
        return self._encoder.encode(text, spans)

    def _get_terminator(self, source: str) -> str:
        """Return the special token that ends a response, or "" if the template has none."""
        if source not in self._terminators:
            try:
                match = self._encoder.special_pattern.search(self._render_probe(source, {"content": PROBE_TEXT}))
            except ValueError:
                match = None
            self._terminators[source] = match[0] if match else ""
        return self._terminators[source]

    def _render_probe(self, source: str, response: Message) -> str:
        """Render one exchange, and return the text after the PROBE_TEXT in `response`."""
        messages = [{"role": "user", "content": "a"}, {"role": "assistant"} | response]
        tools: list | None = [] if source == self._sources.get("tool_use") else None
        text = self._render(source, Conversation(messages, tools, None, self.tokenizer.template_variables)).text
        return text.partition(PROBE_TEXT)[2]


def _validate_fields(conversation: Conversation, omitted: list[FieldLocation], response_index: int = -1) -> None:
    """Raise ValueError for an omitted field. A template may abridge the responses before `response_index`."""
    for name, index in omitted:
        role = None if index is None else conversation.messages[index]["role"]
        if role == "assistant" and index != response_index:
            has_calls = "tool_calls" in conversation.messages[index or 0]
            if name in REASONING_FIELDS or (name == "content" and has_calls):
                continue
        subject = f"'{name}'" if index is None else f"the {name} of message {index + 1} ({role})"
        raise ValueError(
            f"the model's chat template omits {subject}. Remove it from the data, write it into a message's content "
            "as plain text, or replace chat_template.jinja in a local copy of the model"
        )


def _get_common_prefix(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071
