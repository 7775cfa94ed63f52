"""Evaluate each first-stage retriever, alone and with each reranker, on Banking77 and the COVID FAQ.

    python benchmarks/retrieval.py DATA VECTORS OUT

DATA contains those two and STS-B, at the paths below. VECTORS is a run of the word2vec preset. Both rerankers are
trained on STS-B alone. For the latency at ten times the size, each entry gets nine copies with one more word.
"Refused" is the fraction of the other FAQ's questions that get no answer.
"""

import csv
import random
import statistics
import sys
from pathlib import Path

import pretrain

RERANKERS = {"siamese LSTM": "siamese-lstm", "BERT": "sentence-transformers/all-MiniLM-L6-v2"}
FAQS = {
    "Banking77": ("banking77/train.csv", "banking77/test.csv"),
    "COVID": ("covid_faq/faq_covidbert.csv", "covid_faq/eval_question_similarity_en.csv"),
}
TIMED_QUESTION_COUNT = 50


def train_reranker(source_model, data_directory, run_directory):
    train_file, validation_file = (data_directory / f"sts/stsb/stsb-en-{split}.csv" for split in ("train", "dev"))
    overrides = {"columns.text": 1, "columns.text_pair": 2, "columns.label": 3}
    if "/" in source_model:  # pretrained
        overrides["epochs"] = 1
    run = pretrain.finetune("embedding", source_model, train_file, run_directory, overrides, eval=validation_file)
    print(f"{source_model}: Spearman {run.metrics()[-1]['eval_spearman']:.3f} on the validation set of STS-B")
    return run


def transform_csv(source_path, output_path, transform_rows):
    with source_path.open(newline="") as file:
        header, *rows = csv.reader(file)
    with output_path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *transform_rows(rows)])
    return output_path


def enlarge_tenfold(rows):
    words = [word for row in rows for word in row[0].split()]
    rng = random.Random(0)
    return rows + [[f"{row[0]} {rng.choice(words)}", *row[1:]] for row in rows for _ in range(9)]


def sample_questions(rows):
    return random.Random(0).sample(rows, TIMED_QUESTION_COUNT)


def format_latency(metrics):
    return f"{sum(value for key, value in metrics.items() if key.endswith('_ms')):.1f}"


def main(data_directory, vectors, directory):
    rerankers = {"none": None}
    rerankers |= {name: train_reranker(model, data_directory, directory / name) for name, model in RERANKERS.items()}
    print("| FAQ | First stage | Reranker | Recall@1 | @5 | MRR | Answered | Refused | ms | ms at 10x |")
    print("|---" * 10 + "|")
    for name, files in FAQS.items():
        faq, questions = (data_directory / "retrieval" / file for file in files)
        large_faq = transform_csv(faq, directory / f"{name}-10x.csv", enlarge_tenfold)
        timed_questions = transform_csv(questions, directory / f"{name}-few.csv", sample_questions)
        [unrelated_questions] = (data_directory / "retrieval" / FAQS[key][1] for key in FAQS if key != name)
        for first_stage, recall in {"TF-IDF": "tfidf", "Word2Vec": vectors}.items():
            for reranker_name, rerank in rerankers.items():
                retriever, large_retriever = (
                    pretrain.retrieve(
                        path, recall=recall, rerank=rerank, index=directory / f"{path.name}-{first_stage}"
                    )
                    for path in (faq, large_faq)
                )
                metrics = retriever.evaluate(questions)
                large_metrics = large_retriever.evaluate(timed_questions)
                stage = "rerank" if rerank else "recall"
                fractions = [metrics[f"{stage}/{key}"] for key in ("recall@1", "recall@5", "mrr")]
                replies = retriever.iter_replies(unrelated_questions)
                fractions += [metrics["answered"], statistics.mean(not reply["answers"] for reply in replies)]
                cells = [name, first_stage, reranker_name, *(f"{100 * fraction:.1f}" for fraction in fractions)]
                cells += [format_latency(metrics), format_latency(large_metrics)]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
