"""Classification metrics, and their formatting for reports."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from vpt_pipeline.data.labels import LABEL_SEPARATOR

Z_SCORE_95 = 1.959964  # the 97.5th percentile of the standard normal distribution
RELIABILITY_BIN_COUNT = 10


def compute_wilson_interval(correct_count: float, row_count: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of an accuracy. The counts may be fractional effective sample sizes."""
    # scipy.stats.binomtest accepts only integer counts, and importing it would add over 5% to `vpt fit`.
    accuracy = correct_count / row_count
    correction = Z_SCORE_95**2 / row_count
    center = accuracy + correction / 2
    half_width = Z_SCORE_95 * np.sqrt(accuracy * (1 - accuracy) / row_count + correction / (4 * row_count))
    lower = (center - half_width) / (1 + correction)
    upper = (center + half_width) / (1 + correction)
    return max(0.0, float(lower)), min(1.0, float(upper))


def compute_majority_accuracy(targets: np.ndarray) -> float:
    """Return the accuracy of always predicting the most frequent target: a class, or a multi-label row."""
    return max(Counter(target.tobytes() for target in targets).values()) / len(targets)


def _create_empty_mask() -> np.ndarray:
    return np.zeros(0, bool)


@dataclass(frozen=True)
class EvaluationResult:
    """A model's predictions paired with the true labels. `targets` and `predicted` are indices into `classes`.

    Arrays have one entry per in-scope example, except the `out_of_scope_*` arrays.
    """

    classes: list[str]
    targets: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    unsure: np.ndarray
    row_indices: np.ndarray = field(default_factory=_create_empty_mask)  # among all examples, in scope or not
    in_scope_rejected: np.ndarray = field(default_factory=_create_empty_mask)  # flagged as out of scope
    out_of_scope_rejected: np.ndarray = field(default_factory=_create_empty_mask)  # flagged as out of scope
    out_of_scope_unsure: np.ndarray = field(default_factory=_create_empty_mask)  # flagged as unsure
    parents: list[str] = field(default_factory=list)  # the parent of each class, in a hierarchical task

    @cached_property
    def is_correct(self) -> np.ndarray:
        return self.predicted == self.targets

    @property
    def accuracy(self) -> float:
        return float(self.is_correct.mean())

    @cached_property
    def confusion_matrix(self) -> np.ndarray:
        """Example counts, indexed by [true class, predicted class]."""
        class_count = len(self.classes)
        counts = np.bincount(self.targets * class_count + self.predicted, minlength=class_count**2)
        return counts.reshape(class_count, class_count)

    def format_label(self, target: Any) -> str:
        """Return the label that one entry of `targets` or `predicted` encodes."""
        return self.classes[target]

    def compute_class_scores(self) -> list[dict[str, Any]]:
        """Return the support ("rows"), precision, recall and F1 of each class that is a label or a prediction."""
        # Importing sklearn.metrics for these three ratios would add over 5% to `vpt fit`.
        counts = zip(self.classes, *self._count_by_class(), strict=True)
        return [
            {
                "class": name,
                "rows": int(support),
                "precision": float(true_positives / max(predicted_count, 1)),
                "recall": float(true_positives / max(support, 1)),
                "f1": float(2 * true_positives / (support + predicted_count)),
            }
            for name, true_positives, support, predicted_count in counts
            if support + predicted_count
        ]

    def find_confused_pairs(
        self, max_count: int = 5, excluded_labels: Collection[str] = ()
    ) -> list[tuple[str, str, int]]:
        """Return the `max_count` most frequent errors, as (label, prediction, example count)."""
        errors = self.confusion_matrix - np.diag(self.confusion_matrix.diagonal())
        errors[[name in excluded_labels for name in self.classes]] = 0
        flat_indices = np.argsort(-errors, axis=None, kind="stable")[:max_count]
        return [
            (self.classes[target], self.classes[predicted], int(errors[target, predicted]))
            for target, predicted in zip(*np.unravel_index(flat_indices, errors.shape), strict=True)
            if errors[target, predicted]
        ]

    def compute_reliability_curve(self) -> np.ndarray:
        """Return [bins, 3]: the mean confidence, accuracy and example count of each non-empty confidence bin."""
        bin_indices = np.minimum((self.confidence * RELIABILITY_BIN_COUNT).astype(int), RELIABILITY_BIN_COUNT - 1)
        masks = [bin_indices == index for index in np.unique(bin_indices)]
        return np.array([(self.confidence[mask].mean(), self.is_correct[mask].mean(), mask.sum()) for mask in masks])

    def summarize(self) -> dict[str, Any]:
        """Return the aggregate metrics, under the names that MLflow and the result files use.

        `sure_share` and `sure_accuracy` are the coverage and the selective accuracy of predictions that are not
        unsure. `caught_share` is the out-of-scope recall, and `lost_share` the false rejection rate.
        """
        bin_confidence, bin_accuracy, bin_counts = self.compute_reliability_curve().T
        is_accepted = ~np.concatenate([self.unsure, self.out_of_scope_unsure])
        accepted_count = int(is_accepted.sum())
        accepted_correct_count = int(self.is_correct[~self.unsure].sum())  # an accepted out-of-scope row is an error
        summary = {
            "rows": len(self.targets),
            "accuracy": self.accuracy,
            "majority_accuracy": compute_majority_accuracy(self.targets),
            "accuracy_interval": list(compute_wilson_interval(int(self.is_correct.sum()), len(self.targets))),
            "macro_f1": float(np.mean([scores["f1"] for scores in self.compute_class_scores()])),
            "calibration_error": float(np.average(abs(bin_confidence - bin_accuracy), weights=bin_counts)),
            "sure_share": float(is_accepted.mean()),
            "sure_accuracy": accepted_correct_count / accepted_count if accepted_count else None,
        }
        if len(self.out_of_scope_rejected):
            summary["other_rows"] = len(self.out_of_scope_rejected)
            summary["caught_share"] = float(self.out_of_scope_rejected.mean())
        if len(self.in_scope_rejected):
            summary["lost_share"] = float(self.in_scope_rejected.mean())
        return summary | self.compute_task_scores()

    def compute_task_scores(self) -> dict[str, float]:
        """Return the metrics that are specific to hierarchical or multi-label tasks."""
        if not self.parents:
            return {}
        _, parent_indices = np.unique(self.parents, return_inverse=True)
        return {
            "parent_accuracy": float((parent_indices[self.targets] == parent_indices[self.predicted]).mean()),
            "parent_majority_accuracy": compute_majority_accuracy(parent_indices[self.targets]),
        }

    def _count_by_class(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each class's numbers of true positives, of true labels and of predictions."""
        return self.confusion_matrix.diagonal(), self.confusion_matrix.sum(axis=1), self.confusion_matrix.sum(axis=0)


@dataclass(frozen=True)
class MultilabelEvaluationResult(EvaluationResult):
    """A result whose `targets` and `predicted` are [rows, classes] booleans. Accuracy is the exact match ratio."""

    @cached_property
    def is_correct(self) -> np.ndarray:
        return (self.predicted == self.targets).all(axis=1)

    @cached_property
    def confusion_matrix(self) -> np.ndarray:
        """True positives on the diagonal; entry [i, j] counts rows with a false negative i and a false positive j."""
        false_negatives = self.targets & ~self.predicted
        false_positives = self.predicted & ~self.targets
        substitutions = false_negatives.T.astype(np.float32) @ false_positives.astype(np.float32)
        true_positives, _, _ = self._count_by_class()
        return substitutions.astype(np.int64) + np.diag(true_positives)

    def format_label(self, target: Any) -> str:
        return LABEL_SEPARATOR.join(self.classes[index] for index in np.flatnonzero(target))

    def compute_task_scores(self) -> dict[str, float]:
        true_positives, label_count, prediction_count = (int(counts.sum()) for counts in self._count_by_class())
        return {"micro_f1": 2 * true_positives / (label_count + prediction_count)}

    def _count_by_class(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return (self.targets & self.predicted).sum(axis=0), self.targets.sum(axis=0), self.predicted.sum(axis=0)


def describe_accuracy(summary: dict[str, Any]) -> str:
    """Format the accuracy in `summary` with its confidence interval, row count and majority baseline."""
    interval_clause = ""
    if summary["accuracy_interval"] is not None:
        lower, upper = summary["accuracy_interval"]
        interval_clause = f"95% interval {lower:.1%} to {upper:.1%}, "
    baseline_clause = describe_baseline(summary["majority_accuracy"])
    return f"{summary['accuracy']:.1%} ({interval_clause}{summary['rows']:,} rows{baseline_clause})"


def describe_baseline(majority_accuracy: float | None) -> str:
    """Return a clause to append to an accuracy. Artifacts from earlier releases have no `majority_accuracy`."""
    return "" if majority_accuracy is None else f"; majority baseline {majority_accuracy:.1%}"


def describe_task_scores(summary: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each of the multi-label, hierarchical and out-of-scope metrics that `summary` has."""
    if summary.get("micro_f1") is not None:
        yield f"Micro-F1 {summary['micro_f1']:.1%}. Accuracy requires an exact match of the label set."
    if summary.get("parent_accuracy") is not None:
        baseline_clause = describe_baseline(summary.get("parent_majority_accuracy"))
        yield f"Parent accuracy {summary['parent_accuracy']:.1%}{baseline_clause}."
    if "caught_share" in summary:
        yield (
            f"Out-of-scope recall {summary['caught_share']:.1%} on {summary['other_rows']:,} out-of-scope rows; "
            f"false rejection rate {summary['lost_share']:.1%}. Accuracy and macro-F1 exclude out-of-scope rows."
        )
