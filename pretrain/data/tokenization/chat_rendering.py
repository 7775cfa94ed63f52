"""Renders conversations in the Jinja environment that `transformers` gives a chat template."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pretrain.data.tokenization.conversation import Conversation
from pretrain.errors import UserError

# Unicode noncharacters, reserved for internal use. They delimit the output of a {% generation %} block.
BLOCK_START, BLOCK_END = "\ufdd0\ufdd1"

Span = tuple[int, int]
"""The start and stop index of a range of characters."""


class Rendering(NamedTuple):
    """The output of a template."""

    text: str
    generation_spans: list[Span]
    """The output of each {% generation %} block."""


def render_conversation(
    source: str, conversation: Conversation, add_generation_prompt: bool, time: datetime
) -> Rendering:
    """Render `conversation` with the template `source`, whose `strftime_now` formats `time`.

    Raises:
        UserError: If `source` is not valid Jinja.
        ValueError: If the template rejects the conversation.
    """
    template = _compile_template(source)
    messages = [
        message | {"thinking": message["reasoning_content"]} if "reasoning_content" in message else message
        for message in conversation.messages
    ]
    try:
        text = template.render(
            {"strftime_now": time.strftime} | conversation.variables,
            messages=messages,
            tools=conversation.tools,
            documents=conversation.documents,
            add_generation_prompt=add_generation_prompt,
        )
    except (jinja2.TemplateError, TypeError, LookupError, ArithmeticError) as error:
        raise ValueError(f"the chat template rejects this conversation ({str(error)[:300]})") from error
    if BLOCK_START not in text:
        return Rendering(text, [])
    matches = re.finditer(f"{BLOCK_START}[^{BLOCK_END}]*{BLOCK_END}", text)
    spans = [(match.start() - 2 * index, match.end() - 2 * index - 2) for index, match in enumerate(matches)]
    return Rendering(text.replace(BLOCK_START, "").replace(BLOCK_END, ""), spans)


class _GenerationExtension(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line_number = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_delimit_block"), [], [], body).set_lineno(line_number)

    def _delimit_block(self, caller: Callable[[], str]) -> str:
        return BLOCK_START + caller() + BLOCK_END


@lru_cache
def _compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationExtension, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _format_json
    try:
        template = environment.from_string(source)
    except jinja2.TemplateError as error:
        raise UserError(f"Cannot parse the model's chat template: {error}") from error
    # Jinja copies the globals for each rendering, which is slow for the default ChainMap.
    template.globals = {**template.globals, "raise_exception": _raise_template_error}
    return template


def _format_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
