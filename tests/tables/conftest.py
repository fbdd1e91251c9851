import openpyxl
import pytest


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a file, and returns its path."""

    def write_content(content, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write_content


@pytest.fixture
def write_workbook(tmp_path):
    """Return a function that writes a workbook with openpyxl, and returns its path.

    Each argument is a sheet's rows. Positional sheets are named 表1, 表2 and so on, and keywords name their sheets.
    `formats` has number formats by address, for the first sheet.
    """

    def write_sheets(*sheets, formats=None, **named_sheets):
        workbook = openpyxl.Workbook()
        workbook.remove(workbook.active)
        numbered_sheets = {f"表{number}": rows for number, rows in enumerate(sheets, 1)}
        for name, rows in (numbered_sheets | named_sheets).items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append(row)
        for address, format_code in (formats or {}).items():
            workbook.worksheets[0][address].number_format = format_code
        workbook.save(tmp_path / "table.xlsx")
        return tmp_path / "table.xlsx"

    return write_sheets
