"""A one-layer Llama in a Hugging Face directory, written without PyTorch."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file
from tokenizers import normalizers, pre_tokenizers

from pretrain.utils.files import write_json

STOP_TOKENS = [f"<|stop_{index}|>" for index in range(6)]
STOP_TOKEN_IDS = list(range(401, 407))
CHAT_TEMPLATE = (
    "{% for message in messages %}<|stop_0|>{{ message.role }}: {{ message.content }}<|stop_1|>{% endfor %}"
    "{{ '<|stop_0|>assistant:' if add_generation_prompt }}"
)


def write_llama_model(directory, tokenizer, generation_config=None, prepend_scheme=None, chat_template=None):
    """Write random weights, and the `tokenizer` fixture as a Llama 2 style `tokenizer.json` with STOP_TOKENS.

    With `prepend_scheme`, a Metaspace pre-tokenizer inserts the leading space. Otherwise the normalizer does.
    """
    directory.mkdir()
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    backend.add_special_tokens(STOP_TOKENS)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if prepend_scheme:
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 2)])
    backend.save(str(directory / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(directory / "tokenizer_config.json", tokenizer_config | {"chat_template": chat_template})
    if generation_config is not None:
        write_json(directory / "generation_config.json", generation_config)
    return write_llama_weights(directory, backend.get_vocab_size())


def write_llama_weights(directory, vocab_size):
    """Write `config.json` and random weights."""
    sizes = {"vocab_size": vocab_size, "hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 128}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1}
    write_json(directory / "config.json", {"model_type": "llama", "tie_word_embeddings": True, **sizes, **counts})
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {"embed_tokens": (vocab_size, 32), "norm": (32,)} | {f"layers.0.{name}": (32, 32) for name in matrices}
    shapes |= {f"layers.0.{name}_layernorm": (32,) for name in ("input", "post_attention")}
    rng = np.random.default_rng(0)
    tensors = {f"model.{name}.weight": rng.normal(0, 0.3, shape).astype("float32") for name, shape in shapes.items()}
    save_file(tensors, directory / "model.safetensors")
    return directory


def update_json(path, update):
    """Apply `update`, which modifies its argument, to a JSON file."""
    content = json.loads(path.read_bytes())
    update(content)
    write_json(path, content)
