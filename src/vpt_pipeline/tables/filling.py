"""Writes a copy of a table with its labels and provenance columns filled in."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vpt_pipeline.storage.files import create_scratch_directory
from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.tables.cells import rename_conflicting_columns
from vpt_pipeline.tables.label_column import FillableTable, LabelEntry
from vpt_pipeline.tables.placement import plan_new_columns
from vpt_pipeline.tables.provenance import (
    CHECK_MARK,
    CHECKED,
    CONFIDENCE,
    FILLED_AS,
    PROVENANCE_NAMES,
    LabelSource,
    find_filled_columns,
    format_record,
)
from vpt_pipeline.tables.sheet_layout import EDITABLE_SUFFIXES, NewColumns
from vpt_pipeline.tables.writing import can_extend_workbook, check_unmodified, write_table
from vpt_pipeline.tables.xlsx.editing import CellValues, extend_workbook
from vpt_pipeline.tables.xlsx.label_cells import LabelCellFormatter
from vpt_pipeline.tables.xlsx.parts import CLEAR_CELL

_LABEL = "label"  # the label column's key among PROVENANCE_NAMES, whatever its header is


class LabelUpdate(NamedTuple):
    """The label to write for one row, and its provenance."""

    entry: LabelEntry
    label: str  # "" clears the cell
    source: LabelSource | None
    confidence: float | None = None
    is_reviewed: bool = False  # on the labelling page; the row then gets a check mark

    @classmethod
    def from_entry(cls, entry: LabelEntry) -> LabelUpdate:
        """Return the update that keeps the row's label."""
        return cls(entry, entry.label, entry.source if entry.label else None)

    @property
    def is_human(self) -> bool:
        return self.source is not None and self.source.is_human


def write_filled_table(
    source_table: FillableTable, output: Output, updates: Iterable[LabelUpdate], classes: Sequence[str]
) -> None:
    """Write the table with `updates` applied.

    In a workbook, labels that are not human are highlighted, and the label column gets a dropdown of `classes`.
    """
    updates_by_row = {update.entry.row_number: update for update in updates if not _is_unchanged(update)}
    table = source_table.table
    added_names = source_table.added_columns
    if output.path.suffix.lower() not in EDITABLE_SUFFIXES:
        _write_values(source_table, output, updates_by_row)
    elif can_extend_workbook(table.grid, output.path):
        new_columns = plan_new_columns(table, added_names)
        _write_workbook(source_table, table.grid.path, output, new_columns, updates_by_row, classes)
    else:
        # Convert the input to a workbook whose data starts in row 2, and edit that.
        new_row_numbers = {row.number: number for number, row in enumerate(table.grid.iter_rows(), 2)}
        renumbered_updates = {new_row_numbers[number]: update for number, update in updates_by_row.items()}
        new_columns = NewColumns("Sheet1", 1, len(table.columns), added_names, {})
        with create_scratch_directory(output.path) as scratch_directory:
            converted_path = scratch_directory / "converted.xlsx"
            column_names = rename_conflicting_columns(table.columns, added_names)
            write_table(converted_path, column_names, (row.cells for row in table.grid.iter_rows()))
            _write_workbook(source_table, converted_path, output, new_columns, renumbered_updates, classes)


def _write_workbook(
    source_table: FillableTable,
    source_path: Path,
    output: Output,
    new_columns: NewColumns,
    updates: Mapping[int, LabelUpdate],
    classes: Sequence[str],
) -> None:
    """Write an edited copy of the workbook `source_path`. `updates` is keyed by that workbook's row numbers."""
    indices = _get_column_indices(source_table, new_columns.first_index)
    rows = ((number, _build_cell_values(source_table, indices, updates[number])) for number in sorted(updates))
    formatter = LabelCellFormatter(
        sheet_name=new_columns.sheet_name,
        label_index=indices[_LABEL],
        highlights={number: bool(update.label) and not update.is_human for number, update in updates.items()},
        dropdowns={indices[_LABEL]: classes, indices[CHECKED]: [CHECK_MARK]},
        first_row=new_columns.header_row + 1,
    )
    with output.write_atomically() as temporary_path:
        extend_workbook(source_path, temporary_path, new_columns, rows, formatter)
        check_unmodified(source_table.table.grid.path, source_table.mtime_ns)


def _write_values(source_table: FillableTable, output: Output, updates: Mapping[int, LabelUpdate]) -> None:
    """Write a format that has no cell styles. `updates` is keyed by row number."""
    table = source_table.table
    added_names = source_table.added_columns
    indices = _get_column_indices(source_table, len(table.columns))

    def iter_rows() -> Iterator[list[Any]]:
        for number, cells in table.grid.iter_rows():
            row = cells + [None] * len(added_names)
            if number in updates:
                for index, value in _build_cell_values(source_table, indices, updates[number]).items():
                    row[index] = None if value is CLEAR_CELL else value
            yield row
        check_unmodified(table.grid.path, source_table.mtime_ns)

    column_names = [*rename_conflicting_columns(table.columns, added_names), *added_names]
    label_indices = {indices[_LABEL], *find_filled_columns(table.grid, table.text_index)}
    write_table(output, column_names, iter_rows(), label_indices=label_indices)


def _get_column_indices(source_table: FillableTable, first_new_index: int) -> dict[str, int]:
    """Return the index of each column to write, keyed by _LABEL or a provenance name."""
    indices = dict(source_table.provenance.indices) if source_table.provenance else {}
    if source_table.table.label_index is not None:
        indices[_LABEL] = source_table.table.label_index
    missing_names = [name for name in (_LABEL, *PROVENANCE_NAMES) if name not in indices]
    return indices | {name: index for index, name in enumerate(missing_names, first_new_index)}


def _is_unchanged(update: LabelUpdate) -> bool:
    """Return whether the row keeps its cells and needs no record: it is blank, or its label was typed in the table."""
    return update.entry.record.source is None and update == LabelUpdate.from_entry(update.entry)


def _build_cell_values(source_table: FillableTable, indices: Mapping[str, int], update: LabelUpdate) -> CellValues:
    """Return the label and provenance cells that `update` changes."""
    entry = update.entry
    record = entry.record
    values: dict[str, Any] = {
        FILLED_AS: CLEAR_CELL,
        CONFIDENCE: CLEAR_CELL if update.confidence is None else update.confidence,
    }
    keeps_label = bool(entry.label) and update.label == entry.label
    if not keeps_label:
        values[_LABEL] = source_table.typed_cells.get(update.label, update.label) if update.label else CLEAR_CELL
    if update.is_reviewed:
        values[CHECKED] = CHECK_MARK
    elif record.is_checked and not update.is_human:  # the check mark applied to a label that has been cleared
        values[CHECKED] = CLEAR_CELL

    if update.source:
        label = update.label
        source = update.source
        if keeps_label and entry.is_human and record.source and not update.is_reviewed:
            label = record.label  # so that a correction still records the prediction that it replaced
            if source is LabelSource.CHOSEN and record.is_checked and label == entry.label:
                source = record.source  # so that removing the check mark reverts the label to a prediction
        values[FILLED_AS] = format_record(label, source, entry.text, source_table.label_column)
    return {indices[name]: value for name, value in values.items()}
