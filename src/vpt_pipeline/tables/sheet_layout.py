"""Cell addresses and ranges, and the structure of a worksheet apart from its cell values."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple, Self

from vpt_pipeline.errors import format_list
from vpt_pipeline.tables.limits import MAX_COLUMNS

LAST_ROW = 1_048_576  # of an Excel worksheet
EDITABLE_SUFFIXES = (".xlsx", ".xlsm")  # the workbook formats whose XML is scanned and edited
_ADDRESS_PATTERN = re.compile(r"([A-Z]*)(\d*)")


def format_column(index: int) -> str:
    """Return the letters of the column at the 0-based `index`."""
    prefix = format_column(index // 26 - 1) if index >= 26 else ""
    return prefix + ascii_uppercase[index % 26]


def parse_column(letters: str) -> int:
    """Return the 0-based index of the column with the uppercase `letters`."""
    return sum(26**power * (ascii_uppercase.index(letter) + 1) for power, letter in enumerate(reversed(letters))) - 1


def format_address(row_number: int, column_index: int) -> str:
    """Return a cell's address in A1 notation."""
    return f"{format_column(column_index)}{row_number}"


def describe_uncached_formulas(path: Path, positions: Iterable[tuple[int, int]]) -> str:
    """Return the error message for formulas with no cached result. `positions` are (row number, column index)."""
    addresses = format_list((format_address(*position) for position in sorted(positions)), 4)
    return (
        f"{path}: the formulas in {addresses} have no cached result, because the program that wrote the file did "
        "not calculate them. Open it in Excel, WPS or LibreOffice, recalculate it and save it."
    )


class CellRange(NamedTuple):
    """A rectangle of cells with inclusive bounds: 1-based row numbers and 0-based column indices."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def parse(cls, reference: str) -> Self:
        """Parse a reference such as B2, $A$1:$C$9, B:B or 2:2."""
        start, _, end = reference.replace("$", "").upper().partition(":")
        left, top = _ADDRESS_PATTERN.findall(start)[0]
        right, bottom = _ADDRESS_PATTERN.findall(end or start)[0]
        last_column = parse_column(right) if right else MAX_COLUMNS - 1
        return cls(int(top or 1), parse_column(left or "A"), int(bottom or LAST_ROW), last_column)

    def __str__(self) -> str:
        return f"{format_address(self.top, self.left)}:{format_address(self.bottom, self.right)}"

    def has_column(self, column_index: int) -> bool:
        return self.left <= column_index <= self.right

    def has_overlap(self, other: CellRange) -> bool:
        has_common_row = self.top <= other.bottom and other.top <= self.bottom
        return has_common_row and self.left <= other.right and other.left <= self.right


class ExcelTable(NamedTuple):
    """A named range that Excel sorts and filters as a unit (a ListObject)."""

    name: str
    cell_range: CellRange
    has_header: bool
    is_pivot_source: bool


@dataclass
class SheetLayout:
    """The structure of one worksheet. It is empty for every format except .xlsx and .xlsm."""

    # Row numbers by column index: the last non-empty cell, the formulas, and the formulas with no cached result.
    last_rows: dict[int, int] = field(default_factory=dict)
    formula_rows: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    uncached_rows: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))

    merged_ranges: list[CellRange] = field(default_factory=list)
    array_ranges: list[CellRange] = field(default_factory=list)  # array formulas of more than one cell
    tables: list[ExcelTable] = field(default_factory=list)
    auto_filter: CellRange | None = None  # the sheet's filter; an Excel table has a separate one
    hidden_rows: set[int] = field(default_factory=set)
    padded_values: dict[tuple[int, int], Any] = field(default_factory=dict)  # such as 007, by (row number, column)
    row_count: int = 0  # rows that have a value or a formula
    first_row: int = 0

    @property
    def used_range(self) -> CellRange:
        """The bounding box of the non-empty cells."""
        last_rows = self.last_rows or {0: 0}
        return CellRange(self.first_row, min(last_rows), max(last_rows.values()), max(last_rows))


@dataclass(frozen=True)
class NewColumns:
    """The columns to add to a worksheet, and their position."""

    sheet_name: str
    header_row: int
    first_index: int
    headers: Sequence[str]
    renamed_headers: Mapping[int, str]  # for the existing columns whose names conflict, by column index
    data_ranges: Sequence[CellRange] = ()  # the data's Excel table and filter, which are extended

    @property
    def last_index(self) -> int:
        return self.first_index + len(self.headers) - 1

    def extend_range(self, cell_range: CellRange) -> CellRange:
        """Return `cell_range`, extended to the right to include the new columns."""
        return cell_range._replace(right=max(cell_range.right, self.last_index))
