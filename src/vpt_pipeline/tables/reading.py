"""The public readers: texts and labels from a table, and class names from a class list."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.tables.annotation_exports import ExportFormat, detect_export_format
from vpt_pipeline.tables.cells import Column, cell_to_text, column_to_list, is_blank_row, make_unique_names
from vpt_pipeline.tables.columns import find_columns_by_header, resolve_column, select_label_column, select_text_column
from vpt_pipeline.tables.grid import Grid, TableFile, open_grid
from vpt_pipeline.tables.headers import (
    DESCRIPTION_HEADERS,
    ID_HEADERS,
    LABEL_HEADERS,
    TEXT_HEADERS,
    WEAK_TEXT_HEADERS,
    get_column_values,
    is_footer,
    normalize_header,
)
from vpt_pipeline.tables.limits import MAX_LABELLED_CHARACTERS, MAX_TEXT_LENGTH

_MIN_REPORTED_LINES = 10  # in one cell of a single-column CSV, where stray quotes cannot be detected

# In the first row of a class list, these label headers are as likely to be the first class name.
_AMBIGUOUS_HEADERS = {"情感", "sentiment", "target"}
_CLASS_NAME_HEADERS = LABEL_HEADERS - _AMBIGUOUS_HEADERS | {"name", "names", "classes", "categories", "名称", "类名"}


class TableRow(NamedTuple):
    """A data row, with its text and label extracted."""

    number: int  # 1-based, as a spreadsheet shows it
    cells: list[Any]
    text: str
    label: str


class RowBatch(NamedTuple):
    """A batch of rows in column-oriented form."""

    row_numbers: Sequence[int]
    columns: Sequence[Column]
    texts: Sequence[str]

    @classmethod
    def from_rows(cls, rows: Sequence[TableRow]) -> RowBatch:
        row_numbers, cells, texts, _ = zip(*rows, strict=True)
        return cls(row_numbers, list(zip(*cells, strict=True)), texts)


@dataclass
class _ReadStatistics:
    """The irregular rows of one pass over a table, which `Table.get_notes` reports."""

    footer_rows: list[int] = field(default_factory=list)
    rejected_rows: list[int] = field(default_factory=list)
    hidden_count: int = 0
    longest_text: tuple[int, int] = (0, 0)  # its line count and its row number


@dataclass
class Table:
    """A table whose text column and, if it is labelled, label column are known. Its rows are read lazily."""

    columns: list[str]  # distinct, non-blank names
    text_index: int
    label_index: int | None
    grid: Grid = field(repr=False)
    multi_label: bool = False  # if True, a list in the label column is returned as a JSON array
    _statistics: _ReadStatistics = field(default_factory=_ReadStatistics)

    def iter_rows(self) -> Iterator[TableRow]:
        """Yield the data rows, from the start of the file.

        With a label column, footers, repeated headers, blank rows and rows that the annotator rejected are skipped.
        Without one, every row is yielded, and a footer in the last row has a blank text.
        """
        statistics = self._statistics = _ReadStatistics()
        text_index = self.text_index
        label_index = self.label_index
        hidden_rows = self.grid.source.layout.hidden_rows
        head_labels = self._get_head_labels()
        self.grid.check_formula_results(index for index in (text_index, label_index) if index is not None)
        export_format = detect_export_format(self.grid)
        character_count = 0
        for row, next_row in pairwise(chain(self.grid.iter_rows(), [None])):
            assert row is not None
            number, cells = row
            text = self._read_text(number, cells[text_index], text_index)
            if label_index is None:
                label = ""
                if next_row is None and len(cells) > 1 and self._is_footer(cells):
                    statistics.footer_rows.append(number)
                    yield TableRow(number, cells, "", "")
                    continue
            else:
                if export_format.is_rejected(cells, label_index):
                    statistics.rejected_rows.append(number)
                    continue
                label = self._read_label(number, cells, label_index, export_format)
                character_count += len(text) + len(label)
                if character_count > MAX_LABELLED_CHARACTERS:
                    raise VptError(
                        f"{self.grid.path} exceeds the limit of {MAX_LABELLED_CHARACTERS:,} characters for a "
                        f"labelled table at row {number}. Use a sample of the rows."
                    )
                if label not in head_labels and self._is_footer(cells):
                    statistics.footer_rows.append(number)
                    continue
                if is_blank_row(cells) or self._is_repeated_header(text, label):
                    continue
            statistics.hidden_count += number in hidden_rows
            if "\n" in text:
                statistics.longest_text = max(statistics.longest_text, (text.count("\n") + 1, number))
            yield TableRow(number, cells, text, label)

    def iter_batches(self, batch_size: int) -> Iterator[RowBatch]:
        """Yield the rows in batches of at most `batch_size`. Parquet columns stay Arrow arrays, with their types."""
        if self.grid.source.iter_batches is None:
            yield from map(RowBatch.from_rows, batched(self.iter_rows(), batch_size, strict=False))
            return
        first_number = 1
        for columns in self.grid.source.iter_batches(batch_size):
            cells = column_to_list(columns[self.text_index])
            texts = [self._read_text(number, cell, self.text_index) for number, cell in enumerate(cells, first_number)]
            yield RowBatch(range(first_number, first_number + len(texts)), columns, texts)
            first_number += len(texts)

    def get_notes(self) -> list[str]:
        """Return messages about detection and irregular rows. Call it after a full pass over the rows."""
        statistics = self._statistics
        notes = list(self.grid.source.notes)
        if self.grid.title_count:
            notes.append(f"Skipped {self.grid.title_count} title row(s) above the table.")
        if statistics.footer_rows:
            notes.append(f"Skipped totals or bylines: row {format_list(statistics.footer_rows)}.")
        if statistics.rejected_rows:
            row_numbers = format_list(statistics.rejected_rows)
            notes.append(f"Skipped rows that the annotator rejected, ignored or discarded: row {row_numbers}.")
        if statistics.hidden_count:
            notes.append(f"Included {statistics.hidden_count:,} hidden or filtered rows; delete them to exclude them.")
        line_count, row_number = statistics.longest_text
        if line_count >= _MIN_REPORTED_LINES and len(self.columns) == 1 and self.grid.source.delimiter:
            notes.append(
                f"Row {row_number} is one text of {line_count} lines. If they are separate texts, remove its quotes."
            )
        return notes

    def _get_head_labels(self) -> set[str]:
        """Return the labels of the head's data rows. A row with one of these labels is never a footer."""
        if self.label_index is None:
            return set()
        return set(get_column_values([row for row in self.grid.head if not is_footer(row.cells)], self.label_index))

    def _is_footer(self, cells: list[Any]) -> bool:
        if self.grid.source.column_names is not None:  # JSON and Parquet are machine-written, and have no footers
            return False
        return is_footer([cell_to_text(cell) for cell in cells if cell is not None])

    def _is_repeated_header(self, text: str, label: str) -> bool:
        """Return whether a row equals the header, as happens where files were concatenated."""
        assert self.label_index is not None
        headers = self.grid.headers
        return bool(text) and text == headers[self.text_index] and label == headers[self.label_index]

    def _read_label(self, row_number: int, cells: list[Any], label_index: int, export_format: ExportFormat) -> str:
        try:
            cell = export_format.decode_label(cells, label_index)
        except ValueError as error:
            raise VptError(f"{self.grid.path}, row {row_number}: {error}.") from None
        if not isinstance(cell, list):
            return self._read_text(row_number, cell, label_index)
        labels = [self._read_text(row_number, item, label_index) for item in cell]
        if self.multi_label:
            return json.dumps(labels, ensure_ascii=False)
        if len(labels) > 1:
            raise VptError(
                f"{self.grid.path}, row {row_number}: {self.columns[label_index]} holds a list of {len(labels)} labels "
                f"({format_list(labels, 4)}). Pass --multi-label, or keep one label."
            )
        return labels[0] if labels else ""

    def _read_text(self, row_number: int, cell: Any, column_index: int) -> str:
        """Return `cell` as text. Raise VptError if it is not a scalar or is longer than MAX_TEXT_LENGTH."""
        if isinstance(cell, list | dict):
            raise VptError(
                f"{self.grid.path}, row {row_number}: {self.columns[column_index]} holds a list or an object, such as "
                "a span annotation. Expected one text, or class names for the entire text."
            )
        text = cell_to_text(cell)
        if len(text) > MAX_TEXT_LENGTH:
            raise VptError(
                f"{self.grid.path}, row {row_number}: {self.columns[column_index]} has {len(text):,} characters; "
                f"the limit is {MAX_TEXT_LENGTH:,}. Shorten or split it."
            )
        return text


def open_table(
    file: Path | TableFile,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    labelled: bool,
    text_hint: str | None = None,
    label_hint: str | None = None,
) -> Table:
    """Open a table, and detect its header, its text column and, if `labelled`, its label column.

    `text_column` and `label_column` are names or 1-based numbers of columns that must exist. `text_hint` and
    `label_hint` are names that are preferred if the table has them.
    """
    requested_names = (text_column, label_column, text_hint, label_hint)
    known_headers = TEXT_HEADERS | LABEL_HEADERS | ID_HEADERS | WEAK_TEXT_HEADERS
    known_headers |= {normalize_header(name) for name in requested_names if name and not name.isdecimal()}
    file = file if isinstance(file, TableFile) else TableFile(file)
    grid = open_grid(file, known_headers, "fit" if labelled else "predict", text_column)

    text_index = resolve_column(grid, "text", text_column) if text_column is not None else None
    label_index = resolve_column(grid, "label", label_column) if labelled and label_column is not None else None
    if text_index is None:
        text_index = select_text_column(grid, text_hint, label_index)
    elif text_index == label_index:
        raise VptError(f"{grid.path}: --text-column and --label-column name the same column.")
    if labelled and label_index is None:
        label_index = select_label_column(grid, label_hint, text_index)

    default_names = {text_index: "text", label_index: "label"}
    column_names = [header or default_names.get(index, "") for index, header in enumerate(grid.headers)]
    return Table(make_unique_names(column_names), text_index, label_index, grid)


def read_classes(path: Path) -> dict[str, str]:
    """Return each class's description ("" if it has none) by class name, in file order."""
    grid = open_grid(TableFile(path), _CLASS_NAME_HEADERS | DESCRIPTION_HEADERS, "classes")
    name_index, description_index = _select_class_columns(grid)
    grid.check_formula_results(index for index in (name_index, description_index) if index is not None)
    classes: dict[str, str] = {}
    for row_number, cells in grid.iter_rows():
        if is_blank_row(cells):
            continue
        name = cell_to_text(cells[name_index])
        description = "" if description_index is None else cell_to_text(cells[description_index])
        if not name:
            raise VptError(f"{path}, row {row_number} has no class name. Add one or delete the row.")
        if classes.setdefault(name, description) != description:
            raise VptError(f"{path}, row {row_number} has a second description of {name}. Keep one row per class.")
    if not classes:
        raise VptError(f"{path} has a header but no classes.")
    return classes


def _select_class_columns(grid: Grid) -> tuple[int, int | None]:
    """Return the indices of a class list's name column and its optional description column."""
    name_indices = find_columns_by_header(grid, _CLASS_NAME_HEADERS)
    description_indices = find_columns_by_header(grid, DESCRIPTION_HEADERS)
    known_indices = {*name_indices, *description_indices, *find_columns_by_header(grid, ID_HEADERS)}
    other_indices = [
        index
        for index in range(len(grid.headers))
        if index not in known_indices and get_column_values(grid.head, index)
    ]
    if not name_indices:
        if description_indices:
            name_indices = other_indices
        # Several unknown headers are rejected below: in {"体育": "...", "财经": "..."} they are class names.
        elif len(other_indices) == 1 or not any(grid.headers):
            name_indices = other_indices[:1]
            other_indices = other_indices[1:]
    description_indices = description_indices or other_indices
    if len(name_indices) != 1 or len(description_indices) > 1:
        raise VptError(
            f"{grid.path}: cannot determine which of the columns {format_list(make_unique_names(grid.headers))} hold "
            "the class names and descriptions. Keep two columns, with the headers 'name' and 'description'."
        )
    return name_indices[0], description_indices[0] if description_indices else None
