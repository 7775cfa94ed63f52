"""Reading of labeled files in the formats and dialects that occur in practice."""

import contextlib
import csv
import gzip
import io
import json
from operator import itemgetter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain import UserError
from pretrain.config.data import TableConfig
from pretrain.data.finetuning.columns import ColumnSpec
from pretrain.data.finetuning.examples import Example, read_dataset, split_train_validation
from pretrain.tasks.heads.registry import load_heads
from tests.support.corpus import build_tfds_dataset
from tests.support.file_variants import CELLS, FILE_STEMS, serialize_table

ROWS = [("A fine day, at last", "NA"), ('He said "no"', "007"), ("Їжак; ёж", "no"), ("plain", "NA")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def write_and_read(path, content, head="classification", columns=(), **overrides):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    head_class = load_heads()[head]
    return read_dataset(
        [str(path)], ColumnSpec(head_class.fields, dict(columns)), TableConfig(**overrides), head_class.default_format
    )


def format_table(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


ROWS_WITH_HEADER = [("text", "label"), *ROWS]
NUMBERED_COLUMNS = {"text": "1", "label": "2"}
FILES = {
    "plain.csv": (format_table(ROWS_WITH_HEADER), {}),
    "semicolons.csv": (format_table(ROWS_WITH_HEADER, delimiter=";"), {}),
    "tabs.CSV": (format_table(ROWS_WITH_HEADER, delimiter="\t"), {}),
    "bom and case.csv": ("\ufeff" + format_table([(" Text", "LABEL "), *ROWS]), {}),
    "title.csv": ("Reviews of 2026,\n\n" + format_table(ROWS_WITH_HEADER) + ",\n\n", {}),
    "empty columns.csv": (format_table([(*row, "", "") for row in ROWS_WITH_HEADER]), {}),
    "unquoted.tsv": ("".join("\t".join(row) + "\n" for row in ROWS_WITH_HEADER), {}),
    "zipped.csv.gz": (gzip.compress(format_table(ROWS_WITH_HEADER).encode()), {}),
    "named.csv": (format_table([("review", "mood"), *ROWS]), {"text": "Review", "label": "mood"}),
    "headless.csv": (format_table(ROWS), NUMBERED_COLUMNS),
    "headless semicolons.txt": (format_table(ROWS, delimiter=";"), NUMBERED_COLUMNS),
    "numbered with a header.csv": (format_table(ROWS_WITH_HEADER), NUMBERED_COLUMNS),
    "joined.csv": ("".join("\ufeff" + format_table([ROWS_WITH_HEADER[0], row]) for row in ROWS), {}),
    "joined.jsonl": ("".join(f"\ufeff{json.dumps(record)}\n" for record in RECORDS), {}),
    "lines.jsonl": ("\n\n".join(map(json.dumps, RECORDS)), {}),
    "list.json": (json.dumps(RECORDS, indent=1), {}),
    "wrapped.json": (json.dumps({"data": RECORDS}), {}),
}


@pytest.mark.parametrize("name", FILES)
def test_read_dataset_with_any_format_returns_same_examples(name, tmp_path):
    content, columns = FILES[name]
    assert write_and_read(tmp_path / name, content, columns=columns).examples == RECORDS


@given(
    st.lists(st.tuples(CELLS, CELLS, st.sampled_from(["NA", "no", "007", "1.0", "None", "TRUE"])), min_size=1),
    FILE_STEMS,
    st.data(),
)
def test_read_dataset_with_random_dialect_and_file_name_returns_same_examples(tmp_path_factory, rows, name, data):
    header = ("text", "text_pair", "label")
    with contextlib.chdir(tmp_path_factory.getbasetemp()):
        examples = write_and_read(Path(f"{name}.csv"), data.draw(serialize_table(header, rows))).examples
    assert examples == [dict(zip(header, row, strict=True)) for row in rows]


@given(st.lists(st.floats(-1e9, 1e9)), st.data())
def test_read_dataset_with_either_decimal_separator_returns_same_numbers(tmp_path_factory, numbers, data):
    content = data.draw(serialize_table(("text", "score"), [("a", number) for number in (0.5, *numbers)]))
    examples = write_and_read(tmp_path_factory.getbasetemp() / "numbers.csv", content, "regression").examples
    assert [example["label"] for example in examples] == [0.5, *numbers]


TAGGED_WORDS = st.tuples(
    st.sampled_from(["Oslo", "1", ",", ";", '"', "word", "label", "NA"]), st.sampled_from(["O", "B-X", "I-X"])
)


@given(
    st.lists(st.lists(TAGGED_WORDS, min_size=2, max_size=5), min_size=1, max_size=4),
    st.sampled_from([(), ("word", "tag"), ("tokens", "ner_tags")]),
    st.sampled_from([".conll", ".txt", ".csv", ".tsv"]),
    st.data(),
)
def test_read_dataset_with_random_conll_dialect_returns_same_sentences(
    tmp_path_factory, sentences, header, suffix, data
):
    content = data.draw(
        serialize_table(header, [row for sentence in sentences for row in (*sentence, ())], ",;\t", blank_rows=False)
    )
    examples = write_and_read(tmp_path_factory.getbasetemp() / f"words{suffix}", content, "ner").examples
    assert [list(zip(example["tokens"], example["tags"], strict=True)) for example in examples] == sentences


def test_read_dataset_with_sentence_table_does_not_detect_conll(tmp_path):
    expected = [{"tokens": ["Oslo", "waits"], "tags": ["B-X", "O"]}, {"tokens": ["Go"], "tags": ["O"]}]
    assert write_and_read(tmp_path / "a.csv", "tokens,tags\nOslo waits,B-X O\nGo,O\n", "ner").examples == expected
    with pytest.raises(UserError, match="no empty row between sentences"):
        write_and_read(tmp_path / "a.csv", "Sentence,Word,Tag\n" + ",Oslo,B-X\n" * 2000, "ner")


def test_read_dataset_with_title_above_numbered_columns_requires_header_option(tmp_path):
    content = format_table([("Reviews", ""), ("review", "mood"), *ROWS * 9])
    with pytest.raises(UserError, match=r"line 1.*title.*data.header=true"):
        write_and_read(tmp_path / "a.csv", content, columns=NUMBERED_COLUMNS)
    assert write_and_read(tmp_path / "a.csv", content, columns=NUMBERED_COLUMNS, header=True).examples == RECORDS * 9
    unnamed_index = format_table([("", "mood"), *ROWS])  # The pandas default.
    assert write_and_read(tmp_path / "a.csv", unnamed_index, columns=NUMBERED_COLUMNS, header=True).examples == RECORDS


def test_read_dataset_with_stray_quote_in_tsv_keeps_all_rows(tmp_path):
    content = 'text\tlabel\n"Open\ta\nmiddle\tb\nshut"\ta\n'
    assert [example["text"] for example in write_and_read(tmp_path / "a.tsv", content).examples] == [
        '"Open',
        "middle",
        'shut"',
    ]


def test_read_dataset_with_parquet_metadata_returns_class_names(tmp_path):
    metadata = {"info": {"features": {"label": {"names": ["z", "y", "x"], "_type": "ClassLabel"}}}}
    pq.write_table(
        pa.table({"text": ["a", "b"], "label": [1, 0]}, metadata={"huggingface": json.dumps(metadata)}),
        tmp_path / "a.parquet",
    )
    dataset = write_and_read(tmp_path / "a.parquet", None)
    assert ([example["label"] for example in dataset.examples], dataset.class_names) == (["y", "z"], ["z", "y", "x"])


def test_read_dataset_with_tfds_returns_class_names(tmp_path):
    dataset_directory = build_tfds_dataset(
        tmp_path, "moods", {"train": RECORDS, "test": RECORDS[2:3]}, ["no", "NA", "007"]
    )
    column_spec = ColumnSpec(load_heads()["classification"].fields, {})
    train, test = (
        read_dataset([f"tfds:{dataset_directory}{suffix}"], column_spec, TableConfig(), "tsv")
        for suffix in ("", "@test")
    )
    assert (train.examples, train.class_names, test.examples) == (RECORDS, ["no", "NA", "007"], RECORDS[2:3])


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ('text,labels\nx,"a,c"\ny,\n', {}),
        ("text,labels\nx,\"['a', 'c']\"\ny,[]\n", {}),
        ("text,a,b,c\nx,1,0,1\ny,0,0,0\n", {"label": "a,b,c"}),
    ],
)
def test_read_dataset_with_label_lists_or_flags_returns_label_lists(content, columns, tmp_path):
    assert [
        example["label"] for example in write_and_read(tmp_path / "a.csv", content, "multilabel", columns).examples
    ] == [["a", "c"], []]


def test_read_dataset_with_ambiguous_decimal_comma_raises(tmp_path):
    examples = write_and_read(tmp_path / "a.csv", "text;score\na;1,5\nb;2,250\n", "regression").examples
    assert [example["label"] for example in examples] == [1.5, 2.25]
    with pytest.raises(UserError, match=r"line 2.*without a comma"):
        write_and_read(tmp_path / "a.csv", "text;score\na;1,500\nb;2\n", "regression")
    with pytest.raises(UserError, match=r"line 3.*may be a thousands separator"):
        write_and_read(tmp_path / "a.csv", "text;score\na;1,5\nb;1.250\n", "regression")


@pytest.mark.parametrize(
    "content",
    [
        "# o\nOslo b-LOC\n\nGo o\n",
        "#\tO\nOslo\tB-LOC\n\t\nGo\tO\n",
        "-DOCSTART- -X- -X- O\r\n\r\n# NN B-NP O\r\nOslo NNP I-NP B-LOC\r\n\r\n\r\nGo VB B-VP O",
        "# text = # Oslo\n1\t#\tO\t-\tx\n2\tOslo\tB-LOC\t-\tx\n\n# text = Go\n1\tGo\tO\t-\t-\n",
    ],
)
def test_read_dataset_with_conll_dialects_returns_same_sentences(content, tmp_path):
    expected = [{"tokens": ["#", "Oslo"], "tags": ["O", "B-LOC"]}, {"tokens": ["Go"], "tags": ["O"]}]
    assert write_and_read(tmp_path / "a.txt", content, "ner").examples == expected


def test_read_dataset_with_squad_or_flat_layout_returns_same_examples(tmp_path):
    qa = {"question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}]}
    nested = {"data": [{"paragraphs": [{"context": "Ann left", "qas": [qa]}]}]}
    flat = {"question": "Who?", "context": "Ann left", "answers": {"text": ["Ann"], "answer_start": [0]}}
    first, second = (write_and_read(tmp_path / "a.json", json.dumps(root), "qa").examples for root in (nested, flat))
    assert first == second and first[0]["answers"] == [("Ann", 0)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,mood\na,b\n", r"a.csv has no column 'label', only 'text', 'mood'. Set columns.label"),
        ("a.csv", "one,b\ntwo,c,d\n", "no column 'text' and no header. Its first row is 'one', 'b'"),
        ("a.csv", "text,label\na,b\nc,d,e\n", r"a.csv, line 3: malformed row \(3 field"),
        ("a.csv", 'text,label\n"a\nb",c\nd\n', r"a.csv, line 4: malformed row \(1 field"),
        ("a.csv", 'text,label\n"a,b\nc,d\n', "a.csv, line 2: malformed row"),
        ("a.csv", "text,label\na,\n", "a.csv, line 2: invalid 'label': the value is empty"),
        ("a.csv", "text,label,label\na,b,c\n", "2 columns named 'label'"),
        ("a.csv", "text,label\n", "contains no examples"),
        ("a.csv", "text,label\né,b\n".encode("cp1252"), "line 2: the text is not valid utf-8"),
        (
            "a.jsonl",
            '{"text": "a", "label": 1}\n{"text": "b"}\n',
            "a.jsonl, line 2: invalid 'label': the value is missing",
        ),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "a.jsonl, line 2: not valid JSON"),
        ("a.conll", "a O\nb O\nc\n", r"a.conll, line 3: 1 column\(s\)"),
        ("a.conll", "My tagged words\na O\nb O\n", "line 1: 3 column.*a title"),
        pytest.param("a.json", "[" * 100_000, "over 200 levels", id="deep"),
        ("a.parquet", "text", "Cannot read"),
    ],
)
def test_read_dataset_with_invalid_input_reports_location(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        write_and_read(tmp_path / name, content)


@given(st.lists(st.integers(0, 30), min_size=1), st.floats(0, 0.5))
def test_split_train_validation_in_any_order_keeps_groups_together(groups, fraction):
    rows = [Example("", {"group": group}) for group in groups]
    train, validation = split_train_validation(rows, fraction, itemgetter("group"))
    _, reversed_validation = split_train_validation(rows[::-1], fraction, itemgetter("group"))
    assert train and len(train) + len(validation) == len(rows) and validation == reversed_validation[::-1]
    assert not {example["group"] for example in train} & {example["group"] for example in validation}
