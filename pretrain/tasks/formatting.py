"""Token ids and batches as readable text, for `pretrain preview`."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pretrain.data.pretraining.sentence_pairs import IS_NEXT
from pretrain.data.tokenization.base import Tokenizer
from pretrain.utils.batch import IGNORE_INDEX, Batch


def format_documents(batch: Batch, tokenizer: Tokenizer) -> Iterator[str]:
    """Yield a section with the inputs and targets of each document in a pretraining batch."""
    for row_index in range(len(batch["segments"])):
        row = {name: array[row_index] for name, array in batch.items()}
        for segment in np.setdiff1d(row["segments"], [0]):
            in_segment = row["segments"] == segment
            lines = {}
            if "source_tokens" in row:
                lines["source"] = format_tokens(row["source_tokens"][row["source_segments"] == segment], tokenizer)
            if "tokens" in row:
                lines["input"] = format_tokens(row["tokens"][in_segment], tokenizer)
            if "target_positions" in row:
                is_masked = in_segment[row["target_positions"]] & (row["targets"] != IGNORE_INDEX)
                positions = row["positions"][row["target_positions"][is_masked]]
                lines["targets"] = format_by_position(positions, row["targets"][is_masked], tokenizer.pieces)
            else:
                lines["targets"] = format_tokens(row["targets"][in_segment], tokenizer)
            for start, label in zip(row.get("pair_starts", ()), row.get("pair_labels", ()), strict=True):
                if in_segment[start] and label != IGNORE_INDEX:
                    lines["pair"] = "the second part " + ("follows the first" if label == IS_NEXT else "is random")
            title = f"Row {row_index + 1}, document {segment}: {in_segment.sum()} of {len(in_segment)} tokens"
            yield format_section(title, lines)


def format_section(title: str, lines: dict[str, str]) -> str:
    """Format a title followed by indented, named lines."""
    return "\n".join([title, *(f"  {name:<8} {text}" for name, text in lines.items())])


def format_tokens(token_ids: Any, tokenizer: Tokenizer) -> str:
    """Format token ids as space-separated pieces, or an image as its number of patches."""
    if (token_ids := np.asarray(token_ids)).ndim > 1:
        return f"an image of {len(token_ids) - 1} patches"
    return " ".join(escape_text(tokenizer.pieces[token_id]) for token_id in token_ids if token_id != IGNORE_INDEX)


def format_by_position(positions: np.ndarray, target_ids: np.ndarray, names: Sequence[str]) -> str:
    """Format targets as `position=name`, sorted by position."""
    targets = sorted(zip(positions, target_ids, strict=True))
    return "  ".join(f"{position}={escape_text(names[target_id])}" for position, target_id in targets)


def escape_text(text: str) -> str:
    """Escape control characters, quotes and backslashes as JSON does."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
