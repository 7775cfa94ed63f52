"""Finds and decodes images and splits them into ViT patches. Pillow is imported only to decode an image."""

import io
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from pretrain.data.readers.table import Row, Table
from pretrain.errors import UserError, require_extra
from pretrain.utils.files import to_path

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
MAX_CACHED_IMAGE_BYTES = 2**14  # Larger images are decoded on every use, so that a dataset need not fit in memory.


def read_image_table(name: str, with_labels: bool) -> Table:
    """List one image, or all images under a directory. An image's label is the name of its top-level subdirectory."""
    root = to_path(name)
    if not root.is_dir():
        return Table(name, [Row("the image", [root, name])], ["image", "id"])
    paths = [path.relative_to(root) for path in sorted(root.rglob("*")) if not path.is_dir()]
    paths = [path for path in paths if not any(part.startswith((".", "__MACOSX")) for part in path.parts)]
    image_paths = [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    if not image_paths:
        raise UserError(f"{name} contains no images. Expected file names that end in {', '.join(IMAGE_SUFFIXES)}.")
    if skipped_paths := sorted(set(paths) - set(image_paths)):
        log.warning(f"{name}: skipped {len(skipped_paths):,} non-image file(s), such as {skipped_paths[0]}")
    if with_labels and (unlabeled := [path for path in image_paths if len(path.parts) == 1]):
        raise UserError(f"{root / unlabeled[0]} has no label. Put each image in a directory named after its class.")
    names = ["image", "id", "label"] if with_labels else ["image", "id"]
    rows = [Row(path.as_posix(), [root / path, path.as_posix(), path.parts[0]][: len(names)]) for path in image_paths]
    return Table(name, rows, names)


def resolve_image_path(cell: Any, table_directory: Path) -> Any:
    """Resolve a relative path against `table_directory`, then the working directory. Other cells are unchanged."""
    if not isinstance(cell, str) or not cell.strip():
        return cell
    name = cell.strip()
    with suppress(OSError):  # For example, the name is too long. Reading the file reports the error.
        if not (table_directory / name).exists() and to_path(name).exists():
            return name
    return table_directory / name


class LazyImage(str):
    """An undecoded image. Its string value is a hash of its content, which is what fingerprints use."""

    name: str
    read_content: Callable[[], Any]


def parse_image(value: Any) -> LazyImage:
    """Wrap a path, encoded bytes, a uint8 array, a Pillow image or a `datasets` image record, or raise `ValueError`."""
    require_extra("PIL", "images", "Reading images")
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    is_path = isinstance(value, str | os.PathLike) and bool(str(value).strip())
    if not (is_path or isinstance(value, bytes) or hasattr(value, "tobytes")):
        raise ValueError("expected an image or the path of an image")
    name = str(value) if is_path else "the image"
    read_content = to_path(value).read_bytes if is_path else lambda: value
    try:
        content = read_content()
    except OSError as error:
        raise ValueError(f"{name[-200:]} cannot be read ({error.strerror})") from error
    image = LazyImage(xxhash.xxh3_128_hexdigest(content if isinstance(content, bytes) else content.tobytes()))
    image.name, image.read_content = name, read_content
    return image


def decode_image(image: LazyImage, size: int) -> np.ndarray:
    """Decode to uint8 [size, size, 3], applying the EXIF orientation and compositing transparency over white."""
    from PIL import Image, ImageOps

    try:
        content = image.read_content()
        decoded = Image.open(io.BytesIO(content)) if isinstance(content, bytes) else content
        decoded = ImageOps.exif_transpose(decoded if isinstance(decoded, Image.Image) else Image.fromarray(decoded))
        if decoded.mode.startswith("I;16"):  # Pillow would clip 16-bit values instead of scaling them.
            decoded = Image.fromarray((np.asarray(decoded) >> 8).astype(np.uint8))
        if decoded.mode in ("I", "F"):
            raise ValueError(f"mode {decoded.mode} has no fixed value range; save it with 8 or 16 bits per channel")
        if decoded.has_transparency_data:
            decoded = Image.alpha_composite(Image.new("RGBA", decoded.size, "white"), decoded.convert("RGBA"))
        return np.asarray(decoded.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(f"{image.name} cannot be read as an image ({reason})") from error


class PatchGrid(NamedTuple):
    """The division of a square image into square patches. Sizes are in pixels."""

    image_size: int
    patch_size: int

    def extract_patches(self, pixels: Any) -> Any:
        """Split NumPy or JAX `pixels` [images, image_size, image_size, 3] into flattened patches.

        Returns:
            [images, 1 + patches, 3 * patch_size**2]. Position 0 is a zero placeholder for the class token.
        """
        size, count = self.patch_size, self.image_size // self.patch_size
        patches = pixels.reshape(-1, count, size, count, size, 3).transpose(0, 1, 3, 5, 2, 4)
        return pixels.__array_namespace__().pad(patches.reshape(-1, count**2, 3 * size**2), ((0, 0), (1, 0), (0, 0)))


class ImagePatches:
    """Array-like patches of an image, used in place of a list of token ids.

    The constructor decodes the image once, so that a corrupt file is detected before training starts.
    """

    def __init__(self, image: LazyImage, grid: PatchGrid) -> None:
        self._image, self._grid = image, grid
        patches = self._decode_patches()
        self._length = len(patches)
        self._cached_patches = patches if patches.nbytes <= MAX_CACHED_IMAGE_BYTES else None

    def __len__(self) -> int:
        return self._length

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._decode_patches() if self._cached_patches is None else self._cached_patches

    def _decode_patches(self) -> np.ndarray:
        return self._grid.extract_patches(decode_image(self._image, self._grid.image_size))[0]
