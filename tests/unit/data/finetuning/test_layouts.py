"""Published file layouts, and the rows of a labeled file that are not examples."""

import json
import unicodedata
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pretrain import UserError
from pretrain.config.data import TableConfig
from pretrain.data.finetuning.columns import ColumnSpec
from pretrain.data.finetuning.examples import Example, read_dataset
from pretrain.data.finetuning.labels import LabelConfig, LabelEncoder
from pretrain.tasks.heads.registry import load_heads

CONLLU = (
    "#sent_id = 1\n# text = Vamos al parque\n"
    "1\tVamos\tir\tVERB\t_\t_\t0\troot\t_\t_\n"
    "2-3\tal\t_\t_\t_\t_\t_\t_\t_\t_\n"
    "2\ta\ta\tADP\t_\t_\t4\tcase\t_\t_\n"
    "3\tel\tel\tDET\t_\t_\t4\tdet\t_\t_\n"
    "3.1\tvamos\tir\tVERB\t_\t_\t_\t_\t1:conj\t_\n"
    "4\t10 000\t10 000\tNUM\t_\t_\t1\tobl\t_\tSpaceAfter=No\n\n"
)


@pytest.fixture
def read_examples(tmp_path):
    def read_file(name, content, head="classification", columns=(), labels=None, format_version=2, **overrides):
        if content is not None:
            (tmp_path / name).write_text(content)
        head_class = load_heads()[head]
        column_spec = ColumnSpec(head_class.fields, dict(columns), labels, format_version)
        config = TableConfig(**overrides)
        return read_dataset([str(tmp_path / name)], column_spec, config, head_class.default_format).examples

    return read_file


def format_labels(labels):
    return "".join(json.dumps({"text": "a", "label": label}) + "\n" for label in labels)


def get_labels(examples):
    return [example["label"] for example in examples]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("sentence,label,idx", "A,1,0"),
        ("question,label", "A,1"),
        ("text,category", "A,1"),
        ("text,sentence,category,label", "A,x,x,1"),
        ("index,question,sentence,label", "0,A,B,1"),
        ("sentence,question,label", "B,A,1"),
        ("question,passage,idx,label", "A,B,0,1"),
        ("sentence1,sentence2,label,idx", "A,B,1,0"),
        ("premise,hypothesis,label,idx", "A,B,1,0"),
        ("Quality,#1 ID,#2 ID,#1 String,#2 String", "1,7,8,A,B"),
        ("id,qid1,qid2,question1,question2,is_duplicate", "0,7,8,A,B,1"),
        ("index,genre,sentence1_parse,sentence1,sentence2,label1,gold_label", "0,x,x,A,B,x,1"),
        ("pair_ID,sentence_A,sentence_B,relatedness_score,entailment_judgment", "0,A,B,4.5,1"),
    ],
)
def test_read_dataset_with_benchmark_header_needs_no_columns(header, row, read_examples):
    expected = {"text": "A", "label": "1"} | ({"text_pair": "B"} if "B" in row else {})
    assert read_examples("a.tsv", f"{header}\n{row}\n".replace(",", "\t")) == [expected]


def test_read_dataset_with_headerless_cola_layout_reads_every_row(read_examples):
    examples = read_examples("a.tsv", 'ab01\t1\t\t"Go," I said.\nab01\t0\t*\tGo I.\nc-05\t0\t??\tI go go.\n')
    assert [tuple(example.values()) for example in examples] == [
        ('"Go," I said.', "1"),
        ("Go I.", "0"),
        ("I go go.", "0"),
    ]


@pytest.mark.parametrize(("header", "key"), [("question,answer,label", "text"), ("text,category,quality", "label")])
def test_read_dataset_with_ambiguous_benchmark_columns_raises(header, key, read_examples):
    with pytest.raises(UserError, match=f"Set columns.{key}"):
        read_examples("a.csv", f"{header}\na,b,1\n")


def test_read_dataset_with_duplicate_flags_gives_embedding_head_its_labels(read_examples):
    assert get_labels(read_examples("a.csv", "question1,question2,is_duplicate\na,b,0\n", "embedding")) == [0.0]


def test_read_dataset_with_conllu_reads_only_syntactic_words(read_examples):
    expected = {"tokens": ["Vamos", "a", "el", "10 000"], "tags": ["VERB", "ADP", "DET", "NUM"]}
    assert read_examples("a.conllu", CONLLU * 2, "ner", {"tags": "4"}) == [expected] * 2
    with pytest.raises(UserError, match=r"Set columns.tags.*'Vamos', 'ir', 'VERB'"):
        read_examples("a.conllu", CONLLU, "ner")


@pytest.mark.parametrize(
    "content",
    [
        "in\tO\nOslo\tB-LOC\n\ufeff\nin\tO\nOslo\tB-LOC\n\ufeff\n",
        "\ufeffin O\nOslo B-LOC\n\n" * 2,
        "word\ttag\nin\tO\nOslo\tB-LOC\n\n" * 2,
        "O\tin\nB-LOC\tOslo\n\n" * 2,
        "in IN O B-PP\nOslo NNP B-LOC B-NP\n\n" * 2,
        "#\tsource\t[2009]\n1\tin\tO\tO\n2\tOslo\tB-LOC\tO\n\n" * 2,
    ],
)
def test_read_dataset_with_published_conll_dialect_returns_same_sentences(content, read_examples):
    assert read_examples("a.conll", content, "ner") == [{"tokens": ["in", "Oslo"], "tags": ["O", "B-LOC"]}] * 2


def test_read_dataset_with_two_entity_columns_raises(read_examples):
    with pytest.raises(UserError, match=r"Set columns.tags"):
        read_examples("a.conll", "1\tOslo\tB-ORG\tB-LOC\n2\tAirport\tI-ORG\tO\n", "ner")


def test_read_dataset_with_hash_sign_as_first_word_keeps_it(read_examples):
    assert read_examples("a.conll", "# a comment\n# SYM\n$ SYM\n", "ner")[0]["tokens"] == ["#", "$"]


def test_read_dataset_with_unlabeled_parquet_rows_skips_them(read_examples, tmp_path):
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["no", "yes"]}}}})}
    pq.write_table(pa.table({"text": ["a", "b", "c"], "label": [1, -1, 0]}, metadata=metadata), tmp_path / "a.parquet")
    assert read_examples("a.parquet", None) == [{"text": "a", "label": "yes"}, {"text": "c", "label": "no"}]


@pytest.mark.parametrize(
    ("labels", "options", "is_class"),
    [
        ([-1, 1, 1, 1], {}, True),
        ([-1, 0, 1], {}, True),
        ([-2, -1, 0, 1, 2], {}, True),
        ([-1, 0, 1, 2], {"skip_unlabeled": True}, False),
        ([-1, 0, 1, 2], {"skip_unlabeled": False}, True),
        ([-1, 0, 1], {"labels": ("no", "yes")}, False),
        ([-1, 0, 1, 2], {"labels": ("-1", "0", "1", "2")}, True),
    ],
)
def test_read_dataset_with_label_minus_one_keeps_it_only_as_class(labels, options, is_class, read_examples, tmp_path):
    (tmp_path / "a.jsonl").write_text(format_labels(labels))
    expected = [str(label) for label in labels if is_class or label != -1]
    assert get_labels(read_examples("a.jsonl", None, **options)) == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, -1, 1, 2], "line 2.*data.skip_unlabeled=true"),
        ([-1, *[0, 1] * 5], "skip_unlabeled"),
        ([-1, *[0, 1, 2] * 100], "1 of 301 rows.*data.skip_unlabeled=true"),
        ([-1], "is unlabeled"),
    ],
)
def test_read_dataset_with_undecidable_label_minus_one_raises(labels, message, read_examples):
    with pytest.raises(UserError, match=message):
        read_examples("a.jsonl", format_labels(labels))


def test_read_dataset_with_class_name_that_minus_one_may_denote_raises(read_examples):
    with pytest.raises(UserError, match=r"data.skip_unlabeled=true"):
        read_examples("a.jsonl", format_labels([-1, 0, 1]), labels=("negative", "neutral", "positive"))


def test_read_dataset_with_gold_label_dash_skips_row(read_examples):
    assert get_labels(read_examples("a.csv", "sentence1,sentence2,gold_label\na,b,-\nc,d,neutral\n")) == ["neutral"]


def test_read_dataset_with_gold_label_dash_as_class_keeps_row(read_examples):
    assert get_labels(read_examples("a.csv", "text,gold_label\na,-\nb,+\n")) == ["-", "+"]


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
@pytest.mark.parametrize(("format_version", "expected"), [(1, "a\\/b"), (2, "a/b")])
def test_read_dataset_with_escaped_slash_in_list_follows_format_version(format_version, expected, read_examples):
    content = 'text,label\n[1],"[""a\\/b""]"\n'
    examples = read_examples("a.csv", content, "multilabel", format_version=format_version)
    assert examples == [{"text": "[1]", "label": [expected]}]


def test_read_dataset_with_equivalent_label_spellings_gives_one_class(read_examples):
    labels = ["1", "1.0", "+1", "été", unicodedata.normalize("NFD", "été"), "1.1", "1.10", "01", "2.0"]
    expected = ["1", "1", "1", "été", "été", "1.1", "1.10", "01", "2.0"]
    assert get_labels(read_examples("a.jsonl", format_labels(labels))) == expected


def test_label_encoder_with_equivalent_spelling_returns_same_id():
    encoder = LabelEncoder(LabelConfig(labels=("1", "2.0", "été")), Counter())
    labels = ["1.0", "2", unicodedata.normalize("NFD", "été")]
    assert [encoder.get_id(label, Example("", {})) for label in labels] == [0, 1, 2]


@pytest.mark.parametrize(
    ("content", "head", "expected"),
    [
        ("text,label\na,1\nb,2\nTotal,3\n", "classification", ["1", "2"]),
        ("id,text,label\n1,a,x\n2,b,y\nTotal,,\n", "classification", ["x", "y"]),
        ("text;score\na;1,5\nb;2,25\nGrand total:;3,75\n", "regression", [1.5, 2.25]),
        ("text,label\na,1\nb,1\ntotal,1\n", "classification", ["1", "1", "1"]),
        ("text,label\na,x\nb,y\nTotal,z\n", "classification", ["x", "y", "z"]),
    ],
)
def test_read_dataset_with_total_caption_skips_only_aggregate(content, head, expected, read_examples):
    assert get_labels(read_examples("a.csv", content, head)) == expected


def test_read_dataset_with_wrong_total_raises(read_examples):
    with pytest.raises(UserError, match=r"line 4.*row of totals"):
        read_examples("a.csv", "text,score\na,1\nb,2\nTotal,9\n", "regression")


def test_read_dataset_with_lone_surrogate_follows_bad_bytes(read_examples):
    content = '{"text": "a \\ud83d", "label": "x", "unused": ["\\ud83d"]}\n'
    assert read_examples("a.jsonl", content, bad_bytes="replace") == [{"text": "a \ufffd", "label": "x"}]
    with pytest.raises(UserError, match=r"line 1.*data.bad_bytes=replace"):
        read_examples("a.jsonl", content)


def test_read_dataset_with_stray_quotes_in_csv_requires_quotes_option(read_examples):
    content = 'text,label\n"Open,a\nmiddle,b\nshut",a\n'
    with pytest.raises(UserError, match=r"lines 2 to 4.*data.quotes=false"):
        read_examples("a.csv", content)
    assert get_labels(read_examples("a.csv", content, quotes=False)) == ["a", "b", "a"]
    assert get_labels(read_examples("a.csv", content, quotes=True)) == ["a"]


def test_read_dataset_for_version_1_run_returns_examples_of_release(read_examples):
    content = 'text,label\n"Open,a\nmiddle,b\nshut",1\nb,1.0\nc,-1\nd,2\nTotal,3\n'
    assert get_labels(read_examples("a.csv", content, format_version=1)) == ["1", "1.0", "-1", "2", "3"]
    [example] = read_examples("a.conllu", CONLLU.partition("\n")[2], "ner", format_version=1)
    assert example["tags"] == ["_"] * 5 + ["SpaceAfter=No"]


@pytest.mark.parametrize(
    ("head", "record"),
    [
        ("regression", {"text": "a", "label": "x" * 200_000}),
        ("regression", {"text": "a", "label": ["x"] * 200_000}),
        ("regression", {"text": "a", "label": 10**400}),
        ("classification", {"x" * 200_000: "a"}),
        (
            "qa",
            {
                "paragraphs": [
                    {"context": "a", "qas": [{"question": "x" * 200_000, "answers": [{"answer_start": "x" * 200_000}]}]}
                ]
            },
        ),
    ],
)
def test_read_dataset_with_huge_invalid_value_raises_short_error(head, record, read_examples):
    with pytest.raises(UserError) as error:
        read_examples("a.jsonl", json.dumps(record), head)
    assert len(str(error.value)) < 600


def test_read_dataset_with_self_instruct_task_returns_each_instance(read_examples):
    task = {"instruction": "Add.", "instances": [{"input": "1, 1", "output": "2"}, {"input": "2, 2", "output": "4"}]}
    examples = read_examples("a.jsonl", json.dumps(task), "instruct")
    assert [(example["context"], example["response"]) for example in examples] == [("1, 1", "2"), ("2, 2", "4")]
