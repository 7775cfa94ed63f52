"""Building, resuming and validating token stores."""

import json
import os
import random
import shutil
import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import pretrain
from pretrain import UserError
from pretrain.config.data import DataConfig, TokenizerConfig
from pretrain.data.readers.discovery import find_sources
from pretrain.data.token_store import holdout, tokenizer_sample
from pretrain.data.token_store.prepare import (
    StoreSpec,
    commit_store,
    load_shard_plan,
    plan_shard_jobs,
    prepare_store,
    run_shard_job,
)
from pretrain.data.token_store.shard_writer import ShardTokenizer
from pretrain.data.token_store.shards import END_MARKER, SPLIT_MARKER, Shard
from pretrain.data.token_store.store import TokenStore
from pretrain.distributed.directory_lock import lock_directory
from tests.support.corpus import generate_document, read_segments, read_texts, write_corpus
from tests.support.runs import TINY_OVERRIDES, read_directory


def prepare_tiny(data, output_directory, overrides=(), **options):
    return pretrain.prepare("gpt2-tiny", data, output_directory, TINY_OVERRIDES | dict(overrides), **options)


@given(st.lists(st.text("ab \n", max_size=40)), st.sampled_from([(1, 5), (2, 3)]))
def test_split_document_with_any_fragmentation_yields_same_chunks(fragments, version_and_min_length):
    version, min_length = version_and_min_length
    with mock.patch.multiple(holdout, CHUNK_LENGTH=5, MAX_CHUNK_LENGTH=10):
        chunks = list(holdout._split_document(fragments, version))
        assert chunks == list(holdout._split_document(["".join(fragments)], version))
    assert "".join(chunks) == "".join(fragments) or (not chunks and "".join(fragments).isspace())
    assert all(0 < len(chunk) <= 10 for chunk in chunks) and all(len(chunk) >= min_length for chunk in chunks[:-1])


@pytest.mark.parametrize("separator", ["。\n", "。"], ids=["lines", "no whitespace"])
def test_prepare_with_text_without_spaces_splits_it_losslessly(tmp_path, separator):
    rng = np.random.default_rng(0)
    words = ["".join(map(chr, rng.integers(0x4E00, 0x4E40, 2))) for _ in range(60)]
    text = separator.join("".join(rng.choice(words, 9)) for _ in range(6000))
    (tmp_path / "a.txt").write_text(text)
    store = prepare_tiny(tmp_path / "a.txt", tmp_path / "store", {"data.holdout": 0.2})
    train = read_texts(store, "train")
    validation = read_texts(store, "heldout")
    assert validation and "".join(sorted(train + validation, key=text.index)) == text
    assert sum(len(ids) for ids, _ in read_segments(store, "train")) < 0.8 * len("".join(train))


def test_sample_text_with_many_small_files_reaches_requested_size(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_sample, "SAMPLE_FILE_COUNT", 5)
    sources = find_sources([str(write_corpus(tmp_path, 200))], DataConfig())
    assert sum(map(len, tokenizer_sample.sample_text(sources, [0], DataConfig(), 40_000))) >= 40_000


def test_store_splits_are_disjoint_and_contain_all_text(store, corpus):
    train = read_texts(store, "train")
    validation = read_texts(store, "heldout")
    originals = [path.read_text() for path in corpus.iterdir()]
    assert sum(map(len, train + validation)) == sum(map(len, originals))
    assert all(any(text in original for original in originals) for text in train + validation)
    assert validation and not any(text in other for text in validation for other in train)
    ends = [end for split in ("train", "heldout") for _, end in read_segments(store, split)]
    assert ends.count(END_MARKER) == len(originals)


@pytest.mark.parametrize(("sentence_count", "fraction"), [(20_000, 0.1), (400, 1e-6)])
def test_prepare_with_single_file_fills_both_splits(tmp_path, store, sentence_count, fraction):
    (tmp_path / "a.txt").write_text(generate_document(0, sentence_count))
    new_store = prepare_tiny(
        tmp_path / "a.txt", tmp_path / "store", {"data.holdout": fraction, "tokenizer.path": store.path}
    )
    train, validation = (sum(map(len, read_texts(new_store, split))) for split in ("train", "heldout"))
    assert 0.05 < validation / train < (0.17 if fraction == 0.1 else 0.5)
    assert SPLIT_MARKER in [end for _, end in read_segments(new_store, "heldout") + read_segments(new_store, "train")]


def test_prepare_with_duplicate_documents_assigns_them_to_one_split(tmp_path, store):
    (tmp_path / "a.txt").write_text("\n".join(generate_document(seed % 100, 2) for seed in range(400)))
    new_store = prepare_tiny(
        tmp_path / "a.txt", tmp_path / "store", {"data.document": "line", "tokenizer.path": store.path}
    )
    assert len(read_texts(new_store, "heldout")) > 8 and set(read_texts(new_store, "heldout")).isdisjoint(
        read_texts(new_store)
    )


def test_prepare_with_moved_corpus_keeps_fingerprints(store, corpus, tmp_path):
    moved_corpus = shutil.copytree(corpus, tmp_path / "moved")
    assert prepare_tiny(moved_corpus, tmp_path / "store").fingerprints == store.fingerprints
    assert prepare_tiny(moved_corpus, shutil.copytree(store.path, tmp_path / "copy")).fingerprints == store.fingerprints


def edit_in_place(directory):
    path = directory / "003.txt"
    old_stat = path.stat()
    path.write_bytes(path.read_bytes()[:-1] + b"_")
    os.utime(path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (edit_in_place, {}, "003.txt was edited"),
        (lambda directory: (directory / "new.txt").write_text("new"), {}, "new.txt was added"),
        (lambda directory: (directory / "003.txt").unlink(), {}, "003.txt was removed"),
        (id, {"data.document": "line"}, "data.document was file and is now line"),
        (id, {"tokenizer.vocab_size": 400}, "tokenizer.vocab_size was 401"),
    ],
)
def test_prepare_with_changed_input_raises_and_keeps_store(tmp_path, change, overrides, message):
    directory = write_corpus(tmp_path / "text", 6)
    expected = read_directory(prepare_tiny(directory, tmp_path / "store").path)
    change(directory)
    with pytest.raises(UserError, match=message):
        prepare_tiny(directory, tmp_path / "store", overrides)
    assert read_directory(tmp_path / "store") == expected


def save_word_tokenizer(path, words):
    vocabulary = {word: index for index, word in enumerate(["</s>", "<unk>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_tokens(["added"])
    tokenizer.save(str(path))
    return {"tokenizer.path": path}


def test_prepare_with_different_tokenizer_at_same_path_raises(tmp_path):
    (tmp_path / "a.txt").write_text("a b")
    prepare_tiny(tmp_path / "a.txt", tmp_path / "store", save_word_tokenizer(tmp_path / "t.json", "ab"))
    with pytest.raises(UserError, match="a different tokenizer"):
        prepare_tiny(tmp_path / "a.txt", tmp_path / "store", save_word_tokenizer(tmp_path / "t.json", "ba"))


@pytest.mark.parametrize("vocab_size", [65_533, 65_534, 70_000])
def test_store_with_ids_near_uint16_limit_round_trips(tmp_path, vocab_size):
    overrides = save_word_tokenizer(tmp_path / "t.json", [f"w{index}" for index in range(2, vocab_size - 1)])
    ids = [index for index in (2, 32_768, 65_531, 65_535, 65_536) if index < vocab_size - 1]
    (tmp_path / "a.txt").write_text(" ".join(f"w{index}" for index in ids) + " added")
    assert read_segments(prepare_tiny(tmp_path / "a.txt", tmp_path / "store", overrides), "train") == [
        ([*ids, vocab_size - 1], END_MARKER)
    ]


def test_store_with_corrupt_files_raises(store, tmp_path):
    copy = shutil.copytree(store.path, tmp_path / "store")
    path = next(copy.glob("shards/*/train.tokens"))
    path.write_bytes(path.read_bytes()[:10] + b"\x00\x70" + path.read_bytes()[12:])
    with pytest.raises(UserError, match="wrong checksum"):
        read_segments(TokenStore(copy), "train")
    unchecked_shard = replace(TokenStore(copy).get_shards("train")[0][0], has_checksums=False)
    with pytest.raises(UserError, match="outside its vocabulary"):
        unchecked_shard.decode_tokens(unchecked_shard.read_tokens(0, 10))
    os.truncate(path, 20)
    with pytest.raises(UserError, match="truncated"):
        TokenStore(copy).get_shards("train")
    (copy / "store.json").write_text('{"version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        TokenStore(copy)


@pytest.mark.parametrize("one_file", [False, True])
def test_prepare_after_interruption_keeps_completed_shards(tmp_path, corpus, one_file):
    if one_file:
        lines = [json.dumps({"text": path.read_text()}) for path in corpus.iterdir()]
        corpus = tmp_path / "all.jsonl"
        corpus.write_text("\n".join(lines))
    overrides = {"data.shard_mb": 0.01}
    write_shard = ShardTokenizer._write_shard
    written_names = []

    def interrupt_third_write(self, directory, chunks):
        written_names.append(directory.name)
        record = write_shard(self, directory, chunks)
        if len(written_names) == 3:
            raise KeyboardInterrupt
        return record

    with mock.patch.object(ShardTokenizer, "_write_shard", interrupt_third_write):
        with pytest.raises(KeyboardInterrupt):
            prepare_tiny(corpus, tmp_path / "store", overrides)
        with pytest.raises(UserError, match="not a complete token store"):
            TokenStore(tmp_path / "store")
        prepare_tiny(corpus, tmp_path / "store", overrides)
    assert [written_names.count(name) for name in written_names[:3]] == [1, 1, 2]
    assert read_directory(tmp_path / "store") == read_directory(
        prepare_tiny(corpus, tmp_path / "uninterrupted", overrides).path
    )


def test_prepare_after_fixing_invalid_line_keeps_completed_shards(tmp_path, store):
    directory = write_corpus(tmp_path / "text")
    overrides = {"data.shard_mb": 0.01, "tokenizer.path": store.path}
    (directory / "z.jsonl").write_text(json.dumps({"text": generate_document(0, 400)}) + "\n{oops\n")
    with pytest.raises(UserError, match=r"z\.jsonl, line 2"):
        prepare_tiny(directory, tmp_path / "store", overrides)
    completed_mtimes = {path: path.stat().st_mtime_ns for path in (tmp_path / "store").glob("shards/*/shard.json")}
    (directory / "z.jsonl").write_text(json.dumps({"text": generate_document(0, 400)}))
    prepare_tiny(directory, tmp_path / "store", overrides)
    assert sum(path.exists() and path.stat().st_mtime_ns == mtime for path, mtime in completed_mtimes.items()) >= 4


def test_prepare_with_large_document_uses_bounded_memory(tmp_path, store, monkeypatch):
    monkeypatch.setattr("pretrain.data.token_store.shard_writer.THREAD_COUNT", 1)
    peaks = []
    for copies in (4, 24):
        (tmp_path / "a.txt").write_text(generate_document(0, 25_000) * copies)  # About 1 MB per copy.
        tracemalloc.start()
        prepare_tiny(tmp_path / "a.txt", tmp_path / f"store{copies}", {"tokenizer.path": store.path})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_prepare_with_empty_documents_and_bad_bytes_logs_counts(tmp_path, store, caplog):
    for name, content in {"a.txt": b"caf\xe9", "b.txt": b"", "c.jsonl": b'{"text": null}\n{"text": " "}'}.items():
        (tmp_path / name).write_bytes(content)
    prepare_tiny(tmp_path, tmp_path / "store", {"tokenizer.path": store.path, "data.bad_bytes": "replace"})
    assert "skipped 3 empty document" in caplog.text and "replaced 1 undecodable" in caplog.text


def test_prepare_with_blank_source_or_foreign_directory_raises(tmp_path, corpus):
    (tmp_path / "a.txt").write_text(" \n")
    with pytest.raises(UserError, match="contains no text"):
        prepare_tiny(tmp_path / "a.txt", tmp_path / "store")
    with pytest.raises(UserError, match="already contains other files"):
        prepare_tiny(corpus, tmp_path)
    (tmp_path / "shards").mkdir()
    with pytest.raises(UserError, match="already contains other files"):
        prepare_tiny(corpus, tmp_path)
    assert list(read_directory(tmp_path)) == ["a.txt"]


@pytest.mark.parametrize("seed", [0, 1])
def test_shard_jobs_run_separately_in_any_order_build_same_store(tmp_path, corpus, store, seed):
    for name in ("large.txt", "duplicate.txt"):
        (tmp_path / name).write_text(generate_document(0, 2000).replace(". ", ".\n"))
    data_config = DataConfig(shard_mb=0.01, document="line", holdout=0.1)
    configs = (data_config, TokenizerConfig(path=str(store.path)))
    sources = find_sources([str(corpus), str(tmp_path / "*.txt")], data_config)
    expected = prepare_store(sources, tmp_path / "expected", *configs)

    directory = tmp_path / "store"
    write_shard = ShardTokenizer._write_shard
    with (
        lock_directory(directory, "store.json", "shards"),
        mock.patch.object(ShardTokenizer, "_write_shard", autospec=True, side_effect=write_shard) as spy,
    ):
        plan_shard_jobs(StoreSpec(sources, directory, *configs), worker_count=3)
        jobs = load_shard_plan(directory).jobs
        assert [job.offset for job in jobs if job.source_index == 1] == [0, 1, 2]
        for job in random.Random(seed).sample(jobs, len(jobs)):
            run_shard_job(load_shard_plan(directory), job)  # Each worker knows only what is on disk.
        shard_count = len(list(expected.path.glob("shards/*/shard.json")))
        assert spy.call_count == shard_count
        commit_store(load_shard_plan(directory))
        assert spy.call_count == shard_count
    assert read_directory(directory) == read_directory(expected.path)
    assert sorted(path.name for path in directory.iterdir()) == [".pretrain-lock", "shards", "store.json", "tokenizer"]


def test_load_shard_plan_with_edited_input_raises(tmp_path, store):
    directory = write_corpus(tmp_path / "text", 6)
    sources = find_sources([str(directory)], DataConfig())
    plan_shard_jobs(StoreSpec(sources, tmp_path, DataConfig(), TokenizerConfig(path=str(store.path))))
    edit_in_place(directory)
    with pytest.raises(UserError, match=r"plan\.json is out of date.*003\.txt was edited"):
        load_shard_plan(tmp_path)


def test_shard_serialization_uses_stored_keys():
    shard = Shard("prefix", 100, token_count=9, sentence_count=3, segment_count=2, max_segment_density=1)
    record = {"tokens": 9, "sentences": 3, "passages": 2, "densest": 1}
    assert list(shard.to_dict().items()) == list(record.items())
    assert Shard.from_dict(record, "prefix", 100) == shard
