"""Text that is in the training split is not in the validation split."""

import numpy as np
import pytest

import pretrain
from pretrain.config.run import load_config
from pretrain.data.token_store import holdout, overlap
from pretrain.data.token_store.corpus import open_corpus
from pretrain.data.token_store.overlap import ValidationIndex
from pretrain.data.token_store.shards import END_MARKER, START_MARKER, ShardArrays, ShardWriter
from pretrain.utils.progress import ignore_progress
from tests.support.corpus import generate_document, read_segments, read_texts

MIN_COPY_LENGTH = 31


def collect_ngrams(sequences):
    return {tuple(ids[start : start + MIN_COPY_LENGTH]) for ids in sequences for start in range(len(ids) - 30)}


def write_shard(prefix, documents):
    """Each multiple of 10 starts a sentence, and the hash of a document is its first token divided by 1,000."""
    tokens = np.concatenate([[START_MARKER, *ids, END_MARKER] for ids in documents])
    sentences = np.flatnonzero((tokens % 10 == 0) & (np.roll(tokens, 1) >= 0))
    hashes = np.array([ids[0] // 1000 for ids in documents])
    with ShardWriter(prefix, 60_000) as writer:
        writer.append_arrays(ShardArrays(tokens, sentences, np.flatnonzero(tokens == START_MARKER), hashes))
        writer.finish_files()
    return writer.shard


@pytest.mark.parametrize("seed", range(12))
def test_remove_overlap_with_random_copies_removes_them_and_keeps_indices_valid(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(overlap, "SCAN_LENGTH", 64)
    monkeypatch.setattr(overlap, "MAX_VALIDATION_TOKENS", 2500 if seed % 2 else 10_000)
    rng = np.random.default_rng(seed)
    documents = [np.arange(300) + 1000 * index for index in range(10)]
    starts = rng.integers(0, 270, 6).tolist()
    copies = [ids[start : start + rng.integers(31, 90)] for ids, start in zip(documents[:6], starts, strict=True)]
    copies = [ids for ids in copies if len(ids) >= MIN_COPY_LENGTH]
    train = write_shard(tmp_path / "train", [[*[50_000] * rng.integers(2, 20), *ids] for ids in copies])
    validation = write_shard(tmp_path / "heldout", documents)

    index = ValidationIndex([validation])
    shard = index.remove_overlap(validation, index.find_overlap([train]), tmp_path / "filtered")
    tokens = shard.decode_tokens(shard.read_tokens(0, shard.token_count))
    assert not np.isin(np.concatenate(copies), tokens).any()
    assert np.isin(documents[7], tokens).all()
    assert (documents[9][0] in tokens) == (seed % 2 == 0)
    segments = shard.load_array("segments")[:]
    assert segments.tolist() == np.flatnonzero(tokens == START_MARKER).tolist()
    assert shard.load_array("documents")[:].tolist() == (tokens[segments + 1] // 1000).tolist()
    expected_sentences = np.flatnonzero((tokens % 10 == 0) & (np.roll(tokens, 1) >= 0))
    assert shard.load_array("sentences")[:].tolist() == expected_sentences.tolist()


@pytest.mark.parametrize("separator", [". ", "。", "\n", " "])
def test_split_document_with_prefix_yields_mostly_the_same_chunks(separator):
    rng = np.random.default_rng(0)
    text = separator.join(map(str, rng.integers(10**15, size=20_000)))
    original, shifted = (set(holdout._split_document([document])) for document in (text, text[-1500:] + text))
    assert len(original & shifted) > 0.85 * len(original)


@pytest.mark.parametrize("edit", [("", ""), ("river stone", "river")], ids=["prefixed", "edited"])
def test_prepare_with_near_copy_in_another_source_keeps_trained_text_out_of_validation(tmp_path, store, edit):
    book = generate_document(0, 3000)
    (tmp_path / "a.txt").write_text(book + generate_document(4, 1500))
    (tmp_path / "b.txt").write_text(generate_document(2, 50) + book.replace(*edit))
    overrides = {"tokenizer.path": store.path, "data.holdout": 0.2}
    new_store = pretrain.prepare("gpt2-tiny", [tmp_path / "a.txt", tmp_path / "b.txt"], tmp_path / "store", overrides)
    train, validation = ([ids for ids, _ in read_segments(new_store, split)] for split in ("train", "heldout"))
    assert sum(map(len, validation)) > (0.1 if edit == ("", "") else 0.02) * sum(map(len, train))
    assert collect_ngrams(validation).isdisjoint(collect_ngrams(train))


def test_open_corpus_with_version_1_reference_keeps_the_split_of_its_sources_only(tmp_path, store):
    paths = [tmp_path / "new.txt", tmp_path / "old.txt"]
    for seed, path in enumerate(paths):
        path.write_text(generate_document(seed, 1000))
    overrides = {"tokenizer.path": store.path, "data.holdout": 0.2}
    reference = pretrain.prepare("gpt2-tiny", paths[1], tmp_path / "old", overrides, split_version=1)
    arguments = (paths, *load_config("gpt2-tiny", overrides), tmp_path / "store", ignore_progress)
    for reference_store in (reference.path, None):  # A resumed run need not name the reference again.
        new_store = open_corpus(*arguments, reference_store=reference_store)[0].stores[0]
        assert new_store.source_versions == [2, 1]
        expected = read_texts(reference)
        assert read_texts(new_store)[-len(expected) :] == expected


def test_preview_with_stores_that_split_one_file_differently_raises(tmp_path, store, corpus):
    overrides = {"tokenizer.path": store.path, "data.holdout": 0}
    other_store = pretrain.prepare("gpt2-tiny", corpus / "000.txt", tmp_path / "store", overrides)
    with pytest.raises(pretrain.UserError, match=r"both contain .*000\.txt"):
        pretrain.preview("gpt2-tiny", [store.path, other_store.path])


def test_prepare_with_short_document_held_out_of_one_source_only_removes_it(tmp_path, store):
    """The threshold of a small source is raised until it holds out a document."""
    lines = [f"river {index}" for index in range(1000)]
    lines.sort(key=holdout._hash_text)
    (tmp_path / "a.txt").write_text("\n".join(lines))
    (tmp_path / "b.txt").write_text("\n".join(lines[-3:]))
    overrides = {"tokenizer.path": store.path, "data.document": "line"}
    new_store = pretrain.prepare("gpt2-tiny", [tmp_path / "a.txt", tmp_path / "b.txt"], tmp_path / "store", overrides)
    validation = set(read_texts(new_store, "heldout"))
    assert validation and validation.isdisjoint(read_texts(new_store))
