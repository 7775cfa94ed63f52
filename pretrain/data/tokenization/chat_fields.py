"""Finds the fields of a conversation that a chat template omits, by rendering it with a marker in each field."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from pretrain.data.tokenization.conversation import Conversation, Message

MARKER_FORMAT = "_field{}marker"  # ASCII, so that it survives `tojson` and `repr`
MARKER_PATTERN = re.compile(r"_field(\d+)marker")


class FieldLocation(NamedTuple):
    """A field of a conversation."""

    name: str
    message_index: int | None = None


def find_omitted_fields(conversation: Conversation, render: Callable[[Conversation], str]) -> list[FieldLocation]:
    """Return the non-empty fields of `conversation` that do not appear in the output of `render`."""
    locations: list[FieldLocation] = []

    def create_marker(name: str, message_index: int | None = None) -> str:
        locations.append(FieldLocation(name, message_index))
        return MARKER_FORMAT.format(len(locations) - 1)

    def mark_function(item: dict[str, Any], name: str, index: int | None = None) -> dict[str, Any]:
        marker, function = create_marker(name, index), item["function"]
        marked_keys = [key for key in ("name", "description") if isinstance(function.get(key), str)]
        return item | {"function": function | {key: function[key] + marker for key in marked_keys}}

    def mark_message(index: int, message: Message) -> Message:
        marked = dict(message)
        reasoning, separator, content = message["content"].rpartition("</think>")
        if message["role"] == "assistant" and reasoning.replace("<think>", "").strip():
            reasoning += create_marker("reasoning", index)
        marked["content"] = reasoning + separator + content
        if content.strip():
            marked["content"] += create_marker("content", index)
        if message.get("reasoning_content", "").strip():
            marked["reasoning_content"] += create_marker("reasoning_content", index)
        if "tool_calls" in message:
            marked["tool_calls"] = [mark_function(call, "tool_calls", index) for call in message["tool_calls"]]
        # A name matters if it distinguishes speakers. A tool's name only repeats that of the call.
        if message.get("name") and message["role"] != "tool" and len(_get_names(conversation, message["role"])) > 1:
            marked["name"] = f"{message['name']}{create_marker('name', index)}"
        return marked

    def mark_document(document: dict[str, Any]) -> dict[str, Any]:
        marker = create_marker("documents")
        return {key: value + marker if isinstance(value, str) else value for key, value in document.items()}

    marked_conversation = replace(
        conversation,
        messages=[mark_message(index, message) for index, message in enumerate(conversation.messages)],
        tools=conversation.tools and [mark_function(tool, "tools") for tool in conversation.tools],
        documents=conversation.documents and list(map(mark_document, conversation.documents)),
    )
    rendered_indices = set(map(int, MARKER_PATTERN.findall(render(marked_conversation))))
    return [location for index, location in enumerate(locations) if index not in rendered_indices]


def _get_names(conversation: Conversation, role: str) -> set[str]:
    return {str(message.get("name")) for message in conversation.messages if message["role"] == role}
