"""The tokenizer classes of `transformers`.

A class takes only the vocabulary from the model file. It builds the rest of the pipeline from `tokenizer_config.json`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors

METASPACE = "\u2581"
QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class PipelineInputs:
    """What a class builds its pipeline from."""

    options: Mapping[str, Any]
    """The content of `tokenizer_config.json`."""
    tokens: Mapping[str, tuple[str, int]]
    """The text and id of the special token of each role, such as {"eos": ("</s>", 2)}."""
    charsmap: bytes
    """SentencePiece's compiled normalization rules. It may be empty."""


@dataclass(frozen=True)
class TokenizerClass:
    """The description of one class."""

    model_type: str
    vocabulary_file: str
    """The file that it reads if there is no `tokenizer.json`."""
    default_tokens: Mapping[str, str]
    configure: Callable[[Tokenizer, PipelineInputs], dict[str, Any]]
    """Replaces components of a pipeline, and returns the options of its model."""
    default_extra_tokens: tuple[str, ...] = ()


def create_template(single: str, pair: str, **tokens: tuple[str, int]) -> processors.TemplateProcessing:
    """Create a post-processor from templates in which `{role}` stands for the token `tokens[role]`."""
    texts = {role: text for role, (text, _) in tokens.items()}
    single_parts, pair_parts = ([part.format(**texts) for part in template.split()] for template in (single, pair))
    return processors.TemplateProcessing(single_parts, pair_parts, list(tokens.values()))


def create_byte_fallback_decoder(strip_prefix_space: bool) -> decoders.Decoder:
    """Create the decoder of a SentencePiece vocabulary."""
    steps = [decoders.Replace(METASPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(content=" ", left=1)] if strip_prefix_space else steps)


def _get_bpe_options(**overrides: Any) -> dict[str, Any]:
    options = dict.fromkeys(("unk_token", "continuing_subword_prefix", "end_of_word_suffix"))
    return options | dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False) | overrides


def _configure_bert(pipeline: Tokenizer, inputs: PipelineInputs) -> dict[str, Any]:
    pipeline.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=inputs.options.get("tokenize_chinese_chars", True),
        strip_accents=inputs.options.get("strip_accents"),
        lowercase=inputs.options.get("do_lower_case", True),
    )
    pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    cls, sep = inputs.tokens["cls"], inputs.tokens["sep"]
    if isinstance(pipeline.post_processor, processors.TemplateProcessing):  # equivalent forms: keep that of the file
        pipeline.post_processor = create_template("{cls} $A {sep}", "{cls} $A {sep} $B:1 {sep}:1", cls=cls, sep=sep)
    else:
        pipeline.post_processor = processors.BertProcessing(sep, cls)
    return {"unk_token": inputs.tokens["unk"][0], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}


def _configure_mpnet(pipeline: Tokenizer, inputs: PipelineInputs) -> dict[str, Any]:
    model_options = _configure_bert(pipeline, inputs)
    pipeline.post_processor = processors.RobertaProcessing(inputs.tokens["sep"], inputs.tokens["cls"], True, False)
    return model_options


def _configure_gpt2(pipeline: Tokenizer, inputs: PipelineInputs) -> dict[str, Any]:
    pipeline.normalizer, pipeline.decoder = None, decoders.ByteLevel()
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(inputs.options.get("add_prefix_space")))
    return _get_bpe_options()


def _configure_gpt_neox(pipeline: Tokenizer, inputs: PipelineInputs) -> dict[str, Any]:
    model_options = _configure_gpt2(pipeline, inputs)
    pipeline.normalizer = normalizers.NFC()
    return model_options


def _configure_roberta(pipeline: Tokenizer, inputs: PipelineInputs) -> dict[str, Any]:
    flags = inputs.options.get("trim_offsets", True), bool(inputs.options.get("add_prefix_space"))
    pipeline.post_processor = processors.RobertaProcessing(inputs.tokens["sep"], inputs.tokens["cls"], *flags)
    return _configure_gpt2(pipeline, inputs)


def _configure_qwen2(pipeline: Tokenizer, inputs: PipelineInputs) -> dict[str, Any]:
    pipeline.normalizer, pipeline.decoder = normalizers.NFC(), decoders.ByteLevel()
    add_prefix_space = bool(inputs.options.get("add_prefix_space"))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    split = pre_tokenizers.Split(Regex(QWEN2_PATTERN), "isolated")
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    return _get_bpe_options()


def _configure_llama(pipeline: Tokenizer, inputs: PipelineInputs) -> dict[str, Any]:
    scheme = "always" if inputs.options.get("legacy") else "first"
    if inputs.options.get("add_prefix_space") is False:
        scheme = "never"
    pipeline.normalizer, pipeline.decoder = None, create_byte_fallback_decoder(scheme != "never")
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return _get_bpe_options(fuse_unk=True, byte_fallback=True)


def _configure_code_llama(pipeline: Tokenizer, inputs: PipelineInputs) -> dict[str, Any]:
    model_options = _configure_llama(pipeline, replace(inputs, options={**inputs.options, "legacy": False}))
    return model_options | {"unk_token": inputs.tokens["unk"][0]}


def _configure_gemma(pipeline: Tokenizer, inputs: PipelineInputs) -> dict[str, Any]:
    pipeline.normalizer, pipeline.decoder = normalizers.Replace(" ", METASPACE), create_byte_fallback_decoder(False)
    pipeline.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    return _get_bpe_options(fuse_unk=True, byte_fallback=True, unk_token=inputs.tokens["unk"][0])


def _configure_unigram(pipeline: Tokenizer, inputs: PipelineInputs, add_prefix_space: bool) -> dict[str, Any]:
    scheme = "always" if add_prefix_space else "never"
    pipeline.normalizer = normalizers.Precompiled(inputs.charsmap) if inputs.charsmap else None
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.Sequence(steps), decoders.Metaspace(prepend_scheme=scheme)
    return {"byte_fallback": False, "unk_id": inputs.tokens["unk"][1]}


def _configure_t5(pipeline: Tokenizer, inputs: PipelineInputs) -> dict[str, Any]:
    pipeline.post_processor = create_template("$A {eos}", "$A {eos} $B {eos}", eos=inputs.tokens["eos"])
    return _configure_unigram(pipeline, inputs, add_prefix_space=True) | {"unk_id": 2}


def _configure_camembert(pipeline: Tokenizer, inputs: PipelineInputs) -> dict[str, Any]:
    bos, eos = inputs.tokens["bos"], inputs.tokens["eos"]
    pipeline.post_processor = create_template("{bos} $A {eos}", "{bos} $A {eos} {eos} $B {eos}", bos=bos, eos=eos)
    return _configure_unigram(pipeline, inputs, inputs.options.get("add_prefix_space", True))


def _configure_xlm_roberta(pipeline: Tokenizer, inputs: PipelineInputs) -> dict[str, Any]:
    return _configure_camembert(pipeline, inputs) | {"unk_id": 3}


_BERT_TOKENS = {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_GPT2_TOKENS = dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
_QWEN2_TOKENS = dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>")
_LLAMA_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_INFILL_TOKENS = {"prefix": "▁<PRE>", "middle": "▁<MID>", "suffix": "▁<SUF>", "eot": "▁<EOT>", "fill": "<FILL_ME>"}
_GEMMA_TOKENS = {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")}
_ROBERTA_TOKENS = _LLAMA_TOKENS | {"sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_CAMEMBERT_EXTRA_TOKENS = ("<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED")

TOKENIZER_CLASSES = {
    "Bert": TokenizerClass("WordPiece", "vocab.txt", _BERT_TOKENS, _configure_bert),
    "MPNet": TokenizerClass("WordPiece", "vocab.txt", _ROBERTA_TOKENS | {"unk": "[UNK]"}, _configure_mpnet),
    "GPT2": TokenizerClass("BPE", "vocab.json", _GPT2_TOKENS, _configure_gpt2),
    "GPTNeoX": TokenizerClass("BPE", "vocab.json", _GPT2_TOKENS | {"pad": "<|padding|>"}, _configure_gpt_neox),
    "Roberta": TokenizerClass("BPE", "vocab.json", _ROBERTA_TOKENS, _configure_roberta),
    "Qwen2": TokenizerClass("BPE", "vocab.json", _QWEN2_TOKENS, _configure_qwen2),
    "Llama": TokenizerClass("BPE", "tokenizer.model", _LLAMA_TOKENS, _configure_llama),
    "CodeLlama": TokenizerClass("BPE", "tokenizer.model", _LLAMA_TOKENS | _INFILL_TOKENS, _configure_code_llama),
    "Gemma": TokenizerClass("BPE", "tokenizer.model", _GEMMA_TOKENS, _configure_gemma),
    "T5": TokenizerClass("Unigram", "spiece.model", {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}, _configure_t5),
    "XLMRoberta": TokenizerClass("Unigram", "sentencepiece.bpe.model", _ROBERTA_TOKENS, _configure_xlm_roberta),
    "Camembert": TokenizerClass(
        "Unigram", "tokenizer.json", _ROBERTA_TOKENS, _configure_camembert, _CAMEMBERT_EXTRA_TOKENS
    ),
}
"""By class name without the suffix "Tokenizer" or "TokenizerFast"."""

GENERIC_CLASS = "PreTrained"
"""The class that uses the model file's own pipeline."""

CLASS_ALIASES = {
    **dict.fromkeys(("DistilBert", "Electra", "MobileBert", "SqueezeBert"), "Bert"),
    **dict.fromkeys(("TokenizersBackend", "PythonBackend", "Bloom"), GENERIC_CLASS),
    "Bart": "Roberta",
}

DEFAULT_CLASSES: dict[str, str | None] = {
    model_type: class_name
    for class_name, model_types in {
        "Bert": "bert distilbert electra",
        "MPNet": "mpnet",
        "GPT2": "gpt2 gpt_neo gptj opt phi starcoder2",
        "GPTNeoX": "gpt_neox olmo",
        "Roberta": "roberta bart",
        "Qwen2": "qwen2 qwen2_moe qwen3 qwen3_moe",
        "Gemma": "gemma gemma2 gemma3 gemma3_text",
        "T5": "t5 mt5",
        "XLMRoberta": "xlm-roberta",
        "Camembert": "camembert",
        GENERIC_CLASS: "modernbert mistral mixtral ministral phi3 granite olmo2 olmo3 gpt_bigcode stablelm umt5",
        None: "llama smollm3",
    }.items()
    for model_type in model_types.split()
}
"""The class of each `model_type` in `config.json`. None if `transformers` registers no class for it."""
