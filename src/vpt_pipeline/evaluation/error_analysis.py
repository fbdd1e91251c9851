"""The misclassified rows of an evaluation, grouped by class."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from vpt_pipeline.evaluation.metrics import EvaluationResult, MultilabelEvaluationResult


@dataclass(frozen=True)
class ErrorGroup:
    """Errors of one kind within a class."""

    title: str
    indices: list[int]  # into the result's arrays, in descending order of confidence


def rank_errors(result: EvaluationResult, excluded_labels: Collection[str] = ()) -> np.ndarray:
    """Return the indices of the errors in descending order of confidence, except rows that have an excluded label."""
    is_listed = ~result.is_correct
    excluded_indices = [index for index, name in enumerate(result.classes) if name in excluded_labels]
    if isinstance(result, MultilabelEvaluationResult):
        is_listed &= ~result.targets[:, excluded_indices].any(axis=1)
    else:
        is_listed &= ~np.isin(result.targets, excluded_indices)
    indices = np.flatnonzero(is_listed)
    return indices[np.argsort(-result.confidence[indices], kind="stable")]


def group_errors_by_class(result: EvaluationResult) -> dict[str, list[ErrorGroup]]:
    """Return the error groups of each class that has errors, with the largest group first.

    A single-label error belongs to its label, and is grouped by its prediction. A multi-label error belongs to each
    class for which it is a false negative or a false positive.
    """
    error_indices = rank_errors(result)
    targets, predicted = result.targets[error_indices], result.predicted[error_indices]
    if isinstance(result, MultilabelEvaluationResult):
        masks = {
            "Labelled, but not predicted": targets & ~predicted,
            "Predicted, but not labelled": predicted & ~targets,
        }
        entries = [
            (class_index, title, position)
            for title, mask in masks.items()
            for position, class_index in np.argwhere(mask).tolist()
        ]
    else:
        entries = [
            (class_index, f"Predicted as {result.classes[predicted_index]}", position)
            for position, (class_index, predicted_index) in enumerate(np.stack([targets, predicted], axis=1).tolist())
        ]

    groups: dict[str, dict[str, ErrorGroup]] = {}
    for class_index, title, position in entries:
        class_groups = groups.setdefault(result.classes[class_index], {})
        class_groups.setdefault(title, ErrorGroup(title, [])).indices.append(int(error_indices[position]))
    return {
        name: sorted(class_groups.values(), key=lambda group: -len(group.indices))
        for name, class_groups in groups.items()
    }
