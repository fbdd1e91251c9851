"""Writes a new single-sheet workbook with XlsxWriter."""

import datetime as dt
import io
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from vpt_pipeline.errors import VptError
from vpt_pipeline.tables.cells import value_to_string
from vpt_pipeline.tables.limits import MAX_COLUMNS
from vpt_pipeline.tables.sheet_layout import LAST_ROW
from vpt_pipeline.tables.xlsx.number_formats import get_label_format, has_significant_formatting, is_excel_number

MAX_DATA_ROWS = LAST_ROW - 1  # below the header
_MAX_STRING_LENGTH = 32_767  # UTF-16 code units in one cell
_COLUMN_WIDTH = 19  # in characters; a narrower column would display a datetime as ###
_FORMAT_REMEDY = "Write .csv, .jsonl or .parquet instead."
_DATE_FORMATS = {
    dt.datetime: "yyyy-mm-dd hh:mm:ss",
    dt.date: "yyyy-mm-dd",
    dt.time: "hh:mm:ss",
    dt.timedelta: "[h]:mm:ss",
}


def check_sheet_size(row_count: int, column_count: int) -> None:
    """Raise VptError if a table exceeds Excel's limits. `row_count` excludes the header."""
    if column_count > MAX_COLUMNS:
        raise VptError(f"Excel allows at most {MAX_COLUMNS:,} columns. {_FORMAT_REMEDY}")
    if row_count > MAX_DATA_ROWS:
        raise VptError(f"Excel allows at most {MAX_DATA_ROWS:,} rows below a header. {_FORMAT_REMEDY}")


def write_xlsx(path: Path, column_names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a workbook to `path`. XlsxWriter's temporary files are created in the same directory."""
    buffer = io.BytesIO()  # a ZipFile that failed on a full disk would raise again when it is finalized
    workbook = xlsxwriter.Workbook(buffer, {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True})
    sheet = workbook.add_worksheet()
    try:
        _write_sheet(workbook, sheet, column_names, rows)
        workbook.close()
    except FileCreateError as error:
        os_error = error.args[0]
        traceback.clear_frames(os_error.__traceback__)  # finalizes the ZipFile while `buffer` is still open
        raise os_error from None
    finally:
        # After a failure XlsxWriter leaves its temporary files open, and Windows cannot delete open files.
        for file in (sheet.row_data_fh, sheet.fh):
            with suppress(OSError):
                file.close()
    path.write_bytes(buffer.getbuffer())


def _write_sheet(workbook: Any, sheet: Any, column_names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    sheet.freeze_panes(1, 0)
    sheet.set_column(0, len(column_names) - 1, _COLUMN_WIDTH)
    get_style = cache(lambda format_code: workbook.add_format({"num_format": format_code}))
    for row_index, cells in enumerate(chain([column_names], rows)):
        check_sheet_size(row_index, len(column_names))
        for column_index, value in enumerate(cells):
            if isinstance(value, bool):
                sheet.write_boolean(row_index, column_index, value)
            elif is_excel_number(value):
                format_code = get_label_format(value) if has_significant_formatting(value) else None
                sheet.write_number(row_index, column_index, value, get_style(format_code) if format_code else None)
            elif type(value) in _DATE_FORMATS and _is_excel_date(value):
                sheet.write_datetime(row_index, column_index, value, get_style(_DATE_FORMATS[type(value)]))
            elif text := value_to_string(value):
                _write_string(sheet, row_index, column_index, text, column_names[column_index])


def _is_excel_date(value: Any) -> bool:
    """Return whether Excel can store the date or time `value`: it has no time zone, and any year is after 1900."""
    return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1901) > 1900


def _write_string(sheet: Any, row_index: int, column_index: int, text: str, column_name: str) -> None:
    if len(text.encode("utf-16-le")) > 2 * _MAX_STRING_LENGTH:
        raise VptError(
            f"Row {row_index + 1} of the output exceeds Excel's limit of {_MAX_STRING_LENGTH:,} characters "
            f"in column {column_name}. {_FORMAT_REMEDY}"
        )
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter would write such a string as raw rich-text markup, but it escapes the fragments of a rich string.
        sheet.write_rich_string(row_index, column_index, text[0], text[1], text[2:])
    else:
        sheet.write_string(row_index, column_index, text)
