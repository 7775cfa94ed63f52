"""Configs of input files and tokenizers."""

import io
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from pretrain.config.base import COMMA_SEPARATED, BaseConfig, FlatConfig, Tag, flatten_config
from pretrain.errors import UserError

CorpusFormat = Literal["text", "jsonl", "csv", "tsv", "parquet"]
MAX_SUBWORD_COUNT = 2**24


class FileReadingConfig(BaseConfig):
    """The `data.*` keys that corpora and labeled files share."""

    encoding: str = "utf-8"
    """Text encoding of all input files."""
    bad_bytes: Literal["error", "replace"] = "error"
    """`replace` decodes each invalid byte as U+FFFD, removes NUL bytes from a corpus, and logs their number."""
    tfds_split: str = "train"
    """Split of a `tfds:` source that has no `@SPLIT` suffix."""

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), name)
        except LookupError:
            raise UserError(f"data.encoding={name} is not a text encoding. Try cp1252 or utf-16.") from None
        return name


class DataConfig(FileReadingConfig):
    """The `data.*` keys of a pretraining corpus."""

    format: CorpusFormat | None = None
    """Format of every input file. Default: inferred from the file extension."""
    column: str = "text"
    """Column, JSON field or TFDS feature that contains the document text."""
    document: Literal["file", "paragraph", "line"] = "file"
    """Document boundaries in text files. Blank lines separate paragraphs."""
    quotes: bool | None = None
    """Whether `"` quotes a CSV or TSV field. Default: true, but a quoted field that spans whole rows is an error."""
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.01
    """Fraction of each source that forms the validation set, less any text that also occurs in training."""
    shard_mb: PositiveFloat = 128
    """Megabytes of text per token store shard, which bounds the work that an interruption loses."""
    weights: Annotated[tuple[PositiveFloat, ...] | None, COMMA_SEPARATED, Tag.FIXED_ON_RESUME] = None
    """Data mixture: the sampling weight of each source, in `--data` order. Default: proportional to its size."""

    def get_store_config(self) -> FlatConfig:
        """Return the values that determine the contents of a token store."""
        return flatten_config(self.model_dump(exclude={"weights"}), "data.")


class TableConfig(FileReadingConfig):
    """The `data.*` keys of labeled examples."""

    format: Literal["csv", "tsv", "json", "jsonl", "parquet", "conll", "lines"] | None = None
    """Format of every input file. Default: inferred from the file extension."""
    separator: str | None = None
    """Field delimiter: one character, `tab` or `space`. Default: the one that gives all rows equally many fields."""
    header: bool | None = None
    """Whether the file has a header row. Default: true if one of the first rows contains the column names."""
    quotes: bool | None = None
    """Whether `"` quotes a field. Default: true, except for a TSV file that parses only without quoting."""
    skip_unlabeled: bool | None = None
    """Whether the label -1 marks an unlabeled row, which is skipped, instead of a class. Default: true if the class
    names are known and exclude it; an error if the labels leave it ambiguous."""
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Fraction of the examples that forms the validation set if `--eval` is not given."""

    @field_validator("separator")
    @classmethod
    def _parse_separator(cls, name: str | None) -> str | None:
        character = name and {"tab": "\t", "\\t": "\t", "space": " "}.get(name.lower(), name)
        if character is not None and (len(character) != 1 or character in '"\r\n'):
            raise UserError(f"data.separator={name} is not one character, 'tab' or 'space'.")
        return character


class TokenizerConfig(BaseConfig):
    """The `tokenizer.*` keys."""

    path: str | None = None
    """A SentencePiece model, a `tokenizer.json`, a directory with either, or a Hub name. Default: train a tokenizer."""
    kind: Literal["bpe", "unigram", "word"] = "bpe"
    """Algorithm of the tokenizer to train. `bpe` and `unigram` use SentencePiece."""
    vocab_size: Annotated[int, Field(ge=270)] = 32_000
    """Vocabulary size, including 256 byte tokens and 7 special tokens. For `word`, an upper limit."""
    min_count: PositiveInt = 5
    """`word`: words that occur fewer times in the training sample map to the unknown token."""
    sample_mb: PositiveFloat = 20
    """Megabytes of training text on which the tokenizer is trained."""

    @model_validator(mode="after")
    def _validate_vocab_size(self) -> Self:
        if self.kind != "word" and self.vocab_size > MAX_SUBWORD_COUNT:
            raise UserError(f"tokenizer.vocab_size={self.vocab_size:,} exceeds {MAX_SUBWORD_COUNT:,}. Lower it.")
        return self

    def get_store_config(self) -> FlatConfig:
        """Return the values that determine a trained tokenizer. A loaded one is identified by its fingerprint."""
        unused_keys = {"path"} if self.kind == "word" else {"path", "min_count"}
        return {} if self.path else flatten_config(self.model_dump(exclude=unused_keys), "tokenizer.")
