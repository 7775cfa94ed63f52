"""Reader for locally built TensorFlow Datasets. Needs neither TensorFlow nor network access."""

import struct
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

from pretrain.data.readers.parquet import ParquetReader
from pretrain.data.readers.table import Table
from pretrain.data.readers.text import TextFileReader
from pretrain.errors import UserError
from pretrain.utils.files import to_local_path

TFDS_PREFIX = "tfds:"


def find_tfds_split(source_name: str, split: str) -> tuple[list[Path], str, Any]:
    """Locate `tfds:NAME` or `tfds:DIRECTORY`. A suffix `@SPLIT` overrides `split`.

    Returns:
        The files of the split, their container format, and the dataset's `FeaturesDict`.
    """
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import read_only_builder
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    name = source_name.removeprefix(TFDS_PREFIX)
    if "@" in Path(name).name and not to_local_path(name).exists():
        name, _, split = name.rpartition("@")
    try:
        if (to_local_path(name) / "dataset_info.json").is_file():
            info = tfds.builder_from_directory(to_local_path(name)).info
        else:
            info = read_only_builder.builder_from_files(name).info
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise UserError(
            f"tfds:{name} is not built on this machine. Run 'tfds build {name} --file_format=array_record', "
            "set TFDS_DATA_DIR, or pass the directory that contains its dataset_info.json."
        ) from error
    if split not in list(info.splits):
        raise UserError(f"tfds:{name} has no split '{split}'. Set data.tfds_split to one of {list(info.splits)}.")
    container = info.file_format.value if info.file_format else "tfrecord"
    if container not in _CONTAINER_READERS:
        raise UserError(f"tfds:{name} has the unsupported format {container}. Build with --file_format=array_record.")
    return [Path(path) for path in info.splits[split].filepaths], container, info.features


def read_tfds_records(stream: BinaryIO, container: str) -> Iterator[dict[str, list[Any]]]:
    """Yield each `tf.train.Example` as a list of values per feature. Raises `OSError` if the file is corrupt."""
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

    try:
        for payload in _CONTAINER_READERS[container](stream):
            yield {
                name: list(getattr(feature, feature.WhichOneof("kind") or "bytes_list").value)
                for name, feature in Example.FromString(payload).features.feature.items()
            }
    except (DecodeError, RuntimeError, struct.error) as error:
        raise OSError(f"the file is corrupt ({error})") from error


def read_tfds_table(source_name: str, reader: TextFileReader) -> Table:
    """Read a whole split, unwrapping scalar features and nesting `outer/inner` features."""
    paths, container, features = find_tfds_split(source_name, reader.config.tfds_split)
    scalar_keys = {key for key, feature in features.items() if type(feature).__name__ == "Image" or feature.shape == ()}
    records: list[tuple[str, Any]] = []
    for path in paths:
        with reader.open_file(path) as stream:
            for example in read_tfds_records(stream, container):
                record: dict[str, Any] = {}
                for key, values in example.items():
                    outer_key, _, inner_key = key.partition("/")
                    if inner_key:
                        record.setdefault(outer_key, {})[inner_key] = values
                    else:
                        record[key] = values[0] if key in scalar_keys else values
                records.append((f"example {len(records) + 1}", record))
    table = Table.from_records(source_name, records)
    table.class_names = {key: feature.names for key, feature in features.items() if getattr(feature, "names", None)}
    return table


def _read_array_record_payloads(stream: BinaryIO) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    with closing(ArrayRecordReader(stream.name)) as reader:
        for _ in range(reader.num_records()):
            yield reader.read()


def _read_tfrecord_payloads(stream: BinaryIO) -> Iterator[bytes]:
    """Parse a TFRecord file: alternating lengths and payloads, each followed by its masked CRC32C."""
    import google_crc32c

    def verify_checksum(content: bytes) -> bytes:
        crc = google_crc32c.value(content)
        if struct.unpack("<I", stream.read(4))[0] != ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32:
            raise RuntimeError("checksum mismatch")
        return content

    while length_bytes := stream.read(8):
        yield verify_checksum(stream.read(struct.unpack("<Q", verify_checksum(length_bytes))[0]))


_CONTAINER_READERS: dict[str, Callable[[BinaryIO], Iterator[bytes]]] = {
    "array_record": _read_array_record_payloads,
    "parquet": lambda stream: (payload for (payload,) in ParquetReader(stream).read_records(["data"])),
    "tfrecord": _read_tfrecord_payloads,
}
