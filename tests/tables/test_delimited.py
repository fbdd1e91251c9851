"""Parsing and writing of CSV, TSV and plain text."""

import csv

import pytest
from table_helpers import LARGE_CSV, SMALL_CSV, format_rows, read_texts

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.errors import VptError
from vpt_pipeline.tables import write_table

# By file name: the content and the expected texts.
VALID_FILES = {
    "unsplit-lines.txt": ('甲,乙\n\n"丙,丁\u2028戊\n\n\n', ["甲,乙", "", '"丙,丁\u2028戊']),
    "single-column.csv": ('text\n甲,乙\n\n"丙,丁"\n""\n\n', ["甲,乙", "", "丙,丁", ""]),
    "two-line-cell.csv": ('id,text\n1,"你好,\n在吗,请回复"\n2,好\n', ["你好,\n在吗,请回复", "好"]),
    "three-line-cell.csv": ('text,label\n"a, b\nc, d\ne",x\nf,x\n', ["a, b\nc, d\ne", "f"]),
    "numbered-list.csv": ('id,text\n8,好\n9,"如下\n1,太慢\n2,破损"\n', ["好", "如下\n1,太慢\n2,破损"]),
    "long-cell.csv": ("text\n" + "长" * 300_000, ["长" * 300_000]),
    "literal-quotes.tsv": ('id\ttext\n1\t"神药"之谜\n2\t"甲\t乙"\n', ['"神药"之谜', "甲\t乙"]),
}

# By file name: the content and a pattern for the error message.
MALFORMED_FILES = {
    "extra-cell.csv": (LARGE_CSV + "甲,乙,体育\n", "row 2002 has 3 cell.*quotes"),
    "extra-blank-cell.csv": (LARGE_CSV + "甲,乙,\n", "row 2002 has 3 cell"),
    "truncated.csv": (LARGE_CSV + "写到一半", "row 2002 has 1 cell"),
    "extra-cell-in-first-row.csv": ("甲,乙,体育\n" + format_rows(), "row 1 has 3 cell"),
    "unclosed-quote.csv": (LARGE_CSV + '"甲,体育\n' + format_rows(), "line 2002: a quote"),
    "unclosed-quote.tsv": ('text\tlabel\n"甲\t体育\n', "line 2: a quote"),
    "stray-quotes.csv": (SMALL_CSV + '"甲,体育\n' + format_rows() + '乙",体育\n', "line 6: a quote .* 6 rows"),
    "stray-and-escaped-quotes.csv": (
        'text,label,note\n"甲,体育,\n' + format_rows('{text}""好"",{label},""\n') + '乙",体育,\n',
        "line 2: .* 6 rows",
    ),
    "stray-quotes-in-last-column.csv": (
        'user,text\n张三,"甲\n' + format_rows("用户{index}号,{text}\n") + '李四,乙"\n',
        "line 2: .* 6 rows",
    ),
    "stray-quotes-after-ids.csv": ('id,text\n1,甲\n2,"乙\n3,丙"\n', "line 3: a quote .* 2 rows"),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_quotes_and_delimiters_inside_texts_are_preserved(write_file, name):
    content, expected_texts = VALID_FILES[name]
    assert read_texts(write_file(content, name)) == expected_texts


@pytest.mark.parametrize("name", MALFORMED_FILES)
def test_malformed_row_error_names_the_file_and_location(write_file, name):
    content, message = MALFORMED_FILES[name]
    with pytest.raises(VptError, match=f"{name}, {message}"):
        read_texts(write_file(content, name))


def test_csv_labels_are_not_type_converted(write_file):
    labels = ["007", "NA", "None", "1.10", "1.0"]
    content = "text,label\n" + "".join(f"好,{label}\n" for label in labels)
    assert read_labelled_table(write_file(content)).labels == labels


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line_length", "line_count", "message"),
    [(17_000_000, 1, "line 3 exceeds"), (170_000, 100, "line 3: a quoted cell"), (1_000_000, 1, "row 3: text has")],
)
def test_oversized_cell_error_names_its_location(write_file, line_length, line_count, message):
    cell = ("a" * line_length + "\n") * line_count
    with pytest.raises(VptError, match=message):
        read_labelled_table(write_file(f'text,label\n甲,体育\n"{cell}b",财经\n'))


def test_csv_output_escapes_formulas_but_not_numbers(tmp_path):
    formulas = ["=1+1", "+a", "-1+1", "@a", "\ta", " =a", "＝a"]
    safe_texts = ["-3.5", "+86", "-1e-5", "a=b"]
    path = tmp_path / "a.csv"
    write_table(path, ["=h"], ([text] for text in formulas + safe_texts))
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as stream:
        assert [row[0] for row in csv.reader(stream)] == [f"'{text}" for text in ["=h", *formulas]] + safe_texts
