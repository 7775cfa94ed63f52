"""Hypothesis strategies for the many ways in which one table can be saved."""

import csv
import io

from hypothesis import strategies as st

CELLS = st.text(st.sampled_from("ab ,;|\t\"'\n🙂\\#"), max_size=12).map("x{}x".format)
FILE_STEMS = st.sampled_from(["a", "A b", "ёж [1]", "a,b", "~a", "-a", "a=b", "a*?", "it's $HOME", "caf\udce9", "a.b"])


@st.composite
def serialize_table(draw, header, rows, separators=",;|\t", blank_rows=True):
    """Draw the bytes of a table in a random dialect. Floats may be written with a decimal comma."""
    separator = draw(st.sampled_from(separators))
    newline = draw(st.sampled_from(["\n", "\r\n"]))
    format_name = draw(st.sampled_from([str, str.upper, str.title, " {} ".format, lambda name: name.replace("_", " ")]))
    decimal_separator = draw(st.sampled_from(".,"))
    padding = [""] * draw(st.integers(0, 2))
    empty_rows = [[], [""] * len(header or rows[0])]
    title_rows = draw(st.lists(st.sampled_from([["Export of 2026"], *empty_rows]), max_size=3))
    lines = [*title_rows, list(map(format_name, header))] if header else []
    for row in rows:
        lines.append([str(cell).replace(".", decimal_separator) if isinstance(cell, float) else cell for cell in row])
        lines += draw(st.lists(st.sampled_from(empty_rows), max_size=blank_rows or not row))
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows(line and line + padding for line in lines)
    content = buffer.getvalue().replace("\r\n", "\n").removesuffix(draw(st.sampled_from(["", "\n"])))
    return content.replace("\n", newline).encode(draw(st.sampled_from(["utf-8", "utf-8-sig"])))
