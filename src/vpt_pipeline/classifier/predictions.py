"""A model's predictions for a batch of texts, and their conversion to output columns and evaluation results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from vpt_pipeline.classifier.calibration import MultilabelCalibrator, select_labels
from vpt_pipeline.config.settings import TaskSettings
from vpt_pipeline.data.labels import LABEL_SEPARATOR, encode_targets, flatten_labels, get_parent_class
from vpt_pipeline.evaluation.metrics import EvaluationResult, MultilabelEvaluationResult
from vpt_pipeline.methods.logits import find_top_two
from vpt_pipeline.tables.cells import iter_batch_rows

CONFIDENCE_THRESHOLD = 0.6  # a prediction with a lower confidence is flagged as unsure
RUNNER_UP_COLUMNS = ("second", "third")
BOOLEAN_COLUMNS = ("unsure", "out_of_scope")
PER_TEXT_FIELDS = ("probabilities", "label_mask", "confidence", "is_blank", "out_of_scope", "is_ambiguous")


@dataclass(frozen=True)
class Predictions:
    """Class probabilities, predicted labels and flags. Every array has one row per text."""

    classes: list[str]
    task: TaskSettings
    probabilities: np.ndarray  # [texts, classes]
    label_mask: np.ndarray  # [texts, classes]: whether the class is predicted
    confidence: np.ndarray  # the probability that the predicted label, or the whole label set, is correct
    is_blank: np.ndarray
    out_of_scope: np.ndarray
    is_ambiguous: np.ndarray  # an added class is predicted by a small margin, so the text is unsure at any confidence

    @classmethod
    def from_probabilities(
        cls, classes: list[str], task: TaskSettings, probabilities: np.ndarray, calibrator: MultilabelCalibrator | None
    ) -> Predictions:
        """Return predictions with no flag set. `calibrator` is None for a single-label task."""
        if calibrator:
            label_mask = select_labels(probabilities, calibrator.threshold.item())
            confidence = calibrator.compute_confidence(probabilities)
        else:
            label_mask = select_labels(probabilities, np.inf)
            confidence = probabilities[label_mask]
        all_false = np.zeros(len(probabilities), bool)
        return cls(classes, task, probabilities, label_mask, confidence, all_false, all_false, all_false)

    @cached_property
    def predicted(self) -> np.ndarray:
        """The index of each text's most probable class."""
        return self.probabilities.argmax(axis=1)

    @cached_property
    def uncertainty(self) -> np.ndarray:
        """1 minus the margin between the two highest probabilities, or 1 minus a multi-label task's confidence."""
        if self.task.multi_label:
            return 1 - self.confidence
        highest, second_highest = find_top_two(self.probabilities)
        return 1 - highest + second_highest

    @property
    def unsure(self) -> np.ndarray:
        """The `unsure` column: whether each prediction should be reviewed."""
        return self.is_blank | self.out_of_scope | self.is_ambiguous | (self.confidence < CONFIDENCE_THRESHOLD)

    @property
    def column_names(self) -> list[str]:
        return get_prediction_columns(len(self.classes), self.task)

    def replace_rows(self, indices: np.ndarray, replacements: Predictions) -> Predictions:
        """Return a copy in which the rows at `indices` are `replacements`."""
        arrays: dict[str, Any] = {name: getattr(self, name).copy() for name in PER_TEXT_FIELDS}
        for name, array in arrays.items():
            array[indices] = getattr(replacements, name)
        return replace(self, **arrays)

    def concatenate_rows(self, batches: Sequence[Predictions]) -> Predictions:
        """Return these predictions followed by `batches`, which must have the same classes."""
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(batch, name) for batch in (self, *batches)]) for name in PER_TEXT_FIELDS
        }
        return replace(self, **arrays)

    def iter_ranked_labels(self) -> Iterator[list[int]]:
        """Yield each text's predicted class indices, in descending order of probability."""
        label_counts = self.label_mask.sum(axis=1)
        rankings = np.argsort(-self.probabilities, axis=1, kind="stable")[:, : label_counts.max(initial=0)]
        return (ranking[:count] for count, ranking in zip(label_counts.tolist(), rankings.tolist(), strict=True))

    def get_labels(self) -> np.ndarray:
        """Return each text's prediction as a normalized label. A label set is sorted and joined."""
        class_names = np.array(self.classes, object)
        if self.task.multi_label:
            return np.array([LABEL_SEPARATOR.join(sorted(class_names[mask])) for mask in self.label_mask], object)
        return class_names[self.predicted]

    def to_columns(self) -> list[np.ndarray]:
        """Return an array for each of `column_names`. For a blank text, labels are None and confidences are masked."""
        class_names = np.array(self.classes, object)
        if self.task.multi_label:
            label_sets = (class_names[ranking] for ranking in self.iter_ranked_labels())
            labels = np.array([LABEL_SEPARATOR.join(label_set) for label_set in label_sets], object)
        else:
            labels = class_names[self.predicted]
        columns = [*_build_label_columns(labels, self.confidence, self.is_blank), self.unsure]

        row_indices = np.arange(len(self.is_blank))
        remaining_probabilities = np.where(self.label_mask, -1, self.probabilities)  # -1 excludes a class
        for _ in RUNNER_UP_COLUMNS[: len(class_names) - 1]:
            runner_up = remaining_probabilities.argmax(axis=1)
            confidence = remaining_probabilities[row_indices, runner_up]
            columns += _build_label_columns(class_names[runner_up], confidence, self.is_blank | (confidence < 0))
            remaining_probabilities[row_indices, runner_up] = -1
        columns.append(self.out_of_scope)

        if self.task.levels:
            parents = np.array([get_parent_class(name) for name in self.classes], object)
            _, parent_indices = np.unique(parents, return_inverse=True)
            shares_parent = parent_indices == parent_indices[self.predicted, None]
            parent_confidence = (self.probabilities * shares_parent).sum(axis=1)
            columns += _build_label_columns(parents[self.predicted], parent_confidence, self.is_blank)
        return columns

    def to_rows(self) -> Iterator[Sequence[Any]]:
        """Yield each text's values of `column_names`."""
        return iter_batch_rows([self.to_columns()])

    def evaluate_against(self, labels: Sequence[str]) -> EvaluationResult:
        """Compare the predictions with the normalized `labels`.

        An unknown label becomes a class that is never predicted. Rows labelled `task.other` are scored only on
        their flags.
        """
        classes = list(dict.fromkeys([*self.classes, *flatten_labels(labels, self.task)]))
        is_in_scope = np.array([label != self.task.other for label in labels], bool)
        row_indices = np.flatnonzero(is_in_scope)
        targets = encode_targets([labels[index] for index in row_indices.tolist()], classes, self.task)
        if self.task.multi_label:
            unknown_class_count = len(classes) - len(self.classes)
            predicted = np.pad(self.label_mask[row_indices], ((0, 0), (0, unknown_class_count)))
        else:
            predicted = self.predicted[row_indices]
        result_type = MultilabelEvaluationResult if self.task.multi_label else EvaluationResult
        return result_type(
            classes,
            targets,
            predicted,
            self.confidence[row_indices],
            self.unsure[row_indices],
            row_indices=row_indices,
            in_scope_rejected=self.out_of_scope[row_indices],
            out_of_scope_rejected=self.out_of_scope[~is_in_scope],
            out_of_scope_unsure=self.unsure[~is_in_scope],
            parents=[get_parent_class(name) for name in classes] if self.task.levels else [],
        )


def get_prediction_columns(class_count: int, task: TaskSettings) -> list[str]:
    """Return the names of the output columns of a model with `class_count` classes."""
    columns = ["prediction", "confidence", "unsure"]
    for name in RUNNER_UP_COLUMNS[: class_count - 1]:
        columns += [name, f"{name}_confidence"]
    columns.append("out_of_scope")
    if task.levels:
        columns += ["parent", "parent_confidence"]
    return columns


def _build_label_columns(labels: np.ndarray, confidence: np.ndarray, is_missing: np.ndarray) -> list[np.ndarray]:
    """Return a label column and its rounded confidence column, both empty where `is_missing`."""
    return [np.where(is_missing, np.array(None), labels), np.ma.array(confidence.round(4), mask=is_missing)]
