"""The public writers. The output's suffix selects the format, and a file is replaced atomically."""

import logging
import pickle
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import batched
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple, TextIO

from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.storage.files import find_existing_ancestor, wrap_os_errors, write_atomically
from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.tables.cells import (
    Column,
    ColumnBatches,
    cell_to_text,
    is_null,
    iter_batch_rows,
    make_unique_names,
    rename_conflicting_columns,
)
from vpt_pipeline.tables.delimited import write_delimited
from vpt_pipeline.tables.grid import Grid
from vpt_pipeline.tables.jsonl import write_jsonl
from vpt_pipeline.tables.placement import plan_new_columns
from vpt_pipeline.tables.reading import RowBatch, Table
from vpt_pipeline.tables.sheet_layout import EDITABLE_SUFFIXES
from vpt_pipeline.tables.xlsx.number_formats import has_significant_formatting

logger = logging.getLogger(__name__)

WRITE_BATCH_SIZE = 8192
_OUTPUT_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
_SUBSTITUTE_SUFFIXES = {".txt": ".csv", ".json": ".jsonl", ".ndjson": ".jsonl", ".xls": ".xlsx", ".ods": ".xlsx"}

_Rows = Iterable[Sequence[Any]]
_ExtendedBatches = Iterable[tuple[RowBatch, Sequence[Column]]]  # batches of input rows, each with its added columns


class StreamOutput(NamedTuple):
    """An output to an open text stream, such as standard output."""

    stream: TextIO
    format: str  # "tsv", "csv" or "jsonl"


class _Spool:
    """Batches that are buffered on disk until the last one is computed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.row_count = 0

    def append(self, columns: Sequence[Column]) -> None:
        pickle.dump(columns, self._file)
        self.row_count += len(columns[0])

    def iter_batches(self) -> Iterator[Sequence[Column]]:
        self._file.seek(0)
        with suppress(EOFError):
            while True:
                yield pickle.load(self._file)

    def iter_rows(self) -> Iterator[Sequence[Any]]:
        return iter_batch_rows(self.iter_batches())


def get_output_suffix(source: Path) -> str:
    """Return the suffix of `source` or, if that format cannot be written, of the most similar one that can."""
    return _SUBSTITUTE_SUFFIXES.get(source.suffix.lower(), source.suffix)


def check_table_output(output: Output, source: Path | None, preserves_workbook: bool = False) -> None:
    """Raise VptError if `output` has an unsupported suffix or may not be written. Call it before computing the rows.

    If `preserves_workbook`, the command writes an edited copy of `source`, so an .xlsm input allows an .xlsm output.
    """
    path = output.path
    if path.is_dir():
        raise VptError(f"{path} is a directory. Pass a file path, such as {path / 'predictions.csv'}.")
    suffixes = list(_OUTPUT_SUFFIXES)
    if preserves_workbook and source and source.suffix.lower() == ".xlsm":
        suffixes.append(".xlsm")
    if path.suffix.lower() not in suffixes:
        raise VptError(
            f"{path} has an unsupported suffix. Use one of {format_list(suffixes)}, which selects the format."
        )
    output.check_writable(source)


def check_new_columns(table: Table, path: Path, added_names: Sequence[str]) -> None:
    """Raise VptError if the columns `added_names` cannot be written to `path`. Call it before computing them."""
    grid = table.grid
    _check_xlsm_header(grid, path)
    if grid.header_row and grid.path.suffix.lower() in EDITABLE_SUFFIXES and path.suffix.lower() in EDITABLE_SUFFIXES:
        plan_new_columns(table, added_names)


def check_unmodified(path: Path, mtime_ns: int) -> None:
    """Raise VptError if the modification time of `path` is no longer `mtime_ns`."""
    if path.stat().st_mtime_ns != mtime_ns:
        raise VptError(f"{path} was saved while it was being labelled, so its rows may have moved. Try again.")


def can_extend_workbook(grid: Grid, output_path: Path) -> bool:
    """Return whether the workbook `output_path` can be an edited copy of the input. Warn about what it will lose."""
    if grid.source.sheet is None:
        return False
    input_suffix = grid.path.suffix.lower()
    if grid.header_row is None or input_suffix not in EDITABLE_SUFFIXES:
        logger.warning(
            "%s will contain only the sheet's values, with no formats, formulas or other sheets. To keep them, %s.",
            output_path,
            "add a header row to the input" if grid.header_row is None else "save the input as .xlsx",
        )
        return False
    if input_suffix == ".xlsm" and output_path.suffix.lower() != ".xlsm":
        logger.warning("An .xlsx file cannot contain macros. To keep them, write an .xlsm file.")
    return True


def write_table(target: Path | Output, columns: Sequence[str], rows: _Rows, label_indices: Collection[int] = ()) -> int:
    """Write `rows` under the header `columns`, and return the row count.

    A number in the columns `label_indices` is written so that it is read back as the same label.
    """
    if isinstance(target, Output):
        path = target.path
        atomic_write = target.write_atomically()
    else:
        path = target
        atomic_write = write_atomically(target)
    if label_indices:
        suffix = path.suffix.lower()
        rows = (
            [_convert_label(value, suffix) if index in label_indices else value for index, value in enumerate(row)]
            for row in rows
        )
    with _create_spool(_iter_column_batches(rows), path) as spool, atomic_write as temporary_path:
        _write_file(temporary_path, make_unique_names(columns), spool)
    return spool.row_count


def write_batches(
    output: Output | StreamOutput, input_names: Sequence[str], added_names: Sequence[str], batches: _ExtendedBatches
) -> None:
    """Write a new table that has the input columns followed by the added ones. A stream gets each batch immediately."""
    column_names = [*rename_conflicting_columns(input_names, added_names), *added_names]
    column_batches = ([*batch.columns, *added_columns] for batch, added_columns in batches)
    if isinstance(output, StreamOutput):
        _write_stream(output, column_names, column_batches, is_pipe=True)
        return
    with _create_spool(column_batches, output.path) as spool, output.write_atomically() as temporary_path:
        _write_file(temporary_path, column_names, spool)


def write_with_added_columns(
    output: Output, table: Table, row_count: int, added_names: Sequence[str], batches: _ExtendedBatches
) -> None:
    """Write all `row_count` rows of `table` with columns added. A workbook keeps its other sheets and formatting."""
    if output.path.suffix.lower() not in EDITABLE_SUFFIXES:
        write_batches(output, table.columns, added_names, batches)
        return

    from vpt_pipeline.tables.xlsx.editing import extend_workbook
    from vpt_pipeline.tables.xlsx.new_workbook import check_sheet_size

    grid = table.grid
    check_sheet_size(row_count, len(table.columns) + len(added_names))
    _check_xlsm_header(grid, output.path)
    if not can_extend_workbook(grid, output.path):
        write_batches(output, table.columns, added_names, batches)
        return
    new_columns = plan_new_columns(table, added_names)  # it may raise, so it precedes the computation of `batches`
    numbered_batches = ([batch.row_numbers, *added_columns] for batch, added_columns in batches)
    with _create_spool(numbered_batches, output.path) as spool, output.write_atomically() as temporary_path:
        check_unmodified(grid.path, grid.source.mtime_ns)
        rows = ((number, dict(enumerate(values, new_columns.first_index))) for number, *values in spool.iter_rows())
        extend_workbook(grid.path, temporary_path, new_columns, rows)


def _check_xlsm_header(grid: Grid, output_path: Path) -> None:
    """Raise VptError for an .xlsm output if the input has no header row, since .xlsm is only written by editing."""
    if output_path.suffix.lower() == ".xlsm" and grid.header_row is None:
        raise VptError(f"{grid.path} has no header row for the names of the new columns. Add one.")


@contextmanager
def _create_spool(batches: ColumnBatches, output_path: Path) -> Iterator[_Spool]:
    """Consume `batches` into a temporary file on the file system of `output_path`.

    The file is unnamed, so no text remains after a crash and no other process can alter the pickled data.
    """
    with wrap_os_errors(output_path), TemporaryFile(dir=find_existing_ancestor(output_path)) as file:
        spool = _Spool(file)
        for columns in batches:
            spool.append(columns)
        yield spool


def _convert_label(value: Any, suffix: str) -> Any:
    """Return a numeric label as a value that the format `suffix` reads back as the same label.

    The number 2.0 is the label "2", but in CSV it would be the label "2.0". Parquet would store 1.10 as 1.1.
    """
    if not isinstance(value, float | Decimal) or is_null(value):
        return value
    label = cell_to_text(value)
    if label.removeprefix("-").isdecimal():
        return int(label)
    return label if suffix == ".parquet" and has_significant_formatting(value) else value


def _iter_column_batches(rows: _Rows) -> Iterator[list[Column]]:
    """Transpose `rows` into column-oriented batches, and convert NumPy scalars to Python values."""
    python_rows = ([value.tolist() if hasattr(value, "tolist") else value for value in row] for row in rows)
    return (list(zip(*batch, strict=True)) for batch in batched(python_rows, WRITE_BATCH_SIZE, strict=False))


def _write_file(path: Path, column_names: Sequence[str], spool: _Spool) -> None:
    """Dispatch to the writer for the suffix of `path`. Writers that need a heavy library are imported lazily."""
    suffix = path.suffix.lower()
    if suffix == ".xlsx":
        from vpt_pipeline.tables.xlsx.new_workbook import write_xlsx

        write_xlsx(path, column_names, spool.iter_rows())
    elif suffix == ".parquet":
        from vpt_pipeline.tables.parquet import write_parquet

        write_parquet(path, column_names, spool.iter_batches)
    else:
        # Without a byte-order mark, Excel decodes CSV with the system code page.
        with path.open("w", encoding="utf-8" if suffix == ".jsonl" else "utf-8-sig", newline="") as stream:
            _write_stream(StreamOutput(stream, suffix[1:]), column_names, spool.iter_batches(), is_pipe=False)


def _write_stream(output: StreamOutput, column_names: Sequence[str], batches: ColumnBatches, *, is_pipe: bool) -> None:
    if output.format == "jsonl":
        write_jsonl(output.stream, column_names, batches)
    else:
        delimiter = "\t" if output.format == "tsv" else ","
        write_delimited(output.stream, column_names, batches, delimiter, is_pipe=is_pipe)
