"""Writing a new workbook."""

import datetime as dt

import openpyxl
import pytest

from vpt_pipeline.errors import VptError
from vpt_pipeline.tables import write_table
from vpt_pipeline.tables.xlsx import new_workbook


def test_strings_are_never_written_as_formulas_links_or_markup(tmp_path):
    texts = ["=1+1", "{=1}", "https://example.com", "007", "<r><t>a&</t></r>"]
    timestamp = dt.datetime(2024, 1, 2, 3, 4)
    write_table(tmp_path / "a.xlsx", ["=h"], ([value] for value in [*texts, 2**60, timestamp]))
    *string_cells, timestamp_cell = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"]
    assert [cell.value for cell in string_cells] == ["=h", *texts, str(2**60)]
    assert {(cell.data_type, cell.hyperlink) for cell in string_cells} == {("s", None)}
    assert timestamp_cell.value == timestamp


def test_string_above_the_excel_limit_is_rejected(tmp_path):
    with pytest.raises(VptError, match=r"Row 2 .*32,767.*column text"):
        write_table(tmp_path / "a.xlsx", ["text"], [["长" * 32_768]])


def test_row_count_above_the_excel_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(new_workbook, "MAX_DATA_ROWS", 2)
    assert write_table(tmp_path / "a.xlsx", ["text"], [["甲"]] * 2) == 2
    with pytest.raises(VptError, match="at most 2 rows"):
        write_table(tmp_path / "a.xlsx", ["text"], [["甲"]] * 3)
