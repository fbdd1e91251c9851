"""Selection of the text and label columns: by the user's options, then by header, then by content."""

from collections.abc import Sequence, Set
from itertools import islice
from statistics import median

from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.tables.annotation_exports import check_flat_export, detect_export_format
from vpt_pipeline.tables.cells import RawRow, cell_to_text, make_unique_names
from vpt_pipeline.tables.grid import Grid
from vpt_pipeline.tables.headers import (
    FALLBACK_LABEL_HEADERS,
    ID_HEADERS,
    LABEL_HEADERS,
    REMARK_HEADERS,
    TEXT_HEADERS,
    get_column_values,
    is_categorical,
    is_code,
    normalize_header,
)
from vpt_pipeline.tables.limits import MAX_LABELLED_ROWS
from vpt_pipeline.tables.provenance import PROVENANCE_NAMES, find_filled_columns, get_provenance_indices

_MIN_TEXT_LENGTH = 8  # median characters per cell, for a column to be preferred as the text column
_MAX_LABELLED_FRACTION = 0.8  # of the texts, for a column to be detected as a partly filled label column
_MAX_DISTINCT_LABELS = 30  # for a column whose values mostly do not repeat


def select_text_column(grid: Grid, hint: str | None, label_index: int | None) -> int:
    """Return the index of the text column, which is never `label_index`. A header that matches `hint` is preferred."""
    check_flat_export(grid)
    candidates = (
        _find_hinted_columns(grid, hint, label_index)
        or _find_text_columns_by_header(grid, label_index)
        or _find_text_columns_by_content(grid, label_index)
    )
    return _require_one_column(grid, "text", candidates)


def select_label_column(grid: Grid, hint: str | None, text_index: int) -> int:
    """Return the index of the label column of a labelled table. A header that matches `hint` is preferred."""
    candidates = (
        _find_hinted_columns(grid, hint, text_index)
        or _find_label_columns_by_header(grid, text_index)
        or _find_label_columns_by_content(grid, text_index)
    )
    return _require_one_column(grid, "label", candidates)


def select_partial_label_column(grid: Grid, label_column: str | None, text_index: int) -> int | None:
    """Return the index of the label column of a table with few or no labels, or None if it must be added."""
    if label_column:
        return _resolve_partial_label_column(grid, label_column, text_index)
    if filled_indices := find_filled_columns(grid, text_index):
        return _require_one_column(grid, "label", filled_indices)

    header_matches = _find_label_columns_by_header(grid, text_index)
    header_matches = header_matches or find_columns_by_header(grid, FALLBACK_LABEL_HEADERS, text_index)
    if len(header_matches) == 1:
        return header_matches[0]

    # The labels may start below the head, so read the entire table.
    rows = [
        RawRow(number, list(map(cell_to_text, cells))) for number, cells in islice(grid.iter_rows(), MAX_LABELLED_ROWS)
    ]
    candidates = header_matches or [
        index
        for index in _get_candidate_columns(grid, text_index, TEXT_HEADERS | REMARK_HEADERS)
        if _has_repeated_class_names(get_column_values(rows, index))
    ]
    # A column with no blanks is another attribute, such as a channel. One with a few blanks is ambiguous.
    text_count = max(len(get_column_values(rows, text_index)), 1)
    filled_fractions = {index: len(get_column_values(rows, index)) / text_count for index in candidates}
    sparse_indices = [index for index in candidates if filled_fractions[index] < _MAX_LABELLED_FRACTION]
    if sparse_indices or header_matches:
        return _require_one_column(grid, "label", sparse_indices or header_matches)
    if ambiguous_indices := [index for index in candidates if filled_fractions[index] < 1]:
        raise VptError(
            f"{grid.path}: cannot determine whether {_format_column_names(grid, ambiguous_indices)} is the label "
            "column. Pass its name as --label-column, or pass a new name to add a column."
        )
    return None


def resolve_column(grid: Grid, role: str, name: str) -> int:
    """Return the index of the column that the option --`role`-column specifies.

    `name` is matched as an exact header, then as a 1-based number, then as a normalized header.
    """
    column_names = make_unique_names(grid.headers)
    if name in column_names and grid.headers.count(name) < 2:
        return column_names.index(name)
    if name.isdecimal() and 1 <= int(name) <= len(column_names):
        return int(name) - 1
    if matches := find_columns_by_header(grid, {normalize_header(name)}):
        return _require_one_column(grid, role, matches)
    raise VptError(f"{grid.path} has no column {name!r}. {_describe_column_option(grid, role)}")


def find_columns_by_header(grid: Grid, headers: Set[str], excluded_index: int | None = None) -> list[int]:
    """Return the indices of the columns whose normalized header is in `headers`."""
    return [
        index
        for index, header in enumerate(grid.headers)
        if normalize_header(header) in headers and index != excluded_index
    ]


def _resolve_partial_label_column(grid: Grid, name: str, text_index: int) -> int | None:
    """Return the index of the column `name`, or None if it is new. Raise VptError if it has another role."""
    header = normalize_header(name)
    index = None
    if name.isdecimal() or name in make_unique_names(grid.headers) or find_columns_by_header(grid, {header}):
        index = resolve_column(grid, "label", name)
    reserved_indices = {text_index, *get_provenance_indices(grid.headers)}
    if index in reserved_indices or header in map(normalize_header, PROVENANCE_NAMES):
        raise VptError(
            f"{grid.path}: {name} is the text column or a provenance column, so it cannot hold the labels. "
            "Pass another --label-column."
        )
    return index


def _require_one_column(grid: Grid, role: str, candidates: Sequence[int]) -> int:
    """Return the only candidate. Raise VptError if there are none or several."""
    if len(candidates) == 1:
        return candidates[0]
    problem = f"no {role} column was detected"
    if candidates:
        problem = f"more than one column could be the {role} column ({_format_column_names(grid, candidates)})"
    raise VptError(f"{grid.path}: {problem}. {_describe_column_option(grid, role)}")


def _format_column_names(grid: Grid, indices: Sequence[int]) -> str:
    column_names = make_unique_names(grid.headers)
    return format_list(column_names[index] for index in indices)


def _describe_column_option(grid: Grid, role: str) -> str:
    """Return the remedy for a detection error. It lists each column's number with its header or its first value."""

    def describe_column(index: int) -> str:
        if grid.headers[index]:
            return f"{index + 1} {grid.headers[index]}"
        first_value = next(iter(get_column_values(grid.head, index)), "")
        return f"{index + 1} ({first_value[:20]})"

    columns = format_list(map(describe_column, range(len(grid.headers))), 30)
    return f"Pass --{role}-column with a name or a number. The columns are: {columns}."


def _get_candidate_columns(grid: Grid, excluded_index: int | None, excluded_headers: Set[str]) -> dict[int, list[str]]:
    """Return the head's values by column index, except for blank, ID, provenance and metadata columns."""
    excluded_indices = {
        excluded_index,
        *find_columns_by_header(grid, excluded_headers | ID_HEADERS),
        *get_provenance_indices(grid.headers),
        *detect_export_format(grid).metadata_indices,
    }
    return {
        index: values
        for index in range(len(grid.headers))
        if index not in excluded_indices and (values := get_column_values(grid.head, index))
    }


def _find_hinted_columns(grid: Grid, hint: str | None, excluded_index: int | None) -> list[int]:
    return find_columns_by_header(grid, {normalize_header(hint)}, excluded_index) if hint else []


def _find_text_columns_by_header(grid: Grid, label_index: int | None) -> list[int]:
    """Return the columns with a text header and, if the only one is categorical, the other free-text columns.

    For example, 问题 (problem) may be the header of a short category beside the actual text.
    """
    matches = find_columns_by_header(grid, TEXT_HEADERS, label_index)
    if len(matches) != 1 or not is_categorical(get_column_values(grid.head, matches[0])):
        return matches
    return matches + [
        index
        for index, values in _get_candidate_columns(grid, label_index, LABEL_HEADERS | TEXT_HEADERS).items()
        if not is_categorical(values) and not any(map(is_code, values)) and _has_long_values(values)
    ]


def _find_text_columns_by_content(grid: Grid, label_index: int | None) -> list[int]:
    """Return the natural-language columns, preferring those whose values are distinct, and then long."""
    if len(grid.headers) == 1 and not find_columns_by_header(grid, LABEL_HEADERS | ID_HEADERS):
        return [0]
    _check_blank_columns(grid)
    columns = _get_candidate_columns(grid, label_index, LABEL_HEADERS)
    candidates = [index for index, values in columns.items() if not all(map(is_code, values))]
    candidates = [index for index in candidates if not is_categorical(columns[index])] or candidates
    return [index for index in candidates if _has_long_values(columns[index])] or candidates


def _find_label_columns_by_header(grid: Grid, text_index: int) -> list[int]:
    export_format = detect_export_format(grid)
    label_indices = export_format.label_indices
    if export_format.answer_index is not None:
        label_indices = label_indices[:1]  # if Prodigy has both `accept` and `label`, the latter is a caption
    return label_indices or find_columns_by_header(grid, LABEL_HEADERS, text_index)


def _find_label_columns_by_content(grid: Grid, text_index: int) -> list[int]:
    _check_blank_columns(grid)
    columns = _get_candidate_columns(grid, text_index, TEXT_HEADERS)
    if categorical_indices := [index for index, values in columns.items() if is_categorical(values)]:
        return categorical_indices
    # With one example per class no label repeats, so accept any column of few values that are not IDs.
    return [
        index
        for index, values in columns.items()
        if len(set(values)) <= _MAX_DISTINCT_LABELS and not _is_id_column(values)
    ]


def _check_blank_columns(grid: Grid) -> None:
    """Raise VptError for a column of uncalculated formulas, which detection by content would skip as blank."""
    uncached_indices = grid.source.layout.uncached_rows
    grid.check_formula_results(index for index in uncached_indices if not get_column_values(grid.head, index))


def _has_long_values(values: Sequence[str]) -> bool:
    return median(map(len, values)) >= _MIN_TEXT_LENGTH


def _has_repeated_class_names(values: Sequence[str]) -> bool:
    """Return whether `values` are words that mostly repeat, after multi-label cells are split at `|`."""
    if not values or is_code(values[0]):
        return False
    return is_categorical([name for value in values for name in value.split("|")])


def _is_id_column(values: Sequence[str]) -> bool:
    return len(values) > 3 and len(set(values)) == len(values) and all(map(is_code, values))
