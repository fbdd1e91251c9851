"""The row limits of a labelled table, and formulas in its label column."""

from pathlib import Path

import openpyxl
import pytest
import xlsxwriter
from synthetic_data import CLASS_NAMES, make_single_label_rows
from table_helpers import LARGE_CSV, SHEET_PART, SMALL_CSV, replace_in_part

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.errors import VptError
from vpt_pipeline.tables import TableFile, label_column
from vpt_pipeline.tables.label_column import read_fillable_table
from vpt_pipeline.tables.sheet_layout import NewColumns
from vpt_pipeline.tables.xlsx.editing import extend_workbook
from vpt_pipeline.tables.xlsx.label_cells import LabelCellFormatter

TEXTS, LABELS = make_single_label_rows(CLASS_NAMES, 4)


def create_formula_workbook():
    """Return the unclosed workbook in.xlsx and its sheet. Rows 2-7 have label formulas, and rows 8-13 no label."""
    workbook = xlsxwriter.Workbook("in.xlsx")
    sheet = workbook.add_worksheet("数据")
    sheet.write_row("A1", ["text", "label"])
    sheet.write_column("A2", TEXTS)
    for row_index, label in enumerate(LABELS[:6], 1):
        sheet.write_formula(row_index, 1, f'="{label}"', None, label)
    return workbook, sheet


def read_for_filling():
    return read_fillable_table(TableFile(Path("in.xlsx")), None, None, multi_label=False)


def test_table_with_only_a_header_is_rejected(write_file):
    with pytest.raises(VptError, match=r"table\.csv .*header"):
        read_labelled_table(write_file("text,label\n"))


def test_row_count_above_the_limit_is_rejected(write_file, monkeypatch):
    monkeypatch.setattr(label_column, "MAX_LABELLED_ROWS", 4)
    assert len(read_labelled_table(write_file(SMALL_CSV)).texts) == 4
    with pytest.raises(VptError, match="more than 4 rows"):
        read_labelled_table(write_file(LARGE_CSV))


@pytest.mark.parametrize(("cell_type", "result"), [("str", ""), ("e", "#N/A")])
def test_label_formula_with_a_blank_or_error_result_is_rejected(cell_type, result):
    workbook, sheet = create_formula_workbook()
    sheet.write_formula("B9", "=C9", None, "result")
    workbook.close()
    replace_in_part("in.xlsx", SHEET_PART, '"str"><f>C9</f><v>result<', f'"{cell_type}"><f>C9</f><v>{result}<')
    with pytest.raises(VptError, match=r"a blank or an error \(B9\)"):
        read_for_filling()


@pytest.mark.parametrize("method", ["write_array_formula", "write_dynamic_array_formula"])
def test_array_formula_in_the_label_column_is_rejected(method):
    workbook, sheet = create_formula_workbook()
    getattr(sheet, method)("B8:B13", "=C8:C13", None, LABELS[6])
    workbook.close()
    with pytest.raises(VptError, match=r"array formula \(B8:B13\)"):
        read_for_filling()


@pytest.mark.slow
def test_fill_writes_blank_cells_and_keeps_label_formulas(run_cli):
    create_formula_workbook()[0].close()
    run_cli("fill", "in.xlsx", "--out", "out.xlsx")
    values = [cell.value for cell in openpyxl.load_workbook("out.xlsx").active["B"][1:]]
    assert values[:6] == [f'="{label}"' for label in LABELS[:6]]
    assert set(values[6:]) <= set(CLASS_NAMES)


def test_new_label_for_a_formula_cell_is_rejected():
    create_formula_workbook()[0].close()
    new_columns = NewColumns("数据", header_row=1, first_index=2, headers=[], renamed_headers={})
    formatter = LabelCellFormatter("数据", label_index=1, highlights={2: False}, dropdowns={}, first_row=2)
    with pytest.raises(VptError, match=r"B2 .* holds a formula"):
        extend_workbook(Path("in.xlsx"), Path("out.xlsx"), new_columns, iter([(2, {1: "军事"})]), formatter)
