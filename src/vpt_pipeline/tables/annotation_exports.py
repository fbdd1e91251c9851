"""Detection and decoding of the files that Label Studio, Prodigy, doccano and Argilla export."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from vpt_pipeline.errors import VptError
from vpt_pipeline.tables.cells import cell_to_text, value_to_string
from vpt_pipeline.tables.grid import Grid
from vpt_pipeline.tables.headers import get_column_values

_SERIALIZED_OBJECT_PATTERN = re.compile(r"""\s*\[?\s*\{\s*(["'])\w+\1\s*:""")
_SERIALIZED_LIST_PATTERN = re.compile(r"\s*\[")
_DOCCANO_LABELS_PATTERN = re.compile(r"[^#]*[^#\s](#[^#\s]([^#]*[^#\s])?)+")
_LABEL_STUDIO_METADATA = {"annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement"}
_PRODIGY_METADATA = {"answer", "options", "config", "meta", "score", "priority", "spans", "tokens"}
_ARGILLA_METADATA_PATTERN = re.compile(
    r"status|_server_id|inserted_at|updated_at|.*\.(suggestion(\.\w+)?|responses\.\w+)"
)
# The column that nests the texts, the column that nests the labels, the tool, and how to get a flat export.
_NESTED_EXPORTS = (
    ("data", "annotations", "Label Studio", "Export the project as JSON-MIN or CSV."),
    ("fields", "responses", "Argilla", "Export it with dataset.records.to_datasets().to_parquet(path)."),
)


@dataclass(frozen=True)
class ExportFormat:
    """How to read the label cells of a table. The defaults describe a table that no annotation tool exported."""

    label_indices: list[int] = field(default_factory=list)  # the columns in which the tool stores human labels
    metadata_indices: set[int] = field(default_factory=set)  # excluded from text and label column detection
    answer_index: int | None = None  # Prodigy's column of accept, reject or ignore
    status_indices: dict[int, int] = field(default_factory=dict)  # Argilla's status column for each label column
    is_doccano: bool = False

    def is_rejected(self, cells: Sequence[Any], label_index: int) -> bool:
        """Return whether the annotator rejected, skipped or discarded the row."""
        if self.answer_index is not None:
            answer = cell_to_text(cells[self.answer_index])
            if label_index == self.answer_index:  # a binary task, whose classes are accept and reject
                return answer == "ignore"
            return answer in ("reject", "ignore") and label_index in self.label_indices
        statuses = self._get_statuses(cells, label_index)
        return bool(statuses) and "submitted" not in statuses

    def decode_label(self, cells: Sequence[Any], label_index: int) -> Any:
        """Return the row's label cell, or a list of labels. Raise ValueError if annotators disagree."""
        cell = cells[label_index]
        if self.is_doccano and isinstance(cell, str) and _DOCCANO_LABELS_PATTERN.fullmatch(cell):
            return cell.split("#")
        if label_index in self.label_indices:
            cell = _deserialize_cell(cell, _SERIALIZED_LIST_PATTERN)
            if self.answer_index is None and isinstance(cell, list):
                return _merge_responses(cell, self._get_statuses(cells, label_index))
        cell = _deserialize_cell(cell, _SERIALIZED_OBJECT_PATTERN)
        annotation = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
        return annotation["choices"] if isinstance(annotation, dict) and "choices" in annotation else cell

    def _get_statuses(self, cells: Sequence[Any], label_index: int) -> list[Any]:
        if label_index not in self.status_indices:
            return []
        statuses = _deserialize_cell(cells[self.status_indices[label_index]], _SERIALIZED_LIST_PATTERN)
        return statuses if isinstance(statuses, list) else []


def detect_export_format(grid: Grid) -> ExportFormat:
    """Return the label conventions of the tool that exported `grid`, which its headers identify."""
    indices = {name: index for index, name in enumerate(grid.headers)}

    answers = set(get_column_values(grid.head, indices["answer"])) if "answer" in indices else set()
    if answers and answers <= {"accept", "reject", "ignore"}:  # Prodigy
        return ExportFormat(
            label_indices=[indices[name] for name in ("accept", "label") if name in indices],
            metadata_indices={indices[name] for name in indices if name in _PRODIGY_METADATA or name.startswith("_")},
            answer_index=indices["answer"],
        )
    if response_names := [name for name in indices if name.endswith(".responses")]:  # Argilla
        return ExportFormat(
            label_indices=[indices[name] for name in response_names],
            metadata_indices={indices[name] for name in indices if _ARGILLA_METADATA_PATTERN.fullmatch(name)},
            status_indices={
                indices[name]: indices[f"{name}.status"] for name in response_names if f"{name}.status" in indices
            },
        )
    if indices.keys() >= {"annotation_id", "annotator"}:  # Label Studio
        return ExportFormat(metadata_indices={indices[name] for name in indices.keys() & _LABEL_STUDIO_METADATA})
    return ExportFormat(is_doccano=indices.keys() >= {"id", "label"} and bool(indices.keys() & {"Comments", "data"}))


def check_flat_export(grid: Grid) -> None:
    """Raise VptError for an export that nests its texts and labels in objects."""
    for text_column, label_column, tool, remedy in _NESTED_EXPORTS:
        if text_column in grid.headers and label_column in grid.headers:
            values = get_column_values(grid.head, grid.headers.index(text_column))
            if values and all(value.startswith("{") for value in values):
                raise VptError(
                    f"{grid.path} is a nested {tool} export, with its texts inside {text_column!r}. {remedy}"
                )


def _deserialize_cell(cell: Any, pattern: re.Pattern[str]) -> Any:
    """Parse a string that starts with `pattern`, as JSON or as the Python literal that pandas writes to CSV."""
    if isinstance(cell, str) and pattern.match(cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell


def _merge_responses(responses: list[Any], statuses: list[Any]) -> Any:
    """Return the label on which the submitted `responses` agree, or None. Raise ValueError if they disagree."""
    if statuses:
        responses = [response for response, status in zip(responses, statuses, strict=False) if status == "submitted"]
    distinct_responses = {
        value_to_string(sorted(map(value_to_string, response)) if isinstance(response, list) else response): response
        for response in responses
    }
    if len(distinct_responses) > 1:
        raise ValueError(f"annotators disagree ({' and '.join(distinct_responses)}). Keep one response per row")
    return next(iter(distinct_responses.values()), None)
