"""Conversion of the estimator's inputs, such as lists, arrays, series and indicator matrices, to strings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from vpt_pipeline.data.labels import LABEL_SEPARATOR
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.tables.cells import cell_to_text

EMPTY_LABEL_SET = "[]"  # the label of a multi-label row that has no labels, which is an out-of-scope example


@dataclass(frozen=True)
class ParsedLabels:
    """The estimator's `y` as strings, with what is needed to return predictions in the original form."""

    cells: list[str]  # one per row, as a table's label column would contain them
    values: dict[str, Any]  # class name -> the original label, which may be a number
    is_multi_label: bool = False
    indicator_columns: list[str] | None = None  # the class of each column, if `y` is an indicator matrix


def to_scalars(values: Any, input_name: str) -> list[Any]:
    """Convert a sequence or single column to Python strings and numbers, with None for missing values.

    `input_name` identifies the input in error messages.
    """
    if issparse(values):
        raise VptError(f"The {input_name} must be strings or numbers, got a sparse matrix of shape {values.shape}.")
    if hasattr(values, "__array__") and not isinstance(values, Iterable | np.generic):
        values = np.asarray(values)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise VptError(f"The {input_name} must be a list or an array, got {type(values).__name__}.")
    shape = getattr(values, "shape", ())
    if len(shape) > 1:
        if shape[1:] != (1,):
            raise VptError(f"The {input_name} must be a single column, got shape {shape}.")
        values = np.asarray(values)[:, 0]
    scalars = [value.item() if isinstance(value, np.generic) else value for value in values]
    for index, value in enumerate(scalars):
        if not isinstance(value, str) and pd.isna(value) is True:
            scalars[index] = None
        elif not isinstance(value, str | int | float):
            raise VptError(f"Row {index} of the {input_name} must be a string or a number, got {type(value).__name__}.")
    return scalars


def to_strings(values: Any, input_name: str) -> list[str]:
    """Convert `values` as `to_scalars` does, and then to strings in the same way as table cells."""
    # The round trip drops lone surrogates, such as half of a truncated emoji, which tokenizers reject.
    return [cell_to_text(value).encode(errors="ignore").decode() for value in to_scalars(values, input_name)]


def parse_texts_and_labels(
    X: Any, y: Any, classes: Sequence[Any], allow_nested_matrix: bool = True
) -> tuple[list[str], ParsedLabels]:
    """Convert `X` and `y`, and check that their lengths match.

    `classes` names the columns of an indicator matrix that has no column names. With `allow_nested_matrix`, lists of
    0 and 1 that have equal lengths are parsed as such a matrix, and not as lists of labels.
    """
    texts = to_strings(X, "texts")
    labels = _parse_labels(y, classes, allow_nested_matrix)
    if len(texts) != len(labels.cells):
        raise VptError(f"X and y must have equal lengths, got {len(texts):,} texts and {len(labels.cells):,} labels.")
    return texts, labels


def _parse_labels(y: Any, classes: Sequence[Any], allow_nested_matrix: bool) -> ParsedLabels:
    if issparse(y):
        y = y.toarray()
    shape: tuple[int, ...] = getattr(y, "shape", ())
    if len(shape) == 2 and shape[1] > 1:
        return _parse_indicator_matrix(np.asarray(y), list(y.columns) if isinstance(y, pd.DataFrame) else classes)
    if not isinstance(y, str | bytes | dict) and len(shape) < 2 and np.iterable(y):
        y = list(y)
        if any(isinstance(row, list | tuple | set | frozenset | np.ndarray) for row in y):
            return _parse_label_lists(y, classes, allow_nested_matrix)
    values = to_scalars(y, "labels")
    cells = to_strings(values, "labels")
    return ParsedLabels(cells, _map_names_to_values(cells, values))


def _parse_label_lists(rows: list[Any], classes: Sequence[Any], allow_nested_matrix: bool) -> ParsedLabels:
    value_rows = [to_scalars(row if np.iterable(row) and not isinstance(row, str) else [row], "labels") for row in rows]
    values = [value for row in value_rows for value in row]
    is_rectangular = len({len(row) for row in value_rows}) == 1
    if allow_nested_matrix and is_rectangular and len(value_rows[0]) > 1 and set(values) <= {0, 1}:
        return _parse_indicator_matrix(np.array(value_rows), classes)
    name_rows = [to_strings(row, "labels") for row in value_rows]
    names = [name for row in name_rows for name in row]
    _check_no_separator(names)
    cells = [_join_label_set(row) for row in name_rows]
    return ParsedLabels(cells, _map_names_to_values(names, values), is_multi_label=True)


def _parse_indicator_matrix(matrix: np.ndarray, classes: Sequence[Any]) -> ParsedLabels:
    if not np.isin(matrix, (0, 1)).all():
        raise VptError(f"y must be a single column or a matrix of 0 and 1, got other values in shape {matrix.shape}.")
    values = to_scalars(list(classes) or range(matrix.shape[1]), "classes")
    names = to_strings(values, "classes")
    if len(set(names)) != matrix.shape[1]:
        raise VptError(
            f"The indicator matrix has {matrix.shape[1]} columns, but there are {len(set(names))} distinct class names."
        )
    _check_no_separator(names)
    cells = [_join_label_set([names[index] for index in np.flatnonzero(row)]) for row in matrix]
    return ParsedLabels(cells, _map_names_to_values(names, values), is_multi_label=True, indicator_columns=names)


def _check_no_separator(names: list[str]) -> None:
    if invalid_names := sorted({name for name in names if LABEL_SEPARATOR in name}):
        raise VptError(
            f"Multi-label class names must not contain the separator {LABEL_SEPARATOR}: {format_list(invalid_names)}."
        )


def _join_label_set(names: list[str]) -> str:
    return LABEL_SEPARATOR.join(sorted(set(names) - {""})) if names else EMPTY_LABEL_SET


def _map_names_to_values(names: list[str], values: list[Any]) -> dict[str, Any]:
    """Return the original label of each class name. If both 1 and "1" occur, the string takes precedence."""
    pairs = list(zip(names, values, strict=True))
    return dict(pairs) | {name: name for name, value in pairs if name == value}
