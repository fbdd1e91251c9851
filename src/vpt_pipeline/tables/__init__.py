"""Readers and writers of table files. docs/tables.md specifies the formats and the detection rules."""

from vpt_pipeline.tables.grid import TableFile
from vpt_pipeline.tables.reading import RowBatch, Table, TableRow, open_table, read_classes
from vpt_pipeline.tables.writing import (
    StreamOutput,
    check_table_output,
    write_batches,
    write_table,
    write_with_added_columns,
)

__all__ = [
    "RowBatch",
    "StreamOutput",
    "Table",
    "TableFile",
    "TableRow",
    "check_table_output",
    "open_table",
    "read_classes",
    "write_batches",
    "write_table",
    "write_with_added_columns",
]
