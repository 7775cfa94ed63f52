"""Train a small ViT from random initialization on Fashion-MNIST: on its classes, and on captions derived from them.

    python benchmarks/images.py FASHION_MNIST OUT

FASHION_MNIST is the directory of its four IDX files, as in Debian's dataset-fashion-mnist.
"""

import csv
import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import pretrain

CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
CAPTION_COUNTS = {"train": 20_000, "t10k": 2000}


def read_idx_file(path, header_bytes):
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def write_images(source_directory, split, output_directory):
    """Write one directory for each class, and a CSV file that captions the first images. Return those captions."""
    images = read_idx_file(source_directory / f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    labels = read_idx_file(source_directory / f"{split}-labels-idx1-ubyte.gz", 8)
    rows = []
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        path = Path(split, CLASSES[label], f"{index}.png")
        if not (output_directory / path).exists():
            (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(output_directory / path)
        rows.append((path, f"a photo of a {'light' if image[image > 0].mean() > 150 else 'dark'} {CLASSES[label]}"))
    rows = rows[: CAPTION_COUNTS[split]]
    with (output_directory / f"{split}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *rows])
    return [caption for _, caption in rows]


def main(source_directory, directory):
    write_images(source_directory, "train", directory)
    captions = write_images(source_directory, "t10k", directory)

    run = pretrain.finetune("classification", "vit-tiny", directory / "train", directory / "classifier")
    accuracy = pretrain.load(run).evaluate(directory / "t10k")["accuracy"]
    seconds = run.metrics()[-1]["seconds"]
    print(f"Accuracy on 10,000 test images: {accuracy:.1%}, after {seconds:.0f} s of training", flush=True)

    run = pretrain.finetune(
        "seq2seq", "captioner-tiny", directory / "train.csv", directory / "captioner", {"epochs": 2}
    )
    predictions = [prediction["target"] for prediction in pretrain.load(run).predict(directory / "t10k.csv")]
    pairs = list(zip(predictions, captions, strict=True))
    class_accuracy = np.mean([actual.split()[-1:] == expected.split()[-1:] for actual, expected in pairs])
    exact_match = np.mean([actual == expected for actual, expected in pairs])
    print(f"Captions of {len(pairs):,} test images: {class_accuracy:.1%} name the class, {exact_match:.1%} are exact")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
