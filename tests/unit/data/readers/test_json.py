"""Streaming of JSON arrays."""

import io
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain import UserError
from pretrain.config.data import FileReadingConfig
from pretrain.data.readers.json import read_json_objects
from pretrain.data.readers.text import TextFileReader

STRINGS = st.text('a"\\]},\n🙂', max_size=20)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | STRINGS


def iterate_objects(stream):
    return (record for _, _, record in read_json_objects(TextFileReader(FileReadingConfig()), stream, "text"))


@given(
    st.lists(st.dictionaries(STRINGS, SCALARS | st.lists(SCALARS, max_size=2), max_size=3), max_size=4),
    st.sampled_from([None, 2]),
    st.integers(1, 30),
)
def test_read_json_objects_with_any_buffer_length_matches_json_loads(records, indent, buffer_length):
    content = json.dumps(records, indent=indent)
    with mock.patch("pretrain.data.readers.json.READ_BUFFER_LENGTH", buffer_length):
        assert list(iterate_objects(io.BytesIO(content.encode("utf-8-sig")))) == json.loads(content)


def test_read_json_objects_with_large_array_reads_incrementally():
    stream = io.BytesIO(json.dumps([{"text": "a" * 1000}] * 8000).encode())
    records = iterate_objects(stream)
    assert next(records) == {"text": "a" * 1000} and stream.tell() < 2**21


@pytest.mark.parametrize("content", ['[{"a": 1}', '[{"a": 1},', '[{"a": 1}, {"a"', '[{"a": 1}, 2]', '[{"a": 1}] x'])
def test_read_json_objects_with_invalid_array_reports_record(content):
    with pytest.raises(UserError, match="record 2: not a valid JSON array"):
        list(iterate_objects(io.BytesIO(content.encode())))
