"""The gensim half of word_vectors.py. It runs in gensim's own environment, and prints its results as JSON."""

import argparse
import json
import os
import time
from pathlib import Path

from gensim.models import KeyedVectors, Word2Vec


def score_vectors(vectors, words_directory):
    return {
        "spearman": float(vectors.evaluate_word_pairs(words_directory / "wordsim353.tsv")[1][0]),
        "accuracy": float(vectors.evaluate_word_analogies(words_directory / "questions-words.txt")[0]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", type=Path)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--vectors", help="A binary word2vec file to score.")
    source.add_argument("--corpus", help="A text file to train on, with one sentence on each line.")
    parser.add_argument("--preset", choices=("word2vec", "word2vec-cbow"), default="word2vec")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.vectors:
        vectors = KeyedVectors.load_word2vec_format(options.vectors, binary=True)
        timing = {}
    else:
        hyperparameters = {"sg": options.preset == "word2vec", "min_count": 1, "workers": len(os.sched_getaffinity(0))}
        start_time = time.perf_counter()
        vectors = Word2Vec(corpus_file=options.corpus, seed=options.seed, **hyperparameters).wv
        timing = {"seconds": time.perf_counter() - start_time}
    print(json.dumps(score_vectors(vectors, options.words) | timing))


if __name__ == "__main__":
    main()
