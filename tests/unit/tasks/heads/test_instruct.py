import json
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pretrain
from pretrain.data.tokenization.chat_template import DEFAULT_TEMPLATE
from pretrain.data.tokenization.chat_template_v1 import VERSION_1_TEMPLATE
from pretrain.training.finetune_setup import build_finetune_setup
from pretrain.utils.progress import ignore_progress
from tests.support.chat import TOOLS, create_message, create_tool_call, write_chat_tokenizer
from tests.support.finetuning import write_jsonl

USER, ASSISTANT = create_message("user", "Q"), create_message("assistant", "A")
FUNCTION = TOOLS[0]["function"]
CALL = {"name": "count", "arguments": '{"of":"ant"}'}
CALL_TEXT = '<tool_call>\n{"name": "count", "arguments": {"of": "ant"}}\n</tool_call></s>'
TOOL_EXCHANGE = f"Tools:\n{json.dumps(TOOLS)}</s>User:\nQ</s>Assistant:\n«{CALL_TEXT}»Tool:\n6</s>Assistant:\n«A</s>»"
LAST_TURN_ONLY = "User:\nQ</s>Assistant:\nA</s>User:\nQ</s>Assistant:\n«A</s>»"
WITH_REASONING = "User:\nQ</s>Assistant:\n«<think>\nR\n</think>\n\nA</s>»"


def build_setup(directory, records, chat_template=None, tokenizer_kind="byte_level", **options):
    tokenizer_directory = write_chat_tokenizer(directory / "tokenizer", tokenizer_kind, chat_template)
    values = {"tokenizer.path": str(tokenizer_directory), "data.holdout": 0, "model.max_positions": 512}
    if isinstance(records, pa.Table):
        pq.write_table(records, data := directory / "train.parquet")
    else:
        data = write_jsonl(directory / "train.jsonl", records)
    return build_finetune_setup("instruct", "llama-tiny", data, None, values, (), ignore_progress, **options)


def format_first_sequence(setup):
    """Return the text of the first sequence, with the supervised spans in guillemets."""
    [sequence], pieces = setup.train_dataset.sequences[0], setup.head.tokenizer.pieces
    targets = zip(sequence.per_token["targets"], sequence.per_token["scored"], strict=True)
    text = pieces[sequence.ids[0]] + "".join(
        f"«{pieces[index]}»" if is_scored else pieces[index] for index, is_scored in targets
    )
    return text.replace("»«", "").replace("Ġ", " ").replace("Ċ", "\n")


def create_sharegpt_turns(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


RECORDS = {
    "openai_tools": (
        {
            "tools": TOOLS,
            "messages": [
                USER,
                create_message("assistant", None, tool_calls=[{"id": "1", "function": CALL}]),
                create_message("tool", "6", tool_call_id="1"),
                ASSISTANT,
            ],
        },
        TOOL_EXCHANGE,
    ),
    "openai_functions": (
        {
            "functions": [FUNCTION],
            "messages": [
                USER,
                create_message("assistant", None, function_call=CALL),
                create_message("function", "6", name="count"),
                ASSISTANT,
            ],
        },
        TOOL_EXCHANGE,
    ),
    "trl_tools": (
        {
            "tools": json.dumps(TOOLS),
            "messages": [
                USER,
                {"role": "assistant", "tool_calls": [create_tool_call(of="ant")]},
                create_message("tool", 6),
                ASSISTANT,
            ],
        },
        TOOL_EXCHANGE,
    ),
    "sharegpt_tools": (
        {
            "tools": json.dumps([FUNCTION]),
            "conversations": create_sharegpt_turns(
                ("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "6"), ("gpt", "A")
            ),
        },
        TOOL_EXCHANGE,
    ),
    "weight": ({"messages": [USER, ASSISTANT | {"weight": 0}, USER, ASSISTANT | {"weight": 1}]}, LAST_TURN_ONLY),
    "trl_completion": ({"prompt": [USER, ASSISTANT, USER], "completion": [ASSISTANT]}, LAST_TURN_ONLY),
    "serialized": ({"prompt": json.dumps([USER, ASSISTANT, USER]), "completion": str([ASSISTANT])}, LAST_TURN_ONLY),
    "reasoning_content": ({"messages": [USER, ASSISTANT | {"reasoning_content": "R"}]}, WITH_REASONING),
    "thinking": ({"messages": [USER, ASSISTANT | {"thinking": "R", "tool_calls": None}]}, WITH_REASONING),
    "content_parts": (
        {
            "messages": [
                create_message("developer", [{"type": "text", "text": "S"}, {"type": "text", "text": "T"}]),
                USER | {"name": "b"},
                create_message("assistant", None, refusal="No"),
            ]
        },
        'System:\nST</s>User "b":\nQ</s>Assistant:\n«No</s>»',
    ),
    "alpaca": (
        {"system": "S", "history": [["P", "R"]], "instruction": "Q", "input": "I", "output": "A"},
        "System:\nS</s>User:\nP</s>Assistant:\n«R</s>»User:\nQ\n\nI</s>Assistant:\n«A</s>»",
    ),
}


@pytest.mark.parametrize("name", RECORDS)
def test_encode_published_format_gives_the_expected_text_and_mask(tmp_path, name):
    record, expected = RECORDS[name]
    assert format_first_sequence(build_setup(tmp_path, [record])) == expected


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": [USER, ASSISTANT | {"weight": 0.5}]}, "'weight' is invalid"),
        ({"messages": [USER, ASSISTANT | {"weight": 0}]}, "every response has weight 0"),
        ({"messages": [USER | {"weight": 1}, ASSISTANT]}, "user message has weight 1"),
        ({"messages": [create_message("user", [{"type": "image_url"}]), ASSISTANT]}, "type 'image_url'"),
        ({"messages": [USER, ASSISTANT], "images": ["a.png"]}, "only text"),
        ({"messages": [USER, ASSISTANT | {"function_call": CALL | {"arguments": "{"}}]}, "not a JSON object"),
        ({"messages": [create_message("system", "S"), USER, ASSISTANT], "system": "T"}, "system column differs"),
        ({"prompt": "Q", "completion": "A", "label": False}, "undesirable"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "no response"),
        ({"prompt": "Q", "response": " "}, "only empty responses"),
        ({"prompt": "Q" * 600, "response": "A"}, "no target within seq_len"),
    ],
)
def test_encode_unusable_example_raises(tmp_path, record, expected):
    with pytest.raises(pretrain.UserError, match=expected):
        build_setup(tmp_path, [record])


def test_encode_passes_chat_template_kwargs(tmp_path):
    source = "{{ mode }}{% for message in messages %}{{ message.content }}</s>{% endfor %}"
    setup = build_setup(tmp_path, [{"messages": [USER, ASSISTANT], "chat_template_kwargs": {"mode": "M"}}], source)
    assert format_first_sequence(setup) == "MQ</s>«A</s>»"


def test_version_1_run_keeps_its_template_and_examples(tmp_path):
    record = {"messages": [USER, ASSISTANT | {"weight": 0}], "tools": TOOLS}
    setup = build_setup(tmp_path, [record], format_version=1)
    assert setup.train_dataset.examples == [{"messages": [USER, ASSISTANT]}]
    assert setup.head.tokenizer.chat_template == VERSION_1_TEMPLATE
    assert format_first_sequence(setup) == "User:\nQ\n\nAssistant:\n«A</s>»"


def test_version_1_prompt_has_the_training_ids(tmp_path):
    source = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}{{ '<s>' if add_generation_prompt }}"
    setup = build_setup(tmp_path, [{"messages": [USER, ASSISTANT]}], source, "metaspace", format_version=1)
    [prompt] = setup.head.encode_input(setup.train_dataset.examples[0])
    assert format_first_sequence(setup).startswith("<s>▁Q</s><s>«")
    assert "".join(setup.head.tokenizer.pieces[index] for index in prompt.ids) == "<s>▁Q</s><s>"


def create_tool_record(**arguments):
    parameters = {"type": "object", "properties": {name: {"type": "string"} for name in arguments}}
    response = create_message("assistant", "", tool_calls=[create_tool_call(**arguments)])
    return {"tools": [FUNCTION | {"parameters": parameters}], "messages": [USER, response]}


def list_training_ids(setup):
    return [list(sequence.ids) for [sequence] in setup.train_dataset.sequences]


def test_encode_parquet_structs_give_the_ids_of_jsonl(tmp_path):
    records = [create_tool_record(of="ant"), create_tool_record(cities=[{"a": 1}, {"b": 2}]), create_tool_record()]
    expected = list_training_ids(build_setup(tmp_path, records))
    assert list_training_ids(build_setup(tmp_path, pa.Table.from_pylist(records))) == expected


def test_encode_parquet_json_type_keeps_explicit_nulls(tmp_path):
    record = create_tool_record(of=None)
    columns = {
        name: pa.ListArray.from_arrays([0, len(items)], pa.array(map(json.dumps, items), pa.json_()))
        for name, items in record.items()
    }
    text = format_first_sequence(build_setup(tmp_path, pa.table(columns)))
    assert '"arguments": {"of": null}' in text
    assert text == format_first_sequence(build_setup(tmp_path, [record]))


def test_new_run_replaces_the_version_1_template(tmp_path):
    setup = build_setup(tmp_path, [{"messages": [USER, ASSISTANT]}], VERSION_1_TEMPLATE)
    assert setup.head.tokenizer.chat_template == DEFAULT_TEMPLATE


def test_encode_formats_the_start_time_of_the_run(tmp_path):
    source = "{{ strftime_now('%Y') }}{% for message in messages %}{{ message.content }}</s>{% endfor %}"
    setup = build_setup(tmp_path, [{"messages": [USER, ASSISTANT]}], source, start_time=datetime(2001, 2, 3))
    assert format_first_sequence(setup) == "2001Q</s>«A</s>»"
