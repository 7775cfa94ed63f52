"""Conversations in the form that chat templates take, and parsers for the OpenAI, TRL, ShareGPT and Alpaca formats.

Each parser raises `ValueError` with the reason for an invalid value.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pretrain.data.finetuning.fields import parse_flag, parse_literal, parse_text

Message = dict[str, Any]
"""One turn: "role" and "content", and optionally "reasoning_content", "tool_calls", "weight" and other keys."""

ROLE_ALIASES = {
    "system": (),
    "developer": (),
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "model", "function_call"),
    "tool": ("function", "function_response", "observation", "ipython"),
}
ROLES = {name: role for role, aliases in ROLE_ALIASES.items() for name in (role, *aliases)}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
WEIGHT_KEYS = ("weight", "train", "training", "loss")
UNSUPPORTED_KEYS = ("audio", "image", "images", "train_detail", "reasoning_details")
TEXT_PART_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


@dataclass(frozen=True)
class Conversation:
    """The input of a chat template."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    """JSON schemas, each as {"type": "function", "function": {"name": ...}}."""
    documents: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """Other template variables, such as `enable_thinking`."""


def is_response(message: Message) -> bool:
    """Return whether the loss applies to `message`."""
    return message["role"] == "assistant" and message.get("weight") != 0


def parse_messages(value: Any) -> list[Message]:
    """Parse a list of objects with `role` and `content`, or with ShareGPT's `from` and `value`."""
    return [_parse_message(turn) for turn in parse_objects(value)]


def parse_objects(value: Any) -> list[dict[str, Any]]:
    """Parse a list of objects, which may be serialized. A missing value is an empty list."""
    items = _parse_json(value) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError("expected a list of objects, such as [{...}, {...}]")
    return items


def parse_tools(value: Any) -> list[dict[str, Any]]:
    """Parse function schemas, with or without the {"type": "function", "function": ...} wrapper."""
    return [{"type": "function", "function": _get_function(tool)} for tool in parse_objects(value)]


def parse_variables(value: Any) -> dict[str, Any]:
    """Parse TRL's `chat_template_kwargs`."""
    variables = _parse_json(value) or {}
    if not isinstance(variables, dict):
        raise ValueError('expected an object, such as {"enable_thinking": false}')
    if reserved := variables.keys() & {"messages", "tools", "documents", "add_generation_prompt"}:
        raise ValueError(f"the variable '{min(reserved)}' is reserved; remove it")
    return {name: item for name, item in variables.items() if item is not None}


def parse_history(value: Any) -> list[Message]:
    """Parse Alpaca's `history`, a list of [prompt, response] pairs."""
    pairs = _parse_json(value) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError('expected a list of pairs, such as [["prompt", "response"]]')
    roles = ("user", "assistant")
    return [
        {"role": role, "content": parse_text(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)
    ]


def parse_prompt(value: Any) -> str | list[Message]:
    """Parse a text, or the list of messages of TRL's conversational format, which a CSV cell serializes."""
    items = _parse_json(value)
    if isinstance(items, list) and items and all(isinstance(item, dict) and "role" in item for item in items):
        return parse_messages(items)
    return parse_response(value)


def parse_response(value: Any) -> str | list[Message]:
    """Parse a text or a list of messages."""
    return parse_messages(value) if isinstance(value, list) else parse_text(value)


def _parse_message(turn: dict[str, Any]) -> Message:
    message = {key: value for key, value in turn.items() if value is not None}
    role_name = str(message.pop("role", None) or message.pop("from", None)).lower()
    if role_name not in ROLES:
        raise ValueError(f"the role '{role_name[:40]}' is not one of {', '.join(ROLES)}")
    if unsupported_key := next((key for key in UNSUPPORTED_KEYS if message.get(key)), None):
        raise ValueError(f"a message has '{unsupported_key}', which is not supported; remove it")
    role, content = ROLES[role_name], message.pop("content" if "content" in message else "value", None)

    calls = parse_objects(message.pop("tool_calls", None))
    if role_name == "function_call":  # ShareGPT stores the call as the message's value.
        message["function_call"], content = content, None
    if function_call := _parse_json(message.pop("function_call", None)):
        calls = calls + parse_objects(function_call if isinstance(function_call, list) else [function_call])
    reasoning_texts = [parse_text(message.pop(key)) for key in REASONING_KEYS if key in message]
    refusal = parse_text(message.pop("refusal", ""))
    if role == "tool" and _is_structured_result(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content, part_reasoning = _parse_content_parts(content)
        reasoning_texts.append(part_reasoning)
    reasoning = "\n".join(dict.fromkeys(filter(None, reasoning_texts)))
    if role != "assistant" and (calls or reasoning):
        raise ValueError(f"a {role} message has tool_calls or reasoning, which only an assistant message may have")
    text = "" if content is None and (calls or reasoning or refusal) else parse_text(content)

    weights = {_parse_weight(key, message.pop(key)) for key in WEIGHT_KEYS if key in message}
    if role != "assistant" and True in weights:
        raise ValueError(f"a {role} message has weight 1, but the loss covers only assistant messages; remove it")
    return (
        {"role": role, "content": text + refusal}
        | message
        | ({"reasoning_content": reasoning} if reasoning else {})
        | ({"tool_calls": list(map(_parse_tool_call, calls))} if calls else {})
        | ({"weight": 0} if role == "assistant" and False in weights else {})
    )


def _is_structured_result(content: Any) -> bool:
    """Return whether a tool's result is JSON data, as opposed to text or content parts."""
    if isinstance(content, list):
        return not content or not all(isinstance(part, dict) and "type" in part for part in content)
    return isinstance(content, dict | bool)


def _parse_content_parts(parts: list[Any]) -> tuple[str, str]:
    """Return the concatenated text parts and the concatenated reasoning parts."""
    text = reasoning = ""
    for part in parse_objects(parts):
        if (part_type := str(part.get("type"))) in TEXT_PART_KEYS:
            text += parse_text(part.get(TEXT_PART_KEYS[part_type]))
        elif part_type in REASONING_KEYS:
            reasoning += parse_text(part.get(part_type) or part.get("text"))
        else:
            raise ValueError(f"a content part has type '{part_type[:40]}', but only text is supported; remove it")
    return text, reasoning


def _parse_weight(key: str, value: Any) -> bool:
    try:
        return parse_flag(value)
    except ValueError as error:
        raise ValueError(f"a message's '{key}' is invalid: {error}") from error


def _parse_tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Parse a tool call. OpenAI serializes the arguments, but templates take an object."""
    function = _get_function(call)
    arguments = _parse_json(function.get("arguments", function.get("parameters"))) or {}
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of a call to '{function['name'][:40]}' are not a JSON object")
    call_id = {"id": call["id"]} if call.get("id") is not None else {}
    return call_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _get_function(item: dict[str, Any]) -> dict[str, Any]:
    """Return the function of a tool or of a tool call."""
    if (item_type := item.get("type") or "function") != "function":
        raise ValueError(f"a tool has type '{str(item_type)[:40]}', but only 'function' is supported")
    function = item.get("function") or {key: value for key, value in item.items() if key != "type"}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool or a tool call has no function name")
    return {key: value for key, value in function.items() if value is not None}


def _parse_json(value: Any) -> Any:
    """Parse JSON or a Python literal, as pandas writes it. Return any other value unchanged."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return parse_literal(value)
