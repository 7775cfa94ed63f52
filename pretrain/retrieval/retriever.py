"""Answer queries with a first-stage retriever and an optional reranker, and evaluate both stages."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from pretrain.config.retrieval import RetrievalConfig
from pretrain.data.finetuning.examples import Example
from pretrain.errors import UserError
from pretrain.retrieval.faq import read_queries
from pretrain.retrieval.first_stage import EmbeddingRetriever, FirstStageRetriever
from pretrain.utils.files import PathLike, to_path_string
from pretrain.utils.prng import RandomStream

log = logging.getLogger(__name__)

QUERY_BATCH_SIZE = 256
MAX_TIMED_QUERIES = 50
CALIBRATION_PAIR_COUNT = 32
UNRELATED_QUERY = "Penguins juggle quietly."  # calibrates the threshold if all sampled pairs share an answer
RECALL_CUTOFFS = (1, 5, 10)

Ranking = list[tuple[int, float]]
"""(FAQ entry index, score) pairs in order of decreasing score."""
TextPairs = Sequence[tuple[str, str]]
"""(query, FAQ question) pairs."""


class Reranker(NamedTuple):
    """The second stage, which rescores the candidates of the first stage."""

    score_pairs: Callable[[TextPairs], np.ndarray]
    threshold: float | None
    """The default threshold. None if the scores are cosine similarities, whose threshold is calibrated on the FAQ."""


class Retriever:
    """Answers questions from an FAQ. Create one with `pretrain.retrieve`."""

    def __init__(
        self, faq: list[Example], first_stage: FirstStageRetriever, reranker: Reranker | None, config: RetrievalConfig
    ) -> None:
        self._faq, self._first_stage, self._reranker, self.config = faq, first_stage, reranker, config
        self._questions, self._answers = [entry["question"] for entry in faq], [entry["answer"] for entry in faq]

    @cached_property
    def threshold(self) -> float:
        """The minimum score of an answer.

        Some models give unrelated texts a cosine similarity of 0.8. So the default for cosine scores is relative to
        the median score of random pairs of FAQ questions that have different answers.
        """
        if self.config.threshold is not None:
            return self.config.threshold
        if self._reranker and self._reranker.threshold is not None:
            return self._reranker.threshold
        rng, questions, answers = RandomStream(0), self._questions, self._answers
        pairs = [[rng.draw_integer(len(questions)) for _ in range(2)] for _ in range(CALIBRATION_PAIR_COUNT)]
        unrelated = [(questions[left], right) for left, right in pairs if answers[left] != answers[right]]
        unrelated = unrelated or [(UNRELATED_QUERY, 0)]
        if self._reranker:
            scores = self._reranker.score_pairs([(query, questions[index]) for query, index in unrelated])
        else:
            queries, entry_indices = zip(*unrelated, strict=True)
            scores = self._first_stage.score_queries(queries)[range(len(queries)), entry_indices]
        baseline = float(np.median(scores))
        margin = (EmbeddingRetriever if self._reranker else self._first_stage).threshold_margin
        return round(baseline + margin * (1 - baseline), 3)

    def ask(self, question: str) -> dict[str, Any]:
        """Answer one question.

        Returns:
            A dict with "question" and "answers", a list of dicts with the FAQ's "question", its "answer" and a "score",
            best first. If "answers" is empty, "message" gives the reason.
        """
        return next(self.iter_replies([question]))

    def iter_replies(self, questions: PathLike | Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yield the result of `ask` for each question of a list or a file, with the "id" of its row if it has one."""
        if isinstance(questions, Sequence) and not isinstance(questions, str):
            examples: Sequence[dict[str, Any]] = [{"asked": question} for question in questions]
        else:
            examples = read_queries(to_path_string(questions), self.config, labeled=False)
        for example, rankings in zip(examples, self._rank_queries(row["asked"] for row in examples), strict=True):
            yield ({"id": example["id"]} if "id" in example else {}) | self._build_reply(example["asked"], rankings[-1])

    def evaluate(self, file: PathLike) -> dict[str, float]:
        """Evaluate each stage on a table of labeled questions.

        Returns:
            For the stages "recall" and, with a reranker, "rerank": "STAGE/recall@K", "STAGE/mrr", "STAGE/found" (the
            fraction of questions with any correct candidate) and "STAGE/latency_ms" (the median for one question).
            Also "answered" (the fraction whose best score reaches the threshold) and "examples".

        Raises:
            UserError: If the file has no usable row, or a label is neither an answer nor a question of the FAQ.
        """
        queries, correct_answers = self._read_labeled_queries(to_path_string(file))
        latencies = self._measure_latencies(queries[:MAX_TIMED_QUERIES])  # first, while the reranker's cache is empty
        rankings_by_stage = list(zip(*self._rank_queries(queries), strict=True))
        metrics: dict[str, float] = {}
        for stage, latency, rankings in zip(("recall", "rerank"), latencies, rankings_by_stage, strict=False):
            ranks = np.array(list(map(self._find_answer_rank, rankings, correct_answers)))
            per_query: dict[str, np.ndarray] = {f"recall@{cutoff}": ranks <= cutoff for cutoff in RECALL_CUTOFFS}
            per_query |= {"found": np.isfinite(ranks), "mrr": 1 / ranks}
            metrics |= {f"{stage}/{name}": float(values.mean()) for name, values in per_query.items()}
            metrics[f"{stage}/latency_ms"] = latency
        is_answered = [bool(ranking) and ranking[0][1] >= self.threshold for ranking in rankings_by_stage[-1]]
        return metrics | {"answered": float(np.mean(is_answered)), "examples": len(queries)}

    def _retrieve_candidates(self, queries: Sequence[str]) -> list[Ranking]:
        rankings = []
        candidate_count = min(self.config.candidates, len(self._faq))
        for query, scores in zip(queries, self._first_stage.score_queries(queries), strict=True):
            indices = np.argpartition(-scores, candidate_count - 1)[:candidate_count].tolist() if query.strip() else []
            rankings.append(_sort_by_score((index, float(scores[index])) for index in indices if scores[index]))
        return rankings

    def _rerank_candidates(self, reranker: Reranker, queries: Sequence[str], rankings: list[Ranking]) -> list[Ranking]:
        pairs = []
        for query, ranking in zip(queries, rankings, strict=True):
            pairs += [(query, self._questions[index]) for index, _ in ranking]
        scores = iter(reranker.score_pairs(pairs).tolist() if pairs else [])
        return [_sort_by_score((index, next(scores)) for index, _ in ranking) for ranking in rankings]

    def _rank_queries(self, queries: Iterable[str]) -> Iterator[tuple[Ranking, ...]]:
        """Yield, for each query, its ranking after each stage."""
        for query_batch in batched(queries, QUERY_BATCH_SIZE):
            rankings_by_stage = [self._retrieve_candidates(query_batch)]
            if self._reranker:
                rankings_by_stage.append(self._rerank_candidates(self._reranker, query_batch, rankings_by_stage[0]))
            yield from zip(*rankings_by_stage, strict=True)

    def _deduplicate_answers(self, ranking: Ranking) -> Ranking:
        """Keep only the best entry for each distinct answer."""
        best_by_answer: dict[str, tuple[int, float]] = {}
        for index, score in ranking:
            best_by_answer.setdefault(self._answers[index], (index, score))
        return list(best_by_answer.values())

    def _find_answer_rank(self, ranking: Ranking, correct_answers: set[str]) -> float:
        """Return the 1-based rank of the first correct answer among the distinct answers, or infinity."""
        answers = (self._answers[index] for index, _ in self._deduplicate_answers(ranking))
        return next((rank for rank, answer in enumerate(answers, 1) if answer in correct_answers), np.inf)

    def _build_reply(self, query: str, ranking: Ranking) -> dict[str, Any]:
        best_entries = self._deduplicate_answers(ranking)[: self.config.answers]
        answers = [{**self._faq[index], "score": score} for index, score in best_entries if score >= self.threshold]
        reply = {"question": query, "answers": answers}
        if answers:
            return reply
        if not query.strip():
            return reply | {"message": "The question is empty."}
        if not ranking or not self._first_stage.has_vocabulary_word(query):
            return reply | {"message": "No word of the question is in the vocabulary. Rephrase the question."}
        comparison = f"the best score is {ranking[0][1]:.2f}, and the threshold is {self.threshold:g}"
        return reply | {"message": f"No FAQ entry is similar enough: {comparison}."}

    def _read_labeled_queries(self, path: str) -> tuple[list[str], list[set[str]]]:
        """Return the queries and the correct answers of each. A label is an answer or a question of the FAQ."""
        rows = read_queries(path, self.config, labeled=True)
        examples = [row for row in rows if row.get("matches", True)]
        if skipped_count := len(rows) - len(examples):
            log.warning(f"{path}: {skipped_count:,} row(s) are labeled as non-matching pairs, and are skipped")
        if not examples:
            raise UserError(f"{path} has no question with an answer in the FAQ.")
        answers_by_label: dict[str, set[str]] = {}
        for entry in self._faq:
            for label in entry.values():
                answers_by_label.setdefault(_normalize_label(label), set()).add(entry["answer"])
        for example in examples:
            if _normalize_label(label := example["expected"]) not in answers_by_label:
                raise example.error(f"'{label}' is not an answer or a question of the FAQ. Check columns.expected.")
        correct_answers = [answers_by_label[_normalize_label(example["expected"])] for example in examples]
        return [example["asked"] for example in examples], correct_answers

    def _measure_latencies(self, queries: Sequence[str]) -> list[float]:
        """Return the median latency of each stage for a single query, in milliseconds."""
        durations = []
        for query in queries:
            start_time = time.perf_counter()
            rankings = self._retrieve_candidates([query])
            rerank_start_time = time.perf_counter()
            if self._reranker:
                self._rerank_candidates(self._reranker, [query], rankings)
            durations.append((rerank_start_time - start_time, time.perf_counter() - rerank_start_time))
        return (1000 * np.median(durations, axis=0)).tolist()


def _sort_by_score(entries: Iterable[tuple[int, float]]) -> Ranking:
    return sorted(entries, key=lambda entry: (-entry[1], entry[0]))


def _normalize_label(label: str) -> str:
    return " ".join(label.casefold().split())
