"""Format-independent cells, rows and column names, and the interface that each format's reader provides."""

import datetime as dt
import json
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple, Self

from vpt_pipeline.tables.sheet_layout import SheetLayout

# The head of a table is the sample of first rows from which its format, header and columns are detected.
MAX_HEAD_ROWS = 1000
_MIN_HEAD_ROWS = 16
_MAX_HEAD_CELLS = 250_000  # so a wide table's head has fewer rows
_MAX_HEAD_CELL_LENGTH = 4096  # longer cells are truncated in the head

Column = Any  # one column of a batch: a list, a NumPy array whose masked cells are empty, or an Arrow array
ColumnBatches = Iterable[Sequence[Column]]


class RawRow(NamedTuple):
    """A row of cells, before the text and label columns are known."""

    number: int  # 1-based, as a spreadsheet shows it
    cells: list[Any]


@dataclass(frozen=True)
class TableSource:
    """A format reader's view of a file: all rows, including any title and header."""

    iter_rows: Callable[[], Generator[RawRow]]  # each call starts at the first row
    column_names: list[str] | None = None  # for formats that name their columns: JSON and Parquet
    iter_batches: Callable[[int], Iterator[list[Column]]] | None = None  # for columnar formats; takes the batch size
    delimiter: str | None = None  # for delimited files, where an unquoted one shifts the cells
    sheet: str | None = None
    layout: SheetLayout = field(default_factory=SheetLayout)
    mtime_ns: int = 0  # a workbook's modification time when it was read
    notes: list[str] = field(default_factory=list)  # messages that report the reader's choices to the user


class FormattedNumber(float):
    """A float that retains its source text, because 1.1 and 1.10 are different labels."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.text,)


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def value_to_string(value: Any) -> str:
    """Serialize `value` for a format that stores only strings. Whitespace is kept, and a null becomes ""."""
    if isinstance(value, str):
        return value
    if isinstance(value, FormattedNumber):
        return value.text
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, dt.timedelta):
        sign = "-" if value.days < 0 else ""
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if is_null(value) else str(value)


def cell_to_text(value: Any) -> str:
    """Return a cell as a stripped string, for use as a text, a label or a header. The number 2.0 becomes "2"."""
    if isinstance(value, str):
        return value.strip().strip("\ufeff\u200b").strip()
    if value is None:
        return ""
    # pandas saves integer labels as 1.0 and 2.0 if the column has a missing value.
    if isinstance(value, float | Decimal) and float(value).is_integer() and value == int(value):
        return str(int(value))
    return cell_to_text(value_to_string(value))


def is_blank_row(cells: Iterable[Any]) -> bool:
    return not any(map(cell_to_text, cells))


def column_to_list(column: Column) -> Sequence[Any]:
    """Return the cells of `column` as Python values."""
    return column.tolist() if hasattr(column, "tolist") else column


def iter_batch_rows(batches: ColumnBatches) -> Iterator[Sequence[Any]]:
    """Yield the rows of column-oriented `batches`."""
    for columns in batches:
        yield from zip(*map(column_to_list, columns), strict=True)


def read_head(rows: Generator[RawRow]) -> list[RawRow]:
    """Return the first non-blank rows with their cells converted to text, and close `rows`."""
    with closing(rows):
        text_rows = (
            RawRow(number, [cell_to_text(cell)[:_MAX_HEAD_CELL_LENGTH] for cell in cells]) for number, cells in rows
        )
        return select_head((row for row in text_rows if any(row.cells)), lambda row: len(row.cells))


def select_head[T](rows: Iterable[T], count_cells: Callable[[T], int]) -> list[T]:
    """Return the first `rows`, up to the head's limits on rows and cells."""
    head = []
    cell_count = 0
    for row in islice(rows, MAX_HEAD_ROWS):
        head.append(row)
        cell_count += count_cells(row)
        if cell_count > _MAX_HEAD_CELLS and len(head) >= _MIN_HEAD_ROWS:
            break
    return head


def make_unique_names(names: Sequence[str]) -> list[str]:
    """Return distinct column names: a blank becomes `column_3` (by position), and a second `id` becomes `id_2`."""
    unique_names: dict[str, None] = {}
    reserved_names = set(names)
    duplicate_counts = Counter[str]()
    for position, name in enumerate(names, 1):
        stem = candidate = name or f"column_{position}"
        while candidate in unique_names or (candidate != name and candidate in reserved_names):
            duplicate_counts[stem] += 1
            candidate = f"{stem}_{duplicate_counts[stem] + 1}"
        unique_names[candidate] = None
    return list(unique_names)


def rename_conflicting_columns(
    names: Sequence[str], added_names: Sequence[str], *, ignore_case: bool = False
) -> list[str]:
    """Return `names`, with the prefix `old_` on each one that is also in `added_names`."""
    reserved_names = set(map(str.lower, added_names) if ignore_case else added_names)
    conflicts = dict.fromkeys(name for name in names if (name.lower() if ignore_case else name) in reserved_names)
    unchanged_names = [name for name in names if name not in conflicts]
    unique_names = make_unique_names([*unchanged_names, *(f"old_{name}" for name in conflicts)])
    replacements = dict(zip(conflicts, unique_names[len(unchanged_names) :], strict=True))
    return [replacements.get(name, name) for name in names]
