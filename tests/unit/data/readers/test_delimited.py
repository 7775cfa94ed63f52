"""Detection of rows that stray quotation marks merge."""

import io

import pytest

from pretrain import UserError
from pretrain.data.readers.delimited import Header, read_delimited_records


@pytest.mark.parametrize("separator", "\t,;")
def test_read_delimited_records_with_merged_rows_raises(separator):
    lines = [line.replace("|", separator) for line in ["1|a\n", '2|"b\n', "3|c\n", "4|d\n", '5|e"\n']]
    header = Header(1, ["id", "text"], separator, False)
    with pytest.raises(UserError, match="lines 3 to 6"):
        list(read_delimited_records("a", lines, header, None))
    assert [cells[1] for _, cells in read_delimited_records("a", lines, header, False)] == ["a", '"b', "c", "d", 'e"']


@pytest.mark.parametrize(("separator", "text"), [("\t", "a\nb\nc"), (",", "Hello\nWell, then\nYours, Ann")])
def test_read_delimited_records_with_multi_line_prose_returns_one_row(separator, text):
    lines = io.StringIO(f'1{separator}"{text}"\n')
    assert list(read_delimited_records("a", lines, Header(1, ["id", "text"], separator, False), None)) == [
        (2, ["1", text])
    ]


@pytest.mark.parametrize("delimiter", [",", ";", ", "])
def test_read_delimited_records_with_stray_quotes_on_adjacent_lines_raises(delimiter):
    lines = [line.replace("|", delimiter) for line in ['"a|x\n', 'b"|y\n', '"c, d"|x\n']]
    header = Header(1, ["text", "label"], delimiter[0], delimiter.endswith(" "))
    with pytest.raises(UserError, match="lines 2 to 3"):
        list(read_delimited_records("a", lines, header, None))


def test_read_delimited_records_with_other_multi_line_field_accepts_two_complete_lines():
    lines = io.StringIO('"It costs 1,000\nThanks",x\n"Hello\nthere",y\n')
    records = read_delimited_records("a", lines, Header(1, ["text", "label"], ",", False), None)
    assert [cells[0] for _, cells in records] == ["It costs 1,000\nThanks", "Hello\nthere"]
