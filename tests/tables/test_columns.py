"""Selection of the text and label columns."""

import pytest
from table_helpers import SMALL_CSV, TEXTS, format_rows, read_texts

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.errors import VptError
from vpt_pipeline.tables import open_table


@pytest.fixture
def ambiguous_path(write_file):
    """A table in which both `title` and `content` could be the text column."""
    return write_file("title,content,label\n" + format_rows("题{index},{text},{label}\n"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"--text-column.*1 title, 2 content, 3 label"),
        ({"text_column": "body"}, "no column 'body'"),
        ({"text_column": "3", "label_column": "label"}, "--text-column and --label-column"),
    ],
    ids=["ambiguous", "missing", "same"],
)
def test_unresolvable_text_column_is_rejected(ambiguous_path, options, message):
    with pytest.raises(VptError, match=message):
        read_labelled_table(ambiguous_path, **options)


@pytest.mark.parametrize("text_column", ["Content", "2"])
def test_text_column_is_selected_by_name_or_number(ambiguous_path, text_column):
    examples = read_labelled_table(ambiguous_path, text_column=text_column)
    assert (examples.text_column, examples.texts) == ("content", TEXTS)


def test_text_hint_resolves_ambiguity(ambiguous_path):
    assert read_texts(ambiguous_path, text_hint="content") == TEXTS


def test_text_column_overrides_text_hint(ambiguous_path):
    assert read_texts(ambiguous_path, text_hint="title", text_column="content") == TEXTS


def test_text_hint_for_a_missing_column_is_ignored(write_file):
    assert read_texts(write_file(SMALL_CSV), text_hint="content") == TEXTS


def test_text_header_takes_precedence_over_a_weak_text_header(write_workbook):
    assert read_texts(write_workbook([["摘要", "正文"], *([text[:8], text] for text in TEXTS)])) == TEXTS


@pytest.mark.parametrize("header", ["id,text\n", ""])
def test_id_column_is_not_detected_as_labels(write_file, header):
    with pytest.raises(VptError, match="--label-column"):
        read_labelled_table(write_file(header + format_rows("{index},{text}\n")))


def test_provenance_columns_are_excluded_from_detection(write_file):
    header = "编号,原话,判定,confidence,checked,filled_as,语气_confidence,语气_checked,语气_filled_as\n"
    rows = format_rows("{index},{text},{label},0.9,y,{label} #00{index},0.8,y,非常非常满意 #00{index}\n")
    table = open_table(write_file(header + rows), labelled=True)
    assert (table.text_index, table.label_index) == (1, 2)
