"""Loading of labelled examples from a table, and validation of examples and classes before any model is loaded."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from vpt_pipeline.config.settings import ColumnSettings, TaskSettings
from vpt_pipeline.data.class_names import find_joined_labels
from vpt_pipeline.data.examples import Classes, Examples
from vpt_pipeline.data.labels import check_class_hierarchy, flatten_labels, normalize_classes, normalize_labels
from vpt_pipeline.data.normalization import get_duplicate_key, is_wordless
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.tables import TableFile, open_table
from vpt_pipeline.tables.label_column import read_label_column
from vpt_pipeline.tables.provenance import LabelSource

logger = logging.getLogger(__name__)

MAX_CLASS_COUNT = 2000
MAX_CLASS_NAME_LENGTH = 100  # characters


def load_examples(
    file: TableFile,
    columns: ColumnSettings,
    task: TaskSettings | None = None,
    column_hints: Sequence[str | None] = (None, None),
    known_classes: Collection[str] = (),
) -> Examples:
    """Read and validate a table's examples, and normalize their labels if `task` is given.

    `column_hints` are the text and label columns to prefer where `columns` names none, such as a model's.
    `known_classes` are as for `normalize_labels`.
    """
    text_hint, label_hint = column_hints
    examples = read_labelled_table(
        file,
        multi_label=bool(task and task.multi_label),
        text_column=columns.text,
        label_column=columns.label,
        text_hint=text_hint,
        label_hint=label_hint,
    )
    if task:
        labels = normalize_labels(examples.labels, task, known_classes, examples.label_sources)
        examples = replace(examples, labels=labels)
    return validate_examples(examples, f"{file.path}: ")


def read_labelled_table(file: Path | TableFile, multi_label: bool = False, **column_options: str | None) -> Examples:
    """Return every non-empty row without validation, so a text or a label may be blank.

    Of a table that `vpt fill` wrote, only rows with human labels are returned. `column_options` go to `open_table`.
    """
    table = open_table(file, labelled=True, **column_options)
    table.multi_label = multi_label
    assert table.label_index is not None
    label_column = table.columns[table.label_index]
    column = read_label_column(table, label_column)
    entries = column.entries
    if not entries:
        raise VptError(f"{table.grid.path} has a header but no rows.")
    notes = table.get_notes()
    if column.provenance:
        entries = [entry for entry in entries if entry.is_human]
        if not entries:
            raise VptError(f"Every label in {label_column!r} is a prediction. Correct or check some rows first.")
        skipped_count = len(column.entries) - len(entries)
        notes.append(f"Skipped {skipped_count:,} rows that were not labelled, corrected or checked.")
    return Examples(
        texts=[entry.text for entry in entries],
        labels=[entry.label for entry in entries],
        row_numbers=[entry.row_number for entry in entries],
        label_sources=[entry.source or LabelSource.TYPED for entry in entries],
        text_column=table.columns[table.text_index],
        label_column=label_column,
        notes=notes,
    )


def validate_examples(examples: Examples, message_prefix: str) -> Examples:
    """Return the examples whose text is not blank, with a warning about the others and about conflicting labels.

    Raise `VptError` if a text has a blank label, or if every text is blank.
    """
    rows = list(zip(examples.row_numbers, examples.texts, examples.labels, strict=True))
    if blank_label_rows := [row_number for row_number, text, label in rows if text and not label]:
        raise VptError(
            f"{message_prefix}the label is blank in row {format_list(blank_label_rows)}. "
            "Label those rows or remove them; a merged cell labels only its first row. "
            "For out-of-scope rows, choose a label and pass it as --other."
        )
    if rows and not any(examples.texts):
        raise VptError(f"{message_prefix}every text is blank. Check the text column.")
    if blank_text_rows := [row_number for row_number, text, _ in rows if not text]:
        logger.warning("%sskipped row %s, where the text is blank.", message_prefix, format_list(blank_text_rows))
    examples = examples.take(index for index, text in enumerate(examples.texts) if text)
    if conflicts := _describe_label_conflicts(examples):
        logger.warning("%sthe same text has different labels in rows %s.", message_prefix, format_list(conflicts))
    return examples


def build_task_classes(labels: Sequence[str], descriptions: Classes, task: TaskSettings) -> Classes:
    """Return the classes of the normalized `labels` and of `descriptions`, validated for `task`."""
    class_names = flatten_labels(labels, task)
    descriptions = normalize_classes(descriptions, task)
    if not task.multi_label:
        check_single_labels(class_names, descriptions, task.levels)
    classes = build_classes(class_names, descriptions)
    if task.levels:
        check_class_hierarchy(classes)
    return classes


def check_single_labels(labels: Iterable[str], descriptions: Classes, is_hierarchical: bool) -> None:
    """Raise `VptError` if a label appears to join several labels, unless `descriptions` declares it as a class."""
    joined_labels = [
        label
        for label in find_joined_labels({*labels, *descriptions})
        if label not in descriptions and not (is_hierarchical and "/" in label)
    ]
    if joined_labels:
        raise VptError(
            f"These look like several labels in one cell: {format_list(map(repr, sorted(joined_labels)), 5)}. "
            "For multi-label classification, pass --multi-label or set task.multi_label=true. "
            "If each is a single class, declare it among the classes."
        )


def build_classes(class_names: Iterable[str], descriptions: Classes) -> Classes:
    """Return the validated union of `class_names` and `descriptions`, sorted to be independent of the row order."""
    names = sorted({*class_names, *descriptions})
    if len(names) < 2:
        description = f"one class, {names[0]}" if names else "none"
        raise VptError(f"A classifier needs at least two classes; found {description}.")
    if len(names) > MAX_CLASS_COUNT:
        raise VptError(f"There are {len(names):,} classes; the limit is {MAX_CLASS_COUNT:,}. Check the label column.")
    longest_name = max(names, key=len)
    if len(longest_name) > MAX_CLASS_NAME_LENGTH:
        raise VptError(
            f"The label {longest_name[:30]!r}… has {len(longest_name):,} characters; "
            f"the limit is {MAX_CLASS_NAME_LENGTH}. Check the label column."
        )
    if not names[0].strip():
        raise VptError("A class name is blank. Name that class or remove it.")
    if similar_names := _describe_similar_names(names):
        logger.warning("These labels are nearly identical, but are separate classes: %s.", format_list(similar_names))
    return {name: descriptions.get(name, "") for name in names}


def _describe_label_conflicts(examples: Examples) -> list[str]:
    """Return a description such as "2 (refund) and 3 (delivery)" for each text that has more than one label."""
    first_rows: defaultdict[str, dict[str, int]] = defaultdict(dict)  # duplicate key -> label -> row number
    for row_number, (text, label) in zip(examples.row_numbers, examples.iterate_pairs(), strict=True):
        first_rows[get_duplicate_key(text)].setdefault(label, row_number)
    return [
        " and ".join(f"{row_number} ({label})" for label, row_number in rows_by_label.items())
        for rows_by_label in first_rows.values()
        if len(rows_by_label) > 1
    ]


def _describe_similar_names(names: Iterable[str]) -> list[str]:
    """Return a description of each group of names with one duplicate key. Numbers such as 1.5 and 15 are distinct."""
    groups = defaultdict(list)
    for name in names:
        groups[name if is_wordless(name) else get_duplicate_key(name)].append(name)
    return [" and ".join(group) for group in groups.values() if len(group) > 1]
