"""Writes a copy of a workbook with columns added to one sheet.

A library that loads and saves a workbook drops what it does not model: cached formula results, shapes, slicers and
cross-sheet dropdowns. This module therefore edits only the affected XML, and copies every other part unchanged.
"""

import copy
import html
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from xml.sax import saxutils
from zipfile import ZIP_DEFLATED, ZipFile

from lxml import etree

from vpt_pipeline.tables.sheet_layout import CellRange, NewColumns, format_address
from vpt_pipeline.tables.xlsx.label_cells import LabelCellFormatter
from vpt_pipeline.tables.xlsx.parts import (
    CLEAR_CELL,
    CONTENT_TYPES_PART,
    Element,
    append_child,
    escape_xml_string,
    find_related_parts,
    find_sheet_part,
    find_workbook_part,
    get_local_name,
    get_relationships_part,
    has_formula,
    iter_cells,
    parse_part,
    release_element,
    set_cell_value,
)

_XLSX_CONTENT_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet.main+xml"
_NEW_COLUMN_WIDTH = 14  # in characters
_MIN_ZIP64_BYTES = 2**28  # a larger part could exceed the 32-bit size limit once columns are added
_ABSOLUTE_RANGE_PATTERN = re.compile(r"\$[A-Z]+\$\d+:\$[A-Z]+\$\d+")

# The start tag and text of a formula that contains "[": in cells, names, formats, validations, tables and charts.
_FORMULA_PATTERN = re.compile(
    rb"(<(?:\w+:)?(?:f|formula[12]?|definedName|calculatedColumnFormula|totalsRowFormula)(?:\s[^>]*)?(?<!/)>)([^<]*\[[^<]*)"
)
_COLUMN_NAME_REGEX = r"(?:'.|[^\[\]'])*+"  # an apostrophe escapes the next character
_STRUCTURED_REFERENCE_PATTERN = re.compile(
    rf"(?<![\w.\\])(?P<table>[\w.\\]*+)(?P<columns>\[(?:'.|[^\[\]']|\[{_COLUMN_NAME_REGEX}\])*+\])"
)
_COLUMN_SPECIFIER_PATTERN = re.compile(rf"(\[@?)({_COLUMN_NAME_REGEX})(?=\])")

CellValues = Mapping[int, Any]  # the values to write to one row, by column index
_RowValues = Iterator[tuple[int, CellValues]]
_ColumnRenames = Mapping[tuple[str, str], str]  # new names, by the casefolded names of the table and the column


def extend_workbook(
    source_path: Path,
    target_path: Path,
    new_columns: NewColumns,
    rows: _RowValues,
    formatter: LabelCellFormatter | None = None,
) -> None:
    """Copy a workbook to `target_path`, with the headers of `new_columns` and the values of `rows`.

    `rows` yields pairs of a row number and its values, in ascending order. Macros are removed for an .xlsx target.
    """
    with (
        _open_with_updated_references(source_path, new_columns, target_path.parent) as source,
        ZipFile(target_path, "w", ZIP_DEFLATED) as target,
    ):
        sheet_part = find_sheet_part(source, new_columns.sheet_name)
        workbook_part = find_workbook_part(source)
        edited_parts = _extend_tables(source, new_columns)
        target_suffix = target_path.suffix.lower()
        removed_macros = find_related_parts(source, workbook_part, "vbaProject") if target_suffix == ".xlsx" else {}
        if target_suffix != source_path.suffix.lower():
            edited_parts |= _remove_macro_references(source, removed_macros)
        workbook = parse_part(source, workbook_part)
        if _extend_filter_name(workbook, new_columns) or formatter:
            edited_parts[workbook_part] = workbook
        if formatter:
            formatter.prepare(source, edited_parts)

        def write_edited_part(part: str) -> None:
            target.writestr(part, etree.tostring(edited_parts.pop(part), xml_declaration=True, encoding="UTF-8"))

        for member in source.infolist():
            part = member.filename
            if part == CONTENT_TYPES_PART and part in edited_parts:  # file type detection expects this part first
                write_edited_part(part)
            elif not (part in edited_parts or member.is_dir() or ("vbaProject" in part and removed_macros)):
                with (
                    source.open(member) as input_stream,
                    target.open(part, "w", force_zip64=member.file_size > _MIN_ZIP64_BYTES) as output_stream,
                ):
                    if part == sheet_part:
                        _extend_sheet(input_stream, output_stream, new_columns, rows, formatter)
                    else:
                        shutil.copyfileobj(input_stream, output_stream)
        for part in list(edited_parts):  # written last, because `formatter` adds styles while the sheet is copied
            write_edited_part(part)


def _extend_sheet(
    input_stream: IO[bytes],
    output_stream: IO[bytes],
    new_columns: NewColumns,
    rows: _RowValues,
    formatter: LabelCellFormatter | None,
) -> None:
    """Copy a worksheet's XML one row at a time, with the edits applied."""
    events = etree.iterparse(input_stream, ("start", "end"), huge_tree=True)
    _, root = next(events)
    column_specs = append_child(etree.Element(root.tag, nsmap=root.nsmap), "cols")
    trailer: Element | None = None  # collects the elements after `sheetData`
    with etree.xmlfile(output_stream, encoding="UTF-8") as writer:
        writer.write_declaration(standalone=True)
        with writer.element(root.tag, dict(root.attrib), root.nsmap):
            for event, element in events:
                if element.getparent() is not root:
                    continue
                if event == "start" and get_local_name(element) == "sheetData":
                    if new_columns.headers:
                        _set_column_widths(column_specs, new_columns)
                    if len(column_specs):
                        writer.write(column_specs)
                    with writer.element(element.tag):
                        for row in _iter_edited_rows(events, element, new_columns, rows, formatter):
                            writer.write(row)
                    trailer = etree.Element(root.tag, nsmap=root.nsmap)
                elif event == "end" and get_local_name(element) == "cols":
                    column_specs.extend(element)
                elif event == "end":
                    _extend_reference(element, new_columns)
                    if trailer is None:
                        writer.write(copy.deepcopy(element))
                    else:
                        trailer.append(copy.deepcopy(element))
            assert trailer is not None
            if formatter:
                formatter.update_dropdowns(trailer)
            for element in trailer:
                writer.write(element)


def _iter_edited_rows(
    events: Iterator[tuple[str, Element]],
    sheet_data: Element,
    new_columns: NewColumns,
    rows: _RowValues,
    formatter: LabelCellFormatter | None,
) -> Iterator[Element]:
    """Consume `events` up to the end of `sheet_data`, and yield each row with its new values.

    A row that the sheet does not store is blank, and is not created.
    """
    pending_number = new_columns.header_row
    values: CellValues = dict(enumerate(new_columns.headers, new_columns.first_index)) | {**new_columns.renamed_headers}
    row_number = 0
    for event, row in events:
        if row is sheet_data:
            return
        if event != "end" or row.getparent() is not sheet_data:
            continue
        row_number = int(row.get("r", row_number + 1))
        while pending_number < row_number:
            pending_number, values = next(rows, (2**31, {}))  # the default exceeds every row number
        if pending_number == row_number:
            is_header = row_number == new_columns.header_row
            if formatter and not is_header:
                _write_labelled_row(row, row_number, values, formatter)
            else:
                _write_row(row, row_number, values, is_header=is_header)
        yield row
        release_element(row)


def _write_labelled_row(row: Element, row_number: int, values: CellValues, formatter: LabelCellFormatter) -> None:
    label = formatter.convert_label(values.get(formatter.label_index))
    old_cell = dict(iter_cells(row)).get(formatter.label_index)
    if label is not None and old_cell is not None and has_formula(old_cell):
        formatter.check_formula_cell(old_cell, row_number, label)
    _write_row(row, row_number, {**values, formatter.label_index: label}, is_header=False)
    formatter.format_label_cell(row, row_number, label)


def _write_row(row: Element, row_number: int, values: CellValues, *, is_header: bool) -> None:
    """Write `values` into the element `row`.

    A header cell gets the style of the last existing header. A data cell keeps its style, and a formula is kept.
    """
    cells = dict(iter_cells(row))
    default_attributes = {}
    if is_header and (header_cells := [cell for cell in cells.values() if len(cell)]):
        default_attributes = {"s": header_cells[-1].get("s", "0")}
    for index, value in values.items():
        old_cell = cells.get(index)
        if value is None or (old_cell is None and value is CLEAR_CELL):
            continue
        attributes = default_attributes
        if old_cell is not None and not is_header:
            if has_formula(old_cell):
                continue
            if style_id := old_cell.get("s"):
                attributes = {"s": style_id}
        cell = cells[index] = etree.Element(row.tag.removesuffix("row") + "c", attributes, nsmap=row.nsmap)
        if value is not CLEAR_CELL:
            set_cell_value(cell, value)
    for index, cell in cells.items():
        cell.set("r", format_address(row_number, index))
    row.attrib.pop("spans", None)
    row[:] = [*(cells[index] for index in sorted(cells)), *row.findall("{*}extLst")]


def _extend_reference(element: Element, new_columns: NewColumns) -> None:
    """Extend the range of `element` over the new columns, if it is the sheet's dimension or the data's filter."""
    local_name = get_local_name(element)
    if local_name in ("dimension", "autoFilter") and element.get("ref"):
        cell_range = CellRange.parse(element.get("ref"))
        if cell_range in new_columns.data_ranges or (local_name == "dimension" and new_columns.headers):
            element.set("ref", str(new_columns.extend_range(cell_range)))


def _set_column_widths(column_specs: Element, new_columns: NewColumns) -> None:
    """Make the new columns visible and set their width, splitting any span of the `cols` element that covers them."""
    first_number = new_columns.first_index + 1
    last_number = new_columns.last_index + 1
    spans = [{"min": str(first_number), "max": str(last_number), "width": str(_NEW_COLUMN_WIDTH), "customWidth": "1"}]
    for column_spec in column_specs:
        span = dict(column_spec.attrib)
        if int(span["min"]) < first_number:
            spans.append(span | {"max": str(min(int(span["max"]), first_number - 1))})
        if int(span["max"]) > last_number:
            spans.append(span | {"min": str(max(int(span["min"]), last_number + 1))})
    column_specs.clear()
    for span in sorted(spans, key=lambda span: int(span["min"])):
        append_child(column_specs, "col").attrib.update(span)


def _extend_filter_name(workbook: Element, new_columns: NewColumns) -> bool:
    """Extend the defined name that duplicates the filter's range, which LibreOffice reads. Return whether it exists."""
    sheet_names = [sheet.get("name") for sheet in workbook.iterfind("{*}sheets/{*}sheet")]
    sheet_index = sheet_names.index(new_columns.sheet_name)
    for defined_name in workbook.iterfind("{*}definedNames/{*}definedName[@name='_xlnm._FilterDatabase']"):
        sheet_reference, _, reference = (defined_name.text or "").rpartition("!")
        if defined_name.get("localSheetId") != str(sheet_index) or not _ABSOLUTE_RANGE_PATTERN.fullmatch(reference):
            continue
        cell_range = CellRange.parse(reference)
        if cell_range in new_columns.data_ranges:
            new_reference = re.sub(r"([A-Z]+)(\d+)", r"$\1$\2", str(new_columns.extend_range(cell_range)))
            defined_name.text = f"{sheet_reference}!{new_reference}"
            return True
    return False


def _remove_macro_references(archive: ZipFile, macro_parts: Mapping[str, str]) -> dict[str, Element]:
    """Return the edited parts that convert .xlsm to .xlsx. `macro_parts` is keyed by relationship ID."""
    workbook_part = find_workbook_part(archive)
    content_types = parse_part(archive, CONTENT_TYPES_PART)
    for entry in list(content_types):
        if entry.get("PartName") == f"/{workbook_part}":
            entry.set("ContentType", _XLSX_CONTENT_TYPE)
        elif "vbaProject" in entry.get("PartName", ""):
            content_types.remove(entry)
    relationships_part = get_relationships_part(workbook_part)
    relationships = parse_part(archive, relationships_part)
    relationships[:] = [relationship for relationship in relationships if relationship.get("Id") not in macro_parts]
    return {CONTENT_TYPES_PART: content_types, relationships_part: relationships}


def _read_tables(archive: ZipFile, new_columns: NewColumns) -> dict[str, Element]:
    """Return the sheet's Excel tables that have their header in the data's header row, by part name."""
    parts = find_related_parts(archive, find_sheet_part(archive, new_columns.sheet_name), "table").values()
    tables = {part: parse_part(archive, part) for part in parts}
    return {
        part: table
        for part, table in tables.items()
        if table.get("headerRowCount") != "0" and CellRange.parse(table.get("ref")).top == new_columns.header_row
    }


def _extend_tables(archive: ZipFile, new_columns: NewColumns) -> dict[str, Element]:
    """Rename and add the columns of the sheet's Excel tables. Return the edited table and query parts, by name."""
    edited_parts = {}
    for part, table in _read_tables(archive, new_columns).items():
        edited_parts[part] = table
        cell_range = CellRange.parse(table.get("ref"))
        columns = table.find("{*}tableColumns")
        for index, column in enumerate(columns, cell_range.left):
            if index in new_columns.renamed_headers:
                column.set("name", _escape_column_name(new_columns.renamed_headers[index]))
        if cell_range not in new_columns.data_ranges:
            continue
        for element in (table, *table.findall("{*}autoFilter")):
            element.set("ref", str(new_columns.extend_range(CellRange.parse(element.get("ref")))))
        next_id = max(int(column.get("id")) for column in columns) + 1
        for column_id, header in enumerate(new_columns.headers, next_id):
            attributes = {"id": str(column_id), "name": _escape_column_name(header)}
            append_child(columns, "tableColumn").attrib.update(attributes)
        columns.set("count", str(len(columns)))
        for query_part in find_related_parts(archive, part, "queryTable").values():
            edited_parts[query_part] = parse_part(archive, query_part)
            _add_query_fields(edited_parts[query_part], columns[-len(new_columns.headers) :])
    return edited_parts


def _escape_column_name(name: str) -> str:
    return escape_xml_string(name).replace("\n", "_x000a_")


def _add_query_fields(query: Element, columns: list[Element]) -> None:
    """Add an unbound field to `query` for each of the new table `columns`.

    Every column of a query table requires a field, and a refresh preserves unbound ones (ECMA-376, L.2.11.4.1).
    """
    for fields in query.iterfind("{*}queryTableRefresh/{*}queryTableFields"):
        refresh = fields.getparent()
        next_id = max([int(refresh.get("nextId", 1)), *(int(field.get("id")) + 1 for field in fields)])
        for field_id, column in enumerate(columns, next_id):
            attributes = {"id": str(field_id), "dataBound": "0", "tableColumnId": column.get("id")}
            append_child(fields, "queryTableField").attrib.update(attributes)
            column.attrib.update({"uniqueName": column.get("id"), "queryTableFieldId": str(field_id)})
        fields.set("count", str(len(fields)))
        refresh.set("nextId", str(next_id + len(columns)))
        refresh.set("unboundColumnsRight", str(int(refresh.get("unboundColumnsRight", 0)) + len(columns)))


@contextmanager
def _open_with_updated_references(path: Path, new_columns: NewColumns, scratch_directory: Path) -> Iterator[ZipFile]:
    """Open the workbook or, if table columns are renamed, a temporary copy with its structured references updated."""
    with ZipFile(path) as original:
        renames: dict[tuple[str, str], str] = {}
        implicit_tables: dict[str, str] = {}  # by part: the table of an unqualified reference such as [Confidence]
        for part, table in _read_tables(original, new_columns).items():
            table_name = table.get("displayName").casefold()
            for index, column in enumerate(table.find("{*}tableColumns"), CellRange.parse(table.get("ref")).left):
                if index in new_columns.renamed_headers:
                    renames[table_name, column.get("name").casefold()] = new_columns.renamed_headers[index]
                    implicit_tables[part] = table_name
                    implicit_tables[find_sheet_part(original, new_columns.sheet_name)] = table_name
        if not renames:
            yield original
            return
        with TemporaryFile(dir=scratch_directory) as file:
            with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as updated:
                for part in original.namelist():
                    content = original.read(part)
                    if part.endswith(".xml"):
                        update_formula = partial(_update_formula, renames, implicit_tables.get(part, ""))
                        content = _FORMULA_PATTERN.sub(update_formula, content)
                    updated.writestr(part, content)
            with ZipFile(file) as updated:
                yield updated


def _update_formula(renames: _ColumnRenames, implicit_table: str, match: re.Match[bytes]) -> bytes:
    """Return a match of _FORMULA_PATTERN with `renames` applied to its structured references.

    A reference that names its table is also updated inside a string literal, where INDIRECT reads it.
    """
    formula = html.unescape(match[2].decode())

    def update_reference(reference: re.Match[str]) -> str:
        is_plain_string = not reference["table"] and formula.count('"', 0, reference.start()) % 2 == 1
        is_external = formula.endswith("]!", 0, reference.start())
        if is_plain_string or is_external:
            return reference[0]
        update_specifier = partial(_update_column_specifier, renames, reference["table"].casefold() or implicit_table)
        return reference["table"] + _COLUMN_SPECIFIER_PATTERN.sub(update_specifier, reference["columns"])

    updated_formula = _STRUCTURED_REFERENCE_PATTERN.sub(update_reference, formula)
    return match[0] if updated_formula == formula else match[1] + saxutils.escape(updated_formula).encode()


def _update_column_specifier(renames: _ColumnRenames, table_name: str, match: re.Match[str]) -> str:
    old_name = re.sub("'(.)", r"\1", match[2])
    new_name = renames.get((table_name, old_name.casefold()))
    return match[0] if new_name is None else match[1] + re.sub(r"[\[\]#'@]", r"'\g<0>", new_name)
