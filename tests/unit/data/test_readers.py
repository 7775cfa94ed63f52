"""Discovery of corpus files, and reading of their documents."""

import bz2
import codecs
import contextlib
import csv
import gzip
import io
import json
import lzma
import re
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain import UserError
from pretrain.config.data import DataConfig
from pretrain.data.readers.corpus import CorpusReader
from pretrain.data.readers.delimited import SEPARATORS, Header, find_header
from pretrain.data.readers.discovery import detect_table_format, find_sources
from pretrain.utils.files import LOCK_FILE_NAME
from tests.support.corpus import build_tfds_dataset
from tests.support.file_variants import CELLS, FILE_STEMS, serialize_table

DOCUMENTS = ['One, with "quotes"; and\ta tab.', "Два рядки\nтексту 🙂", "007", "NA"]
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def read_documents(name, **overrides):
    config = DataConfig(**overrides)
    files = find_sources([str(name)], config)[0].files
    return ["".join(document) for file in files for document in CorpusReader(config).read_documents(file)]


def format_table(documents, separator=",", header=("id", "text"), padding=()):
    buffer = io.StringIO()
    rows = [(*row, *padding) for row in (header, *enumerate(documents))]
    csv.writer(buffer, delimiter=separator, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def format_json_lines(documents):
    return "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in documents)


def encode_parquet(documents):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(documents)), "text": documents}), buffer)
    return buffer.getvalue()


ENCODERS = {
    ".jsonl": lambda documents: format_json_lines(documents).encode(),
    ".csv": lambda documents: format_table(documents).encode(),
    ".tsv": lambda documents: format_table(documents, "\t").encode(),
    ".parquet": encode_parquet,
}


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("suffix", ENCODERS)
def test_corpus_reader_with_any_format_and_compression_yields_one_document_per_record(tmp_path, suffix, compression):
    (tmp_path / f"a{suffix}{compression}").write_bytes(COMPRESSORS[compression](ENCODERS[suffix](DOCUMENTS)))
    assert read_documents(tmp_path) == DOCUMENTS


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0")), min_size=1),
    st.sampled_from(list(ENCODERS)),
)
def test_corpus_reader_with_arbitrary_text_round_trips(documents, suffix):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, f"a{suffix}").write_bytes(ENCODERS[suffix](documents))
        assert read_documents(directory) == documents


@pytest.mark.parametrize(
    ("document", "expected"),
    [("file", ["a\n  b\n\n \nc\n"]), ("paragraph", ["a\n  b", "c"]), ("line", ["a", "  b", "c"])],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_text_reader_with_document_unit_splits_accordingly(tmp_path, document, expected, encoding, newline):
    (tmp_path / "a.TXT").write_text("a\n  b\n\n \nc\n", encoding, newline=newline)
    assert read_documents(tmp_path, document=document) == expected


@pytest.mark.parametrize(
    "content",
    [
        format_table(DOCUMENTS, ";"),
        format_table(DOCUMENTS, "\t"),
        format_table(DOCUMENTS, header=("ID", " Text ")),
        "\ufeff" + format_table(DOCUMENTS).replace("\n", "\r\n"),
        "My corpus, exported today\n\n" + format_table(DOCUMENTS),
        format_table(DOCUMENTS) + ",\n\n",
        re.sub(r"(?m)^(id|\d),", r"\1, ", format_table(DOCUMENTS)),
        format_table(DOCUMENTS, padding=[""]),
    ],
)
def test_delimited_reader_with_spreadsheet_dialects_yields_same_documents(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert read_documents(tmp_path) == DOCUMENTS


@given(st.lists(CELLS, min_size=1, max_size=5), FILE_STEMS, st.sampled_from([".csv", ".TSV"]), st.data())
def test_delimited_reader_with_random_dialect_and_file_name_yields_same_documents(documents, name, suffix, data):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        Path(name + suffix).write_bytes(data.draw(serialize_table(("id", "text"), list(enumerate(documents)))))
        Path(f"~${name}{suffix}").write_bytes(b"\xff Office has this file open")
        assert read_documents(name + suffix) == read_documents(".") == documents


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_corpus_reader_with_concatenated_files_yields_documents_of_both(tmp_path, suffix):
    (tmp_path / f"a{suffix}").write_bytes(2 * (codecs.BOM_UTF8 + ENCODERS[suffix](DOCUMENTS)))
    assert read_documents(tmp_path) == 2 * DOCUMENTS


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_text_reader_with_overlong_line_raises_before_reading_further(tmp_path, monkeypatch, name):
    monkeypatch.setattr("pretrain.data.readers.text.MAX_LINE_LENGTH", 1000)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(b"\n" + b"a" * 10**7)[:-9])  # Truncated archive.
    with pytest.raises(UserError, match="line 2 has over 1,000 characters"):
        read_documents(tmp_path, document="line")


@pytest.mark.parametrize("levels", [200, 201, 100_000])
def test_json_reader_with_deep_nesting_raises_only_above_limit(tmp_path, levels):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "{"[" * 300}", "a": {"[" * (levels - 1)}{"]" * (levels - 1)}}}')
    with pytest.raises(UserError, match=r"line 1.*over 200 levels") if levels > 200 else contextlib.nullcontext():
        assert read_documents(tmp_path) == ["[" * 300]


def test_delimited_reader_with_quotes_disabled_keeps_quotation_marks(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tid\n"Hi" she said\t1\n')
    with pytest.raises(UserError, match=r"line 2.*data.quotes=false"):
        read_documents(tmp_path)
    assert read_documents(tmp_path, quotes=False) == ['"Hi" she said']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2 has no column 'text', only 'body'"),
        ("a.jsonl", b'{"text": ["a"]}\n', "line 1: 'text' has type list"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "line 1.*data.bad_bytes"),
        ("a.jsonl", b'{"text": "a"} {"text": "b"}\n', r"line 1: not valid JSON Lines \(extra data"),
        ("a.json", b'"a"', "Each line must be one object"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,a,b\n', "a.csv, line 4: malformed row .3 field"),
        ("a.csv", b'id,text\n1,"never closed\n2,b\n', "line 2: malformed row"),
        ("a.csv", b"id,body\n1,a\n", "only 'id', 'body'. Set data.column"),
        ("a.csv", b"text,text\n1,a\n", "2 columns named 'text'"),
        ("a.txt", b"fine\ncaf\xe9\n", "a.txt, line 2.*data.bad_bytes=replace.*data.encoding"),
        ("a.txt.gz", gzip.compress(b"some text" * 99)[:-9], "Cannot read.*a.txt.gz"),
        ("a.parquet", encode_parquet(["a"])[:-9], "Cannot read.*a.parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corpus_reader_with_invalid_input_reports_location(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_documents(tmp_path / name)


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16"])
def test_text_reader_with_configured_encoding_decodes_text(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("Привіт", encoding)
    assert read_documents(tmp_path, encoding=encoding) == ["Привіт"]


def test_text_reader_with_bad_bytes_replace_counts_replacements(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"a\xffb\xfe " + "\ufffd".encode())
    reader = CorpusReader(DataConfig(bad_bytes="replace"))
    file = find_sources([str(tmp_path)], reader.config)[0].files[0]
    assert ["".join(document) for document in reader.read_documents(file)] == ["a\ufffdb\ufffd \ufffd"]
    assert reader.counts["replaced_bytes"] == 2


def test_find_sources_with_directory_or_glob_skips_non_corpus_files(tmp_path, caplog):
    files = {
        "a [1].txt": "a" * 9999,
        "deep/б.md": "b",
        ".git/c.txt": "c",
        "run/d.txt": "d",
        f"run/{LOCK_FILE_NAME}": "",
    }
    for name, text in (files | {"logo.png": "x", "index.csv": "id,title\n1,A"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_documents(tmp_path) == read_documents(tmp_path / "**" / "*") == ["a" * 9999, "b"]
    assert read_documents(tmp_path / "a [1].txt") == read_documents(tmp_path / "*.txt") == ["a" * 9999]
    assert "logo.png" in caplog.text and "index.csv" in caplog.text


def test_find_sources_with_large_tables_lacking_text_column_does_not_skip_them(tmp_path):
    (tmp_path / "README.md").write_text("About this corpus")
    for part in range(200):
        (tmp_path / f"{part}.csv").write_text("body\nsome text\n")
    with pytest.raises(UserError, match=r"Set data\.column"):
        read_documents(tmp_path)


def test_find_sources_with_missing_empty_or_overlapping_source_raises(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        read_documents(tmp_path / "*.txt")
    with pytest.raises(UserError, match="contains no files"):
        read_documents(tmp_path)
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(UserError, match="is in both"):
        find_sources([str(tmp_path), str(tmp_path / "a.txt")], DataConfig())


TFDS_SPLITS = {"train": [{"text": text, "title": "t"} for text in DOCUMENTS], "test": [{"text": "other", "title": "t"}]}


@pytest.mark.parametrize("container", ["array_record", "parquet"])
def test_tfds_reader_by_name_or_directory_reads_requested_split(tmp_path, monkeypatch, container):
    dataset_directory = build_tfds_dataset(tmp_path, "sayings", TFDS_SPLITS, container=container)
    monkeypatch.setattr(
        "tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path)
    )  # Normally set from TFDS_DATA_DIR.
    assert (
        sorted(read_documents("tfds:sayings"))
        == sorted(read_documents(f"tfds:{dataset_directory}"))
        == sorted(DOCUMENTS)
    )
    assert read_documents("tfds:sayings:1.0.0", tfds_split="test") == ["other"]
    for name, overrides, message in [
        ("tfds:absent", {}, "tfds build absent"),
        ("tfds:sayings", {"tfds_split": "dev"}, "no split 'dev'"),
        ("tfds:sayings", {"column": "body"}, "no column 'body'"),
    ]:
        with pytest.raises(UserError, match=message):
            read_documents(name, **overrides)


def test_tfds_reader_with_tfrecord_container_verifies_checksums(tmp_path):
    """TFDS needs TensorFlow to write TFRecord files, so TensorBoard's writer repacks a Parquet build."""
    from tensorboard.summary.writer.record_writer import RecordWriter

    dataset_directory = build_tfds_dataset(tmp_path, "sayings", TFDS_SPLITS, container="parquet")
    for path in dataset_directory.glob("*.parquet-*"):
        with (dataset_directory / path.name.replace("parquet", "tfrecord")).open("wb") as file:
            for record in pq.read_table(path)["data"].to_pylist():
                RecordWriter(file).write(record)
        path.unlink()
    info = dataset_directory / "dataset_info.json"
    info.write_text(info.read_text().replace('"parquet"', '"tfrecord"'))
    assert sorted(read_documents(f"tfds:{dataset_directory}")) == sorted(DOCUMENTS)

    shard = next(dataset_directory.glob("*train.tfrecord-*"))
    shard.write_bytes(shard.read_bytes().replace(b"007", b"008"))
    with pytest.raises(UserError, match="checksum"):
        read_documents(f"tfds:{dataset_directory}")


@pytest.mark.parametrize(
    ("name", "corpus_format", "table_format"),
    [
        ("a.md", "text", None),
        ("a.JSON", "jsonl", "json"),
        ("a.ndjson.gz", "jsonl", "json"),
        ("a.tsv.zst", "tsv", "tsv"),
        ("a.parquet", "parquet", "parquet"),
        ("a.conllu", "text", "conll"),
        ("a.png", "text", "images"),
    ],
)
def test_discovery_with_suffix_returns_stored_format_names(tmp_path, name, corpus_format, table_format):
    (tmp_path / name).touch()
    assert find_sources([str(tmp_path / name)], DataConfig())[0].files[0].format == corpus_format
    assert detect_table_format(str(tmp_path / name)) == table_format


def test_find_header_returns_best_match_or_first_match_with_stop_early():
    def count_matches(names):
        return len({"text", "label"} & set(names))

    lines = ["Title\n", "text;id\n", "text, label\n", "a, b\n"]
    assert find_header(lines, SEPARATORS, count_matches) == Header(3, ["text", "label"], ",", True)
    stream = iter(lines)
    assert find_header(stream, SEPARATORS, count_matches, stop_early=True) == Header(2, ["text", "id"], ";", False)
    assert list(stream) == lines[2:]
