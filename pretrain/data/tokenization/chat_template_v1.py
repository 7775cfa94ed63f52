"""The chat encoding of version 1 runs, which must resume on the same batches and get the same prompt ids."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NoReturn

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.conversation import Conversation
from pretrain.errors import UserError

Message = Mapping[str, str]
"""One turn of a conversation, with the keys "role" and "content"."""

# Unicode noncharacters, reserved for internal use. They are inserted before rendering and removed after it.
RESPONSE_START, RESPONSE_END, ESCAPE = MARKERS = "\ufdd0\ufdd1\ufdd2"

VERSION_1_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)


def is_version_1_conversation(conversation: Conversation) -> bool:
    """Return whether `conversation` has only the fields and roles that ChatTemplateV1 renders."""
    return not (conversation.tools or conversation.documents or conversation.variables) and all(
        message.keys() <= {"role", "content", "weight"} and message["role"] != "developer"
        for message in conversation.messages
    )


class ChatTemplateV1:
    """The chat template of a tokenizer, or VERSION_1_TEMPLATE if it has none.

    Only the template produces special tokens. A special token in a message's content is encoded as ordinary text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        bos_source = "{{ bos_token }}" if tokenizer.get_prompt_prefix() else ""
        self.source = tokenizer.chat_template or bos_source + VERSION_1_TEMPLATE
        self._special_ids = {tokenizer.pieces[index]: int(index) for index in np.flatnonzero(tokenizer.is_special)}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._special_token_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, ensure_ascii=False, **options)
        variables = {f"{role}_token": token for role, token in tokenizer.special_tokens.items()}
        try:
            source = re.sub(r"{%(-?) *(end)?generation *(-?)%}", r"{#\1 \3#}", self.source)
            self._template = environment.from_string(source, variables | {"raise_exception": _raise_template_error})
        except jinja2.TemplateError as error:
            raise UserError(f"Cannot parse the model's chat template: {error}") from error

    def encode(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> tuple[list[int], list[bool]]:
        """Render and tokenize a conversation.

        Args:
            messages: The turns of the conversation.
            add_generation_prompt: Whether to append the tokens that start the assistant's next turn.

        Returns:
            The token ids, and a mask that is true for each response and for the token that ends it.

        Raises:
            ValueError: If the template rejects the conversation.
        """
        try:
            messages = list(map(self._insert_markers, messages))
            rendered = self._template.render(messages=messages, add_generation_prompt=add_generation_prompt)
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template rejects this conversation ({error})") from error
        ids: list[int] = []
        assistant_mask: list[bool] = []
        in_response = False
        awaiting_stop_token = False  # true from the end of a response until a special token or non-whitespace text
        for index, part in enumerate(self._special_token_pattern.split(rendered)):
            if index % 2:  # re.split puts the matches at the odd indices
                ids.append(self._special_ids[part])
                assistant_mask.append(in_response or awaiting_stop_token)
                awaiting_stop_token = False
                continue
            text = ""
            character_mask: list[bool] = []
            for span in re.split(f"([{RESPONSE_START}{RESPONSE_END}])", part.replace(ESCAPE, "")):
                if span in (RESPONSE_START, RESPONSE_END):
                    in_response = span == RESPONSE_START
                    awaiting_stop_token = span == RESPONSE_END
                else:
                    awaiting_stop_token &= not span.strip()
                    text += span
                    character_mask += [in_response or awaiting_stop_token] * len(span)
            text_ids, offsets = self.tokenizer.encode_with_offsets(text)
            ids += text_ids
            assistant_mask += [character_mask[stop - 1] for stop in offsets[:, 1].tolist()]
        return ids, assistant_mask

    def _insert_markers(self, message: Message) -> Message:
        """Escape the special tokens in a message and, if it is a response, delimit its content."""
        content = re.sub(f"[{MARKERS}]", "\ufffd", message["content"])
        content = self._special_token_pattern.sub(lambda match: ESCAPE.join(match[0]), content)
        if message["role"] == "assistant":
            # The markers go inside the surrounding whitespace, so that a template can still trim it.
            start = len(content) - len(content.lstrip())
            stop = max(start, len(content.rstrip()))
            content = content[:start] + RESPONSE_START + content[start:stop] + RESPONSE_END + content[stop:]
        return {"role": message["role"], "content": content}


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
