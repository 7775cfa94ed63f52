"""Image decoding, and image classification and captioning models."""

import csv
import io
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import transformers
from PIL import Image
from safetensors.numpy import load_file
from scipy.special import softmax

import pretrain
from pretrain import UserError
from pretrain.data.readers import images
from pretrain.data.readers.images import decode_image, parse_image
from tests.support.corpus import build_tfds_dataset
from tests.support.finetuning import FINETUNE_OVERRIDES
from tests.support.runs import get_metric_values

VIT_OVERRIDES = {"model.layers": 1, "model.width": 32, "model.image_size": 12, "model.patch_size": 4}
TRAINING_OVERRIDES = FINETUNE_OVERRIDES | {
    "steps": 60,
    "batch_size": 16,
    "eval_every": 60,
    "optimizer.learning_rate": 0.01,
}
PHOTO = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)


def encode_image(image, image_format="png", **options):
    image.save(content := io.BytesIO(), image_format, **options)
    return content.getvalue()


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Random images of various sizes, in directories named after their brighter edge."""
    root = tmp_path_factory.mktemp("images")
    rng = np.random.default_rng(0)
    for index in range(120):
        array = rng.integers(0, 128, (*rng.integers(9, 30, 2), 3), np.uint8)
        edge = ("left", "top")[index % 2]
        array[np.s_[:, :4] if edge == "left" else np.s_[:4]] += 127
        (root / edge).mkdir(exist_ok=True)
        Image.fromarray(array).save(root / edge / f"{index}.{('PNG', 'jpg', 'bmp')[index % 3]}")
    return root


@pytest.fixture(scope="module")
def run(image_directory, tmp_path_factory):
    return pretrain.finetune(
        "classification",
        "vit-tiny",
        image_directory,
        tmp_path_factory.mktemp("vit"),
        VIT_OVERRIDES | TRAINING_OVERRIDES,
    )


def test_decode_image_in_every_mode_matches_displayed_pixels():
    gray = PHOTO[..., 0]
    alpha = np.where(np.arange(12)[:, None, None] < 6, 0, 255).astype(np.uint8).repeat(12, 1)
    (palette := Image.fromarray(gray % 3, "P")).putpalette([9, 0, 0, 0, 9, 0, 0, 0, 9])
    (exif := Image.Exif())[0x0112] = 6
    cases = [
        (encode_image(Image.fromarray(gray)), gray[..., None].repeat(3, 2)),
        (encode_image(Image.fromarray(gray.astype(np.uint16) * 257)), gray[..., None].repeat(3, 2)),
        (encode_image(Image.fromarray(np.dstack([PHOTO, alpha]))), np.where(alpha, PHOTO, 255)),
        (encode_image(palette), 9 * np.eye(3)[gray % 3]),
        (encode_image(palette, transparency=0), np.array([[255] * 3, [0, 9, 0], [0, 0, 9]])[gray % 3]),
        (encode_image(Image.fromarray(np.rot90(PHOTO)), exif=exif), PHOTO),
        (encode_image(Image.fromarray(PHOTO).convert("CMYK"), "tiff"), PHOTO),
        (PHOTO, PHOTO),
        ({"bytes": encode_image(Image.fromarray(PHOTO)), "path": "gone.png"}, PHOTO),
    ]
    for value, expected in cases:
        np.testing.assert_array_equal(decode_image(parse_image(value), 12), expected)


def test_image_inputs_as_directory_table_or_list_give_same_results(run, image_directory, tmp_path, monkeypatch):
    model = pretrain.load(run)
    files = sorted(image_directory.glob("*/*"))
    scores = model.evaluate(image_directory)
    predictions = model.predict(image_directory)
    assert scores["accuracy"] > 0.95 and [prediction.pop("id") for prediction in predictions] == [
        str(path.relative_to(image_directory)) for path in files
    ]
    shutil.copytree(image_directory, tmp_path / "copy")
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows(
            [("Path", "Label"), *(("copy" / path.relative_to(image_directory), path.parent.name) for path in files)]
        )
    monkeypatch.setattr(images, "MAX_CACHED_IMAGE_BYTES", 0)
    assert model.evaluate(tmp_path / "a.csv") == scores and model.predict(files) == predictions
    assert model.predict(files[3])[0]["score"] == pytest.approx(softmax(model.logits(files[3])).max(), abs=1e-5)


def test_evaluate_on_tfds_images_matches_directory(run, image_directory, tmp_path):
    records = [{"image": str(path), "label": path.parent.name} for path in image_directory.glob("*/*")]
    dataset_path = build_tfds_dataset(tmp_path, "edges", {"train": records}, ["top", "left"])
    model = pretrain.load(run)
    assert model.evaluate(f"tfds:{dataset_path}") == pytest.approx(model.evaluate(image_directory), abs=1e-5)


def test_finetune_with_invalid_image_raises_error_before_writing(run, image_directory, tmp_path):
    def assert_finetune_fails(message, head="classification", preset="vit-tiny"):
        with pytest.raises(UserError, match=message):
            pretrain.finetune(
                head, preset, tmp_path / "copy", tmp_path / "run", VIT_OVERRIDES if preset == "vit-tiny" else ()
            )
        assert not (tmp_path / "run").exists()

    invalid_image = shutil.copytree(image_directory, tmp_path / "copy") / "top" / "bad.png"
    assert_finetune_fails("is a directory", preset="bert-tiny")
    assert_finetune_fails("an encoder of images. Compatible heads: classification, multilabel, regression", head="ner")
    invalid_image.write_text("no image")
    assert_finetune_fails(r"bad\.png cannot be read as an image \(unknown format")
    invalid_image.write_bytes(encode_image(Image.fromarray(PHOTO))[:200])
    assert_finetune_fails(r"bad\.png cannot be read as an image .*truncated")
    invalid_image.rename(tmp_path / "copy" / "loose.png")
    assert_finetune_fails(r"loose\.png has no label")
    with pytest.raises(UserError, match=r"gone\.png cannot be read \(No such file"):
        pretrain.load(run).predict(["gone.png"])


def test_load_of_vit_lora_run_applies_every_trained_adapter(run, image_directory, tmp_path):
    overrides = FINETUNE_OVERRIDES | {"lora.rank": 2, "eval_every": 4, "optimizer.learning_rate": 0.05}
    eval_directory = tmp_path / "eval"
    for class_directory in filter(Path.is_dir, image_directory.iterdir()):
        (eval_directory / class_directory.name).mkdir(parents=True)
        shutil.copy(min(class_directory.iterdir()), eval_directory / class_directory.name)
    lora_run = pretrain.finetune("classification", run, image_directory, tmp_path / "a", overrides, eval=eval_directory)
    assert pretrain.load(lora_run).evaluate(eval_directory)["loss"] == pytest.approx(
        get_metric_values(lora_run, "eval_loss")[-1], rel=1e-3
    )


def test_resume_with_changed_image_raises_error(run, image_directory, tmp_path):
    image_copy = shutil.copytree(image_directory, tmp_path / "copy")
    run_copy = shutil.copytree(run, tmp_path / "run")
    pretrain.finetune("classification", "vit-tiny", image_copy, run_copy, VIT_OVERRIDES | TRAINING_OVERRIDES)
    Image.fromarray(PHOTO).save(image_copy / "left" / "0.PNG")
    with pytest.raises(UserError, match="Cannot resume"):
        pretrain.finetune("classification", "vit-tiny", image_copy, run_copy, VIT_OVERRIDES | TRAINING_OVERRIDES)


def test_seq2seq_from_trained_vit_adds_decoder_and_captions_images(run, image_directory, tmp_path):
    with (tmp_path / "a.tsv").open("w") as file:
        rows = [(path, f"it is bright at the {path.parent.name}") for path in sorted(image_directory.glob("*/*"))]
        csv.writer(file, delimiter="\t").writerows([("image", "caption"), *rows])
    overrides = TRAINING_OVERRIDES | {
        "steps": 120,
        "eval_every": 120,
        "model.layers": 1,
        "tokenizer.vocab_size": 330,
        "head.beams": 2,
    }
    caption_run = pretrain.finetune("seq2seq", run, tmp_path / "a.tsv", tmp_path / "run", overrides)
    model = pretrain.load(caption_run)
    assert get_metric_values(caption_run, "eval_bleu")[-1] > 90 and model.predict([rows[0][0]]) == [
        {"target": rows[0][1]}
    ]
    name = "blocks.0.mlp.up.weight"
    initial_weight = pretrain.load(run).weights[f"backbone.{name}"]
    trained_weight = model.weights[f"backbone.encoder.{name}"]
    assert np.corrcoef(initial_weight.ravel(), trained_weight.ravel())[0, 1] > 0.3

    output_directory = pretrain.export(caption_run, tmp_path / "out", "stablehlo")
    program = jax.export.deserialize(bytearray((output_directory / "model.jaxexport").read_bytes()))
    ids = np.array([[0, *model.tokenizer.encode(rows[0][1])]], np.int32)
    logits = program.call(
        load_file(output_directory / "model.safetensors"),
        decode_image(parse_image(rows[0][0]), 12)[None],
        ids,
        ids * 0 + 1,
    )
    assert logits[0, :-1].argmax(-1).tolist() == ids[0, 1:].tolist()


def compute_hf_logits(name, file):
    torch = pytest.importorskip("torch")
    model, report = transformers.AutoModelForImageClassification.from_pretrained(name, output_loading_info=True)
    assert not any(report.values()), report
    inputs = transformers.ViTImageProcessorPil.from_pretrained(name)(Image.open(file), return_tensors="pt")
    with torch.no_grad():
        return model.eval()(**inputs).logits[0].numpy()


@pytest.mark.torch
def test_vit_import_and_export_match_transformers_logits(run, image_directory, tmp_path):
    torch = pytest.importorskip("torch")
    file = image_directory / "top" / "1.jpg"
    exported = pretrain.export(run, tmp_path / "trained")
    np.testing.assert_allclose(pretrain.load(run).logits(file), compute_hf_logits(exported, file), atol=1e-4)

    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 40}
    config = transformers.ViTConfig(**sizes, image_size=15, patch_size=5, layer_norm_eps=0.01, num_labels=5)
    model = transformers.ViTForImageClassification(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(0, 0.5)
    model.save_pretrained(hf_directory := tmp_path / "hf")
    statistics = {"image_mean": [0.1, 0.4, 0.7], "image_std": [0.2, 0.3, 0.9]}
    transformers.ViTImageProcessorPil(size={"height": 15, "width": 15}, **statistics).save_pretrained(hf_directory)
    for logits in (
        pretrain.load(hf_directory).logits(file),
        compute_hf_logits(pretrain.export(hf_directory, tmp_path / "exported"), file),
    ):
        np.testing.assert_allclose(logits, compute_hf_logits(hf_directory, file), atol=1e-4)
    model.vit.save_pretrained(hf_directory)
    name = "backbone.blocks.1.mlp.up.weight"
    np.testing.assert_array_equal(
        *(pretrain.load(path).weights[name] for path in (hf_directory, tmp_path / "exported"))
    )
    transformers.ViTImageProcessorPil(size={"height": 15, "width": 15}, resample=3).save_pretrained(hf_directory)
    with pytest.raises(UserError, match="resample=3"):
        pretrain.load(hf_directory)


@pytest.mark.torch
@pytest.mark.slow
def test_published_vit_matches_transformers_logits(tmp_path):
    name = "google/vit-base-patch16-224"
    file = tmp_path / "a.jpg"
    Image.fromarray(PHOTO).resize((400, 300), Image.Resampling.BICUBIC).save(file)
    model = pretrain.load(name)
    expected = compute_hf_logits(name, file)
    print(f"{name}: {abs(model.logits(file) - expected).max() / abs(expected).max():.1e}")
    np.testing.assert_allclose(model.logits(file), expected, atol=1e-4 * abs(expected).max())
    np.testing.assert_allclose(list(model.predict(file)[0]["scores"].values()), softmax(expected), atol=1e-5)
