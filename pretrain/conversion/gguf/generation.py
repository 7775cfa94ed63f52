"""Writes a model's stop tokens and sampling defaults as GGUF metadata."""

import logging

import gguf

from pretrain.conversion.generation_config import SAMPLING_KEYS
from pretrain.conversion.source import ModelSource
from pretrain.errors import UserError

log = logging.getLogger(__name__)

# llama.cpp stops at the EOS token and at the token of each of these keys. GGUF has no key for a list of stop tokens.
STOP_TOKEN_KEYS = (
    gguf.Keys.Tokenizer.EOT_ID,
    gguf.Keys.Tokenizer.EOM_ID,
    gguf.Keys.Tokenizer.FIM_PAD_ID,
    gguf.Keys.Tokenizer.FIM_REP_ID,
    gguf.Keys.Tokenizer.FIM_SEP_ID,
)
# The order and the defaults of `transformers`. Those of llama.cpp differ.
SAMPLER_SEQUENCE = "penalties;temperature;top_k;top_p;min_p"
SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
# The `generation_config.json` keys that GGUF lacks -> the value that disables each.
UNSUPPORTED_KEYS = {
    **dict.fromkeys(["num_beams", "typical_p"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["stop_strings", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"]),
}


def write_stop_tokens(writer: gguf.GGUFWriter, source: ModelSource) -> None:
    """Add the stop tokens other than EOS, which must remain the `eos_token` of the chat template."""
    eos_id, vocab_size = source.tokenizer.special_ids.eos, source.config.vocab_size
    token_ids = [token_id for token_id in source.stop_token_ids if token_id != eos_id and 0 <= token_id < vocab_size]
    if len(token_ids) > len(STOP_TOKEN_KEYS):
        raise UserError(
            f"GGUF stores {len(STOP_TOKEN_KEYS)} stop tokens besides EOS, but eos_token_id has {len(token_ids)}. "
            "Remove some from generation_config.json, or use --format hf."
        )
    for key, token_id in zip(STOP_TOKEN_KEYS, token_ids, strict=False):
        writer.add_uint32(key, token_id)


def write_sampling_defaults(writer: gguf.GGUFWriter, source: ModelSource) -> None:
    """Add the sampling keys of the source's `generation_config`. Without any, llama.cpp uses its own defaults."""
    config = {key: value for key, value in source.generation_config.items() if value is not None}
    if keys := [key for key, disabled in UNSUPPORTED_KEYS.items() if config.get(key) and config[key] != disabled]:
        log.warning(f"GGUF has no key for {', '.join(keys)} of generation_config.json. Pass them to llama.cpp.")
    if not config.keys() & {*SAMPLING_KEYS, "do_sample", "repetition_penalty"}:
        return
    is_sampling = config.get("do_sample", bool(config.keys() & SAMPLING_KEYS))
    values = SAMPLING_DEFAULTS | config
    writer.add_sampling_sequence(SAMPLER_SEQUENCE)
    writer.add_sampling_temp(float(values["temperature"]) if is_sampling else 0.0)
    writer.add_sampling_top_k(int(values["top_k"]))
    writer.add_sampling_top_p(float(values["top_p"]))
    writer.add_sampling_min_p(float(values["min_p"]))
    if "repetition_penalty" in config:
        writer.add_sampling_penalty_repeat(float(config["repetition_penalty"]))
        writer.add_sampling_penalty_last_n(source.config.max_positions)
