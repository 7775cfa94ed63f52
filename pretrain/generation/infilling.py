"""Replaces the masks in a text with an encoder's most probable tokens, or with the spans that a T5 model generates."""

import re
from collections.abc import Callable

import numpy as np

from pretrain.data.tokenization.base import Tokenizer
from pretrain.errors import UserError

SPAN_MASK_PATTERN = re.compile(r"(\s*)(?:\[MASK\]|<extra_id_\d+>)")


def fill_masks(text: str, tokenizer: Tokenizer, compute_logits: Callable[[list[int]], np.ndarray]) -> str:
    """Replace each `[MASK]`, or the tokenizer's own mask token, with one token. All other text is unchanged.

    Raises:
        UserError: If the tokenizer has no mask token, or `text` contains no mask.
    """
    special_ids = tokenizer.special_ids
    if special_ids.mask is None:
        raise UserError("The model's tokenizer has no mask token, so the model cannot fill in masks.")
    # A mask replaces one token, and a token includes its leading space.
    parts = re.split(rf"(\s*)(?:\[MASK\]|{re.escape(tokenizer.pieces[special_ids.mask])})", text)
    if len(parts) == 1:
        raise UserError("The prompt has no mask, but an encoder can only fill in masks. Put [MASK] in the prompt.")
    mask_ids = [special_ids.mask] * (len(parts) // 2)
    ids = [special_ids.cls, *_encode_with_masks(tokenizer, parts, mask_ids), special_ids.sep]
    logits = compute_logits(ids)[np.equal(ids, special_ids.mask), : tokenizer.vocab_size]
    predicted_ids = np.where(tokenizer.is_special, -np.inf, logits).argmax(-1)
    token_bytes = tokenizer.get_token_bytes()
    return _replace_masks(parts, [token_bytes[token].decode(errors="replace") for token in predicted_ids])


def fill_spans(text: str, tokenizer: Tokenizer, generate: Callable[[list[int]], list[int]]) -> str:
    """Replace each `[MASK]` or T5 sentinel (`<extra_id_0>`, `<extra_id_1>`, ...) with any number of tokens.

    Raises:
        UserError: If `text` contains no mask, or more masks than the tokenizer has sentinels.
    """
    parts = SPAN_MASK_PATTERN.split(text)
    mask_count = len(parts) // 2
    if not 0 < mask_count <= len(tokenizer.sentinel_ids):
        raise UserError(
            f"The prompt has {mask_count} masks, but this model has only learned to fill in spans. Put [MASK] in the "
            f"prompt 1 to {len(tokenizer.sentinel_ids)} times, or fine-tune the model with 'pretrain finetune seq2seq'."
        )
    sentinel_ids = tokenizer.sentinel_ids[:mask_count]
    spans: dict[int, list[int]] = {}
    span: list[int] = []
    for token in generate([*_encode_with_masks(tokenizer, parts, sentinel_ids), tokenizer.special_ids.eos]):
        if tokenizer.is_special[min(token, tokenizer.vocab_size - 1)]:
            span = []
            spans.setdefault(token, span)
        else:
            span.append(token)
    return _replace_masks(parts, [tokenizer.decode(spans.get(sentinel_id, [])) for sentinel_id in sentinel_ids])


def _encode_with_masks(tokenizer: Tokenizer, parts: list[str], mask_ids: list[int]) -> list[int]:
    """Encode `parts`, in which texts alternate with the whitespace before each mask."""
    ids = tokenizer.encode(parts[0])
    for mask_id, text in zip(mask_ids, parts[2::2], strict=True):
        ids += [mask_id, *tokenizer.encode(text.removeprefix(" ") if tokenizer.has_implicit_prefix_space else text)]
    return ids


def _replace_masks(parts: list[str], replacements: list[str]) -> str:
    triples = zip(parts[1::2], replacements, parts[2::2], strict=True)
    return parts[0] + "".join(space + replacement.strip(" ") + text for space, replacement, text in triples)
