"""The tasks and recipes on which pretrain and the baseline are compared, and their data as JSON Lines."""

import csv
import gzip
import json
import random
from dataclasses import dataclass
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SEQ_LEN = 256
STRIDE = 64


@dataclass(frozen=True)
class Case:
    head: str
    metric_names: tuple[str, ...]
    train_example_count: int
    epochs: int
    batch_size: int
    learning_rate: float


CASES = {
    "sst2": Case("classification", ("accuracy",), 4000, 1, 32, 1e-4),
    "sick": Case("classification", ("accuracy",), 4500, 1, 32, 2e-4),
    "goemotions": Case("multilabel", ("micro_f1", "macro_f1"), 20_000, 1, 16, 2e-4),
    "wnut17": Case("ner", ("f1",), 3394, 1, 16, 3e-4),
    "stsb": Case("regression", ("pearson", "spearman"), 3000, 1, 32, 1e-4),
    "stsb-embedding": Case("embedding", ("spearman",), 2000, 1, 32, 5e-5),
    "qa": Case("qa", ("f1", "exact_match"), 4000, 1, 16, 2e-4),
}


def read_lines(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8", newline="") as file:
        return list(file)


def read_sst2(path):
    return [{"text": line[2:].strip(), "label": line[0]} for line in read_lines(path)]


def read_sick(path):
    rows = list(csv.reader(read_lines(path), delimiter="\t", quoting=csv.QUOTE_NONE))[1:]
    return [{"text": row[1], "text_pair": row[2], "label": row[4]} for row in rows]


def read_goemotions(path):
    return [{"text": row[0], "label": row[1].split(",")} for row in csv.reader(read_lines(path), delimiter="\t")]


def read_wnut17(path):
    sentences = [{"tokens": [], "tags": []}]
    for line in read_lines(path):
        if line.strip():
            for name, value in zip(("tokens", "tags"), line.rstrip("\n").split("\t"), strict=True):
                sentences[-1][name].append(value)
        else:
            sentences.append({"tokens": [], "tags": []})
    return [sentence for sentence in sentences if sentence["tokens"]]


def read_stsb(path):
    return [{"text": row[0], "text_pair": row[1], "label": float(row[2])} for row in csv.reader(read_lines(path))]


def extract_questions(articles):
    return [
        {"question": question["question"], "context": paragraph["context"], "answers": question["answers"]}
        for article in articles
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ]


def load_splits(name, data_directory):
    """Return the training examples, and each test set by name."""
    if name == "qa":
        articles, xquad = (
            json.loads("".join(read_lines(data_directory / "qa" / file)))["data"]
            for file in ("squadshifts/new_wiki_v1.0.json.gz", "xquad/xquad.en.json")
        )
        # The shortest paragraphs are the cheapest to train on. The tests keep every length.
        training = extract_questions(article for index, article in enumerate(articles) if index % 8)
        shortest = sorted(training, key=lambda example: len(example["context"]))[: CASES[name].train_example_count]
        return shortest, {"squadshifts": extract_questions(articles[::8]), "xquad": extract_questions(xquad)}
    read_file, directory, train_file, test_file = {
        "sst2": (read_sst2, "classification/sst2", "stsa.binary.train", "stsa.binary.test"),
        "sick": (read_sick, "pair/sick", "SICK_train.txt", "SICK_test_annotated.txt"),
        "goemotions": (read_goemotions, "multilabel/goemotions", "train.tsv.gz", "test.tsv"),
        "wnut17": (read_wnut17, "ner/wnut17", "wnut17train.conll", "emerging.test.annotated"),
        "stsb": (read_stsb, "sts/stsb", "stsb-en-train.csv", "stsb-en-test.csv"),
    }[name.removesuffix("-embedding")]
    subset = random.Random(0).sample(
        read_file(data_directory / directory / train_file), CASES[name].train_example_count
    )
    return subset, {"test": read_file(data_directory / directory / test_file)}


def write_jsonl(examples, path: Path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(example) + "\n" for example in examples))
    return path
