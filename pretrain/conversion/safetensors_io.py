"""Sharded safetensors files, written one shard at a time and read one slice at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy)
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from pretrain.errors import UserError
from pretrain.utils.files import read_json

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILE_PATTERNS = (WEIGHTS_FILE, INDEX_FILE, "model-*.safetensors")
FLOAT_DTYPES = {"F64", "F32", "F16", "BF16"}


class SafetensorsReader:
    """Reads tensors from a directory's `model.safetensors`, or from the shards that its index file lists."""

    def __init__(self, directory: Path) -> None:
        if (directory / WEIGHTS_FILE).exists():
            self.paths = [directory / WEIGHTS_FILE]
        elif (directory / INDEX_FILE).exists():
            weight_map = read_json(directory / INDEX_FILE).get("weight_map", {})
            self.paths = [directory / name for name in sorted(set(weight_map.values()))]
        else:
            raise UserError(
                f"{directory} has no {WEIGHTS_FILE}. Pickled weights are never loaded. "
                "Convert them with save_pretrained in transformers."
            )
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._tensor_paths: dict[str, Path] = {}
        for path in self.paths:
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118 (`file` is not a dict)
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
                        self._tensor_paths[name] = path
            except (OSError, SafetensorError) as error:
                raise UserError(f"{path} is missing, truncated or corrupt ({error}). Download it again.") from error

    def read_tensor(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Read the slice `index` of a tensor, by default all of it."""
        # The file is opened for each read, so that no memory-mapped pages stay resident.
        with safe_open(self._tensor_paths[name], "numpy") as file:
            view = file.get_slice(name)
            if view.get_dtype() not in FLOAT_DTYPES:
                raise UserError(f"The tensor {name} is {view.get_dtype()}. Quantized weights cannot be imported.")
            is_whole = not index or index == tuple(slice(0, size) for size in self.shapes[name])
            return file.get_tensor(name) if is_whole else view[index]


def write_shards(tensors: Iterable[tuple[str, np.ndarray]], directory: Path, max_shard_bytes: float) -> None:
    """Write named tensors as shards of at most `max_shard_bytes`. A larger tensor gets its own shard."""
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total_bytes = 0

    def flush_shard() -> None:
        save_file(pending, directory / str(len(shards)), {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, array in tensors:
        if pending and sum(tensor.nbytes for tensor in pending.values()) + array.nbytes > max_shard_bytes:
            flush_shard()
        pending[name] = np.ascontiguousarray(array)
        total_bytes += array.nbytes
    flush_shard()

    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file_name = WEIGHTS_FILE if len(shards) == 1 else f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        path = (directory / str(index)).rename(directory / file_name)
        path.chmod(directory.stat().st_mode & 0o666)  # safetensors creates files with mode 0600
        weight_map |= dict.fromkeys(names, file_name)
    if len(shards) > 1:
        shard_index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (directory / INDEX_FILE).write_text(json.dumps(shard_index, indent=1))
