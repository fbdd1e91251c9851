import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix, f1_score, precision_recall_fscore_support

from vpt_pipeline.evaluation.metrics import (
    EvaluationResult,
    MultilabelEvaluationResult,
    compute_wilson_interval,
    describe_accuracy,
    describe_task_scores,
)


def build_result(targets, predicted, result_type=EvaluationResult, **fields):
    """Return a result over the classes a, b and c, in which every confidence is 1."""
    confidence = np.ones(len(targets))
    return result_type(list("abc"), np.array(targets), np.array(predicted), confidence, confidence < 1, **fields)


def assert_class_scores_match_sklearn(result):
    scores = [[entry[key] for key in ("precision", "recall", "f1", "rows")] for entry in result.compute_class_scores()]
    expected = precision_recall_fscore_support(result.targets, result.predicted, average=None, zero_division=0)
    np.testing.assert_allclose(scores, np.transpose(expected))


@pytest.mark.parametrize(("correct_count", "row_count"), [(17, 20), (0, 5), (5, 5), (670, 1000)])
def test_wilson_interval_matches_scipy(correct_count, row_count):
    expected = tuple(binomtest(correct_count, row_count).proportion_ci(method="wilson"))
    assert compute_wilson_interval(correct_count, row_count) == pytest.approx(expected, abs=1e-6)


def test_class_scores_and_confusion_matrix_match_sklearn():
    result = build_result([0, 0, 0, 1, 1, 0], [0, 2, 0, 0, 2, 0])  # b is never predicted, and c is never a label
    assert_class_scores_match_sklearn(result)
    np.testing.assert_array_equal(result.confusion_matrix, confusion_matrix(result.targets, result.predicted))


def test_multilabel_scores_match_sklearn():
    targets, predicted = np.random.default_rng(0).random((2, 50, 3)) < 0.4
    result = build_result(targets, predicted, MultilabelEvaluationResult)
    assert_class_scores_match_sklearn(result)
    assert result.compute_task_scores()["micro_f1"] == pytest.approx(f1_score(targets, predicted, average="micro"))


def test_summary_has_accuracy_macro_f1_calibration_error_and_coverage():
    targets, predicted = np.array([0, 0, 1, 1, 2]), np.array([0, 1, 1, 1, 1])
    confidence = np.array([0.95, 0.55, 0.95, 0.55, 0.55])
    summary = EvaluationResult(list("abcd"), targets, predicted, confidence, confidence < 0.6).summarize()
    assert summary["macro_f1"] == pytest.approx(f1_score(targets, predicted, average="macro"))
    assert summary["calibration_error"] == pytest.approx(0.4 * 0.05 + 0.6 * (0.55 - 1 / 3))
    assert (summary["accuracy"], summary["sure_share"], summary["sure_accuracy"]) == (0.6, 0.4, 1.0)


def test_confused_pairs_list_only_errors():
    assert build_result([0, 0, 1, 1, 2], [0, 1, 1, 1, 1]).find_confused_pairs() == [("a", "b", 1), ("c", "b", 1)]


def test_majority_baselines_depend_on_the_labels_and_not_the_predictions():
    summary = build_result([0, 1, 2, 2, 1, 1, 0, 1], [0] * 8, parents=["x", "y", "y"]).summarize()
    assert (summary["accuracy"], summary["majority_accuracy"]) == (0.25, 0.5)
    assert (summary["parent_accuracy"], summary["parent_majority_accuracy"]) == (0.25, 0.75)
    assert "baseline 50.0%" in describe_accuracy(summary)
    assert "baseline 75.0%" in next(describe_task_scores(summary))


def test_multilabel_majority_baseline_is_the_most_frequent_label_set():
    targets = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1], [1, 1, 0], [0, 0, 1]], bool)
    assert build_result(targets, targets, MultilabelEvaluationResult).summarize()["majority_accuracy"] == 2 / 5
