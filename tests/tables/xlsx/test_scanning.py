"""The size limits of workbooks, and the handling of sparse sheets."""

from pathlib import Path

import pytest
import xlsxwriter
from table_helpers import SHEET_PART, read_texts, replace_in_part, write_ods

from vpt_pipeline.errors import VptError
from vpt_pipeline.tables import TableFile, open_table

ROWS = [["text", "label"], ["主队夺冠", "体育"], ["央行降准", "财经"]]


def write_sparse_workbook(rows=ROWS, data_addresses=(), notes_addresses=()):
    """Write `rows` to the sheet 数据, and "x" at the given addresses of that sheet and of the sheet 说明."""
    with xlsxwriter.Workbook("in.xlsx") as workbook:
        data_sheet = workbook.add_worksheet("数据")
        notes_sheet = workbook.add_worksheet("说明")
        for row_index, row in enumerate(rows):
            data_sheet.write_row(row_index, 0, row)
        for address in data_addresses:
            data_sheet.write(address, "x")
        for address in notes_addresses:
            notes_sheet.write(address, "x")
    return Path("in.xlsx")


@pytest.mark.slow
def test_empty_rows_above_a_stray_cell_are_not_yielded():
    table = open_table(write_sparse_workbook(data_addresses=["B1048576"]), labelled=True)
    assert [row.number for row in table.grid.source.iter_rows()] == [1, 2, 3, 1_048_576]


def test_long_row_gap_in_a_single_column_adds_no_blank_texts():
    path = write_sparse_workbook([["text"], ["甲"], [], ["乙"]], data_addresses=["A50000"])
    assert read_texts(path) == ["甲", "", "乙", "x"]


@pytest.mark.slow
@pytest.mark.parametrize("address", ["XFD1048576", "XFD2", "AZ1048576"])
def test_used_range_error_names_the_stray_cell(address):
    with pytest.raises(VptError, match=rf"sheet 数据: .*\b{address}\b"):
        read_texts(write_sparse_workbook(data_addresses=[address]))


@pytest.mark.slow
@pytest.mark.parametrize("address", ["XFD1048576", "XFD2", "AZ1048576"])
def test_used_range_limit_applies_to_other_sheets_unless_one_is_selected(address):
    path = write_sparse_workbook(notes_addresses=["A1", address])
    with pytest.raises(VptError, match=rf"sheet 说明: .*\b{address}\b"):
        read_texts(path)
    assert read_texts(TableFile(path, sheet="数据")) == ["主队夺冠", "央行降准"]


@pytest.mark.slow
def test_shared_string_size_is_counted_for_each_reference():
    with pytest.raises(VptError, match="500,000,000 bytes of text"):
        read_texts(write_sparse_workbook([["text"], *[["涨" * 32_000]] * 5300]))


@pytest.mark.slow
def test_oversized_cell_error_names_the_cell():
    path = write_sparse_workbook()
    inline_cell = f'<c r="A3" t="inlineStr"><is><t>{"a " * 2**23}a</t></is></c>'
    replace_in_part(path, SHEET_PART, '<c r="A3" t="s"><v>4</v></c>', inline_cell)
    with pytest.raises(VptError, match="cell A3 has 16,777,217 bytes"):
        read_texts(path)


@pytest.mark.parametrize(
    ("rows", "message"),
    [([(5300, 0, "涨" * 32_000)], "500,000,000 bytes of text"), ([(10**6, 0, ""), (1, 25, "x")], "Z1000002")],
    ids=["text-size", "used-range"],
)
def test_ods_repeat_counts_are_included_in_the_limits(rows, message):
    write_ods("in.ods", [(1, 0, "text"), *rows])
    with pytest.raises(VptError, match=message):
        read_texts(Path("in.ods"))
