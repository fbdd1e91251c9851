"""A streaming pass over a sheet's XML, which enforces the size limits and reads the layout that calamine omits."""

from array import array
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from zipfile import ZipFile

from lxml import etree

from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.tables import limits
from vpt_pipeline.tables.sheet_layout import CellRange, ExcelTable, SheetLayout, format_address
from vpt_pipeline.tables.xlsx.number_formats import apply_padded_format, parse_padded_format
from vpt_pipeline.tables.xlsx.parts import (
    Element,
    find_related_parts,
    find_sheet_part,
    find_workbook_part,
    get_local_name,
    get_style_format_codes,
    iter_cells,
    measure_text_bytes,
    parse_part,
    release_element,
)

_XLSXWRITER_SIGNATURE = "{*}calcPr[@calcId='124519'][@fullCalcOnLoad='1']"
_SIZE_REMEDY = "Split the workbook, or save the table as .csv."
_RANGE_REMEDY = "Delete any stray cell, or save the table in a separate file."


@dataclass
class WorkbookBudget:
    """Running totals over the sheets to load. Each method raises VptError if its limit is exceeded."""

    path: Path
    text_bytes: int = 0
    value_count: int = 0
    range_cell_count: int = 0  # in the used ranges, including empty cells

    def check_archive(self, archive: ZipFile) -> None:
        byte_count = sum(member.file_size for member in archive.infolist())
        if byte_count > limits.MAX_WORKBOOK_BYTES:
            raise VptError(
                f"{self.path} has {byte_count:,} bytes uncompressed; the limit is {limits.MAX_WORKBOOK_BYTES:,}. "
                f"{_SIZE_REMEDY}"
            )

    def add_text(self, byte_count: int) -> None:
        self.text_bytes += byte_count
        if self.text_bytes > limits.MAX_WORKBOOK_TEXT_BYTES:
            raise VptError(
                f"{self.path} exceeds the limit of {limits.MAX_WORKBOOK_TEXT_BYTES:,} bytes of text in a workbook's "
                f"cells. {_SIZE_REMEDY}"
            )

    def add_used_range(self, sheet_name: str, layout: SheetLayout) -> None:
        """Count the cells of a sheet's used range. `value_count` must already include the sheet's values."""
        last_rows = layout.last_rows
        if not last_rows:
            return
        location = f"{self.path}, sheet {sheet_name}"
        for previous_index, index in pairwise([-1, *sorted(last_rows)]):
            gap = index - previous_index - 1
            if gap > limits.MAX_COLUMN_GAP:
                raise VptError(
                    f"{location}: cell {format_address(last_rows[index], index)} follows {gap:,} empty columns; "
                    f"the limit is {limits.MAX_COLUMN_GAP}. {_RANGE_REMEDY}"
                )
        used_range = layout.used_range
        self.range_cell_count += (used_range.bottom - used_range.top + 1) * (used_range.right - used_range.left + 1)
        is_sparse = self.value_count < limits.MIN_DENSITY * self.range_cell_count
        limit = limits.MAX_SPARSE_CELLS if is_sparse else limits.MAX_WORKBOOK_CELLS
        if self.range_cell_count > limit:
            outermost_indices = {max(last_rows, key=last_rows.__getitem__), used_range.right}
            addresses = format_list(format_address(last_rows[index], index) for index in sorted(outermost_indices))
            raise VptError(
                f"{location}: the outermost cells ({addresses}) extend the used range to {used_range}. "
                f"The limit is {limit:,} cells, including empty ones. {_RANGE_REMEDY}"
            )


class WorkbookScanner:
    """Scans an .xlsx or .xlsm file, and raises VptError if it exceeds a limit, before calamine loads it."""

    def __init__(self, path: Path, archive: ZipFile) -> None:
        self._path = path
        self._archive = archive
        self._workbook_part = find_workbook_part(archive)
        self._budget = WorkbookBudget(path)
        self._budget.check_archive(archive)
        self._shared_string_sizes = self._measure_shared_strings()
        self._padded_formats = {  # by style ID
            str(index): padded_format
            for part in find_related_parts(archive, self._workbook_part, "styles").values()
            for index, format_code in enumerate(get_style_format_codes(parse_part(archive, part)))
            if (padded_format := parse_padded_format(format_code))
        }
        # XlsxWriter, and therefore pandas, stores 0 as the result of a formula that it did not calculate.
        self._has_placeholder_results = parse_part(archive, self._workbook_part).find(_XLSXWRITER_SIGNATURE) is not None

    def scan_sheet(self, sheet_name: str) -> SheetLayout:
        """Return the sheet's layout, and add its size to the workbook's totals."""
        part = find_sheet_part(self._archive, sheet_name)
        layout = SheetLayout(tables=self._read_tables(part))
        zero_result_counts = Counter[int]()  # formulas whose cached result is 0, by column index
        row_number = 0
        with self._archive.open(part) as stream:
            tags = ("{*}row", "{*}mergeCell", "{*}autoFilter")
            for _, element in etree.iterparse(stream, tag=tags, huge_tree=True):
                match get_local_name(element), get_local_name(element.getparent()):
                    case "row", "sheetData":
                        row_number = int(element.get("r", row_number + 1))
                        self._scan_row(sheet_name, layout, element, row_number, zero_result_counts)
                        release_element(element)
                    case "mergeCell", _:
                        layout.merged_ranges.append(CellRange.parse(element.get("ref")))
                    case "autoFilter", "worksheet" if element.get("ref"):
                        layout.auto_filter = CellRange.parse(element.get("ref"))
        for column_index, formula_rows in layout.formula_rows.items():
            if self._has_placeholder_results and zero_result_counts[column_index] == len(formula_rows):
                layout.uncached_rows[column_index] = formula_rows
        self._budget.add_used_range(sheet_name, layout)
        return layout

    def _scan_row(
        self, sheet_name: str, layout: SheetLayout, row: Element, row_number: int, zero_result_counts: Counter[int]
    ) -> None:
        """Add one row to `layout`, `zero_result_counts` and the budget."""
        if row.get("hidden") in ("1", "true"):
            layout.hidden_rows.add(row_number)
        namespace = row.tag.removesuffix("row")
        value_tag = f"{namespace}v"
        formula_tag = f"{namespace}f"
        cell_count = 0
        for column_index, cell in iter_cells(row):
            if not len(cell):
                continue
            cell_count += 1
            layout.last_rows[column_index] = row_number
            cell_type = cell.get("t", "n")
            value = formula = None
            for element in cell:
                if (tag := element.tag) == value_tag:
                    value = element.text
                elif tag == formula_tag:
                    formula = element

            if formula is not None:
                layout.formula_rows[column_index].append(row_number)
                if cell_type == "n" and value == "0":
                    zero_result_counts[column_index] += 1
                # An empty <v> in a cell of type "str" is a cached empty string.
                if not value and cell_type != "inlineStr" and (cell_type != "str" or cell.find(value_tag) is None):
                    layout.uncached_rows[column_index].append(row_number)
                if formula.get("t") in ("array", "dataTable"):
                    array_range = CellRange.parse(formula.get("ref", format_address(row_number, column_index)))
                    if array_range.top != array_range.bottom or array_range.left != array_range.right:
                        layout.array_ranges.append(array_range)

            if cell_type == "n":
                if value and (padded_format := self._padded_formats.get(cell.get("s", "0"))):
                    layout.padded_values[row_number, column_index] = apply_padded_format(float(value), padded_format)
                continue
            if cell_type == "s" and value:
                byte_count = self._shared_string_sizes[int(value)]
            else:
                byte_count = measure_text_bytes(cell)
            if byte_count > limits.MAX_CELL_LENGTH:
                raise VptError(
                    f"{self._path}, sheet {sheet_name}: cell {format_address(row_number, column_index)} has "
                    f"{byte_count:,} bytes of text; the limit is {limits.MAX_CELL_LENGTH:,}. Shorten it."
                )
            self._budget.add_text(byte_count)
        if cell_count:
            layout.first_row = layout.first_row or row_number
            layout.row_count += 1
            self._budget.value_count += cell_count

    def _measure_shared_strings(self) -> array[int]:
        """Return the size in bytes of each shared string."""
        sizes = array("q")
        budget = WorkbookBudget(self._path)  # a separate total, since calamine also loads unreferenced strings
        for part in find_related_parts(self._archive, self._workbook_part, "sharedStrings").values():
            with self._archive.open(part) as stream:
                for _, element in etree.iterparse(stream, tag="{*}si", huge_tree=True):
                    sizes.append(measure_text_bytes(element))
                    budget.add_text(sizes[-1])
                    release_element(element)
        return sizes

    def _read_tables(self, sheet_part: str) -> list[ExcelTable]:
        archive = self._archive
        tables = [parse_part(archive, part) for part in find_related_parts(archive, sheet_part, "table").values()]
        if not tables:
            return []
        pivot_source_names = {
            source.get("name")
            for part in find_related_parts(archive, self._workbook_part, "pivotCacheDefinition").values()
            for source in parse_part(archive, part).iter("{*}worksheetSource")
        }
        return [
            ExcelTable(
                table.get("displayName"),
                CellRange.parse(table.get("ref")),
                has_header=table.get("headerRowCount") != "0",
                is_pivot_source=table.get("displayName") in pivot_source_names,
            )
            for table in tables
        ]
