"""A model's decoding defaults, in the format of the `generation_config.json` of `transformers`."""

from pathlib import Path
from typing import Any

from pretrain.errors import UserError
from pretrain.utils.files import read_json

GENERATION_FILE = "generation_config.json"
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")
# Models that predate GENERATION_FILE have these keys in `config.json`.
_MODEL_CONFIG_KEYS = (
    *SAMPLING_KEYS,
    *("do_sample", "typical_p", "repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("max_length", "min_length", "num_beams", "length_penalty", "early_stopping", "bad_words_ids"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
)


def read_generation_config(directory: Path, hf_config: dict[str, Any]) -> dict[str, Any]:
    """Read GENERATION_FILE, or else the decoding keys of `hf_config`, which also provides the default token ids.

    Raises:
        UserError: If the file is unreadable, or `eos_token_id` or a sampling key has the wrong type.
    """
    path = directory / GENERATION_FILE
    keys = ("eos_token_id", "decoder_start_token_id", *(() if path.exists() else _MODEL_CONFIG_KEYS))
    config = {key: hf_config[key] for key in keys if hf_config.get(key) is not None}
    config |= read_json(path) if path.exists() else {}
    if not all(isinstance(token_id, int) for token_id in get_eos_token_ids(config)):
        raise UserError(f"{directory} sets eos_token_id={config['eos_token_id']!r:.80}. Use an id or a list of ids.")
    for key in (*SAMPLING_KEYS, "repetition_penalty"):
        if not isinstance(config.get(key), int | float | None):
            raise UserError(f"{directory} sets {key}={config[key]!r:.80}. Use a number.")
    return config


def get_eos_token_ids(generation_config: dict[str, Any]) -> tuple[int, ...]:
    """Return `eos_token_id`, which may be one id, a list or absent, as a tuple."""
    token_ids = generation_config.get("eos_token_id")
    return tuple(token_ids) if isinstance(token_ids, list) else () if token_ids is None else (token_ids,)
