"""Formatting of the label cells that `vpt fill` writes to a workbook: highlights, number formats and dropdowns."""

import copy
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from lxml import etree

from vpt_pipeline.errors import VptError
from vpt_pipeline.tables.cells import cell_to_text
from vpt_pipeline.tables.headers import is_code
from vpt_pipeline.tables.sheet_layout import LAST_ROW, CellRange, format_address, format_column, parse_column
from vpt_pipeline.tables.xlsx.number_formats import GENERAL_FORMAT, TEXT_FORMAT, get_label_format
from vpt_pipeline.tables.xlsx.parts import (
    CLEAR_CELL,
    CONTENT_TYPES_PART,
    Element,
    append_child,
    find_related_parts,
    find_sheet_part,
    find_workbook_part,
    get_local_name,
    get_number_formats,
    get_relationships_part,
    get_style_format_codes,
    has_formula,
    iter_cells,
    parse_part,
    release_element,
    set_cell_value,
)

PREDICTION_COLOR = "FFFFF3C9"  # a pale yellow that no spreadsheet's palette has, so it identifies highlighted cells
_FIRST_CUSTOM_FORMAT_ID = 164

_DROPDOWN_TAG = "vpt"  # identifies generated dropdowns; stored as their error title, which is never displayed
_MAX_INLINE_LIST_LENGTH = 255  # Excel's limit in characters; a longer list of choices is stored on _LIST_SHEET
_INLINE_UNSAFE_CHARACTERS = ',"\n=+-@'
_LIST_SHEET = "vpt_classes"
_LIST_PART = "xl/worksheets/vpt_classes.xml"
_LIST_REFERENCE_PATTERN = re.compile(rf"{_LIST_SHEET}'?!\$?([A-Z]+)")
_WORKSHEET_CONTENT_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.worksheet+xml"

# The elements that the schema orders after a sheet's `dataValidations`.
_TAGS_AFTER_VALIDATIONS = {
    *["hyperlinks", "printOptions", "pageMargins", "pageSetup", "headerFooter", "rowBreaks", "colBreaks"],
    *["customProperties", "cellWatches", "ignoredErrors", "smartTags", "drawing", "legacyDrawing", "legacyDrawingHF"],
    *["drawingHF", "picture", "oleObjects", "controls", "webPublishItems", "tableParts", "extLst", "AlternateContent"],
}


@dataclass
class LabelCellFormatter:
    """Formats one label column while `extend_workbook` copies its sheet."""

    sheet_name: str
    label_index: int
    highlights: Mapping[int, bool]  # by row number: whether to highlight the label; other rows are unchanged
    dropdowns: Mapping[int, Sequence[str]]  # choices by column index; other columns keep their dropdowns
    first_row: int  # of the dropdowns

    def prepare(self, archive: ZipFile, edited_parts: dict[str, Element]) -> None:
        """Read the existing styles and validations. Call it before any other method.

        `edited_parts` must contain the workbook part, and receives the other parts that change. That includes the
        stylesheet, which `format_label_cell` continues to modify.
        """
        self._styles = _CellStyles(archive)
        scan = _scan_label_column(archive, self.sheet_name, self.label_index, highlighted_ids=())
        self._default_style_id = scan.default_style_id
        if self._styles.part:
            edited_parts[self._styles.part] = self._styles.root
        for calculation_settings in edited_parts[find_workbook_part(archive)].iterfind("{*}calcPr"):
            calculation_settings.set("fullCalcOnLoad", "1")  # formulas that count the labels have stale results

        user_ranges = [
            cell_range
            for validation in scan.validations
            if validation.get("errorTitle") != _DROPDOWN_TAG
            for cell_range in _get_validated_ranges(validation)
        ]
        dropdowns = {
            index: choices
            for index, choices in self.dropdowns.items()
            if choices and not any(cell_range.has_column(index) for cell_range in user_ranges)
        }
        self._list_formulas = _create_list_formulas(archive, edited_parts, dropdowns, scan.validations)

    def convert_label(self, label: Any) -> Any:
        """Return `label` as text, unless it is a number that a number format can display as the same label."""
        if label is None or label is CLEAR_CELL or isinstance(label, bool):
            return label
        return label if self._styles.is_editable and get_label_format(label) else cell_to_text(label)

    def check_formula_cell(self, cell: Element, row_number: int, label: Any) -> None:
        """Raise VptError if `label` differs from the result of the cell's formula, which is never overwritten."""
        if label is not CLEAR_CELL and cell_to_text(label) != cell_to_text(cell.findtext("{*}v")):
            raise VptError(
                f"Cell {format_address(row_number, self.label_index)} of the sheet {self.sheet_name} holds a formula, "
                f"so the label {cell_to_text(label)!r} cannot be written to it. Replace the formula with its value."
            )

    def format_label_cell(self, row: Element, row_number: int, label: Any) -> None:
        """Set the highlight and number format of the row's label cell. `label` is its new value, or None."""
        if label is None and row_number not in self.highlights:
            return
        cell = dict(iter_cells(row)).get(self.label_index)
        if cell is None or has_formula(cell) or not self._styles.is_editable:
            return
        style_id = cell.get("s", self._default_style_id)
        format_code = get_label_format(label)
        if isinstance(label, str) and is_code(label) and self._styles.get_format_code(style_id) == GENERAL_FORMAT:
            format_code = TEXT_FORMAT  # otherwise Excel would store a correction such as 012 as the number 12
        is_highlighted = self.highlights.get(row_number, style_id in self._styles.highlighted_ids)
        cell.set("s", self._styles.derive_style(style_id, is_highlighted, format_code))

    def update_dropdowns(self, trailer: Element) -> None:
        """Replace the generated dropdowns of the columns in `dropdowns`. They allow values outside their list.

        `trailer` is a worksheet element whose children are those that follow `sheetData`.
        """
        _remove_dropdowns(trailer, self.dropdowns)
        validations = trailer.find("{*}dataValidations")
        if validations is None and self._list_formulas:
            tags = map(get_local_name, trailer)
            position = next((index for index, tag in enumerate(tags) if tag in _TAGS_AFTER_VALIDATIONS), len(trailer))
            validations = append_child(trailer, "dataValidations")
            trailer.insert(position, validations)
        for index, formula in self._list_formulas.items():
            reference = str(CellRange(self.first_row, index, LAST_ROW, index))
            attributes = {"type": "list", "allowBlank": "1", "errorTitle": _DROPDOWN_TAG, "sqref": reference}
            validation = append_child(validations, "dataValidation")
            validation.attrib.update(attributes)
            append_child(validation, "formula1").text = formula
        for container in trailer.iter("{*}dataValidations"):
            container.set("count", str(len(container)))


def count_highlighted_cells(path: Path, sheet_name: str, column_index: int) -> int:
    """Return the number of non-empty cells in one column that have the fill PREDICTION_COLOR."""
    with ZipFile(path) as archive:
        highlighted_ids = _CellStyles(archive).highlighted_ids
        if not highlighted_ids:
            return 0
        return _scan_label_column(archive, sheet_name, column_index, highlighted_ids).highlighted_count


@dataclass
class _LabelColumnScan:
    default_style_id: str = "0"  # for the cells that the sheet does not store
    highlighted_count: int = 0  # non-empty cells only
    validations: list[Element] = field(default_factory=list)  # of the entire sheet


def _scan_label_column(
    archive: ZipFile, sheet_name: str, column_index: int, highlighted_ids: Collection[str]
) -> _LabelColumnScan:
    """Stream over the sheet once. Cells are counted as highlighted if their style is in `highlighted_ids`."""
    scan = _LabelColumnScan()
    with archive.open(find_sheet_part(archive, sheet_name)) as stream:
        for _, element in etree.iterparse(stream, tag=("{*}col", "{*}row", "{*}dataValidation"), huge_tree=True):
            match get_local_name(element), get_local_name(element.getparent()):
                case "col", "cols" if int(element.get("min")) <= column_index + 1 <= int(element.get("max")):
                    scan.default_style_id = element.get("style", "0")
                case "row", "sheetData":
                    cell = dict(iter_cells(element)).get(column_index) if highlighted_ids else None
                    if cell is not None and len(cell) and cell.get("s", "0") in highlighted_ids:
                        scan.highlighted_count += 1
                    release_element(element)
                case "dataValidation", _:
                    scan.validations.append(copy.deepcopy(element))
    return scan


class _CellStyles:
    """A workbook's stylesheet. A style ID is the style's index as a string, as in a cell's `s` attribute."""

    def __init__(self, archive: ZipFile) -> None:
        self.part = next(iter(find_related_parts(archive, find_workbook_part(archive), "styles").values()), None)
        self.root = parse_part(archive, self.part) if self.part else etree.Element("styleSheet")
        self._fills = self.root.find("{*}fills")
        self._styles = self.root.find("{*}cellXfs")
        self._format_codes = get_style_format_codes(self.root)
        self._derived_ids: dict[tuple[str, bool, str | None], str] = {}
        self._highlight_fill_ids = [
            str(index)
            for index, fill in enumerate(() if self._fills is None else self._fills)
            if any(element.get("rgb") == PREDICTION_COLOR for element in fill.iter())
        ]
        self.highlighted_ids = {
            str(index)
            for index, style in enumerate(() if self._styles is None else self._styles)
            if style.get("fillId") in self._highlight_fill_ids
        }

    @property
    def is_editable(self) -> bool:
        """Whether the stylesheet has the fills and cell styles that `derive_style` requires."""
        return self._fills is not None and bool(self._format_codes)

    def get_format_code(self, style_id: str) -> str:
        return self._format_codes[int(style_id)]

    def derive_style(self, style_id: str, is_highlighted: bool, format_code: str | None) -> str:
        """Return the ID of `style_id` with the highlight set or cleared, and with `format_code` unless it is None."""
        changes_fill = (style_id in self.highlighted_ids) != is_highlighted
        changes_format = format_code not in (None, self.get_format_code(style_id))
        if not (changes_fill or changes_format):
            return style_id
        cache_key = (style_id, is_highlighted, format_code)
        if cache_key not in self._derived_ids:
            style = copy.deepcopy(self._styles[int(style_id)])
            if changes_fill:
                fill_id = self._ensure_highlight_fill() if is_highlighted else "0"
                style.attrib.update({"fillId": fill_id, "applyFill": "1"})
            if changes_format and format_code:
                style.attrib.update({"numFmtId": self._ensure_number_format(format_code), "applyNumberFormat": "1"})
            self._derived_ids[cache_key] = _append_counted(self._styles, style)
        return self._derived_ids[cache_key]

    def _ensure_highlight_fill(self) -> str:
        """Return the ID of the fill with PREDICTION_COLOR, and add that fill if it is missing."""
        if not self._highlight_fill_ids:
            fill = append_child(self._fills, "fill")
            pattern = append_child(fill, "patternFill")
            pattern.set("patternType", "solid")
            append_child(pattern, "fgColor").set("rgb", PREDICTION_COLOR)
            self._highlight_fill_ids.append(_append_counted(self._fills, fill))
        return self._highlight_fill_ids[0]

    def _ensure_number_format(self, format_code: str) -> str:
        """Return the numFmtId of `format_code`, and add a custom format if it is missing."""
        for format_id, existing_code in get_number_formats(self.root).items():
            if existing_code == format_code:
                return format_id
        formats = self.root.find("{*}numFmts")
        if formats is None:
            formats = append_child(self.root, "numFmts")
            self.root.insert(0, formats)
        used_ids = [int(element.get("numFmtId")) for element in self.root.iter("{*}numFmt")]
        format_id = str(max(_FIRST_CUSTOM_FORMAT_ID, max(used_ids, default=0) + 1))
        element = append_child(formats, "numFmt")
        element.attrib.update({"numFmtId": format_id, "formatCode": format_code})
        _append_counted(formats, element)
        return format_id


def _append_counted(parent: Element, element: Element) -> str:
    """Append `element`, update the parent's `count` attribute, and return the element's index."""
    parent.append(element)
    parent.set("count", str(len(parent)))
    return str(len(parent) - 1)


def _get_validated_ranges(validation: Element) -> list[CellRange]:
    """Return the ranges in a validation's `sqref`.

    That is an attribute or, where Excel has moved a cross-sheet validation into `extLst`, a child element.
    """
    references = validation.get("sqref") or validation.findtext("{*}sqref") or ""
    return list(map(CellRange.parse, references.split()))


def _subtract_columns(ranges: Iterable[CellRange], column_indices: Collection[int]) -> list[CellRange]:
    """Split `ranges` into single columns, and omit `column_indices`. Excel merges equal validations into one range."""
    return [
        cell_range._replace(left=index, right=index)
        for cell_range in ranges
        for index in range(cell_range.left, cell_range.right + 1)
        if index not in column_indices
    ]


def _remove_dropdowns(trailer: Element, column_indices: Collection[int]) -> None:
    """Remove the generated dropdowns from the columns `column_indices`."""
    for validation in trailer.findall(f".//{{*}}dataValidation[@errorTitle='{_DROPDOWN_TAG}']"):
        remaining_references = " ".join(map(str, _subtract_columns(_get_validated_ranges(validation), column_indices)))
        if not remaining_references:
            _remove_with_empty_ancestors(validation)
        elif validation.get("sqref"):
            validation.set("sqref", remaining_references)
        else:
            validation.find("{*}sqref").text = remaining_references


def _remove_with_empty_ancestors(element: Element) -> None:
    parent = element.getparent()
    parent.remove(element)
    if not len(parent) and parent.getparent() is not None:
        _remove_with_empty_ancestors(parent)


def _create_list_formulas(
    archive: ZipFile,
    edited_parts: dict[str, Element],
    dropdowns: Mapping[int, Sequence[str]],
    validations: Iterable[Element],
) -> dict[int, str]:
    """Return each dropdown's list formula by column index, and write the lists that cannot be inline to _LIST_SHEET.

    The lists that the existing `validations` use for other columns are preserved.
    """
    used_indices = {
        parse_column(letters)
        for validation in validations
        if _subtract_columns(_get_validated_ranges(validation), dropdowns)
        for letters in _LIST_REFERENCE_PATTERN.findall("".join(validation.itertext()))
    }
    free_indices = (index for index in count() if index not in used_indices)
    formulas = {}
    stored_lists = {}
    for column_index, choices in dropdowns.items():
        inline_list = ",".join(choices)
        if len(inline_list) <= _MAX_INLINE_LIST_LENGTH and set("".join(choices)).isdisjoint(_INLINE_UNSAFE_CHARACTERS):
            formulas[column_index] = f'"{inline_list}"'
        else:
            list_index = next(free_indices)
            stored_lists[list_index] = choices
            letters = format_column(list_index)
            formulas[column_index] = f"{_LIST_SHEET}!${letters}$1:${letters}${len(choices)}"
    if stored_lists:
        _write_list_sheet(archive, edited_parts, stored_lists)
    return formulas


def _write_list_sheet(archive: ZipFile, edited_parts: dict[str, Element], lists: Mapping[int, Sequence[str]]) -> None:
    """Write `lists` to the hidden sheet, by column index. Create the sheet if needed, and keep its other columns."""
    sheets = edited_parts[find_workbook_part(archive)].find("{*}sheets")
    list_sheet = sheets.find(f"{{*}}sheet[@name='{_LIST_SHEET}']")
    cells: dict[tuple[int, int], Element] = {}  # by (row number, column index)
    if list_sheet is None:
        _register_list_sheet(archive, edited_parts, sheets)
        part = _LIST_PART
    elif list_sheet.get("state") in ("hidden", "veryHidden"):
        part = find_sheet_part(archive, _LIST_SHEET)
        for row in parse_part(archive, part).iterfind("{*}sheetData/{*}row"):
            cells |= {(int(row.get("r")), index): cell for index, cell in iter_cells(row) if index not in lists}
    else:
        raise VptError(
            f"The dropdown choices are stored on a hidden sheet {_LIST_SHEET}, but the workbook has a visible sheet "
            "with that name. Hide or rename it."
        )

    namespace = etree.QName(sheets).namespace
    for index, choices in lists.items():
        for row_number, choice in enumerate(choices, 1):
            cells[row_number, index] = etree.Element(f"{{{namespace}}}c", nsmap={None: namespace})
            set_cell_value(cells[row_number, index], choice)
    edited_parts[part] = etree.Element(f"{{{namespace}}}worksheet", nsmap={None: namespace})
    sheet_data = append_child(edited_parts[part], "sheetData")
    for (row_number, index), cell in sorted(cells.items()):
        if not len(sheet_data) or sheet_data[-1].get("r") != str(row_number):
            append_child(sheet_data, "row").set("r", str(row_number))
        cell.set("r", format_address(row_number, index))
        sheet_data[-1].append(cell)


def _register_list_sheet(archive: ZipFile, edited_parts: dict[str, Element], sheets: Element) -> None:
    """Add _LIST_SHEET to the workbook's `sheets` element, its relationships and its content types."""
    # Strict and Transitional OOXML have different namespaces for relationships, so copy an existing sheet's.
    id_attribute = next(name for name in sheets[0].attrib if name.endswith("}id"))
    sheet_id = str(1 + max(int(sheet.get("sheetId")) for sheet in sheets))
    append_child(sheets, "sheet").attrib.update(
        {"name": _LIST_SHEET, "sheetId": sheet_id, "state": "hidden", id_attribute: _LIST_SHEET}
    )
    relationships_part = get_relationships_part(find_workbook_part(archive))
    relationships = edited_parts.setdefault(relationships_part, parse_part(archive, relationships_part))
    append_child(relationships, "Relationship").attrib.update(
        {"Id": _LIST_SHEET, "Type": f"{etree.QName(id_attribute).namespace}/worksheet", "Target": f"/{_LIST_PART}"}
    )
    content_types = edited_parts.setdefault(CONTENT_TYPES_PART, parse_part(archive, CONTENT_TYPES_PART))
    append_child(content_types, "Override").attrib.update(
        {"PartName": f"/{_LIST_PART}", "ContentType": _WORKSHEET_CONTENT_TYPE}
    )
