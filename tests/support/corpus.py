"""Synthetic text, and readers of the token stores that are built from it."""

import random
from pathlib import Path

import numpy as np

LATIN_WORDS = "river stone window garden letter morning captain harbour silver candle market winter walks finds keeps"
CYRILLIC_WORDS = "річка камінь вікно город письмо утро капитан лука сребро свећа ђак зима ходить находит чува"


def generate_sentences(seed, count):
    """Return short sentences, in the Latin script for an even seed and in Cyrillic for an odd one."""
    rng = random.Random(seed)
    words = (CYRILLIC_WORDS if seed % 2 else LATIN_WORDS).split()
    return [" ".join(rng.choices(words, k=rng.randint(3, 7))).capitalize() + rng.choice(".!?") for _ in range(count)]


def generate_document(seed, count=20):
    return " ".join(generate_sentences(seed, count))


def write_corpus(directory, documents=60):
    directory.mkdir(exist_ok=True, parents=True)
    for seed in range(documents):
        (directory / f"{seed:03}.txt").write_text(generate_document(seed, 400 if seed < 2 else 1 + seed % 25))
    return directory


def read_segments(store, split):
    """Return the token ids and the end marker of each segment in one split of a store."""
    from pretrain.data.token_store.shards import START_MARKER  # write_fixtures.py imports this file with old releases

    segments = []
    for shard in (shard for source in store.get_shards(split) for shard in source):
        ids = shard.decode_tokens(shard.read_tokens(0, shard.token_count))
        segments += [(part[1:-1].tolist(), part[-1]) for part in np.split(ids, np.flatnonzero(ids == START_MARKER)[1:])]
    return segments


def read_texts(store, split="train"):
    return [store.tokenizer.decode(ids) for ids, _ in read_segments(store, split)]


def build_tfds_dataset(directory, dataset, splits, classes=(), container="array_record"):
    """Write a TFDS dataset, whose records have an `image`, a `label` or text features, and return its directory."""
    import tensorflow_datasets as tfds

    types = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=classes)}
    features = tfds.features.FeaturesDict({key: types.get(key, tfds.features.Text()) for key in splits["train"][0]})

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name = dataset
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, _):
            return {split: self._generate_examples(records) for split, records in splits.items()}

        def _generate_examples(self, records):
            yield from enumerate(records)

    builder = Builder(data_dir=directory, file_format=container)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return Path(builder.data_dir)
