"""Reader and writer for CSV and TSV. The reader also handles plain text with one text per line."""

import csv
import math
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence, Set
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from vpt_pipeline.errors import VptError
from vpt_pipeline.tables.cells import (
    Column,
    ColumnBatches,
    RawRow,
    TableSource,
    column_to_list,
    read_head,
    select_head,
    value_to_string,
)
from vpt_pipeline.tables.headers import ReadPurpose, find_known_header, is_code, normalize_header
from vpt_pipeline.tables.limits import MAX_CELL_LENGTH
from vpt_pipeline.tables.text_files import read_lines

_NO_DELIMITER = "\0"  # for single-column files: `read_lines` removes NULs, so no line is split
_DELIMITERS = "\t|;,"  # ties go to the first, which is the rarest in natural language
_DELIMITER_DECLARATION = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_MIN_CONCLUSIVE_LINES = 5  # a quoted cell with this many full-width lines is taken to be separate rows
_QUOTING_REMEDY = 'enclose the cell in quotes and write each " inside it as "".'

_FORMULA_PATTERN = re.compile(r"'*([\t\r]|\s*[=+\-@＝＋－＠])")
_JOINED_FORMULA_PATTERN = re.compile("\0" + _FORMULA_PATTERN.pattern)
_NUMBER_PATTERN = re.compile(r" *[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)? *", re.ASCII)
_TSV_CONTROL_PATTERN = re.compile("[\t\r\n]")

_CellSignatures = Set[tuple[int, str]]  # pairs of a column index and a result of `_get_signature`


def open_delimited(path: Path, encoding: str, known_headers: Set[str], purpose: ReadPurpose) -> TableSource:
    """Return a source for the file. Its delimiter comes from a first line such as `sep=;`, or is detected."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))  # also bounds an unclosed quote
    with closing(read_lines(path, encoding)) as lines:
        sample = select_head(lines, lambda line: max(map(line.count, _DELIMITERS)))
    suffix = path.suffix.lower()
    declaration = _DELIMITER_DECLARATION.fullmatch(sample[0]) if sample else None
    delimiter = declaration[1] if declaration else _detect_delimiter(sample, suffix, known_headers, purpose)
    if delimiter == _NO_DELIMITER and suffix == ".txt":
        return TableSource(partial(_iter_line_rows, path, encoding))
    signatures = {
        (index, _get_signature(cell))
        for _, cells in _parse_leniently(sample, delimiter)
        if len(cells) > 1 and not any("\n" in cell for cell in cells)
        for index, cell in enumerate(cells)
    }
    skip_lines = 1 if declaration else 0
    return TableSource(partial(_iter_rows, path, encoding, delimiter, skip_lines, signatures), delimiter=delimiter)


def write_delimited(
    stream: TextIO, column_names: Sequence[str], batches: ColumnBatches, delimiter: str, *, is_pipe: bool
) -> None:
    """Write the header and `batches` to `stream`, with a flush after each batch.

    If `is_pipe`, lines end with LF, and tabs and line breaks in TSV cells become spaces, since cut and awk do not
    parse quotes.
    """
    header_batch = [[name] for name in column_names]
    for columns in chain([header_batch], batches):
        string_columns = list(map(_serialize_column, columns))
        if is_pipe and delimiter == "\t":
            string_columns = [[_TSV_CONTROL_PATTERN.sub(" ", cell) for cell in column] for column in string_columns]
        _write_batch(stream, string_columns, delimiter, "\n" if is_pipe else "\r\n")
        stream.flush()


def _detect_delimiter(sample: list[str], suffix: str, known_headers: Set[str], purpose: ReadPurpose) -> str:
    """Return the delimiter that gives a known header or, failing that, the most consistent row width.

    `csv.Sniffer` is not used, because it splits a plain list of texts at their commas.
    """
    heads = {delimiter: read_head(_parse_leniently(sample, delimiter)) for delimiter in _DELIMITERS}
    tables = {
        delimiter: head[header_index:]
        for delimiter, head in heads.items()
        if (header_index := find_known_header(head, known_headers)) is not None
    }
    if tables:
        delimiter = max(tables, key=lambda candidate: _score_header(tables[candidate], known_headers))
        return delimiter if len(tables[delimiter][0].cells) > 1 else _NO_DELIMITER

    default_delimiter = "," if suffix == ".csv" else "\t"
    consistency = {}  # by delimiter: the fraction of rows that have the most common width
    for delimiter, head in heads.items():
        width_counts = Counter(len(cells) for _, cells in head if len(cells) > 1)
        if 2 * width_counts.total() > len(head):
            consistency[delimiter] = max(width_counts.values()) / len(head)
        elif width_counts and delimiter == default_delimiter and purpose != "predict":
            consistency[delimiter] = 0
    if consistency.get("\t"):
        return "\t"
    if suffix == ".txt" and purpose == "predict":
        return _NO_DELIMITER
    return max(consistency, key=consistency.__getitem__, default=_NO_DELIMITER)


def _score_header(rows: Sequence[RawRow], known_headers: Set[str]) -> tuple[int, bool, int]:
    """Return a sort key for the header `rows[0]`: its known names, whether the body is as wide, and its width."""
    header, *body = (row.cells for row in rows)
    known_count = len({normalize_header(name) for name in header} & known_headers)
    is_body_full_width = 2 * sum(len(cells) >= len(header) for cells in body) >= len(body)
    return known_count, is_body_full_width, len(header)


def _parse_leniently(lines: Iterable[str], delimiter: str) -> Generator[RawRow]:
    with suppress(csv.Error):  # an oversized cell ends the sample; `_iter_rows` reports it with its line number
        for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1):
            yield RawRow(number, cells)


def _iter_line_rows(path: Path, encoding: str) -> Generator[RawRow]:
    """Yield each line as a row of one cell, with no quote handling."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        text = line.rstrip("\r\n")
        yield RawRow(number, [text] if text else [])


def _iter_rows(
    path: Path, encoding: str, delimiter: str, skip_lines: int, signatures: _CellSignatures
) -> Generator[RawRow]:
    """Yield the parsed rows. Raise VptError for malformed quoting, with the line where the row starts."""
    row_lines: list[str] = []  # the lines of the current row
    escaped_delimiter = re.escape(delimiter)
    padded_cell_pattern = re.compile(
        rf'(^|{escaped_delimiter}) *("(?:[^"]++|"")*+") *(?={escaped_delimiter}|[\r\n]*\Z)'
    )
    is_eof_in_quotes = False

    def iter_lines() -> Iterator[str]:
        nonlocal is_eof_in_quotes
        for line in islice(read_lines(path, encoding), skip_lines, None):
            # The csv module misparses a quoted cell that has spaces outside its quotes.
            is_padded = not row_lines and (' "' in line or '" ' in line) and line.count('"') % 2 == 0
            row_lines.append(line)
            yield padded_cell_pattern.sub(r"\1\2", line) if is_padded else line
        is_eof_in_quotes = bool(row_lines)

    def format_location() -> str:
        return f"{path}, line {skip_lines + reader.line_num - len(row_lines) + 1}"

    reader = csv.reader(iter_lines(), delimiter=delimiter, strict=True)
    row_number = skip_lines
    while True:
        row_number += 1
        row_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if sum(map(len, row_lines)) > MAX_CELL_LENGTH:
                raise VptError(
                    f"{format_location()}: a quoted cell exceeds the limit of {MAX_CELL_LENGTH:,} characters. "
                    "Shorten it, or close its quote."
                ) from error
            if delimiter not in ("\t", _NO_DELIMITER) or len(row_lines) > 1 or is_eof_in_quotes:
                raise VptError(
                    f"{format_location()}: a quote does not close at the end of its cell ({error}). "
                    f"Check that the file is complete, or {_QUOTING_REMEDY}"
                ) from error
            # Scripts write TSV without quoting, so a leading quotation mark can be part of the text.
            cells = _split_line(row_lines[0], delimiter)
        if len(row_lines) > 1 and _has_stray_quotes(row_lines, len(cells), delimiter, signatures):
            raise VptError(
                f"{format_location()}: a quote opens here and would join {len(row_lines)} rows into one. "
                f"If they are one cell, save the table as .xlsx. Otherwise remove the quote, or {_QUOTING_REMEDY}"
            )
        yield RawRow(row_number, [unescape_formula(cell) for cell in cells] if "'" in "".join(row_lines) else cells)


def _has_stray_quotes(lines: list[str], column_count: int, delimiter: str, signatures: _CellSignatures) -> bool:
    """Return whether `lines`, which parse as one row, are separate rows between two unintended quotes.

    `signatures` describes the cells of the table's single-line rows.
    """
    if column_count < 2 or lines[0].count('"') != 1 or lines[-1].count('"') != 1:
        return False
    rows = [_split_line(line, delimiter) for line in lines if line.strip()]
    if 10 * sum(len(cells) == column_count for cells in rows) < 9 * len(rows):
        return False
    if len(rows) < _MIN_CONCLUSIVE_LINES and any('""' in cell and cell != '""' for cells in rows for cell in cells):
        return False  # escaped quotes indicate a writer that quotes correctly
    if all(cells[0].strip() == str(number) for number, cells in enumerate(rows[1:], 1)) and rows[0][0] != "0":
        return False  # a numbered list inside one cell
    if delimiter == "\t" or len(rows) >= _MIN_CONCLUSIVE_LINES:
        return True
    # Each line of a short text can have one comma by chance, but it is unlikely to be next to an ID or a label.
    matching_row_count = sum(
        any((index, _get_signature(cell)) in signatures for index, cell in enumerate(cells) if cell) for cells in rows
    )
    return 2 * matching_row_count > len(rows)


def _split_line(line: str, delimiter: str) -> list[str]:
    return line.rstrip("\r\n").split(delimiter)


def _get_signature(cell: str) -> str:
    """Return a key that is equal for equal labels, and for any two IDs, numbers or dates."""
    return "0" if is_code(cell.strip()) else cell.strip()


def _write_batch(stream: TextIO, columns: Sequence[Sequence[str]], delimiter: str, line_terminator: str) -> None:
    writer = csv.writer(stream, delimiter=delimiter, lineterminator=line_terminator)
    escaped_columns = list(map(_escape_formulas, columns))
    rows = zip(*escaped_columns, strict=True)
    if not any(map(_has_line_break, escaped_columns)):
        writer.writerows(rows)
        return
    # Quote every cell of a multi-line row, so that `_has_stray_quotes` never rejects it.
    quoting_writer = csv.writer(stream, delimiter=delimiter, lineterminator=line_terminator, quoting=csv.QUOTE_ALL)
    for row in rows:
        (quoting_writer if _has_line_break(row) else writer).writerow(row)


def _serialize_column(column: Column) -> Sequence[str]:
    """Apply `value_to_string` to each cell, with fast paths for columns of one type."""
    values = column_to_list(column)
    value_types = set(map(type, values))
    if value_types == {str}:
        return values
    if value_types == {bool}:
        return ["true" if value else "false" for value in values]
    if value_types == {float} and not any(map(math.isnan, values)):
        return list(map(repr, values))
    return list(map(value_to_string, values))


def _has_line_break(cells: Sequence[str]) -> bool:
    joined = "".join(cells)
    return "\n" in joined or "\r" in joined


def _escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula (CSV injection)."""
    return f"'{text}" if _FORMULA_PATTERN.match(text) and not _NUMBER_PATTERN.fullmatch(text) else text


def _escape_formulas(texts: Sequence[str]) -> Sequence[str]:
    """Apply `_escape_formula` to each text. A single search skips the columns that need no escaping."""
    return list(map(_escape_formula, texts)) if _JOINED_FORMULA_PATTERN.search("\0" + "\0".join(texts)) else texts


def unescape_formula(cell: str) -> str:
    """Invert `_escape_formula`."""
    return cell[1:] if cell.startswith("'") and _escape_formula(cell[1:]) == cell else cell
