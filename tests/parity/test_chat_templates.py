"""Chat encoding against `apply_chat_template`, and a fine-tuned chat model against `transformers` and llama.cpp."""

import itertools
import json
import urllib.request
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pretrain
from pretrain.data.tokenization.chat_template import ChatTemplate
from pretrain.data.tokenization.conversation import Conversation
from pretrain.data.tokenization.loading import load_tokenizer
from tests.support.chat import (
    TEMPLATES,
    TOKENIZER_KINDS,
    TOOLS,
    create_message,
    create_tool_call,
    remove_generation_tags,
    write_chat_tokenizer,
)
from tests.support.finetuning import finetune_tiny
from tests.support.processes import find_free_port, wait_until
from tests.support.servers import require_program, run_server

transformers = pytest.importorskip("transformers")

FRAGMENTS = ["river", " stone", "\n", " ", "漢", "{{ 1 }}", '"', "assistant\n", "<"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)


@st.composite
def generate_conversations(draw, has_tools=True):
    """Generate conversations that end with a response."""
    messages = [create_message("system", draw(TEXTS))] * draw(st.booleans())
    tools = TOOLS if has_tools and draw(st.booleans()) else None
    for _ in range(draw(st.integers(1, 3))):
        messages.append(create_message("user", draw(TEXTS)))
        if tools and draw(st.booleans()):
            messages.append(create_message("assistant", "", tool_calls=[create_tool_call(text=draw(TEXTS))]))
            messages.append(create_message("tool", draw(TEXTS)))
        content, reasoning = draw(TEXTS), "why" + draw(TEXTS)
        responses = [
            create_message("assistant", content),
            create_message("assistant", f"<think>\n{reasoning}\n</think>\n\n{content}"),
            create_message("assistant", content, reasoning_content=reasoning),
        ]
        messages.append(draw(st.sampled_from(responses if has_tools else responses[:2])))
    return Conversation(messages, tools)


@pytest.fixture(scope="module")
def load_templates(tmp_path_factory):
    """Return a function that gives our template, without {% generation %} blocks, and the reference tokenizer."""

    @cache
    def load(kind, name):
        directory = write_chat_tokenizer(tmp_path_factory.mktemp("chat"), kind, TEMPLATES[name])
        tokenizer = load_tokenizer(directory)
        tokenizer.chat_template = remove_generation_tags(TEMPLATES[name])
        return ChatTemplate(tokenizer), transformers.AutoTokenizer.from_pretrained(directory)

    return load


def encode_reference(reference, messages, tools):
    encoding = reference.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
    return encoding["input_ids"], list(map(bool, encoding["assistant_masks"]))


def assert_prompt_matches(template, reference, conversation):
    messages, tools = conversation.messages[:-1], conversation.tools
    expected_ids = reference.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
    assert template.encode_prompt(Conversation(messages, tools)) == expected_ids


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
@settings(max_examples=15)
@given(conversation=generate_conversations())
def test_encode_responses_generated_conversation_matches_transformers(load_templates, kind, name, conversation):
    template, reference = load_templates(kind, name)
    assert_prompt_matches(template, reference, conversation)
    messages = conversation.messages
    # A response whose reasoning the history omits ends a sequence of its own.
    stops = [
        index + 1
        for index, message in enumerate(messages)
        if index == len(messages) - 1 or (name == "splits_reasoning" and "why" in json.dumps(message))
    ]
    expected = []
    for start, stop in itertools.pairwise([0, *stops]):
        ids, mask = encode_reference(reference, messages[:stop], conversation.tools)
        earlier_response_count = sum(message["role"] == "assistant" for message in messages[:start])
        for _ in range(earlier_response_count):
            end = ids.index(reference.convert_tokens_to_ids("<|end|>"), mask.index(True)) + 1
            mask[:end] = [False] * end
        expected.append((ids, mask))
    assert template.encode_responses(conversation) == expected[::-1]


def test_encode_responses_generation_block_with_header_matches_transformers(tmp_path):
    source = (
        "{% for message in messages %}{% set turn = '<|start|>' + message.role + message.content + '<|end|>\\n' %}"
        "{% if message.role == 'user' %}{{ turn }}{% else %}{% generation %}{{ turn }}{% endgeneration %}{% endif %}"
        "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    )
    directory = write_chat_tokenizer(tmp_path, "byte_level", source)
    messages = [create_message("user", "river"), create_message("assistant", "stone")] * 2
    expected = encode_reference(transformers.AutoTokenizer.from_pretrained(directory), messages, None)
    assert ChatTemplate(load_tokenizer(directory)).encode_responses(Conversation(messages)) == [expected]


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_encode_prompt_named_templates_and_variables_match_transformers(tmp_path, tools):
    variables = "{{ flag }}{{ documents | tojson(sort_keys=true, separators=(',', ':')) }}{{ pad_token is defined }}"
    sources = {"default": variables + TEMPLATES["plain"], "tool_use": "T" + variables + TEMPLATES["plain"]}
    templates = [{"name": name, "template": source} for name, source in sources.items()]
    directory = write_chat_tokenizer(tmp_path, "byte_level", templates)
    messages, documents = [create_message("user", "river")], [{"title": "漢", "text": "<b>"}]
    expected = transformers.AutoTokenizer.from_pretrained(directory).apply_chat_template(
        messages, tools=tools, documents=documents, add_generation_prompt=True, flag=7
    )
    conversation = Conversation(messages, tools, documents, {"flag": 7})
    assert ChatTemplate(load_tokenizer(directory)).encode_prompt(conversation) == expected["input_ids"]


@pytest.mark.slow
def test_encode_responses_published_tokenizer_matches_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    template, reference = ChatTemplate(load_tokenizer(name)), transformers.AutoTokenizer.from_pretrained(name)

    @given(generate_conversations(has_tools=False))
    def check_conversation(conversation):
        assert_prompt_matches(template, reference, conversation)
        [(ids, mask)] = template.encode_responses(conversation)
        assert ids == reference.apply_chat_template(conversation.messages)["input_ids"]
        responses = reference.decode(list(itertools.compress(ids, mask))).split("<|im_end|>")
        expected = [message["content"] for message in conversation.messages if message["role"] == "assistant"]
        # The newline of the header may form one token with the whitespace that starts a response.
        assert [text.lstrip() for text in responses] == [text.lstrip() for text in [*expected, ""]]

    check_conversation()


def create_tool_conversation(animal, leg_count):
    return [
        create_message("user", f"How many legs has a {animal}?"),
        create_message("assistant", "", reasoning_content="use the tool", tool_calls=[create_tool_call(of=animal)]),
        create_message("tool", f"legs={leg_count}"),
        create_message("assistant", f"It has {leg_count}.", reasoning_content="read the result"),
    ]


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize("template_name", ["default", "splits_reasoning"])
def test_finetuned_chat_model_replies_and_stops_as_in_transformers_and_llama_cpp(tmp_path, template_name):
    server_path = require_program("llama-server")
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"parameters": {"type": "object"}}}]
    records = [{"messages": create_tool_conversation(*pair), "tools": tools} for pair in [("cat", 4), ("ant", 6)]]
    overrides = {"steps": 400, "eval_every": 400, "log_every": 400, "optimizer.learning_rate": 5e-3, "batch_size": 2}
    overrides |= {"seq_len": 512, "model.max_positions": 512, "model.width": 64, "data.holdout": 0}
    if template_name != "default":
        source = remove_generation_tags(TEMPLATES[template_name])
        overrides["tokenizer.path"] = str(write_chat_tokenizer(tmp_path / "tokenizer", "byte_level", source))
    finetune_tiny("instruct", "llama-tiny", tmp_path, overrides, records=records)
    model = pretrain.load(tmp_path / "run")
    # A model that reproduces both calls reads its prompt, and has no near ties that rounding could decide.
    assert '"cat"' in model.generate(
        {"messages": records[0]["messages"][:1], "tools": tools}, temperature=0, max_tokens=150
    )
    hf_directory = pretrain.export(tmp_path / "run", tmp_path / "hf")
    gguf_path = pretrain.export(tmp_path / "run", tmp_path / "model.gguf", "gguf", dtype="f16")
    reference = transformers.AutoTokenizer.from_pretrained(hf_directory)
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(hf_directory)
    port, max_tokens = find_free_port(), 150

    def post_request(endpoint, **fields):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{endpoint}", json.dumps(fields).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)

    def is_ready():
        try:
            return post_request("tokenize", content="a")
        except OSError:
            return False

    options = ["--host", "127.0.0.1", "--port", port, "--offline", "-c", 512, "-np", 1, "-t", 1, "--jinja"]
    with run_server(tmp_path, server_path, "-m", gguf_path, *options, port=port):
        wait_until(is_ready, 60)
        for message_count, reasoning, ending in [(1, "use the tool", '{"of": "ant"}}'), (3, "read the", "It has 6.")]:
            prompt = {"messages": records[1]["messages"][:message_count], "tools": tools}
            reply = model.generate(prompt, temperature=0, max_tokens=max_tokens)
            assert reply.startswith(f"<think>\n{reasoning}")
            assert reply.removesuffix("\n</tool_call>").removesuffix("</call>").endswith(ending)
            assert model.predict([prompt]) == [{"response": reply}]

            inputs = reference.apply_chat_template(
                prompt["messages"], tools=tools, add_generation_prompt=True, return_tensors="pt"
            )
            assert inputs["input_ids"][0].tolist() == model.encode(prompt)
            output_ids = hf_model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens)[0].tolist()
            assert output_ids[-1] in model.source.stop_token_ids
            assert reference.decode(output_ids[inputs["input_ids"].shape[1] : -1]) == reply

            text = post_request("apply-template", **prompt)["prompt"]
            assert post_request("tokenize", content=text, add_special=True)["tokens"] == model.encode(prompt)
            completion = post_request("completion", prompt=text, n_predict=max_tokens, temperature=0)
            assert (completion["content"], completion["stop_type"]) == (reply, "eos")
