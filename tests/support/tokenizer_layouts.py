"""Generated Hugging Face tokenizer directories, in every layout of files and options."""

import io
import json
from functools import cache

import sentencepiece
import tokenizers
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from tests.support.corpus import generate_sentences

SENTENCES = [*generate_sentences(0, 150), "Café naïve, it's 12 345!", "Harbour  WINTER\tmorning"]
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
FAMILIES = {
    # model_type: tokenizer classes, and the kind of vocabulary
    "bert": (["BertTokenizer", "BertTokenizerFast", "DistilBertTokenizer", "ElectraTokenizer"], "wordpiece"),
    "mpnet": (["MPNetTokenizer"], "wordpiece"),
    "gpt2": (["GPT2Tokenizer", "GPTNeoXTokenizer"], "byte-level"),
    "roberta": (["RobertaTokenizer"], "byte-level"),
    "qwen3": (["Qwen2Tokenizer"], "byte-level"),
    "qwen2": (["LlamaTokenizerFast"], "byte-level"),
    "modernbert": (["GPT2Tokenizer"], "byte-level"),
    "llama": (["LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer"], "bpe"),
    "mistral": (["LlamaTokenizer"], "bpe"),
    "gemma": (["GemmaTokenizer"], "bpe"),
    "t5": (["T5Tokenizer"], "t5"),
    "xlm-roberta": (["XLMRobertaTokenizer", "CamembertTokenizer"], "unigram"),
}
SENTENCEPIECE_OPTIONS = {
    "bpe": {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "vocab_size": 450}
    | {"remove_extra_whitespaces": False, "user_defined_symbols": ["<sep>"], "control_symbols": ["<control>"]},
    "t5": {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "vocab_size": 150},
    "unigram": {"vocab_size": 150},
}
SENTENCEPIECE_FILES = {"bpe": "tokenizer.model", "t5": "spiece.model", "unigram": "sentencepiece.bpe.model"}
FLAGS = ("add_prefix_space", "add_bos_token", "add_eos_token", "legacy", "do_lower_case", "strip_accents")
FRAGMENTS = [
    *" ".join(SENTENCES[:3] + SENTENCES[-2:]).split(),
    " ",
    "  ",
    "\n",
    "\t",
    "\u00a0",
    "e\u0301",
    "ﬁ",
    "漢字",
    "😀",
]
FRAGMENTS += ["Newword", "newword", "<tool>", "<sep>", "\u2581", "'S"]


def generate_texts(extra_fragments=()):
    """Return a strategy for text with varied whitespace, scripts and added tokens."""
    fragments = st.sampled_from(FRAGMENTS) | st.sampled_from([" ", *extra_fragments]) | st.characters(codec="utf-8")
    return st.lists(fragments, max_size=12).map("".join)


@cache
def train_sentencepiece_model(kind):
    """Return a serialized model with SENTENCEPIECE_OPTIONS[kind]."""
    buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES), model_writer=buffer, hard_vocab_limit=False, minloglevel=2, num_threads=1,
        **SENTENCEPIECE_OPTIONS[kind],
    )  # fmt: skip
    return buffer.getvalue()


@cache
def build_definition(kind):
    """Return a `tokenizer.json` whose pipeline differs from the one that its class builds."""
    if kind == "wordpiece":
        special_tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *ROBERTA_TOKENS]
        characters = sorted(set("".join(SENTENCES).lower() + "".join(SENTENCES)) - set(" \t\n"))
        pieces = [*special_tokens, *characters, *(f"##{character}" for character in characters), "river", "##ing"]
        backend = tokenizers.Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}))
        backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Whitespace()
    elif kind == "byte-level":
        special_tokens = [*ROBERTA_TOKENS, "<|endoftext|>"]
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        options = {"vocab_size": 400, "initial_alphabet": alphabet, "special_tokens": special_tokens}
        backend.train_from_iterator(SENTENCES, trainers.BpeTrainer(show_progress=False, **options))
    else:
        proto = sentencepiece.sentencepiece_model_pb2.ModelProto.FromString(train_sentencepiece_model(kind))
        scored = [(entry.piece, entry.score) for entry in proto.pieces]
        if kind == "bpe":
            vocabulary = {piece: index for index, (piece, _) in enumerate(scored)}
            splits = [(piece[:index], piece[index:]) for piece in vocabulary for index in range(1, len(piece))]
            merges = [pair for pair in splits if set(pair) <= vocabulary.keys()]
            backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
            backend.normalizer = normalizers.Sequence(
                [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
            )
        else:
            if kind == "unigram":
                scored = [*((token, 0.0) for token in ROBERTA_TOKENS[:4]), *scored[3:], ("<mask>", 0.0)]
            backend = tokenizers.Tokenizer(models.Unigram(scored, 2 if kind == "t5" else 3))
            backend.normalizer = normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap)
            backend.pre_tokenizer = pre_tokenizers.Metaspace()
        special_tokens = [token for token in ROBERTA_TOKENS if backend.token_to_id(token) is not None]
    backend.add_special_tokens(special_tokens)
    return backend.to_str()


@st.composite
def generate_layouts(draw, model_type):
    """Draw the files of a tokenizer directory: bytes, or the value of a JSON file, by name."""
    class_names, kind = FAMILIES[model_type]
    backend = tokenizers.Tokenizer.from_str(build_definition(kind))
    class_name = draw(st.sampled_from([*class_names, *class_names, None, "PreTrainedTokenizerFast"]))
    options = draw(st.fixed_dictionaries({}, optional=dict.fromkeys(FLAGS, st.booleans())))
    options |= {"tokenizer_class": class_name} if class_name else {}
    options |= {"extra_ids": 0} if kind == "t5" and draw(st.booleans()) else {}
    files = {"config.json": {"model_type": model_type}, "tokenizer_config.json": options}

    is_generic = class_name in (None, "PreTrainedTokenizerFast") or model_type == "modernbert"
    needs_json = (is_generic and kind != "bpe") or class_name == "CamembertTokenizer"
    has_json = needs_json or draw(st.booleans())
    if not has_json or draw(st.booleans()):
        files |= _get_vocabulary_files(kind)
    next_id = backend.get_vocab_size() + (options.get("extra_ids", 100) if kind == "t5" and not has_json else 0)

    new_tokens = draw(st.lists(st.sampled_from(["Newword", "<tool>", "<|end|>"]), unique=True))
    flags = st.fixed_dictionaries(dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word"), st.booleans()))
    entries = {
        next_id + index: draw(flags) | {"content": text, "special": text == "<|end|>"}
        for index, text in enumerate(new_tokens)
    }
    location = draw(st.sampled_from(["decoder", "added_tokens.json", *["tokenizer.json"] * has_json]))
    if location == "added_tokens.json":
        files[location] = {entry["content"]: token_id for token_id, entry in entries.items()}
    elif location == "decoder":
        options["added_tokens_decoder"] = entries
    if has_json:
        if location == "tokenizer.json" or draw(st.booleans()):
            backend.add_tokens([tokenizers.AddedToken(**entry) for entry in entries.values()])
        if draw(st.booleans()):
            template_tokens = [("</s>", backend.token_to_id("</s>"))]
            backend.post_processor = processors.TemplateProcessing("</s> $A", "</s> $A </s> $B", template_tokens)
        files["tokenizer.json"] = backend.to_str().encode()

    # T5's class requires "</s>", and XLM-R's gives the EOS token the id 2, which would contradict `entries`.
    has_fixed_eos = kind == "t5" or (kind == "unigram" and not has_json and "<|end|>" in new_tokens)
    special_tokens = {
        "eos_token": st.just("</s>") if has_fixed_eos else st.sampled_from(["</s>", "<|end|>"]),
        "pad_token": st.sampled_from(["</s>", "<new_pad>"]) if kind != "unigram" else st.just("<pad>"),
        "additional_special_tokens": st.just(["<extra>", "<|end|>"]),
        "image_token": st.just("<image>"),
    }
    options |= draw(st.fixed_dictionaries({}, optional=special_tokens))
    if draw(st.booleans()):
        files["special_tokens_map.json"] = draw(st.fixed_dictionaries({}, optional=special_tokens))
    return files


def write_layout(directory, files):
    """Write a result of `generate_layouts`."""
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return directory


def _get_vocabulary_files(kind):
    if kind in SENTENCEPIECE_FILES:
        return {SENTENCEPIECE_FILES[kind]: train_sentencepiece_model(kind)}
    model = json.loads(build_definition(kind))["model"]
    if kind == "wordpiece":
        return {"vocab.txt": "\n".join(sorted(model["vocab"], key=model["vocab"].get)).encode()}
    return {
        "vocab.json": model["vocab"],
        "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, model["merges"])]).encode(),
    }
