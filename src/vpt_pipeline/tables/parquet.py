"""Reader and writer for Parquet."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from vpt_pipeline.errors import VptError
from vpt_pipeline.tables.cells import (
    Column,
    ColumnBatches,
    RawRow,
    TableSource,
    column_to_list,
    is_null,
    iter_batch_rows,
    value_to_string,
)

_READ_BATCH_SIZE = 1024
_PROBE_ROWS = 64
_MAX_BATCH_BYTES = 2**25
_ROW_GROUP_BYTES = 2**24
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError)


def open_parquet(path: Path) -> TableSource:
    """Return a source that can also yield Arrow batches, which preserve the column types."""

    def iter_batches(batch_size: int) -> Iterator[list[Column]]:
        with _open_file(path) as file:
            # The metadata does not give the decoded size of dictionary-encoded columns, so measure the first rows.
            if probe := next(file.iter_batches(_PROBE_ROWS, use_threads=False), None):
                batch_size = max(1, min(batch_size, _MAX_BATCH_BYTES * len(probe) // max(probe.nbytes, 1)))
            yield from (batch.columns for batch in file.iter_batches(batch_size, use_threads=False))
            if not file.metadata.num_rows:  # an empty batch carries the column types to the output
                yield [pa.array([], field.type) for field in file.schema_arrow]

    def iter_rows() -> Generator[RawRow]:
        for number, cells in enumerate(iter_batch_rows(iter_batches(_READ_BATCH_SIZE)), 1):
            yield RawRow(number, list(cells))

    with _open_file(path) as file:
        return TableSource(iter_rows, column_names=file.schema_arrow.names, iter_batches=iter_batches)


def write_parquet(path: Path, column_names: Sequence[str], iter_batches: Callable[[], ColumnBatches]) -> None:
    """Write a Parquet file. `iter_batches` is called repeatedly, because the schema depends on every row."""
    observed_types: list[set[pa.DataType]] = [set() for _ in column_names]
    for columns in iter_batches():
        for data_types, column in zip(observed_types, columns, strict=True):
            data_types.add(_to_array(column).type)
    column_types = [
        _infer_common_type(data_types, map(itemgetter(index), iter_batches()))
        for index, data_types in enumerate(observed_types)
    ]
    schema = pa.schema(zip(column_names, column_types, strict=True))
    with pa.OSFile(os.fsencode(path), "wb") as stream, pq.ParquetWriter(stream, schema) as writer:
        row_group = []
        byte_count = 0
        for columns in iter_batches():
            batch = pa.record_batch(list(map(_cast_column, columns, column_types, strict=True)), schema=schema)
            row_group.append(batch)
            byte_count += batch.nbytes
            if byte_count > _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(row_group))
                row_group = []
                byte_count = 0
        if row_group:
            writer.write_table(pa.Table.from_batches(row_group))


@contextmanager
def _open_file(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Without `buffer_size`, Arrow reads an entire row group at once, and one group can be the entire file.
        with (
            pa.OSFile(os.fsencode(path)) as stream,
            pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False) as file,
        ):
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise VptError(
            f"{path} is not a readable Parquet file ({error}). Check that it is complete and has the correct suffix."
        ) from error


def _to_string_array(column: Column) -> pa.Array:
    strings = [None if is_null(value) else value_to_string(value) for value in column_to_list(column)]
    return pa.array(strings, pa.string())


def _to_array(column: Column) -> pa.Array:
    """Return `column` as an Arrow array of its inferred type, or of strings if its values have no common type."""
    if hasattr(column, "tolist"):  # NumPy and Arrow arrays are already typed
        return column if isinstance(column, pa.Array) else pa.array(column)
    # Arrow would convert True to 1.0 in a column of floats, and drop the time of a datetime in a column of dates.
    value_types = {
        float if type(value) is int or isinstance(value, float) else type(value)
        for value in column
        if value is not None
    }
    if len(value_types) > 1:
        return _to_string_array(column)
    try:
        array = pa.array(column)
    except _CONVERSION_ERRORS:
        return _to_string_array(column)
    return _to_string_array(column) if "struct<>" in str(array.type) else array  # Parquet has no empty struct


def _cast_column(column: Column, data_type: pa.DataType) -> pa.Array:
    array = _to_array(column)
    if array.type == data_type:
        return array
    return _to_string_array(column) if data_type == pa.string() else pa.array(column_to_list(column), data_type)


def _infer_common_type(data_types: set[pa.DataType], chunks: Iterable[Column]) -> pa.DataType:
    """Return the type that unifies `data_types` and can represent all `chunks` of a column, or else string."""
    data_types = data_types - {pa.null()}
    if len(data_types) < 2:
        return next(iter(data_types), pa.string())
    schemas = [pa.schema([("", data_type)]) for data_type in sorted(data_types, key=str)]
    try:
        common_type = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        for chunk in chunks:
            _cast_column(chunk, common_type)  # raises if, for example, a long integer ID does not fit a float
    except _CONVERSION_ERRORS:
        return pa.string()
    return common_type
