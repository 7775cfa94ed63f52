"""The stored form of a schema, and reading one example for each record of a prediction file."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain import UserError
from pretrain.config.data import TableConfig
from pretrain.data.finetuning.schema import SchemaResolver, TableSchema
from pretrain.tasks.heads.registry import load_heads

TEXTS = st.lists(
    st.sampled_from(["good film", "Text", "text", "", " ", "id", "label", "sentence", "Total", '"a', 'b"', "a, b"]),
    min_size=1,
    max_size=8,
)


def read_texts(path, content, **overrides):
    path.write_text(content)
    schema = TableSchema("csv", {"text": "text", "label": "label"})
    fields = schema.resolve_fields(load_heads()["classification"].fields)
    resolver = SchemaResolver(fields, "tsv", schema, {}, TableConfig(**overrides))
    return [example["text"] for example in resolver.read_unlabeled([str(path)], lambda _: None).examples]


def test_table_schema_serialization_uses_stored_keys():
    schema = TableSchema(format="csv", columns={"text": "2"}, dialect={"separator": ";"})
    record = {"format": "csv", "columns": {"text": "2"}, "splitting": {"separator": ";"}}
    assert list(schema.to_dict().items()) == list(record.items())
    assert TableSchema.from_dict(record) == schema


@given(TEXTS)
def test_read_unlabeled_with_plain_text_returns_every_line(tmp_path_factory, texts):
    assert read_texts(tmp_path_factory.getbasetemp() / "lines.txt", "".join(f"{text}\n" for text in texts)) == texts


@given(TEXTS, st.sampled_from([".csv", ".tsv", ".jsonl"]), st.sampled_from([["text"], ["text", "note"]]))
def test_read_unlabeled_with_table_returns_every_record(tmp_path_factory, texts, suffix, names):
    rows = [[text, ""][: len(names)] for text in texts]
    buffer = io.StringIO()
    if suffix == ".jsonl":
        buffer.writelines(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows)
    else:
        csv.writer(buffer, delimiter="," if suffix == ".csv" else "\t").writerows([names, *rows])
    actual = read_texts(tmp_path_factory.getbasetemp() / f"records{suffix}", buffer.getvalue())
    assert [text.strip() for text in actual] == [text.strip() for text in texts]


@pytest.mark.parametrize(
    "content", ["good film\nText, please\nyes, sir\n", "Text, or not\nbad film\n", "Text, or not\n"]
)
def test_read_unlabeled_with_column_name_in_prose_returns_every_line(content, tmp_path):
    assert read_texts(tmp_path / "a.txt", content) == content.splitlines()


@pytest.mark.parametrize("content", ["id,text\n1,a\n2,b\n", "text;note\na;x\nb;y\n", "Reviews\nid,text\n1,a\n2,b\n"])
def test_read_unlabeled_with_header_in_txt_file_reads_table(content, tmp_path):
    assert read_texts(tmp_path / "a.txt", content) == ["a", "b"]


def test_read_unlabeled_with_blank_line_in_one_column_csv_keeps_alignment(tmp_path):
    assert read_texts(tmp_path / "a.csv", "text\na\n\nb\n\n") == ["a", "", "b"]


def test_read_unlabeled_with_records_above_column_name_raises(tmp_path):
    with pytest.raises(UserError, match="no header"):
        read_texts(tmp_path / "a.csv", "good film\nbad film\nText\nfourth\n")


def test_read_unlabeled_with_stray_quotes_in_one_column_tsv_requires_quotes_option(tmp_path):
    content = 'text\na\n"b\nc\nd"\n'
    with pytest.raises(UserError, match=r"lines 3 to 5.*data.quotes=false"):
        read_texts(tmp_path / "a.tsv", content)
    assert read_texts(tmp_path / "a.tsv", content, quotes=False) == ["a", '"b', "c", 'd"']
