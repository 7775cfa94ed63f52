"""Evaluation of word vectors on analogy and word similarity benchmarks, with the same definitions as gensim."""

import numpy as np

from pretrain.config.base import BaseConfig, build_config
from pretrain.config.data import TableConfig
from pretrain.config.loading import Overrides, parse_overrides
from pretrain.data.finetuning.fields import parse_number
from pretrain.data.readers.discovery import find_table_files
from pretrain.data.readers.text import TextFileReader
from pretrain.data.tokenization.base import Tokenizer
from pretrain.errors import UserError
from pretrain.tasks.metrics.similarity import compute_correlations, l2_normalize
from pretrain.utils.files import DataPaths, to_path, to_path_strings

ANALOGY_BATCH_SIZE = 256


class _BenchmarkConfig(BaseConfig):
    data: TableConfig = TableConfig()


def evaluate_word_vectors(
    tokenizer: Tokenizer, vectors: np.ndarray, data: DataPaths, overrides: Overrides
) -> dict[str, float]:
    """Evaluate word vectors [vocab, width] on one benchmark file.

    Returns:
        `pearson` and `spearman` for rated pairs, or the 3CosAdd `accuracy` for analogies; the number of `examples`;
        and the number of lines `skipped` for an out-of-vocabulary word.

    Raises:
        UserError: If `data` is not exactly one valid benchmark file, or if every line is skipped.
    """
    config = build_config(_BenchmarkConfig, parse_overrides(overrides)).data
    path, *other_paths = find_table_files(to_path_strings(data))
    if other_paths:
        raise UserError("Word vectors are evaluated on one file at a time. Pass a single file as --data.")
    word_lists, ratings = _read_benchmark(path, config)
    encoded = {word: tokenizer.encode(word) for word in {word for words in word_lists for word in words}}
    word_ids = {word: ids[0] for word, ids in encoded.items() if len(ids) == 1 and not tokenizer.is_special[ids[0]]}
    ids = np.array([[word_ids.get(word, -1) for word in words] for words in word_lists])
    in_vocabulary = (ids >= 0).all(1)
    if not in_vocabulary.any():
        raise UserError(f"Every line of {path} has an out-of-vocabulary word. Train the model on more text.")

    ids, vectors = ids[in_vocabulary], l2_normalize(vectors)
    counts = {"examples": len(ids), "skipped": len(word_lists) - len(ids)}
    if ratings:
        similarities = (vectors[ids[:, 0]] * vectors[ids[:, 1]]).sum(1)
        return compute_correlations(np.array(ratings)[in_vocabulary], similarities) | counts
    correct_count = 0
    for batch in np.split(ids, range(ANALOGY_BATCH_SIZE, len(ids), ANALOGY_BATCH_SIZE)):
        similarities = (vectors[batch[:, 1]] - vectors[batch[:, 0]] + vectors[batch[:, 2]]) @ vectors.T
        similarities[:, np.flatnonzero(tokenizer.is_special)] = -np.inf
        np.put_along_axis(similarities, batch[:, :3], -np.inf, axis=1)
        correct_count += int((similarities.argmax(1) == batch[:, 3]).sum())
    return {"accuracy": correct_count / len(ids)} | counts


def _read_benchmark(path: str, config: TableConfig) -> tuple[list[list[str]], list[float]]:
    """Return word pairs and their ratings, or four-word analogies and an empty list.

    Lines that start with `#` or `:` are comments and section names. A title and a header may precede the ratings.
    """
    lines = enumerate(map(str.strip, TextFileReader(config).read_text(to_path(path)).split("\n")), 1)
    rows = {number: _split_cells(line) for number, line in lines if line.strip(";,") and line[0] not in "#:"}
    if not rows:
        raise UserError(f"{path} contains no analogies and no word pairs.")
    ratings = {number: rating for number, cells in rows.items() if (rating := _parse_rating(cells)) is not None}
    if len(ratings) > len(rows) / 3:
        invalid_lines = {number for number in rows.keys() - ratings.keys() if number > next(iter(ratings))}
        result = [rows[number][:2] for number in ratings], list(ratings.values())
    else:
        invalid_lines = {number for number, cells in rows.items() if len(cells) != 4}
        result = list(rows.values()), []
    if line_number := min(invalid_lines, default=None):
        raise UserError(f"{path}, line {line_number}: expected four words (an analogy), or two words and a rating.")
    return result


def _split_cells(line: str) -> list[str]:
    separator = next((character for character in "\t;" if character in line), "," if line.count(",") > 1 else None)
    return [cell.strip(' "') for cell in line.split(separator)]


def _parse_rating(cells: list[str]) -> float | None:
    try:
        return parse_number(cells[2].replace(",", ".")) if len(cells) == 3 else None
    except ValueError:
        return None
