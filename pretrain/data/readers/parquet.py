"""Reader for Parquet files."""

import io
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:
    import pyarrow as pa

BATCH_SIZE = 256


class ParquetReader:
    """Streams the rows of a Parquet file.

    Args:
        stream: The open file.
        in_memory: Read the whole stream first. Required if it is not seekable, as after decompression.
    """

    def __init__(self, stream: BinaryIO, in_memory: bool = False) -> None:
        import pyarrow.parquet as pq

        source = io.BytesIO(stream.read()) if in_memory else stream
        self._file = pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
        self.column_names: list[str] = self._file.schema_arrow.names

    def read_records(self, columns: list[str] | None = None) -> Iterator[tuple[Any, ...]]:
        """Yield the values of `columns` (default: all) for each row."""
        for batch in self._file.iter_batches(BATCH_SIZE, columns=columns):
            yield from zip(*map(_read_column, batch.columns), strict=True)

    def read_class_names(self) -> dict[str, list[str]]:
        """Return the class names, by column, that the `datasets` library stores in the schema metadata."""
        metadata = json.loads((self._file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        class_names = {}
        for name, feature in metadata.get("info", {}).get("features", {}).items():
            element = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(element.get("names"), list):
                class_names[name] = element["names"]
        return class_names


def _read_column(column: "pa.Array") -> list[Any]:
    """Return the cells of a column. A list of objects, such as messages or tools, is as it would be in JSON."""
    import pyarrow as pa

    def restore_json(value: Any, data_type: pa.DataType) -> Any:
        if value is None:
            return None
        if isinstance(data_type, pa.JsonType):
            return json.loads(value)
        if isinstance(data_type, pa.StructType):  # It has the keys of all rows, with null for those that a row lacks.
            return {key: restore_json(item, data_type[key].type) for key, item in value.items() if item is not None}
        if isinstance(data_type, pa.ListType | pa.LargeListType):
            return [restore_json(item, data_type.value_type) for item in value]
        return value

    cells = column.to_pylist()
    if isinstance(getattr(column.type, "value_type", None), pa.StructType | pa.JsonType):
        return [restore_json(cell, column.type) for cell in cells]
    return cells
