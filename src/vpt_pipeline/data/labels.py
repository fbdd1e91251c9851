"""Parsing and encoding of labels: a single class, several classes joined by |, or a parent/child path."""

import ast
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np

from vpt_pipeline.config.settings import TaskSettings
from vpt_pipeline.data.examples import Classes
from vpt_pipeline.data.normalization import get_class_key, get_duplicate_key, is_wordless
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.tables.provenance import LabelSource

logger = logging.getLogger(__name__)

LABEL_SEPARATOR = "|"

_BAR_SEPARATOR = re.compile(r"[|｜\n]")
_COMMA_SEPARATOR = re.compile(r"[,，;；]")
# Secondary separators also occur inside class names. Which set applies depends on the table's primary separator.
_SECONDARY_TO_BARS = re.compile(r"[,，;；、]")
_SECONDARY_TO_COMMAS = re.compile(r"[、+/]")
_LEVEL_SEPARATOR = re.compile(r"\s*[/／]\s*")


def normalize_labels(
    cells: Sequence[str],
    task: TaskSettings,
    known_classes: Collection[str] = (),
    sources: Sequence[LabelSource | None] = (),
) -> list[str]:
    """Return the label of each cell, with canonical separators and one spelling per class. A blank cell stays blank.

    `known_classes` are never split or merged. If `sources` is given, only the cells with the source `TYPED`
    determine the table's separator, because `vpt fill` always writes bars.
    """
    distinct_cells = [cell for cell in dict.fromkeys(cells) if cell]
    if task.multi_label:
        typed_cells = {
            cell for cell, source in zip(cells, sources, strict=False) if cell and source is LabelSource.TYPED
        }
        labels = _parse_multi_label_cells(distinct_cells, known_classes, typed_cells or distinct_cells)
    else:
        labels = {cell: cell for cell in distinct_cells}
    if task.levels:
        labels = {cell: _LEVEL_SEPARATOR.sub("/", label) for cell, label in labels.items()}
    labels = _normalize_out_of_scope_labels(labels, task, known_classes)

    class_names = flatten_labels([labels[cell] for cell in cells if cell], task)
    spellings = _choose_spellings(class_names, normalize_classes(dict.fromkeys(known_classes, ""), task))
    labels = {cell: rename_classes(label, spellings, task) for cell, label in labels.items()}
    return [labels.get(cell, "") for cell in cells]


def normalize_classes(classes: Classes, task: TaskSettings) -> Classes:
    """Return `classes` with the level separator of `normalize_labels`, and without the out-of-scope label."""
    if task.levels:
        classes = {_LEVEL_SEPARATOR.sub("/", name): description for name, description in classes.items()}
    return {name: description for name, description in classes.items() if name != task.other}


def rename_classes(label: str, new_names: Mapping[str, str], task: TaskSettings) -> str:
    """Return the normalized `label` with each class that is a key of `new_names` replaced."""
    return LABEL_SEPARATOR.join(sorted({new_names.get(name, name) for name in split_label(label, task)}))


def split_label(label: str, task: TaskSettings) -> list[str]:
    """Return the class names in a normalized label."""
    return label.split(LABEL_SEPARATOR) if task.multi_label else [label]


def flatten_labels(labels: Sequence[str], task: TaskSettings) -> list[str]:
    """Return the class names in all normalized `labels`, with repeats and without the out-of-scope label."""
    return [name for label in labels if label != task.other for name in split_label(label, task)]


def encode_targets(labels: Sequence[str], class_names: Collection[str], task: TaskSettings) -> np.ndarray:
    """Return class indices [examples], or for a multi-label task a boolean indicator matrix [examples, classes]."""
    class_indices = {name: index for index, name in enumerate(class_names)}
    if not task.multi_label:
        return np.array([class_indices[label] for label in labels], dtype=np.int64)
    targets = np.zeros((len(labels), len(class_indices)), bool)
    for index, label in enumerate(labels):
        targets[index, [class_indices[name] for name in split_label(label, task)]] = True
    return targets


def get_parent_class(name: str) -> str:
    """Return the part of `name` before its first slash. Any later slash is part of the child's name."""
    return _LEVEL_SEPARATOR.split(name, maxsplit=1)[0]


def check_class_hierarchy(names: Collection[str]) -> None:
    """Raise `VptError` unless some name is a parent/child path and no level is blank. A parent may be a class."""
    if not any(_LEVEL_SEPARATOR.search(name) for name in names):
        raise VptError(
            f"task.levels=true requires labels of the form parent/child, but none has a slash: {format_list(names, 5)}."
        )
    if incomplete_names := [name for name in names if not all(_LEVEL_SEPARATOR.split(name, maxsplit=1))]:
        raise VptError(f"These labels have a blank parent or child: {format_list(incomplete_names, 5)}.")


def _choose_spellings(names: Sequence[str], known_classes: Collection[str]) -> dict[str, str]:
    """Map each variant of a class name, such as `refund` beside `Refund`, to the known or most frequent spelling."""
    counts = Counter(names)
    spelling_by_key: dict[str, str] = {}
    for name in sorted({*known_classes, *counts}, key=lambda name: (name not in known_classes, -counts[name], name)):
        spelling_by_key.setdefault(get_class_key(name), name)
    spellings = {name: spelling_by_key[get_class_key(name)] for name in counts if name not in known_classes}
    if variants := [f"{name} as {spelling}" for name, spelling in spellings.items() if name != spelling]:
        logger.warning(
            "Read the label %s. To keep two spellings separate, declare both as classes.", format_list(variants)
        )
    return spellings


def _normalize_out_of_scope_labels(
    labels: dict[str, str], task: TaskSettings, known_classes: Collection[str]
) -> dict[str, str]:
    """Return `labels`, which maps cells to labels, with `task.other` for its variants and for an empty list."""
    if not task.other:
        return labels
    labels = labels | {
        cell: task.other for cell in labels if _is_same_label(cell, task.other) and cell not in known_classes
    }
    mixed_cells = [
        cell for cell, label in labels.items() if label != task.other and task.other in split_label(label, task)
    ]
    if mixed_cells:
        raise VptError(
            f"The out-of-scope label {task.other} cannot be combined with other labels: {format_list(mixed_cells, 3)}."
        )
    return {cell: label or task.other for cell, label in labels.items()}


def _is_same_label(cell: str, label: str) -> bool:
    """Return whether the duplicate keys match. A label without letters must match exactly, since -1 is not 1."""
    return cell == label if is_wordless(label) else get_duplicate_key(cell) == get_duplicate_key(label)


def _parse_multi_label_cells(
    cells: list[str], known_classes: Collection[str], typed_cells: Collection[str]
) -> dict[str, str]:
    """Map each cell to its sorted class names, joined by `LABEL_SEPARATOR`.

    Bars and list literals always separate labels. Commas do so if none of the `typed_cells` has either.
    A secondary separator applies only if every resulting part also occurs as a label.
    """
    items_by_cell = {cell: [cell] if cell in known_classes else _parse_list_cell(cell) for cell in cells}
    uses_bars = any(items_by_cell[cell] != [cell] for cell in typed_cells)
    if not uses_bars:
        for cell in cells:
            if cell not in known_classes and items_by_cell[cell] == [cell]:
                items_by_cell[cell] = _split_and_strip(_COMMA_SEPARATOR, cell)
    standalone_labels = {*known_classes, *(item for items in items_by_cell.values() for item in items)}
    secondary_separator = _SECONDARY_TO_BARS if uses_bars else _SECONDARY_TO_COMMAS

    def split_item(item: str) -> list[str]:
        parts = [part.strip() for part in secondary_separator.split(item)]
        return parts if item not in known_classes and standalone_labels.issuperset(parts) else [item]

    return {
        cell: LABEL_SEPARATOR.join(sorted({name for item in items for name in split_item(item)}))
        for cell, items in items_by_cell.items()
    }


def _parse_list_cell(cell: str) -> list[str]:
    """Return the items of a list literal as pandas writes one, such as ['a', 'b'], or else the parts between bars."""
    if cell[0] + cell[-1] in ("[]", "()", "{}"):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            value = ast.literal_eval(re.sub(r"'\s+'", "', '", cell))  # a NumPy array is printed without commas
            joined = value if isinstance(value, str) else LABEL_SEPARATOR.join(map(str, value))
            return _split_and_strip(_BAR_SEPARATOR, joined)
    return _split_and_strip(_BAR_SEPARATOR, cell)


def _split_and_strip(separator: re.Pattern[str], text: str) -> list[str]:
    return [part.strip() for part in separator.split(text) if part.strip()]
