"""Errors from opening a file, and from formulas with no cached result."""

import json
from pathlib import Path

import pytest
import xlsxwriter
from synthetic_data import CLASS_NAMES, make_single_label_rows
from table_helpers import LARGE_CSV, read_texts

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.errors import VptError
from vpt_pipeline.tables import open_table, read_classes

TEXTS, LABELS = make_single_label_rows(CLASS_NAMES, 4)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.xlsx", "not a readable workbook"), ("a.parquet", "not a readable Parquet"), ("a.doc", r"\.csv, \.tsv")],
)
def test_csv_with_another_suffix_is_rejected(write_file, name, message):
    with pytest.raises(VptError, match=f"{name}.*{message}"):
        read_texts(write_file(LARGE_CSV, name))


def test_empty_file_is_rejected(write_file):
    with pytest.raises(VptError, match=r"table\.csv has no rows"):
        read_texts(write_file("\n"))


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_column_count_above_the_limit_is_rejected(write_file, suffix):
    names = ["text", *(f"c{index}" for index in range(16_384))]
    content = ",".join(names) if suffix == ".csv" else json.dumps(dict.fromkeys(names, "甲"))
    with pytest.raises(VptError, match="16,385 columns"):
        read_texts(write_file(content, f"a{suffix}"))


@pytest.mark.parametrize("header", [["text", "label"], ["原话", "判定"]])
@pytest.mark.parametrize("column_index", [0, 1])
def test_column_of_uncached_formulas_is_rejected(write_workbook, header, column_index):
    rows = [[text, label, "电话", 2024] for text, label in zip(TEXTS, LABELS, strict=True)]
    for row in rows:
        row[column_index] = f'="{row[column_index]}"'
    with pytest.raises(VptError, match=rf"{'AB'[column_index]}2, .*no cached result"):
        read_labelled_table(write_workbook([[*header, "渠道", "年份"], *rows]))


def test_uncached_formula_is_rejected_in_a_table_to_predict(write_workbook):
    table = open_table(write_workbook([["text"], ["主队夺冠"], ['="央行降准"']]), labelled=False)
    with pytest.raises(VptError, match="A3 have no cached result"):
        list(table.iter_batches(10))


def test_uncached_formula_is_rejected_in_a_class_list(write_workbook):
    with pytest.raises(VptError, match="A2 have no cached result"):
        read_classes(write_workbook([["name"], ['="体育"'], ["财经"]]))


def test_uncached_formula_is_rejected_in_a_sheet_with_no_values(write_workbook):
    with pytest.raises(VptError, match="A1 have no cached result"):
        open_table(write_workbook([['="主队夺冠"']]), labelled=False)


def test_xlsxwriter_placeholder_result_counts_as_uncached():
    with xlsxwriter.Workbook("in.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["text", *TEXTS[:2]])
        sheet.write_column("B1", ["label", "体育", '="财经"'])
    with pytest.raises(VptError, match="B3 have no cached result"):
        read_labelled_table(Path("in.xlsx"))


def test_uncached_formulas_are_allowed_in_other_columns_and_footers(write_workbook):
    rows = [[text, label, "=1+1"] for text, label in zip(TEXTS, LABELS, strict=True)]
    path = write_workbook([["text", "label", "字数"], *rows, ["合计", "=COUNTA(B2:B13)"]])
    assert read_labelled_table(path).labels == LABELS
