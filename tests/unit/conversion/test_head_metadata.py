"""The stored form of HeadMetadata."""

import json

import pytest

from pretrain.conversion.head_metadata import HeadMetadata

READOUT_RECORD = {
    "kind": "sequence",
    "labels": ["dry", "wet"],
    "problem_type": "single_label_classification",
    "pooling": None,
    "neck": "tanh",
    "crf": False,
    "unit_length": False,
    "scale": 1.0,
    "shift": [0.5, -0.5],
}


@pytest.mark.parametrize("readout_record", [READOUT_RECORD, None])
def test_head_metadata_round_trip_keeps_the_stored_keys(readout_record):
    record = {
        "head": "classification",
        "settings": {"labels": ["dry", "wet"]},
        "readout": readout_record,
        "framing": {"before": [4], "between": [5], "after": [5, 3], "has_types": True},
        "layout": {"format": "csv", "columns": {"text": "review"}, "splitting": {"separator": ";"}},
    }
    metadata = HeadMetadata.from_dict(record)
    assert (metadata.head_name, metadata.head_config) == ("classification", {"labels": ["dry", "wet"]})
    assert metadata.template.suffix == (5, 3)
    assert metadata.schema.columns == {"text": "review"}
    assert json.loads(json.dumps(metadata.to_dict())) == record
