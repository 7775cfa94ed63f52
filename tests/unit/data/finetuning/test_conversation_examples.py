import pytest

from pretrain.data.finetuning.conversation_examples import parse_prompt_record
from tests.support.chat import TOOLS, create_message

USER = create_message("user", "Q")


def test_parse_prompt_record_aliases_give_messages_and_tools():
    record = {"conversations": [{"from": "human", "value": "Q"}], "functions": [TOOLS[0]["function"]]}
    conversation = parse_prompt_record(record)
    assert (conversation.messages, conversation.tools) == ([USER], TOOLS)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (USER, "the key 'role' is not supported"),
        ([USER], "got list"),
        ({"messages": [USER, create_message("assistant", "A")]}, "ends with an assistant message"),
    ],
)
def test_parse_prompt_record_invalid_prompt_raises(record, expected):
    with pytest.raises(ValueError, match=expected):
        parse_prompt_record(record)
