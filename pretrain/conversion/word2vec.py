"""Writes word vectors in the format of the original word2vec, which gensim and many other tools read."""

from pathlib import Path

import numpy as np

from pretrain.conversion.atomic_output import OutputState, create_path_atomically
from pretrain.conversion.source import ModelSource
from pretrain.conversion.verification import assert_equal
from pretrain.errors import UserError
from pretrain.models.backbone import TOKEN_EMBEDDING_PATH


def get_word_vectors(source: ModelSource) -> tuple[list[str], np.ndarray]:
    """Return the words and their [word count, width] embeddings, without the special tokens."""
    token_ids = np.flatnonzero(~source.tokenizer.is_special)
    embeddings = np.asarray(source.load([TOKEN_EMBEDDING_PATH])[TOKEN_EMBEDDING_PATH])
    return [source.tokenizer.pieces[token_id] for token_id in token_ids], embeddings[token_ids]


def export_word2vec(source: ModelSource, output_path: Path) -> None:
    """Write the text format, or the binary format if `output_path` ends in `.bin`, and verify the file."""
    if source.config.model_type != "word-embedding":
        raise UserError("Only a model that is trained with the word2vec preset exports as word2vec. Use --format hf.")
    if output_path.exists():  # the format has no metadata field that could identify an earlier export
        raise UserError(f"{output_path} exists, and may not be an export. Remove it, or change --out.")
    words, vectors = get_word_vectors(source)
    for word in words:
        if word.split() != [word]:
            raise UserError(f"The word2vec format cannot store the token {word!r}. Train with tokenizer.kind=word.")

    is_binary = output_path.suffix.lower() == ".bin"
    header = f"{len(words)} {vectors.shape[1]}\n".encode()
    with create_path_atomically(output_path, lambda _: OutputState.FOREIGN) as path:
        with path.open("wb") as file:
            file.write(header)
            for word, vector in zip(words, vectors.astype("<f4"), strict=True):
                values = vector.tobytes() if is_binary else " ".join(map("{:.9g}".format, vector.tolist())).encode()
                file.write(word.encode() + b" " + values + b"\n")
        with path.open("rb") as file:
            assert_equal("dimensions", file.readline(), header)
            for word, vector in zip(words, vectors, strict=True):
                assert_equal("words", file.read(len(word.encode()) + 1), f"{word} ".encode())
                line = file.read(vector.nbytes + 1) if is_binary else file.readline()
                stored_vector = np.frombuffer(line[:-1], "<f4") if is_binary else np.array(line.split(), np.float32)
                assert_equal("vectors", stored_vector.tolist(), vector.tolist())
