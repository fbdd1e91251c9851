"""Reader for workbooks: selects the sheet that has the data, and yields its cells as they are displayed."""

from collections.abc import Generator, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from lxml import etree
from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from vpt_pipeline.errors import SURROGATE_PATTERN, VptError, format_list
from vpt_pipeline.tables.cells import RawRow, TableSource, read_head
from vpt_pipeline.tables.headers import (
    DESCRIPTION_HEADERS,
    HEADER_SEARCH_ROWS,
    LABEL_HEADERS,
    TEXT_HEADERS,
    WEAK_TEXT_HEADERS,
    ReadPurpose,
    drop_blanks,
    find_known_header,
    get_column_values,
    is_categorical,
    is_code,
    normalize_header,
)
from vpt_pipeline.tables.limits import MAX_COLUMNS
from vpt_pipeline.tables.sheet_layout import EDITABLE_SUFFIXES, SheetLayout, describe_uncached_formulas
from vpt_pipeline.tables.xlsx.parts import measure_text_bytes, release_element
from vpt_pipeline.tables.xlsx.scanning import WorkbookBudget, WorkbookScanner

_NOTES_SHEET_NAMES = {
    *["说明", "使用说明", "填写说明", "填表说明", "备注", "图例"],
    *["readme", "notes", "legend", "instructions"],
}
_ODS_TABLE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_VALUE_TYPE_ATTRIBUTE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"

_Head = Sequence[RawRow]


def open_workbook(
    path: Path, requested_sheet: str | None, known_headers: Set[str], purpose: ReadPurpose
) -> TableSource:
    """Return a source for `requested_sheet`, a name or a 1-based number, or by default the only sheet with data."""
    mtime_ns = path.stat().st_mtime_ns
    with _wrap_read_errors(path), ExitStack() as stack:
        scanner = None
        if path.suffix.lower() in EDITABLE_SUFFIXES:
            scanner = WorkbookScanner(path, stack.enter_context(ZipFile(path)))
        elif path.suffix.lower() == ".ods":
            _check_ods_size(path)
        # calamine accepts only UTF-8 paths. A stream is the fallback, because calamine copies it into memory.
        source = stack.enter_context(path.open("rb")) if SURROGATE_PATTERN.search(str(path.absolute())) else path
        workbook = stack.enter_context(CalamineWorkbook.from_object(source))
        metadata = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        all_names = [sheet.name for sheet in metadata]
        visible_names = [sheet.name for sheet in metadata if sheet.visible == SheetVisibleEnum.Visible]
        candidates = visible_names
        if requested_sheet:
            candidates = [_resolve_sheet_name(path, requested_sheet, all_names, visible_names)]
        layouts = {name: scanner.scan_sheet(name) if scanner else SheetLayout() for name in candidates}
        sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in candidates}
        heads = {name: head for name, sheet in sheets.items() if (head := read_head(_iter_rows(sheet, {})))}

    if not heads:
        for layout in layouts.values():
            if positions := [(row, column) for column, rows in layout.uncached_rows.items() for row in rows]:
                raise VptError(describe_uncached_formulas(path, positions))
        location = f"the sheet {candidates[0]}" if requested_sheet else "any visible sheet"
        raise VptError(f"{path} has no rows on {location}.")
    descriptions = {name: f"{name} ({sheets[name].height:,} rows)" for name in heads}
    sheet_name = _select_data_sheet(heads, known_headers, purpose)
    if sheet_name is None:
        remedy = "Select one with --sheet, or move all rows to one sheet."
        if purpose == "classes":
            remedy = "Hide every sheet except the class list."
        raise VptError(f"{path} has rows on several sheets: {format_list(descriptions.values(), 30)}. {remedy}")

    skipped_sheets = [description for name, description in descriptions.items() if name != sheet_name]
    skipped_sheets += [f"{name} (hidden)" for name in all_names if name not in (*visible_names, sheet_name)]
    note = f"Read the sheet {sheet_name}."
    if skipped_sheets:
        note += f" Skipped {format_list(skipped_sheets)}; pass --sheet to select another."

    layout = layouts[sheet_name]
    iter_rows = partial(_iter_rows, sheets[sheet_name], layout.padded_values)
    if 2 * layout.row_count < sheets[sheet_name].height:  # cache the non-empty rows, so later passes skip the others
        iter_rows = partial(_iter_cached_rows, list(iter_rows()))
    return TableSource(iter_rows, sheet=sheet_name, layout=layout, mtime_ns=mtime_ns, notes=[note])


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except VptError:
        raise
    except Exception as error:  # a corrupt workbook can raise any exception in zipfile, lxml or calamine
        raise VptError(
            f"{path} is not a readable workbook ({error}). Check that it is complete, has no password "
            "and has the correct suffix, or save it again as .xlsx."
        ) from error


def _check_ods_size(path: Path) -> None:
    """Raise VptError if an OpenDocument workbook exceeds a size limit.

    The format stores equal rows and cells once, with a repeat count, and calamine expands them on every sheet.
    """
    budget = WorkbookBudget(path)
    layout = SheetLayout()
    last_row = 0
    sheet_tag = f"{_ODS_TABLE_NAMESPACE}table"
    row_tag = f"{_ODS_TABLE_NAMESPACE}table-row"
    with ZipFile(path) as archive, archive.open("content.xml") as stream:
        budget.check_archive(archive)
        for _, element in etree.iterparse(stream, tag=(row_tag, sheet_tag), huge_tree=True):
            if element.tag == sheet_tag:
                budget.add_used_range(element.get(f"{_ODS_TABLE_NAMESPACE}name"), layout)
                layout = SheetLayout()
                last_row = 0
                continue
            row_count = int(element.get(f"{_ODS_TABLE_NAMESPACE}number-rows-repeated", 1))
            end = 0
            for cell in element:
                start = end
                end += int(cell.get(f"{_ODS_TABLE_NAMESPACE}number-columns-repeated", 1))
                if cell.get(_ODS_VALUE_TYPE_ATTRIBUTE):
                    layout.first_row = layout.first_row or last_row + 1
                    column_indices = [*range(start, min(end, MAX_COLUMNS)), end - 1]
                    layout.last_rows |= dict.fromkeys(column_indices, last_row + row_count)
                    cell_count = row_count * (end - start)
                    budget.value_count += cell_count
                    budget.add_text(cell_count * measure_text_bytes(cell))
            last_row += row_count
            release_element(element)


def _resolve_sheet_name(path: Path, requested_sheet: str, all_names: list[str], visible_names: list[str]) -> str:
    """Match `requested_sheet` by case-insensitive name, or else as a 1-based number among the visible sheets."""
    for name in all_names:
        if name.strip().casefold() == requested_sheet.strip().casefold():
            return name
    if requested_sheet.isdecimal() and 1 <= int(requested_sheet) <= len(visible_names):
        return visible_names[int(requested_sheet) - 1]
    raise VptError(f"{path} has no sheet {requested_sheet!r}. Its sheets are: {format_list(all_names, 30)}.")


def _iter_rows(sheet: CalamineSheet, padded_values: Mapping[tuple[int, int], Any]) -> Generator[RawRow]:
    """Yield the non-empty rows. Cells start at column A, wherever the used range starts."""
    if sheet.start is None:
        return
    left_padding = [None] * sheet.start[1]
    for number, row in enumerate(sheet.iter_rows(empty_as_none=True), 1):
        if row.count(None) == len(row):
            continue
        cells = [*left_padding, *map(_convert_cell, row)]
        if padded_values:
            cells = [padded_values.get((number, index), cell) for index, cell in enumerate(cells)]
        yield RawRow(number, cells)


def _iter_cached_rows(rows: list[RawRow]) -> Generator[RawRow]:
    yield from rows


def _convert_cell(cell: Any) -> Any:
    """Convert "" to None and an integral float to int, since a workbook stores every number as a float."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:
        return int(cell)
    return None if cell == "" else cell


def _select_data_sheet(heads: Mapping[str, _Head], known_headers: Set[str], purpose: ReadPurpose) -> str | None:
    """Return the name of the sheet to read, or None if another sheet could also have data."""
    if len(heads) == 1:
        return next(iter(heads))

    def is_only_data_sheet(name: str) -> bool:
        other_names = heads.keys() - {name}
        return all(_is_auxiliary_sheet(other, heads[other], heads[name], known_headers) for other in other_names)

    if purpose == "classes":
        candidates = [name for name, head in heads.items() if _is_legend(head)]
    else:
        candidates = [name for name, head in heads.items() if not _is_legend(head) and is_only_data_sheet(name)]
    return candidates[0] if len(candidates) == 1 else None


def _is_auxiliary_sheet(name: str, head: _Head, data_head: _Head, known_headers: Set[str]) -> bool:
    """Return whether the sheet with `head` is a legend, a label summary or notes for the sheet with `data_head`."""
    if _is_legend(head) or _is_label_summary(head, data_head):
        return True
    if find_known_header(head, TEXT_HEADERS | WEAK_TEXT_HEADERS) is not None:
        return False
    data_has_header = find_known_header(data_head, known_headers) is not None
    if normalize_header(name) in _NOTES_SHEET_NAMES:
        return len(head) < len(data_head) or data_has_header
    is_short = len(head) < min(HEADER_SEARCH_ROWS, len(data_head))
    return data_has_header and is_short and _count_columns(head) == 1 and _count_columns(data_head) > 1


def _is_legend(head: _Head) -> bool:
    """Return whether a sheet lists each class once, with a description column and no text column."""
    header_index = find_known_header(head, LABEL_HEADERS | DESCRIPTION_HEADERS)
    if header_index is None:
        return False
    headers = [normalize_header(name) for name in head[header_index].cells]
    label_indices = [index for index, header in enumerate(headers) if header in LABEL_HEADERS]
    if len(label_indices) != 1 or DESCRIPTION_HEADERS.isdisjoint(headers) or not TEXT_HEADERS.isdisjoint(headers):
        return False
    body = head[header_index + 1 :]
    class_names = get_column_values(body, label_indices[0])
    return bool(body) and len(set(class_names)) == len(body)


def _is_label_summary(head: _Head, data_head: _Head) -> bool:
    """Return whether a sheet mostly has the data's labels and numbers, as dropdown choices or class counts do."""
    column_count = max(len(row.cells) for row in data_head)
    columns = (get_column_values(data_head, index) for index in range(column_count))
    labels = {value for values in columns if is_categorical(values) for value in values}
    rows = [[cell for cell in drop_blanks(row.cells) if not is_code(cell)] for row in head]
    label_row_count = sum(len(cells) == 1 and cells[0] in labels for cells in rows)
    return 2 * label_row_count >= len(rows) and len(head) < len(data_head)


def _count_columns(head: _Head) -> int:
    """Return the largest number of non-blank cells in a row."""
    return max(len(drop_blanks(row.cells)) for row in head)
