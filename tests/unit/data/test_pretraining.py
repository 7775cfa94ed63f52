"""Causal, masked and sentence-pair batches."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pretrain
from pretrain import UserError
from pretrain.config.objective import ObjectiveConfig
from pretrain.data.pretraining.masking import TokenMasker
from pretrain.data.pretraining.packing import build_causal_batch, build_encoder_batch
from pretrain.data.pretraining.sentence_pairs import IS_NEXT, NOT_NEXT
from pretrain.data.token_store.shards import END_MARKER, PAD_MARKER, SPLIT_MARKER, START_MARKER
from pretrain.data.tokenization.base import SpecialTokenIds
from pretrain.tasks.objectives.registry import create_objective
from pretrain.utils.batch import IGNORE_INDEX
from tests.support.corpus import generate_document, generate_sentences, read_segments
from tests.support.runs import TINY_OVERRIDES

CAUSAL = ObjectiveConfig(name="causal")
MASKED = ObjectiveConfig(name="masked")
WHOLE_WORD = ObjectiveConfig(name="masked", whole_word=True)
NEXT_SENTENCE = ObjectiveConfig(name="masked", next_sentence=True)
MIN_TEXT_ID = 7  # a trained tokenizer has 7 special tokens


def create_dataset(store, length, config, seed=0):
    return create_objective(config, store.tokenizer, length).create_dataset(store.get_shards("train"), seed)


def build_epoch(store, length, config):
    dataset = create_dataset(store, length, config)
    return dataset.build_rows(np.arange(dataset.row_count))


def unmask_tokens(batch):
    tokens = batch["tokens"].copy()
    rows, slots = np.nonzero(batch["targets"] != IGNORE_INDEX)
    tokens[rows, batch["target_positions"][rows, slots]] = batch["targets"][rows, slots]
    return tokens


def count_stored_ids(store):
    return Counter(token_id for ids, _ in read_segments(store, "train") for token_id in ids)


def prepare_documents(directory, documents, tokenizer_store, overrides=()):
    """Prepare a token store of `documents` with the tokenizer of `tokenizer_store`."""
    (directory / "a.txt").write_text("\n".join(documents))
    defaults = TINY_OVERRIDES | {"data.document": "line", "data.holdout": 0, "tokenizer.path": tokenizer_store.path}
    return pretrain.prepare("gpt2-tiny", directory / "a.txt", directory / "store", defaults | dict(overrides))


def iter_pairs(store, batch):
    """Yield the label and the ids of both texts of each sentence pair, and check its special tokens."""
    tokens = unmask_tokens(batch)
    special_ids = store.tokenizer.special_ids
    for row, slot in np.argwhere(batch["pair_labels"] != IGNORE_INDEX):
        start = batch["pair_starts"][row, slot]
        in_pair = batch["segments"][row] == batch["segments"][row, start]
        first, second = (tokens[row, in_pair & (batch["types"][row] == token_type)] for token_type in (0, 1))
        assert (tokens[row, start], batch["positions"][row, start]) == (special_ids.cls, 0)
        assert first[-1] == second[-1] == special_ids.sep
        yield batch["pair_labels"][row, slot], first[1:-1], second[:-1]


@st.composite
def draw_window(draw):
    """Draw a [1, length] window of a token stream, which may start and stop at any offset."""
    documents = draw(st.lists(st.lists(st.integers(MIN_TEXT_ID, 400), min_size=1, max_size=30), min_size=1, max_size=8))
    stream = []
    for ids in documents:
        stream += [START_MARKER, *ids, draw(st.sampled_from([END_MARKER, SPLIT_MARKER]))]
    start = draw(st.integers(0, len(stream) - 2))
    length = draw(st.integers(6, 64))
    return np.array([[*stream[start:], *[PAD_MARKER] * length][:length]])


def test_build_causal_batch_with_shared_special_id_shifts_targets_and_marks_padding():
    special_ids = SpecialTokenIds(bos=9, eos=9, cls=9, sep=9, pad=9, mask=None, unk=None)  # id 0 is a text token
    ids = np.array([[5, 0, END_MARKER, START_MARKER, 0, 7, SPLIT_MARKER, PAD_MARKER, PAD_MARKER]])
    batch = build_causal_batch(ids, special_ids)
    assert batch["tokens"].tolist() == [[5, 0, 9, 9, 0, 7, 9, 9]]
    assert batch["targets"].tolist() == [[0, 9, -1, 0, 7, -1, -1, -1]]
    assert batch["segments"].tolist() == [[1, 1, 1, 2, 2, 2, 2, 0]]
    assert batch["positions"].tolist() == [[0, 1, 2, 0, 1, 2, 3, 0]]


@given(draw_window())
def test_packing_any_window_preserves_documents(tokenizer, window):
    special_ids = tokenizer.special_ids
    causal = build_causal_batch(window, special_ids)
    encoder = build_encoder_batch(window, special_ids)
    runs = itertools.groupby(window[0].tolist(), lambda token_id: token_id >= 0)
    expected = [[special_ids.cls, *ids, special_ids.sep] for is_text, ids in runs if is_text]
    segment_ids = range(1, encoder["segments"].max() + 1)
    assert [encoder["tokens"][encoder["segments"] == segment].tolist() for segment in segment_ids] == expected
    targets = causal["targets"][0]
    next_ids = window[0, 1:]
    assert targets[targets >= MIN_TEXT_ID].tolist() == next_ids[next_ids >= 0].tolist()
    assert (targets == special_ids.eos).sum() == (next_ids == END_MARKER).sum()
    for batch in (causal, encoder):
        for segment in range(1, batch["segments"].max() + 1):
            positions = batch["positions"][batch["segments"] == segment]
            assert positions.tolist() == list(range(len(positions)))


@given(draw_window(), st.floats(0.01, 0.99), st.booleans(), st.integers(0, 2**64 - 1))
def test_mask_batch_on_any_row_masks_only_text_and_is_reversible(tokenizer, window, mask_rate, whole_word, key):
    batch = build_encoder_batch(window, tokenizer.special_ids)
    masker = TokenMasker(tokenizer, batch["tokens"].shape[1], mask_rate, whole_word)
    masked_batch = masker.mask_batch(batch, np.array([key], np.uint64))
    positions = masked_batch["target_positions"][masked_batch["targets"] != IGNORE_INDEX].tolist()
    assert (unmask_tokens(masked_batch) == batch["tokens"]).all()
    assert len(set(positions)) == len(positions)
    assert not tokenizer.is_special[batch["tokens"][0, positions]].any()
    assert whole_word or abs(len(positions) - mask_rate * (window >= 0).sum()) <= 1


@pytest.mark.parametrize("length", [8, 33, 256])
def test_causal_epoch_has_each_token_as_target_once(store, length):
    batch = build_epoch(store, length, CAUSAL)
    document_count = sum(marker == END_MARKER for _, marker in read_segments(store, "train"))
    expected = count_stored_ids(store) + Counter({store.tokenizer.special_ids.eos: document_count})
    assert Counter(batch["targets"][batch["targets"] != IGNORE_INDEX].tolist()) == expected
    assert (batch["segments"] == 0).sum() < length


@pytest.mark.parametrize("length", [8, 33, 256])
@pytest.mark.parametrize("config", [MASKED, NEXT_SENTENCE])
def test_masked_epoch_contains_each_token_or_counts_it_as_dropped(store, length, config):
    batch = build_epoch(store, length, config)
    tokens = unmask_tokens(batch)
    is_window_text = ~store.tokenizer.is_special[tokens]
    if config.next_sentence:
        for row, slot in np.argwhere(batch["pair_labels"] == NOT_NEXT):
            in_pair = batch["segments"][row] == batch["segments"][row, batch["pair_starts"][row, slot]]
            is_window_text[row] &= ~(in_pair & (batch["types"][row] == 1))
    else:
        assert not batch["dropped"].any()
    assert Counter(tokens[is_window_text].tolist()) <= count_stored_ids(store)
    assert is_window_text.sum() + batch["dropped"].sum() == count_stored_ids(store).total()


@pytest.mark.parametrize("config", [CAUSAL, MASKED, NEXT_SENTENCE])
@pytest.mark.parametrize("length", [9, 64, 700])
def test_rows_with_tiny_documents_do_not_exceed_max_segments(store, tmp_path, config, length):
    documents = [generate_document(seed, 3) if seed % 300 < 50 else "a" for seed in range(900)]
    dataset = create_dataset(prepare_documents(tmp_path, documents, store), length, config)
    assert dataset.build_rows(np.arange(2 * dataset.row_count))["segments"].max() <= dataset.max_segments_per_row


@pytest.mark.parametrize("config", [CAUSAL, WHOLE_WORD, NEXT_SENTENCE])
def test_row_depends_only_on_its_index(store, config):
    rows = np.array([5, 10**10, 0, 77])
    batch = create_dataset(store, 48, config).build_rows(rows)
    for index in range(len(rows)):
        single_row = create_dataset(store, 48, config).build_rows(rows[index : index + 1])
        assert all((single_row[name][0] == batch[name][index]).all() for name in batch)


@pytest.mark.parametrize(("config", "tolerance"), [(MASKED, 0.002), (WHOLE_WORD, 0.02)])
@pytest.mark.parametrize("length", [16, 128])
def test_masking_matches_configured_rates(store, config, tolerance, length):
    batch = create_dataset(store, length, config).build_rows(np.arange(200_000 // length))
    is_special = store.tokenizer.is_special
    is_target = batch["targets"] != IGNORE_INDEX
    targets = batch["targets"][is_target]
    input_ids = np.take_along_axis(batch["tokens"], batch["target_positions"], 1)[is_target]
    is_mask_token = input_ids == store.tokenizer.special_ids.mask
    assert is_target.sum() / (~is_special[unmask_tokens(batch)]).sum() == pytest.approx(0.15, abs=tolerance)
    assert (is_mask_token.mean(), (input_ids == targets).mean()) == pytest.approx((0.8, 0.1), abs=0.01)
    assert not is_special[targets].any()
    assert not is_special[input_ids[~is_mask_token]].any()


def test_whole_word_masking_selects_all_tokens_of_a_word(store):
    batch = build_epoch(store, 64, WHOLE_WORD)
    tokens = np.array(store.tokenizer.pieces, object)[unmask_tokens(batch)]
    is_target = np.zeros(tokens.shape, bool)
    np.put_along_axis(is_target, batch["target_positions"], batch["targets"] != IGNORE_INDEX, 1)
    is_same_word = np.vectorize(lambda left, right: left[-1].isalpha() and right[0].isalpha())
    continues_word = is_same_word(tokens[:, :-1], tokens[:, 1:])
    assert (is_target[:, :-1] == is_target[:, 1:])[continues_word].all()
    assert is_target[:, 1:][continues_word].sum() > 100


def test_masks_differ_for_each_row_epoch_and_seed(store, tmp_path):
    small_store = prepare_documents(tmp_path, [generate_document(0, 6)], store)
    tokens = [create_dataset(small_store, 256, MASKED, seed).build_rows(np.arange(20))["tokens"] for seed in (0, 0, 1)]
    assert (tokens[0] == tokens[1]).all()
    assert len(np.unique(np.concatenate(tokens[1:]), axis=0)) == 40


def test_sentence_pairs_are_adjacent_or_from_different_documents(store, tmp_path):
    # Each sentence ends with the index of its document. Shard and validation boundaries fall inside the documents.
    documents = [
        " ".join(f"{sentence[:-1]} {seed}{sentence[-1]}" for sentence in generate_sentences(seed, 500))
        for seed in range(3)
    ]
    sharded_store = prepare_documents(tmp_path, documents, store, {"data.holdout": 0.3, "data.shard_mb": 0.005})
    pair_counts = Counter()
    for label, *ids in iter_pairs(sharded_store, build_epoch(sharded_store, 96, NEXT_SENTENCE)):
        first, second = map(sharded_store.tokenizer.decode, ids)
        assert first[-1] in ".!?"
        assert second[0] == " " and second[1:2] == second[1:2].upper()
        document_indices = [set(filter(str.isdigit, text)) for text in (first, second)]
        if label == IS_NEXT:
            assert any((first + second).strip("\ufffd") in text for text in documents)
        elif all(document_indices):
            assert document_indices[0] != document_indices[1]
        pair_counts[label, all(document_indices)] += 1
    assert min(pair_counts[IS_NEXT, True], pair_counts[NOT_NEXT, True]) > 40


@pytest.mark.parametrize("sentence_count", [3, 200])
def test_sentence_pair_label_is_independent_of_lengths_and_punctuation(store, tmp_path, sentence_count):
    documents = [generate_document(seed, sentence_count) for seed in range(1200 // sentence_count)]
    pair_store = prepare_documents(tmp_path, documents, store)
    batch = create_dataset(pair_store, 128, NEXT_SENTENCE).build_rows(np.arange(3000))
    punctuation_ids = [pair_store.tokenizer.encode(character)[0] for character in ".!?"]
    features = [
        (label, len(first), len(second), second[-1] in punctuation_ids)
        for label, first, second in iter_pairs(pair_store, batch)
    ]
    labels, first_lengths, second_lengths, ends_sentence = np.array(features).T
    assert labels.mean() == pytest.approx(0.5, abs=0.02)
    assert all(abs(np.corrcoef(labels, lengths)[0, 1]) < 0.04 for lengths in (first_lengths, second_lengths))
    assert abs(ends_sentence[labels == IS_NEXT].mean() - ends_sentence[labels == NOT_NEXT].mean()) < 0.05
    assert ((batch["pair_labels"] != IGNORE_INDEX).sum(1) > 1).mean() > 0.3
    if sentence_count == 200:
        assert (batch["positions"][:, -1] == 127).mean() > 0.3


@pytest.mark.parametrize(
    "documents",
    [[generate_document(0, 300)], [generate_document(seed, 1) for seed in range(300)]],
    ids=["one_document", "one_sentence_each"],
)
def test_validate_dataset_without_sentence_pairs_raises(store, tmp_path, documents):
    dataset = create_dataset(prepare_documents(tmp_path, documents, store), 64, NEXT_SENTENCE)
    with pytest.raises(UserError, match="Only 0% of this text forms sentence pairs"):
        create_objective(NEXT_SENTENCE, store.tokenizer, 64).validate_dataset(dataset)
