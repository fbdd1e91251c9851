"""Reading tables and class lists through the public functions."""

import subprocess
import sys

import pytest
from table_helpers import LABELS, SMALL_CSV, TEXTS, format_rows, read_texts

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.errors import VptError
from vpt_pipeline.tables import open_table, read_classes

# By file name: different layouts of TEXTS and LABELS.
EQUIVALENT_FILES = {
    "plain.csv": SMALL_CSV,
    "crlf.csv": "text,label\r\n" + format_rows("{text},{label}\r\n"),
    "cr.csv": "text,label\r" + format_rows("{text},{label}\r"),
    "semicolon.csv": "Label;TEXT\n" + format_rows("{label};{text}\n"),
    "pipe.csv": "内容|类别\n" + format_rows("{text}|{label}\n"),
    "tabs.txt": "标签\t文本\n" + format_rows("{label}\t{text}\n"),
    "declared-delimiter.csv": "sep=;\ntitle;category\n" + format_rows("{text};{label}\n"),
    "title.csv": "新闻标注\n导出日期,2024-01-01\n\n" + SMALL_CSV,
    "title-is-a-header-word.csv": "评论\n\n" + SMALL_CSV,
    "blank-rows-and-columns.csv": ",,,\n,text,label,\n" + format_rows(",{text},{label},\n,,,\n\n"),
    "trailing-delimiter.csv": "text,label\n" + format_rows("{text},{label},\n"),
    "spaces.csv": " text , label \n" + format_rows(' "{text}" ,\u3000{label} \n'),
    "concatenated.csv": SMALL_CSV + "\ufefftext,label\n",
    "index.csv": ",id,sentence,label\n" + format_rows("{index},a{index},{text},{label}\n"),
    "headerless.tsv": format_rows("{text}\t{label}\n"),
    "headerless-id.csv": format_rows("{index},{label},{text}\n"),
    "headerless-title.csv": "新闻标注\n\n" + format_rows(),
    "unknown-header.csv": "部门,留言\n" + format_rows("{label},{text}\n"),
    "unknown-header-title.csv": "新闻标注,\nfoo,bar\n" + format_rows(),
    "byline.csv": "2026年分类表,\n制表：运营部,日期：2026-01-05\n内容,人工判定\n" + format_rows(),
    "byline-unknown-header.csv": "2026年分类表,\n制表：运营部,日期：2026-01-05\n原话,判定\n" + format_rows(),
    "total.csv": SMALL_CSV + "合计,4\n",
    "total-in-label-column.csv": "id,text,label\n" + format_rows("{index},{text},{label}\n") + ",共4条,合计\n",
    "total-in-one-cell.csv": SMALL_CSV + "Total: 4,\n",
    "several-footers.csv": SMALL_CSV + "体育 汇总,2\n合计：4条,2类\n制表人：张三,审核：李四\n",
    "nul-padded.csv": "text,label\n" + format_rows("{text}\0\0,{label}\n"),
    "survey-question.csv": "请写下您今天读到的一条新闻？,类别\n" + format_rows(),
    "lines.jsonl": format_rows('{{"label": "{label}", "text": "{text}"}}\n\n'),
    "lines.txt": format_rows('{{"label": "{label}", "text": "{text}"}}\n'),
    "array.json": "[\n" + format_rows('{{"label": "{label}",\n"text": "{text}"}},').rstrip(",") + "]",
}
DESCRIBED_CLASSES = {"体育": "比赛", "财经": ""}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_have_the_same_texts_and_labels(write_file, name):
    path = write_file(EQUIVALENT_FILES[name], name)
    examples = read_labelled_table(path)
    assert (examples.texts, examples.labels) == (TEXTS, LABELS)
    assert read_texts(path)[:4] == TEXTS


@pytest.fixture
def titled_examples(write_file):
    """The examples of a table with a title, a two-line cell, a blank row, a blank label and a blank text."""
    return read_labelled_table(write_file('标题行\n内容,类别\n"两\n行",甲\n\n无标签,\n,乙\n'))


def test_blank_texts_and_labels_are_kept_with_their_row_numbers(titled_examples):
    assert titled_examples.texts == ["两\n行", "无标签", ""]
    assert titled_examples.labels == ["甲", "", "乙"]
    assert titled_examples.row_numbers == [3, 5, 6]


def test_detected_columns_and_skipped_titles_are_reported(titled_examples):
    assert (titled_examples.text_column, titled_examples.label_column) == ("内容", "类别")
    (note,) = titled_examples.notes
    assert "1 title row" in note


def test_blank_and_duplicate_headers_get_unique_names(write_file):
    table = open_table(write_file("id,,text,id\n007,x, 好 ,\n008,,,\n,,,\n"), labelled=False)
    assert table.columns == ["id", "column_2", "text", "id_2"]
    assert (table.text_index, table.label_index) == (2, None)
    assert list(table.iter_rows()) == [(2, ["007", "x", " 好 ", ""], "好", ""), (3, ["008", "", "", ""], "", "")]


def test_headerless_columns_are_named_by_role(write_file):
    table = open_table(write_file(EQUIVALENT_FILES["headerless-id.csv"]), labelled=True)
    assert table.columns == ["column_1", "label", "text"]


@pytest.mark.slow
def test_csv_round_trip_imports_no_heavy_library(write_file):
    script = """
import sys, pathlib
from vpt_pipeline.tables import open_table, write_table
path = pathlib.Path(sys.argv[1])
table = open_table(path, labelled=True)
write_table(path.with_name("out.csv"), table.columns, (row.cells for row in table.iter_rows()))
assert not {"numpy", "pandas", "pyarrow", "lxml", "openpyxl", "xlsxwriter"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, write_file(SMALL_CSV)], check=True)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "情感\n\n 007 \nArts, crafts\n", {"情感": "", "007": "", "Arts, crafts": ""}),
        ("a.csv", "类别\n体育\n财经\n", {"体育": "", "财经": ""}),
        ("a.json", '["体育", "财经"]', {"体育": "", "财经": ""}),
        ("a.txt", "体育\t比赛\n财经\n", DESCRIBED_CLASSES),
        ("a.csv", "体育,比赛\n财经,\n", DESCRIBED_CLASSES),
        ("a.csv", "id,说明,名称\n1,比赛,体育\n2,,财经\n", DESCRIBED_CLASSES),
        ("a.jsonl", '{"name": "体育", "description": "比赛"}\n{"name": "财经"}', DESCRIBED_CLASSES),
    ],
)
def test_read_classes_returns_descriptions_in_file_order(write_file, name, content, expected):
    assert list(read_classes(write_file(content, name)).items()) == list(expected.items())


def test_read_classes_accepts_a_workbook(write_workbook):
    assert read_classes(write_workbook([["Class", "Description"], ["体育", "比赛"], ["财经"]])) == DESCRIBED_CLASSES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "name,description\n,比赛\n", "row 2 has no class name"),
        ("a.csv", "name,description\n体育,比赛,赛事\n", "row 2 has 3 cell"),
        ("a.csv", "体育,比赛\n体育,运动\n", "row 2 .*description of 体育"),
        ("a.csv", "label,name\n0,体育\n", "columns label, name"),
        ("a.json", '{"体育": "比赛", "财经": "股票"}', "columns 体育, 财经"),
        ("a.csv", "name\n", "no classes"),
    ],
)
def test_read_classes_rejects_a_malformed_list(write_file, name, content, message):
    with pytest.raises(VptError, match=message):
        read_classes(write_file(content, name))
