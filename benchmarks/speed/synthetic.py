"""A synthetic corpus of web-like documents for any vocabulary size, so that no tokenizer has to be trained."""

import numpy as np
import tokenizers

import pretrain

SPECIAL_TOKENS = ["<unk>", "<pad>", "<s>", "</s>", "[CLS]", "[SEP]", "[MASK]"]
TOKEN_COUNT = 1_500_000
SENTENCE_LENGTH = 24  # on average
LENGTH_SIGMA = 1.0  # of the logarithm of a document's length


def build_store(directory, vocab_size, median_length):
    """Return the path of a token store whose documents have log-normal lengths and Zipf-distributed tokens."""
    directory.mkdir(parents=True, exist_ok=True)
    pieces = [*SPECIAL_TOKENS, ".", *(f"\u2581W{index}" for index in range(vocab_size - len(SPECIAL_TOKENS) - 1))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(pieces, range(vocab_size), strict=True)), "<unk>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [tokenizers.pre_tokenizers.Metaspace(), tokenizers.pre_tokenizers.Split(".", "isolated")]
    )
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(directory / "tokenizer.json"))

    random = np.random.default_rng(0)
    words = np.array([piece.replace("\u2581", " ") for piece in pieces[len(SPECIAL_TOKENS) :]])
    frequencies = 1 / np.arange(1, len(words))
    probabilities = np.append(1 / SENTENCE_LENGTH, frequencies / frequencies.sum() * (1 - 1 / SENTENCE_LENGTH))
    text = random.choice(words, TOKEN_COUNT, p=probabilities)
    ends = np.cumsum(2 + random.lognormal(np.log(median_length), LENGTH_SIGMA, TOKEN_COUNT).astype(int))
    documents = np.split(text, ends[ends < TOKEN_COUNT])
    (directory / "corpus.txt").write_text("".join("".join(document.tolist()).strip() + "\n" for document in documents))
    overrides = {"tokenizer.path": directory / "tokenizer.json", "data.document": "line"}
    return pretrain.prepare("gpt2-124m", directory / "corpus.txt", directory / "store", overrides).path
