"""Opens a file in any supported format as a grid: a header, and data rows of equal width."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.tables.cells import RawRow, TableSource, cell_to_text, is_blank_row, read_head
from vpt_pipeline.tables.delimited import open_delimited
from vpt_pipeline.tables.headers import (
    ReadPurpose,
    count_preamble_rows,
    detect_unknown_header,
    drop_blanks,
    find_known_header,
    find_single_column_header,
    is_footer,
    normalize_header,
)
from vpt_pipeline.tables.jsonl import open_jsonl
from vpt_pipeline.tables.limits import MAX_COLUMNS, MAX_ROW_GAP
from vpt_pipeline.tables.sheet_layout import describe_uncached_formulas
from vpt_pipeline.tables.text_files import detect_encoding, read_lines

_DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
INPUT_SUFFIXES = (*_DELIMITED_SUFFIXES, *WORKBOOK_SUFFIXES, *_JSON_SUFFIXES, ".parquet")


@dataclass(frozen=True)
class TableFile:
    """A table's path and read options. An option that is None is detected."""

    path: Path
    sheet: str | None = None
    encoding: str | None = None


@dataclass(frozen=True)
class Grid:
    """A file whose header and first data row have been located."""

    path: Path
    source: TableSource
    headers: list[str]  # "" for a column with no header
    head: list[RawRow]  # the first data rows, as text
    first_row: int  # the row number at which the data starts
    valid_widths: Set[int] | None = None  # the cell counts that a row may have; None allows any
    title_count: int = 0  # non-blank rows above the header

    @property
    def header_row(self) -> int | None:
        """The header's row number, or None if the file has no header row."""
        return self.first_row - 1 if any(self.headers) and self.source.column_names is None else None

    def iter_rows(self) -> Iterator[RawRow]:
        """Yield the data rows, with one cell per header.

        Blank rows are skipped, except in JSON and Parquet, and between the rows of a single-column table.
        """
        blank = "" if self.source.delimiter or self.path.suffix.lower() == ".txt" else None
        is_single_column = len(drop_blanks(self.headers)) <= 1 and all(
            len(drop_blanks(row.cells)) == 1 for row in self.head
        )
        width = len(self.headers)
        is_valid_width = not self.valid_widths or width in self.valid_widths
        next_number = self.first_row
        for row in self.source.iter_rows():
            number, cells = row
            if number < self.first_row:
                continue
            if self.source.column_names is None:
                # CSV writers represent a blank cell in a single-column table as the line "".
                if is_blank_row(cells) and not (is_single_column and cells == [""]):
                    continue
                if is_single_column and not (self.source.sheet and number - next_number > MAX_ROW_GAP):
                    yield from (RawRow(blank_number, [blank] * width) for blank_number in range(next_number, number))
                next_number = number + 1
            yield row if is_valid_width and len(cells) == width else self._pad_row(row, blank)

    def check_formula_results(self, column_indices: Iterable[int]) -> None:
        """Raise VptError if a formula in these columns has no cached result, except in a title or a footer."""
        uncached_rows = self.source.layout.uncached_rows
        positions = {
            (number, index)
            for index in column_indices
            for number in uncached_rows.get(index, ())
            if number >= self.first_row
        }
        if not positions:
            return
        row_numbers = {number for number, _ in positions}
        footer_numbers = {
            number
            for number, cells in self.iter_rows()
            if number in row_numbers and is_footer(list(map(cell_to_text, cells)))
        }
        if data_positions := [(number, index) for number, index in positions if number not in footer_numbers]:
            raise VptError(describe_uncached_formulas(self.path, data_positions))

    def _pad_row(self, row: RawRow, blank: Any) -> RawRow:
        """Pad or truncate `row` to the header's width. Raise VptError if its cell count indicates a malformed row."""
        number, cells = row
        width = len(self.headers)
        has_invalid_width = self.valid_widths and len(cells) not in self.valid_widths and any(cells)
        if has_invalid_width or not is_blank_row(cells[width:]):
            remedy = "Give every column a header."
            if self.source.delimiter:
                remedy = (
                    f"Enclose in quotes any cell that contains {self.source.delimiter!r} or a line break, "
                    "and check that the file is complete."
                )
            raise VptError(f"{self.path}, row {number} has {len(cells)} cell(s), expected {width}. {remedy}")
        return RawRow(number, cells[:width] + [blank] * (width - len(cells)))


def open_grid(file: TableFile, known_headers: Set[str], purpose: ReadPurpose, text_column: str | None = None) -> Grid:
    """Open `file` and locate its header and first data row.

    `known_headers` are the normalized names that identify a header row. `text_column` is the user's --text-column.
    """
    path = file.path
    source = _open_source(file, known_headers, purpose)
    _check_column_count(path, len(source.column_names or ()))
    head = read_head(source.iter_rows())
    _check_column_count(path, max((_measure_width(row.cells) for row in head), default=0))
    if source.column_names:
        return Grid(path, source, [name.strip() for name in source.column_names], head, first_row=1)
    if not head:
        raise VptError(f"{path} has no rows.")

    header, body, first_row = _split_head(path, head, known_headers, purpose, text_column)
    width = max(map(_measure_width, [header, *(row.cells for row in body)]))
    valid_widths = None
    if source.delimiter and (purpose != "classes" or header):
        width_counts = Counter(len(row.cells) for row in body)
        modal_width = width_counts.most_common(1)[0][0] if width_counts else 0
        width = min(width, len(header) or modal_width)
        if purpose != "classes":
            valid_widths = {len(header), max(modal_width, width)}
    title_count = len(head) - len(body) - (1 if header else 0)
    return Grid(path, source, (header + [""] * width)[:width], body, first_row, valid_widths, title_count)


def _open_source(file: TableFile, known_headers: Set[str], purpose: ReadPurpose) -> TableSource:
    """Dispatch to the reader for the file's format. Readers that need a heavy library are imported lazily."""
    path = file.path
    suffix = path.suffix.lower()
    if not path.is_file():
        raise VptError(f"{path} is a directory, not a table file." if path.is_dir() else f"There is no file {path}.")
    if suffix not in INPUT_SUFFIXES:
        raise VptError(f"{path} has an unsupported suffix. Save it as one of {format_list(INPUT_SUFFIXES, 20)}.")
    if suffix in WORKBOOK_SUFFIXES:
        from vpt_pipeline.tables.workbooks import open_workbook

        return open_workbook(path, file.sheet, known_headers, purpose)
    if file.sheet:
        raise VptError(f"{path} is not a workbook, so it has no sheet {file.sheet!r}.")
    if suffix == ".parquet":
        from vpt_pipeline.tables.parquet import open_parquet

        return open_parquet(path)

    encoding = file.encoding or detect_encoding(path)
    with closing(read_lines(path, encoding)) as lines:
        is_json = suffix in _JSON_SUFFIXES or next(lines, "").startswith('{"')
    if is_json:
        source = open_jsonl(path, encoding, reject_new_keys=purpose == "predict")
    else:
        source = open_delimited(path, encoding, known_headers, purpose)
    if not (file.encoding or encoding.lower().startswith("utf")):
        source.notes.append(f"Read {path.name} as {encoding}; pass --encoding to override the detected encoding.")
    return source


def _split_head(
    path: Path, head: list[RawRow], known_headers: Set[str], purpose: ReadPurpose, text_column: str | None
) -> tuple[list[str], list[RawRow], int]:
    """Return the header's cells (empty if there is none), the data rows of `head`, and the first data row's number."""
    header_index = find_known_header(head, known_headers)
    preamble_count = 0
    if header_index is None and purpose != "classes":
        preamble_count = count_preamble_rows(head)
        header_index = _find_header_below_texts(path, head, known_headers, text_column)
        if header_index is None and _is_unknown_header(path, head, preamble_count):
            header_index = preamble_count
    if header_index is not None:
        return head[header_index].cells, head[header_index + 1 :], head[header_index].number + 1
    if preamble_count and head[preamble_count].number > head[preamble_count - 1].number + 1:
        return [], head[preamble_count:], head[preamble_count].number
    # A single cell with neither a header nor a blank row below it may be an unlabelled text, so it is kept as data.
    return [], head, 1


def _find_header_below_texts(
    path: Path, head: Sequence[RawRow], known_headers: Set[str], text_column: str | None
) -> int | None:
    """Return the index of a single-column header whose preceding rows are not recognizable as titles.

    A word such as 评论 in that position may also be a text, so raise VptError if it is ambiguous.
    """
    if text_column and (header_index := find_single_column_header(head, {normalize_header(text_column)})) is not None:
        return header_index
    header_index = find_single_column_header(head, known_headers)
    if header_index is None or path.suffix.lower() == ".txt":
        return None
    if header_index == 1 and head[1].number > head[0].number + 1:  # a title, a blank row, then the header
        return header_index
    (name,) = drop_blanks(head[header_index].cells)
    raise VptError(
        f"{path}, row {head[header_index].number} ({name}) could be a header below titles, or a text. "
        f"If it is the header, pass --text-column {name}. Otherwise add a first row with the header 'text'."
    )


def _is_unknown_header(path: Path, head: Sequence[RawRow], row_index: int) -> bool:
    """Return whether a row with no known header is the header row. Raise VptError if it is ambiguous."""
    is_header = detect_unknown_header(head, row_index)
    if is_header is None:
        row = head[row_index]
        raise VptError(
            f"{path}, row {row.number} ({format_list(drop_blanks(row.cells))}) could be a header or data. "
            "If it is a header, pass the text column's name as --text-column. "
            "Otherwise add a header row that names that column 'text'."
        )
    return is_header


def _measure_width(cells: Sequence[str]) -> int:
    """Return the number of cells up to the last non-blank one."""
    return max((position for position, cell in enumerate(cells, 1) if cell), default=0)


def _check_column_count(path: Path, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise VptError(f"{path} has {column_count:,} columns; the limit is {MAX_COLUMNS:,}. Remove unused columns.")
