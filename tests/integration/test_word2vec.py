"""Word2Vec training, evaluation, export and retrieval."""

import math
import random
import statistics
import struct

import jax
import numpy as np
import pytest
from scipy.special import log_expit

import pretrain
from pretrain import UserError
from pretrain.config.objective import ObjectiveConfig
from pretrain.data.pretraining.word2vec import SHARED_NEGATIVE_COUNT
from pretrain.data.token_store.store import TokenStore
from pretrain.tasks.objectives.registry import create_objective
from tests.support.runs import get_metric_values, train_tiny

TOPICS = [["cat", "dog", "hen", "cow", "fox", "кінь"], ["car", "bus", "van", "cab", "tram", "sled"]]
WORD2VEC_OVERRIDES = {
    "model.layers": 0,
    "model.width": 16,
    "model.dropout": 0,
    "data.document": "line",
    "log_every": 50,
}
WORD2VEC_OVERRIDES |= {
    "steps": 200,
    "eval_every": 200,
    "checkpoint.every": 200,
    "optimizer.learning_rate": 0.05,
    "objective.subsample": 0,
}


@pytest.fixture(scope="module")
def text_file(tmp_path_factory):
    rng = random.Random(0)
    path = tmp_path_factory.mktemp("words") / "a.txt"
    lines = [" the, ".join(rng.choices(TOPICS[line % 2], k=9)).title() + f" rare{line}." for line in range(600)]
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def run(text_file, tmp_path_factory):
    return train_tiny("word2vec", text_file, tmp_path_factory.mktemp("run"), WORD2VEC_OVERRIDES)


def build_batch(run, row_count, **overrides):
    store = TokenStore(run.store_directory)
    objective = create_objective(ObjectiveConfig(**overrides), store.tokenizer, 32)
    return objective, objective.create_dataset(store.get_shards("train"), 0).build_rows(np.arange(row_count))


def test_word2vec_after_training_clusters_words_by_topic(run, text_file, tmp_path):
    for trained_run in (run, train_tiny("word2vec-cbow", text_file, tmp_path, WORD2VEC_OVERRIDES, device_count=2)):
        model = pretrain.load(trained_run)
        assert set(model.tokenizer.pieces) == {"<unk>", "</s>", "the", *TOPICS[0], *TOPICS[1]}
        vectors = model.token_vectors()[model.tokenizer.encode(" ".join(TOPICS[0] + TOPICS[1]))]
        cosines = np.corrcoef(vectors)
        assert min(cosines[:6, :6].min(), cosines[6:, 6:].min()) > cosines[:6, 6:].max()
        assert get_metric_values(trained_run, "eval_loss")[-1] < 6 * np.log(2)


@pytest.mark.parametrize("name", ["skip_gram", "cbow"])
def test_word2vec_loss_matches_reference_loop(name, run):
    objective, batch = build_batch(run, 3, name=name, window=3, subsample=0.01)
    model = pretrain.load(run)
    inputs = model.token_vectors()
    outputs = np.asarray(model.weights["output.weight"])
    losses = []
    for row, (words, segments, negatives) in enumerate(
        zip(*map(batch.get, ("targets", "segments", "negatives")), strict=True)
    ):
        max_distances = np.maximum(batch["behind"][row], batch["ahead"][row])
        for position in np.flatnonzero(segments):
            context = [
                words[index]
                for index in range(32)
                if 0 < abs(index - position) <= max_distances[position] and segments[index] == segments[position]
            ]
            if name == "skip_gram":
                pairs = [(inputs[words[position]], word) for word in context]
            else:
                pairs = [(inputs[context].mean(0), words[position])] if context else []
            losses += [-log_expit(x @ outputs[y]) - 5 * log_expit(-outputs[negatives] @ x).mean() for x, y in pairs]
    assert objective.compute_metric_counts(batch)["word_loss"] == len(losses) > 9
    assert jax.jit(objective.compute_metric_sums)(model.module, batch, None)["word_loss"] == pytest.approx(
        sum(losses), rel=1e-5
    )


def test_word2vec_subsampling_and_negatives_follow_expected_distributions(run):
    full_batch, subsampled_batch = (
        build_batch(run, 1500, name="cbow", subsample=threshold)[1] for threshold in (0, 0.02)
    )
    full_counts, subsampled_counts = (
        np.bincount(batch["targets"][batch["targets"] >= 0], minlength=15)[2:]
        for batch in (full_batch, subsampled_batch)
    )
    ratio = 0.02 * full_counts.sum() / full_counts
    np.testing.assert_allclose(subsampled_counts / full_counts, np.minimum(ratio**0.5 + ratio, 1), atol=0.03)
    negative_frequencies = np.bincount(full_batch["negatives"].ravel()) / (1500 * SHARED_NEGATIVE_COUNT)
    np.testing.assert_allclose(negative_frequencies, [0, 0, *full_counts**0.75 / (full_counts**0.75).sum()], atol=0.005)
    assert set(full_batch["ahead"].ravel()) == {0, 1, 2, 3, 4, 5}


def read_word2vec(path):
    """Parse the word2vec format, independently of the exporter."""
    vectors = {}
    with path.open("rb") as file:
        word_count, width = map(int, file.readline().split())
        for _ in range(word_count):
            word = b"".join(iter(lambda: file.read(1) or b" ", b" ")).decode()
            if path.suffix == ".bin":
                vectors[word] = np.array(struct.unpack(f"<{width}f", file.read(4 * width)), np.float32)
                assert file.read(1) == b"\n"
            else:
                vectors[word] = np.array([float(number) for number in file.readline().split()], np.float32)
        assert file.read() == b""
    return vectors


def compute_cosine(first, second):
    return math.sumprod(first.tolist(), second.tolist()) / (math.hypot(*first) * math.hypot(*second))


def solve_analogy(vectors, first, second, third):
    """Apply the 3CosAdd rule, written as a sum of cosines."""

    def compute_score(word):
        cosines = [compute_cosine(vectors[word], vectors[query_word]) for query_word in (first, second, third)]
        return cosines[1] - cosines[0] + cosines[2]

    return max(vectors.keys() - {first, second, third}, key=compute_score)


@pytest.mark.parametrize("name", ["vectors.txt", "vectors.bin"])
def test_word2vec_export_in_independent_reader_gives_same_scores(name, run, tmp_path):
    vectors = read_word2vec(pretrain.export(run, tmp_path / name, "word2vec"))
    model = pretrain.load(run)
    assert list(vectors) == list(model.tokenizer.pieces[2:])
    np.testing.assert_array_equal(list(vectors.values()), model.token_vectors()[2:])
    with pytest.raises(UserError, match="exists"):
        pretrain.export(run, tmp_path / name, "word2vec")

    rng = random.Random(0)
    words = [*TOPICS[0], *TOPICS[1], "Cat", "unheard"]
    pairs = [(a, b, rng.random()) for a in words for b in words[:5] if a.lower() != b]
    (tmp_path / "a.tsv").write_text("# a\n" + "".join(f"{a}\t{b}\t{rating}\n" for a, b, rating in pairs))
    scored_pairs = [(a.lower(), b, rating) for a, b, rating in pairs if a != "unheard"]
    ratings = [rating for _, _, rating in scored_pairs]
    cosines = [compute_cosine(vectors[a], vectors[b]) for a, b, _ in scored_pairs]
    assert model.evaluate(tmp_path / "a.tsv") == {
        "pearson": pytest.approx(statistics.correlation(ratings, cosines), abs=1e-5),
        "spearman": pytest.approx(statistics.correlation(ratings, cosines, method="ranked"), abs=1e-5),
        "examples": len(scored_pairs),
        "skipped": len(pairs) - len(scored_pairs),
    }

    analogies = [" ".join(rng.sample(words, 4)) for _ in range(400)]
    (tmp_path / "b.txt").write_text("\n".join([": a", *analogies]))
    scored_analogies = [line.lower().split() for line in analogies if "unheard" not in line]
    correct_count = sum(solve_analogy(vectors, *question) == answer for *question, answer in scored_analogies)
    assert correct_count > 0
    assert model.evaluate(tmp_path / "b.txt") == {
        "accuracy": correct_count / len(scored_analogies),
        "examples": len(scored_analogies),
        "skipped": len(analogies) - len(scored_analogies),
    }


def test_evaluate_accepts_spreadsheet_ratings_and_rejects_invalid_use(run, tmp_path):
    model = pretrain.load(run)
    file = tmp_path / "a.csv"
    file.write_text("cat,dog,9.5\ncat,bus,1\nvan,cab,7\n")
    expected = model.evaluate(file)
    file.write_text("Ratings\r\nWord 1;Word 2;Mean\r\nCat;dog;9,5\r\n;;\r\ncat;bus;1\r\nvan;cab;7\r\n", "utf-8-sig")
    assert model.evaluate(file) == expected and expected["examples"] == 3
    for content, message in {
        "cat,dog,1\ncat,dog\n": "line 2: expected four words",
        "a b c d": "out-of-vocabulary",
    }.items():
        file.write_text(content)
        with pytest.raises(UserError, match=message):
            model.evaluate(file)
    with pytest.raises(UserError, match="does not generate text"):
        model.generate("cat")
    with pytest.raises(UserError, match="Use --format word2vec"):
        pretrain.export(run, tmp_path / "hf")
    with pytest.raises(UserError, match=r"a word embedding model\. Compatible heads: none"):
        pretrain.finetune("classification", run, file, tmp_path / "tuned")


def test_retrieve_with_word_vectors_matches_question_without_shared_words(run, tmp_path):
    (tmp_path / "faq.csv").write_text("question,answer\ncat dog,animals\ncar bus,vehicles\n")
    retriever = pretrain.retrieve(tmp_path / "faq.csv", recall=run, index=tmp_path)
    assert [result["answer"] for result in retriever.ask("A tram?")["answers"]] == ["vehicles"]
    assert "No word of the question is in the vocabulary" in retriever.ask("zebra")["message"]
