"""The fields of an instruction-tuning example, and the conversation that they form."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pretrain.data.finetuning.examples import Example
from pretrain.data.finetuning.fields import Field, parse_text
from pretrain.data.tokenization.conversation import (
    Conversation,
    Message,
    parse_history,
    parse_messages,
    parse_objects,
    parse_prompt,
    parse_response,
    parse_tools,
    parse_variables,
)


def _parse_optional_text(value: Any) -> str:
    return "" if value is None else parse_text(value)


def _allow_missing(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A file that mixes formats has null values in the columns that a row does not use."""
    return lambda value: None if value is None else parse(value)


def _reject_media(value: Any) -> None:
    if value and value != "[]":
        raise ValueError("the instruct head takes only text; remove the column, or the examples that need it")


def _reject_undesirable(value: Any) -> None:
    if str(value).lower() == "false":
        raise ValueError("false marks an undesirable response, which must not be trained on; remove these examples")


FIELDS = {
    "messages": Field(parse_messages, ("conversations", "conversation"), optional=True),
    "system": Field(_parse_optional_text, ("system_prompt",), optional=True),
    "history": Field(parse_history, optional=True),
    "prompt": Field(_allow_missing(parse_prompt), ("instruction", "question", "text"), optional=True),
    "context": Field(_parse_optional_text, ("input",), optional=True),
    "response": Field(
        _allow_missing(parse_response), ("completion", "output", "answer"), optional=True, is_target=True
    ),
    "tools": Field(parse_tools, ("functions",), optional=True),
    "documents": Field(parse_objects, optional=True),
    "chat_template_kwargs": Field(parse_variables, optional=True),
    "media": Field(_reject_media, ("images", "image", "videos", "video", "audios", "audio"), optional=True),
    "kto_tag": Field(_reject_undesirable, ("label",), optional=True, is_target=True),
}


def build_conversation(example: Example) -> Conversation:
    """Return the conversation of an example, or raise UserError if its fields are missing or conflict."""
    messages, response = list(example.get("messages") or ()), example.get("response")
    # Published datasets repeat the first and the last of `messages` in columns such as `prompt` and `answer`.
    is_complete = bool(messages) and messages[-1]["role"] == "assistant"
    messages = [*example.get("history", ()), *(messages or _build_prompt_messages(example))]
    try:
        if isinstance(response, str) and isinstance(example.get("prompt"), list):
            response = parse_prompt(response)
    except ValueError as error:
        raise example.error(f"invalid response: {error}.") from error
    if response is not None and not is_complete:
        messages += response if isinstance(response, list) else [{"role": "assistant", "content": response}]
    if system := example.get("system"):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"].strip() != system.strip():
            raise example.error("the system column differs from the system message. Remove one of them.")
    return Conversation(
        messages, example.get("tools"), example.get("documents"), example.get("chat_template_kwargs", {})
    )


def build_prompt(example: Example) -> Conversation:
    """Return the conversation of an example without its final response, if it has one."""
    conversation = build_conversation(example)
    if conversation.messages[-1]["role"] == "assistant":
        return replace(conversation, messages=conversation.messages[:-1])
    return conversation


def parse_prompt_record(record: Any) -> Conversation:
    """Parse a record with the input fields of an example. Raise ValueError or UserError if it is not a valid prompt."""
    if not isinstance(record, Mapping):
        raise ValueError(f"expected a text or a dict with 'messages', got {type(record).__name__}")
    keys = {name: key for key, field in FIELDS.items() if not field.is_target for name in (key, *field.aliases)}
    if unknown_names := [name for name in record if name not in keys]:
        raise ValueError(f"the key '{str(unknown_names[0])[:40]}' is not supported; use 'messages' and 'tools'")
    values = {keys[name]: FIELDS[keys[name]].parse(value) for name, value in record.items()}
    conversation = build_conversation(Example("Invalid conversation", values))
    if conversation.messages[-1]["role"] == "assistant":
        raise ValueError("it ends with an assistant message; remove that, or add a user message")
    return conversation


def _build_prompt_messages(example: Example) -> list[Message]:
    if (prompt := example.get("prompt")) is None or prompt == []:
        raise example.error("there is no prompt. Set columns.prompt, or columns.messages.")
    if isinstance(prompt, str):
        return [{"role": "user", "content": "\n\n".join(filter(None, [prompt, example.get("context")]))}]
    if example.get("context"):
        raise example.error("there is a context, but the prompt is a list of messages. Write it into a message.")
    if "response" not in example:
        return prompt
    # In TRL's prompt-completion format, the loss covers only the completion.
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt]
