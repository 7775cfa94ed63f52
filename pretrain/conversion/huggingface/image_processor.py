"""Reads and writes a ViT's `preprocessor_config.json`, which specifies resizing and normalization."""

from pathlib import Path

from pretrain.config.model import ModelConfig
from pretrain.conversion.architectures.base import HfConfig
from pretrain.errors import UserError
from pretrain.utils.files import read_json, write_json

PROCESSOR_FILE = "preprocessor_config.json"
# The only preprocessing that pretrain implements. `resample` 2 is PIL's bilinear filter.
PIPELINE = {"do_resize": True, "resample": 2, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}


def read_image_processor(directory: Path, hf_config: HfConfig) -> HfConfig:
    """Validate the preprocessing steps, and return the `image_mean` and `image_std` keys to add to `hf_config`."""
    if not (directory / PROCESSOR_FILE).exists():
        raise UserError(f"{directory} has no {PROCESSOR_FILE}. Save the model's image processor there too.")
    processor = read_json(directory / PROCESSOR_FILE)
    image_size = hf_config.get("image_size", 224)
    if processor.get("size") == {"height": image_size, "width": image_size}:
        processor["size"] = image_size
    for key, expected in (PIPELINE | {"do_center_crop": False, "size": image_size}).items():
        if processor.get(key) not in (None, expected):
            raise UserError(f"The model's {PROCESSOR_FILE} sets {key}={processor[key]}. Only {expected} is supported.")
    return {key: processor.get(key, (0.5, 0.5, 0.5)) for key in ("image_mean", "image_std")}


def write_image_processor(directory: Path, config: ModelConfig) -> None:
    processor = PIPELINE | config.model_dump(include={"image_mean", "image_std"})
    processor |= {"image_processor_type": "ViTImageProcessor", "do_convert_rgb": True}
    processor["size"] = {"height": config.image_size, "width": config.image_size}
    write_json(directory / PROCESSOR_FILE, processor)
