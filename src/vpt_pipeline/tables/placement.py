"""Positions new columns in a worksheet, so that a sort or filter of the data includes them and nothing else."""

from collections.abc import Iterable, Mapping, Sequence

from vpt_pipeline.errors import VptError
from vpt_pipeline.tables.cells import rename_conflicting_columns
from vpt_pipeline.tables.limits import MAX_COLUMNS
from vpt_pipeline.tables.reading import Table
from vpt_pipeline.tables.sheet_layout import LAST_ROW, CellRange, NewColumns, SheetLayout, format_address, format_column

_CSV_REMEDY = "or write a .csv file instead."


def plan_new_columns(table: Table, added_names: Sequence[str]) -> NewColumns:
    """Position the columns `added_names` directly right of the data. Raise VptError if those cells are occupied."""
    sheet_name = table.grid.source.sheet
    header_row = table.grid.header_row
    layout = table.grid.source.layout
    assert sheet_name and header_row
    if not added_names:
        return NewColumns(sheet_name, header_row, len(table.columns), added_names, {})
    location = f"{table.grid.path}, sheet {sheet_name}"

    # An Excel table's headers must be unique regardless of case.
    headers = rename_conflicting_columns(table.columns, added_names, ignore_case=True)
    renamed_headers = {index: header for index, header in enumerate(headers) if header != table.columns[index]}
    _check_pivot_sources(location, layout, header_row, {index: table.columns[index] for index in renamed_headers})

    text_range = CellRange(header_row, table.text_index, LAST_ROW, table.text_index)
    ranges = _describe_ranges(layout, header_row)
    data_ranges = list(filter(text_range.has_overlap, ranges))
    other_ranges = [cell_range for cell_range in ranges if cell_range not in data_ranges]
    data_tables = [excel_table for excel_table in layout.tables if excel_table.cell_range in data_ranges]
    for excel_table in data_tables:
        if excel_table.cell_range.top != header_row or not excel_table.has_header:
            raise VptError(
                f"{location}: {ranges[excel_table.cell_range]} does not have its header in row {header_row}, so it "
                f"cannot include new columns. Convert it to a range, {_CSV_REMEDY}"
            )

    occupied_columns = _describe_occupied_columns(layout, header_row)
    if data_tables:
        first_index = data_tables[0].cell_range.right + 1
    else:
        filtered_indices = (index for index in occupied_columns if _is_in_any_range(index, data_ranges))
        first_index = max([table.text_index, *filtered_indices]) + 1
        while first_index in occupied_columns and not _is_in_any_range(first_index, other_ranges):
            first_index += 1
    new_columns = NewColumns(sheet_name, header_row, first_index, added_names, renamed_headers, data_ranges)
    if new_columns.last_index >= MAX_COLUMNS:
        raise VptError(f"{location}: Excel allows at most {MAX_COLUMNS:,} columns. Remove some, {_CSV_REMEDY}")
    last_data_column = format_column(first_index - 1)
    if table.label_index is not None and table.label_index >= first_index:
        raise VptError(
            f"{location}: the label column {table.columns[table.label_index]!r} is outside the data, which ends at "
            f"column {last_data_column}, so a sort would separate labels from texts. "
            "Move it next to the data, or pass another --label-column."
        )

    # Without a table or filter, a sort extends to the next empty column, so one must follow the new columns.
    required_count = len(added_names) if data_ranges else len(added_names) + 1
    required_range = CellRange(header_row, first_index, LAST_ROW, first_index + required_count - 1)
    conflicts = [ranges[cell_range] for cell_range in other_ranges if cell_range.has_overlap(required_range)]
    conflicts += [occupied_columns[index] for index in sorted(occupied_columns) if required_range.has_column(index)]
    if conflicts:
        raise VptError(
            f"{location}: {len(added_names)} new column(s) must directly follow column {last_data_column}, or a "
            f"sort would separate them from their rows, but {conflicts[0]} occupies that area. If it is part of the "
            "data, delete the empty columns before it, or extend the table or filter over it. Otherwise insert "
            f"{required_count} empty column(s) after column {last_data_column}, {_CSV_REMEDY}"
        )
    return new_columns


def _is_in_any_range(column_index: int, ranges: Iterable[CellRange]) -> bool:
    return any(cell_range.has_column(column_index) for cell_range in ranges)


def _describe_ranges(layout: SheetLayout, header_row: int) -> dict[CellRange, str]:
    """Return the sheet's filter and Excel tables that extend to `header_row` or below, each with a description."""
    descriptions = {}
    if layout.auto_filter:
        descriptions[layout.auto_filter] = f"the filter {layout.auto_filter}"
    for table in layout.tables:
        descriptions[table.cell_range] = f"the table {table.name} ({table.cell_range})"
    return {cell_range: text for cell_range, text in descriptions.items() if cell_range.bottom >= header_row}


def _describe_occupied_columns(layout: SheetLayout, header_row: int) -> dict[int, str]:
    """Return the indices of the columns with content in `header_row` or below, each with a description of it."""
    descriptions = {
        index: f"the range {cell_range}"
        for cell_range in (*layout.merged_ranges, *layout.array_ranges)
        if cell_range.bottom >= header_row
        for index in range(cell_range.left, cell_range.right + 1)
    }
    for index, last_row in layout.last_rows.items():
        if last_row >= header_row:
            descriptions[index] = f"cell {format_address(last_row, index)}"
    return descriptions


def _check_pivot_sources(location: str, layout: SheetLayout, header_row: int, old_names: Mapping[int, str]) -> None:
    """Raise VptError if a column to be renamed is in a pivot table's source. `old_names` is keyed by column index.

    A pivot table refers to its fields by name, so after a refresh it would read the new column.
    """
    for table in layout.tables:
        for index, name in old_names.items():
            if table.is_pivot_source and table.cell_range.top == header_row and table.cell_range.has_column(index):
                raise VptError(
                    f"{location}: the column {name!r} of {table.name} has the name of a new column, and is in the "
                    f"source of a pivot table. Rename it, {_CSV_REMEDY}"
                )
