"""Loads a label column into memory, with the source of each label. Every command reads labels through this module."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.tables.cells import cell_to_text
from vpt_pipeline.tables.columns import select_partial_label_column
from vpt_pipeline.tables.grid import TableFile
from vpt_pipeline.tables.limits import MAX_LABELLED_ROWS
from vpt_pipeline.tables.provenance import (
    CHECK_MARK,
    CHECKED,
    CONFIDENCE,
    FILLED_AS,
    PROVENANCE_NAMES,
    LabelSource,
    ProvenanceColumns,
    ProvenanceRecord,
    find_provenance_columns,
    hash_column_name,
    infer_sources,
    match_provenance_columns,
)
from vpt_pipeline.tables.reading import Table, open_table
from vpt_pipeline.tables.sheet_layout import EDITABLE_SUFFIXES, LAST_ROW, CellRange, format_address
from vpt_pipeline.tables.xlsx.label_cells import count_highlighted_cells

_CONFIDENCE_PATTERN = re.compile(r"0[.,]\d\d?")


class LabelEntry(NamedTuple):
    """One row's text and label, with the label's provenance."""

    row_number: int
    text: str
    label: str  # "" if the cell holds a prediction
    source: LabelSource | None  # None if the cell is blank
    record: ProvenanceRecord

    @property
    def is_human(self) -> bool:
        return self.source is not None and self.source.is_human


class LabelColumn(NamedTuple):
    entries: list[LabelEntry]
    provenance: ProvenanceColumns | None
    typed_cells: dict[str, Any]  # by label: the original value, for labels that are stored as numbers or dates


@dataclass(frozen=True)
class FillableTable:
    """A partly labelled or unlabelled table, held in memory for `vpt fill` and `vpt label`."""

    file: TableFile
    table: Table  # its `label_index` is None if the label column is yet to be added
    label_column: str
    entries: list[LabelEntry]
    provenance: ProvenanceColumns | None  # of the label column
    typed_cells: dict[str, Any]  # as in LabelColumn
    mtime_ns: int  # the file's modification time when it was read

    @property
    def text_column(self) -> str:
        return self.table.columns[self.table.text_index]

    @property
    def provenance_prefix(self) -> str:
        """The prefix of the label column's provenance headers, whether they exist or are yet to be added."""
        if self.provenance:
            return self.provenance.prefix
        return f"{self.label_column}_" if find_provenance_columns(self.table.columns) else ""

    @property
    def checked_column(self) -> str:
        return self.provenance_prefix + CHECKED

    @property
    def added_columns(self) -> list[str]:
        """The headers that filling adds: those of the label column and its provenance columns, if they are missing."""
        label_columns = [self.label_column] if self.table.label_index is None else []
        existing_names = self.provenance.indices if self.provenance else {}
        missing_names = [name for name in PROVENANCE_NAMES if name not in existing_names]
        return label_columns + [self.provenance_prefix + name for name in missing_names]

    def get_notes(self) -> list[str]:
        """Return messages about how the table was read, and about unrecognized values in the `checked` column."""
        notes = self.table.get_notes()
        if self.table.label_index is None:
            notes.append(
                f"Read texts from {self.text_column!r}. Labels will be written to a new column {self.label_column!r}."
            )
        else:
            notes.append(f"Read texts from {self.text_column!r}, and labels from {self.label_column!r}.")
        records = (entry.record for entry in self.entries if entry.record.checked_value)
        unrecognized = {record.checked_value for record in records if not record.is_checked}
        if unrecognized:
            notes.append(
                f"In {self.checked_column!r}, {format_list(sorted(unrecognized), 5)} is not recognized as a check "
                f"mark. Write y or {CHECK_MARK}."
            )
        return notes


def read_label_column(table: Table, label_column: str) -> LabelColumn:
    """Read every row. If `table.label_index` is None, `label_column` names a column that is yet to be added."""
    provenance = match_provenance_columns(table.grid, table.text_index, table.label_index, label_column)
    row_numbers: list[int] = []
    texts = []
    labels = []
    records = []
    typed_cells = {}
    for row in table.iter_rows():
        if len(row_numbers) == MAX_LABELLED_ROWS:
            raise VptError(
                f"{table.grid.path} has more than {MAX_LABELLED_ROWS:,} rows, the limit for a labelled table. "
                "Label a sample, then run `vpt predict` on the full table."
            )
        row_numbers.append(row.number)
        texts.append(row.text)
        labels.append(row.label)
        records.append(provenance.read_record(row.cells, row.text) if provenance else ProvenanceRecord())
        if table.label_index is not None and not isinstance(cell := row.cells[table.label_index], str | list | dict):
            typed_cells[cell_to_text(cell)] = cell
    if provenance is None:
        _check_no_highlighted_cells(table)
        _check_no_orphaned_confidence(table, label_column)
    sources = infer_sources(labels, records)
    entries = [
        LabelEntry(row_number, text, "" if source is LabelSource.MODEL else label, source, record)
        for row_number, text, label, source, record in zip(row_numbers, texts, labels, sources, records, strict=True)
    ]
    return LabelColumn(entries, provenance, typed_cells)


def read_fillable_table(
    file: TableFile, text_column: str | None, label_column: str | None, multi_label: bool
) -> FillableTable:
    """Read a table whose labels are to be filled in. If it has no column `label_column`, that names a new column."""
    mtime_ns = file.path.stat().st_mtime_ns
    table = open_table(file, text_column=text_column, label_hint=label_column, labelled=False)
    table.label_index = select_partial_label_column(table.grid, label_column, table.text_index)
    table.multi_label = multi_label
    column_name = (label_column or "label") if table.label_index is None else table.columns[table.label_index]
    entries, provenance, typed_cells = read_label_column(table, column_name)
    _check_label_cells_writable(table)
    if not any(entry.text for entry in entries):
        raise VptError(f"{file.path} has no texts in the column {table.columns[table.text_index]!r}.")
    return FillableTable(file, table, column_name, entries, provenance, typed_cells, mtime_ns)


def _check_label_cells_writable(table: Table) -> None:
    """Raise VptError if a workbook's label column has merged cells, or formulas that filling would overwrite."""
    grid = table.grid
    layout = grid.source.layout  # empty, unless the file is an editable workbook
    label_index = table.label_index
    if label_index is None:
        return
    label_range = CellRange(grid.first_row, label_index, LAST_ROW, label_index)
    location = f"{grid.path}: the label column {table.columns[label_index]!r}"
    if merged_ranges := list(filter(label_range.has_overlap, layout.merged_ranges)):
        raise VptError(f"{location} has merged cells ({format_list(merged_ranges, 4)}). Unmerge them.")
    remedy = "Copy the column and paste it as values, or pass a new name as --label-column."
    if array_ranges := list(filter(label_range.has_overlap, layout.array_ranges)):
        raise VptError(
            f"{location} is in the range of an array formula ({format_list(array_ranges, 4)}), "
            f"whose cells cannot be written. {remedy}"
        )
    formula_rows = set(layout.formula_rows.get(label_index, ()))
    if not formula_rows:
        return
    blank_addresses = [
        format_address(row.number, label_index)
        for row in table.iter_rows()
        if row.number in formula_rows and row.text and not row.label
    ]
    if blank_addresses:
        raise VptError(
            f"{location} has formulas that evaluate to a blank or an error ({format_list(blank_addresses, 4)}), "
            f"and filling those cells would overwrite the formulas. {remedy}"
        )


def _check_no_highlighted_cells(table: Table) -> None:
    """Raise VptError if a workbook's label column, which has no provenance columns, has highlighted predictions."""
    grid = table.grid
    if table.label_index is None or not grid.source.sheet or grid.path.suffix.lower() not in EDITABLE_SUFFIXES:
        return
    if highlighted_count := count_highlighted_cells(grid.path, grid.source.sheet, table.label_index):
        raise VptError(
            f"{grid.path} has {highlighted_count:,} cells that `vpt fill` highlighted, but its column {FILLED_AS} is "
            "missing, so predictions cannot be distinguished from corrections. "
            "Restore the column, or clear those cells or their fill colour."
        )


def _check_no_orphaned_confidence(table: Table, label_column: str) -> None:
    """Raise VptError if a `confidence` column shows that `vpt fill` wrote the labels, but `filled_as` is missing."""
    for columns in find_provenance_columns(table.columns, anchor=CONFIDENCE):
        if columns.prefix:
            may_describe_column = hash_column_name(columns.prefix) == hash_column_name(label_column)
        else:
            may_describe_column = "prediction" not in table.columns  # otherwise `vpt predict` wrote the confidence
        labelled_rows = (row.cells for row in table.iter_rows() if row.label)
        if may_describe_column and FILLED_AS not in columns.indices and _has_predictions(columns, labelled_rows):
            raise VptError(
                f"{table.grid.path} appears to be an output of `vpt fill`, but its column {columns.prefix}{FILLED_AS} "
                "is missing, so predictions cannot be distinguished from human labels. Restore that column or, if "
                f"every label is correct, rename the column {table.columns[columns.indices[CONFIDENCE]]}."
            )


def _has_predictions(columns: ProvenanceColumns, rows: Iterable[Sequence[Any]]) -> bool:
    """Return whether an unchecked row has a confidence as `vpt fill` writes it: two decimals, on predictions only."""
    states = [(columns.read_cell(cells, CONFIDENCE), columns.read_record(cells, "").is_checked) for cells in rows]
    is_fill_output = CHECKED in columns.indices or not all(confidence for confidence, _ in states)
    return is_fill_output and any(
        _CONFIDENCE_PATTERN.fullmatch(confidence) and not is_checked for confidence, is_checked in states
    )
