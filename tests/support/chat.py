"""Chat templates with the traits of published ones, tokenizers for them, and message constructors."""

import json
import re

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, trainers

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]
TOOLS = [{"type": "function", "function": {"name": "count", "description": "Counts <legs>."}}]
TOKENIZER_KINDS = ("byte_level", "metaspace", "legacy", "stripping")

_TOOLS = "{% if tools %}{{ '<|start|>tools\\n' + tools | tojson(indent=1) + '<|end|>\\n' }}{% endif %}"
_CALLS = "{% for call in message.tool_calls %}{{ '<call>' + call.function | tojson + '</call>' }}{% endfor %}"
_PROMPT = "{{ '<|start|>assistant\\n' if add_generation_prompt }}"


def _build_template(response):
    return (
        _TOOLS + "{% for message in messages %}{{ '<|start|>' + message.role + '\\n' }}"
        "{% if message.role == 'assistant' %}{% generation %}" + response + _CALLS + "<|end|>{% endgeneration %}"
        "{% else %}{{ message.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}" + _PROMPT
    )


# The {% generation %} blocks give `transformers` the expected mask.
TEMPLATES = {
    "plain": _build_template("{{ message.thinking }}{{ message.content }}"),
    "trims_and_rewrites": "{{ bos_token }}{{ strftime_now('%Y') }}"
    + _build_template("{{ message.reasoning_content }}{{ message.content | trim | replace('river', 'RIVER') }}"),
    "splits_reasoning": _build_template(
        "{% set parts = message.content.split('</think>') %}"
        "{% set reasoning = message.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') %}"
        "{% if loop.last %}{{ '<think>\\n' + reasoning.strip() + '\\n</think>\\n\\n' }}{% endif %}"
        "{{ parts[-1].lstrip() }}"
    ),
    "merges_system_message": "{{ bos_token }}" + _TOOLS + "{% for message in messages %}"
    "{% if message.role == 'system' %}{% continue %}{% elif message.role == 'assistant' %}"
    "{% generation %} {{ message.thinking }}{{ message.content }}" + _CALLS + "{{ eos_token }}{% endgeneration %}"
    "{% else %}[INST] {{ messages[0].content + '\\n' if loop.index0 == 1 and messages[0].role == 'system' }}"
    "{{ message.content }} [/INST]{% endif %}{% endfor %}",
}


def remove_generation_tags(source):
    return re.sub(r"{% (end)?generation %}", "{{ '' }}", source)


def write_chat_tokenizer(directory, kind, chat_template):
    """Write a small lossless BPE tokenizer of one of TOKENIZER_KINDS, and return `directory`."""
    is_byte_level = kind == "byte_level"
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    if is_byte_level:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.post_processor = tokenizers.processors.ByteLevel(trim_offsets=False)
    elif kind == "legacy":  # a space follows every special token
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if not is_byte_level:
        backend.decoder = decoders.Metaspace(prepend_scheme="never")
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_byte_level else [*map(chr, range(33, 127)), *"\n▁漢"]
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["river stone", "user\n\nriver", "assistant\n\n", " stone river"], trainer)
    backend.add_special_tokens([AddedToken(token, rstrip=kind == "stripping") for token in SPECIAL_TOKENS])
    backend.add_tokens([AddedToken(token, normalized=False) for token in ("<think>", "</think>")])
    directory.mkdir(exist_ok=True)
    backend.save(str(directory / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": chat_template}))
    return directory


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def create_tool_call(**arguments):
    return {"type": "function", "function": {"name": "count", "arguments": arguments}}
