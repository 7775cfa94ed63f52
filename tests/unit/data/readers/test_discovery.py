"""Only a data set's training text is read as a corpus."""

import gzip
import io
import json
import tarfile

import numpy as np
import pytest

from pretrain import UserError
from pretrain.config.data import DataConfig
from pretrain.data.readers.corpus import CorpusReader
from pretrain.data.readers.discovery import find_evaluation_sources, find_sources

TEXT = "A line of ordinary text.\n" * 100
RECORDS = [{"text": "One"}, {"text": "Two"}]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def read_documents(path, split_version=2, **overrides):
    config = DataConfig(**overrides)
    files = find_sources([str(path)], config, [split_version])[0].files
    return ["".join(text) for file in files for text in CorpusReader(config, split_version).read_documents(file)]


def write_files(directory, names):
    for name in names.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(JSON_LINES)


def find_names(directory, pattern="", split_version=2):
    files = find_sources([str(directory / pattern)], DataConfig(), [split_version])[0].files
    return [str(file.path.relative_to(directory)) for file in files]


def build_tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        member = tarfile.TarInfo("a.txt")
        member.size = len(TEXT)
        archive.addfile(member, io.BytesIO(TEXT.encode()))
    return buffer.getvalue()


NON_TEXT_FILES = {
    "a.tar.gz": gzip.compress(build_tar(), mtime=0),
    "train.bin": np.random.default_rng(0).integers(50_000, size=2000).astype("<u2").tobytes(),
    "gzipped.txt": gzip.compress(np.random.default_rng(0).bytes(1000).hex().encode(), mtime=0),
    "utf-16-le.txt": TEXT.encode("utf-16-le"),
    "utf-16-be.txt": ("Звичайний текст. " * 9).encode("utf-16-be"),
    "utf-16.csv": ("text\n" + TEXT).encode("utf-16-le"),
    "cp1251.txt": ("Звичайний текст. " * 9).encode("cp1251"),
}


@pytest.mark.parametrize("overrides", [{}, {"bad_bytes": "replace"}, {"format": "text", "document": "line"}], ids=str)
@pytest.mark.parametrize("name", NON_TEXT_FILES)
def test_corpus_reader_with_non_text_file_raises_without_advising_replacement(tmp_path, name, overrides):
    (tmp_path / name).write_bytes(NON_TEXT_FILES[name])
    with pytest.raises(UserError, match=r"is not utf-8 text\. Extract") as error:
        read_documents(tmp_path / name, **overrides)
    assert "bad_bytes" not in str(error.value)


@pytest.mark.parametrize("document", ["file", "paragraph"])
def test_corpus_reader_with_nul_bytes_after_text_raises_or_removes_them(tmp_path, document):
    (tmp_path / "a.txt").write_text(TEXT + "\0" * 5000 + "End")
    with pytest.raises(UserError, match="contains NUL bytes"):
        read_documents(tmp_path, document=document)
    assert read_documents(tmp_path, document=document, bad_bytes="replace") == [TEXT + "End"]
    assert "\0" in read_documents(tmp_path, 1, document=document)[0]


@pytest.mark.parametrize(
    ("content", "file_format"),
    [(JSON_LINES, "jsonl"), (json.dumps(RECORDS, indent=1), "jsonl"), ("id,text\n1,One\n2,Two\n", "csv")],
)
def test_corpus_reader_with_records_lacking_extension_requires_format(tmp_path, content, file_format):
    (tmp_path / "part-00000").write_text(content)
    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(UserError, match=f"Set data.format={file_format}"):
        read_documents(tmp_path)
    assert read_documents(tmp_path, format=file_format) == ["One", "Two"]
    assert read_documents(tmp_path, format="text") == [content]


def test_corpus_reader_with_json_array_yields_its_records(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(RECORDS).encode()))
    assert read_documents(tmp_path) == ["One", "Two"]


def test_corpus_reader_with_escaped_nul_in_record_removes_it(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "One\0"}))
    assert read_documents(tmp_path) == ["One"]


def test_corpus_reader_with_stray_quotes_that_span_rows_raises(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"One\n2\tTwo\n3\tThree"\n')
    with pytest.raises(UserError, match=r"data\.quotes"):
        read_documents(tmp_path)
    assert read_documents(tmp_path, quotes=False) == ['"One', "Two", 'Three"']


def test_corpus_reader_with_git_lfs_pointer_raises(tmp_path):
    (tmp_path / "a.txt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(UserError, match="git lfs pull"):
        read_documents(tmp_path)


@pytest.mark.parametrize(
    ("expected", "skipped"),
    [
        ("AA/wiki_00 AA/wiki_01", "README.md LICENSE"),
        ("en/c4-train.00000-of-01024.json", "README.md en/c4-validation.00000-of-00008.json"),
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl dataset_infos.json"),
        ("train/00.jsonl train/test.jsonl", "val.jsonl test.jsonl vocab.txt"),
        ("wiki.train.raw", "wiki.valid.raw wiki.test.raw"),
        ("0.jsonl 1.jsonl", "validation.jsonl"),
        ("contest.txt the-acid-test-of-time.txt the-great-train-robbery.txt", ""),
        ("Dev_Diary.txt Emma.txt license-plates.txt", "test.txt LICENSE-MIT.txt license.txt"),
        ("Dracula.txt Emma.txt night-train.txt", "turing-test.txt"),
        ("books/Emma.txt wiki/train.txt", "wiki/test.txt wiki/vocab.txt requirements.txt"),
        ("train/0.txt train/1.txt", "test/0.txt unsupervised/0.txt"),
        ("data/0.jsonl", "README.md data/README.md"),
        ("test/a.txt test/b.txt", ""),
        ("a/README.md b/README.md", ""),
    ],
)
def test_find_sources_with_published_layout_selects_training_split(tmp_path, expected, skipped):
    write_files(tmp_path, f"{expected} {skipped}")
    assert find_names(tmp_path) == expected.split()


def test_find_sources_with_relative_directory_selects_training_split(tmp_path, monkeypatch):
    write_files(tmp_path, "train/0.txt train/1.txt test/0.txt vocab.txt README.md")
    monkeypatch.chdir(tmp_path)
    assert [str(file.path) for file in find_sources(["."], DataConfig())[0].files] == ["train/0.txt", "train/1.txt"]


def test_find_evaluation_sources_with_several_splits_raises(tmp_path):
    write_files(tmp_path, "train.txt test.txt")
    with pytest.raises(UserError, match=r"several splits.*test\.txt"):
        find_evaluation_sources([str(tmp_path)], DataConfig())
    assert len(find_evaluation_sources([str(tmp_path / "test*")], DataConfig())[0].files) == 1


def test_find_sources_with_explicit_split_or_version_1_keeps_its_files(tmp_path):
    write_files(tmp_path, "README.md train.txt valid.0.txt valid.1.txt")
    assert find_names(tmp_path, "*.txt") == ["train.txt"]
    assert find_names(tmp_path, "valid*") == ["valid.0.txt", "valid.1.txt"]
    assert find_names(tmp_path, "README.md") == ["README.md"]
    assert len(find_names(tmp_path, split_version=1)) == 4


@pytest.mark.parametrize(
    "names", ["notes.txt wiki_00 wiki_01", "train.txt test.txt a.txt b.txt", "a.txt test/b.txt dev.txt"]
)
def test_find_sources_that_would_skip_most_of_a_directory_raises(tmp_path, names):
    write_files(tmp_path, names)
    with pytest.raises(UserError, match="Most of"):
        find_names(tmp_path)
