"""Detection of corrupt token stores, and of input files that change while they are tokenized."""

import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import pretrain
from pretrain import UserError
from pretrain.data.token_store import checksums, shards
from pretrain.data.token_store.checksums import BLOCK_BYTES, CorruptStoreError
from pretrain.data.token_store.shard_writer import ShardTokenizer
from pretrain.data.token_store.shards import ShardArrays, ShardWriter, clear_mapped_files
from pretrain.data.token_store.store import TokenStore
from tests.support.corpus import read_texts, write_corpus

TOKENS = np.random.default_rng(0).integers(0, 1000, 200_000)
SENTENCES = np.arange(5, len(TOKENS), 7)


def write_shard(directory, split="train"):
    with ShardWriter(directory / split, 1000) as writer:
        for start, stop in [(0, 777), (777, len(TOKENS))]:
            sentences = SENTENCES[(start <= SENTENCES) & (stop > SENTENCES)] - start
            writer.append_arrays(ShardArrays(TOKENS[start:stop], sentences, np.array([0]), np.array([start])))
        writer.finish_files()
    return writer.shard


def flip_bit(path, offset, bit=0):
    with path.open("r+b") as file:
        file.seek(offset)
        value = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([value ^ 1 << bit]))


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "bucket"])
def test_read_tokens_with_flipped_bit_raises_only_for_its_block(tmp_path, monkeypatch, is_remote):
    shard, rng, path = write_shard(tmp_path), np.random.default_rng(1), tmp_path / "train.tokens"
    monkeypatch.setattr(shards, "read_byte_range", lambda _, start, stop: path.read_bytes()[start:stop])
    read_tokens = shard._download_tokens if is_remote else lambda start, stop: shard.read_tokens(start, stop - start)
    for index in [0, len(TOKENS) - 1, *rng.integers(len(TOKENS), size=20).tolist()]:
        np.testing.assert_array_equal(read_tokens(0, len(TOKENS)), TOKENS)
        flip_bit(path, 2 * index)
        with pytest.raises(CorruptStoreError, match=r"train\.tokens is corrupt"):
            read_tokens(max(index - int(rng.integers(3000)), 0), index + 1)
        start = (index + 50_000) % 190_000
        np.testing.assert_array_equal(read_tokens(start, start + 1025), TOKENS[start : start + 1025])
        flip_bit(path, 2 * index)


def test_index_array_with_flipped_bit_raises_or_gives_the_right_value(tmp_path):
    shard, rng, error_count = write_shard(tmp_path), np.random.default_rng(2), 0
    # A binary search reads the middle element first.
    for index in [len(SENTENCES) // 2] * 30 + rng.integers(len(SENTENCES), size=30).tolist():
        offset, bit = 8 * index + int(rng.integers(8)), int(rng.integers(8))
        flip_bit(tmp_path / "train.sentences", offset, bit)
        clear_mapped_files()
        for key in (index, index - len(SENTENCES), slice(index, index + 2)):
            with pytest.raises(CorruptStoreError):
                shard.load_array("sentences")[key]
        for start in rng.integers(len(TOKENS), size=10).tolist():
            try:
                indices = shard.load_array("sentences").searchsorted((start, start + 128))
                np.testing.assert_array_equal(indices, SENTENCES.searchsorted((start, start + 128)))
            except CorruptStoreError:
                error_count += 1
        flip_bit(tmp_path / "train.sentences", offset, bit)
    assert 0 < error_count < 600


def test_shard_reads_hash_only_the_blocks_that_they_touch(tmp_path):
    shard = write_shard(tmp_path)
    shard.read_tokens(0, 0)
    with mock.patch.object(checksums, "xxh3_64_intdigest", wraps=checksums.xxh3_64_intdigest) as spy:
        shard.read_tokens(100_000, 1025)
        shard.load_array("sentences").searchsorted(100_000)
    assert 0 < sum(len(call.args[0]) for call in spy.call_args_list) <= 4 * BLOCK_BYTES


def test_read_tokens_with_files_of_another_split_raises(tmp_path):
    shard = write_shard(tmp_path, "heldout")
    for path in list(tmp_path.iterdir()):
        path.rename(path.with_stem("train"))
    with pytest.raises(CorruptStoreError):
        replace(shard, prefix=str(tmp_path / "train")).read_tokens(0, 1)


@pytest.mark.parametrize("suffix", ["tokens", "sentences", "passages", "documents", "checksums"])
def test_preview_with_zeroed_array_raises(store, tmp_path, suffix):
    copy = shutil.copytree(store.path, tmp_path / "store")
    path = next(copy.glob(f"shards/*/train.{suffix}"))
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(CorruptStoreError):
        pretrain.preview("bert-tiny", copy)


def test_token_store_with_edited_shard_entry_raises(store, tmp_path):
    path = shutil.copytree(store.path, tmp_path / "store") / "store.json"
    path.write_text(path.read_text().replace('"densest": ', '"densest": 1'))
    with pytest.raises(CorruptStoreError, match=r"store\.json"):
        TokenStore(path.parent)


@pytest.mark.parametrize("shard_mb", [0.002, 128])
def test_prepare_with_file_changed_after_hashing_raises_and_keeps_none_of_its_text(tmp_path, store, shard_mb):
    path = write_corpus(tmp_path / "text", 4) / "000.txt"
    original, write_shards = path.read_text(), ShardTokenizer.write_shards
    overrides = {"tokenizer.path": store.path, "data.shard_mb": shard_mb, "data.holdout": 0}

    def edit_then_write(*arguments):
        path.write_text(original.replace("river", "xxxxx"))
        return write_shards(*arguments)

    with (
        mock.patch.object(ShardTokenizer, "write_shards", edit_then_write),
        pytest.raises(UserError, match=r"000\.txt changed while"),
    ):
        pretrain.prepare("gpt2-tiny", path.parent, tmp_path / "store", overrides)
    path.write_text(original)
    assert read_texts(pretrain.prepare("gpt2-tiny", path.parent, tmp_path / "store", overrides))[0] == original
