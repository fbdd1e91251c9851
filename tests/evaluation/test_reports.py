import re
from dataclasses import replace

import numpy as np
import pytest

from vpt_pipeline.evaluation import figures
from vpt_pipeline.evaluation.metrics import EvaluationResult, MultilabelEvaluationResult
from vpt_pipeline.evaluation.reports import EvaluationReport


def build_report(targets, predicted, is_sampled=None, unknown_labels=(), result_type=EvaluationResult):
    """Return a report over the classes a to d, in which a later row has a higher confidence."""
    row_count = len(targets)
    confidence = np.linspace(0.9, 1, row_count)
    return EvaluationReport(
        model_name="model",
        table_name="table",
        result=result_type(
            list("abcd"), np.array(targets), np.array(predicted), confidence, confidence < 0, np.arange(row_count)
        ),
        texts=[f"text {index}" for index in range(row_count)],
        row_numbers=list(range(row_count)),
        unknown_labels=dict(unknown_labels),
        training_overlap_count=0,
        truncated_count=0,
        length_setting="text.max_characters",
        notes=[],
        is_sampled=np.ones(row_count, bool) if is_sampled is None else is_sampled,
    )


@pytest.fixture(autouse=True)
def _skip_figures(monkeypatch):
    for name in ("plot_confusion_matrix", "plot_reliability_diagram"):
        monkeypatch.setattr(figures, name, lambda *_: b"PNG")


def parse_sections(report):
    """Return the HTML under each second-level heading."""
    return dict(section.split("</h2>") for section in report.render_html().split("<h2>")[1:])


def find_row_numbers(html):
    return [int(number) for number in re.findall(r"<small>Row (\d+)", html)]


def parse_error_groups(html):
    """Return the listed row numbers by class name and group title."""
    return {
        (re.search("<b>(.*?)</b>", class_html)[1], group_html.partition(" <span")[0]): find_row_numbers(group_html)
        for class_html in html.split('<details class="class">')[1:]
        for group_html in class_html.split("<h3>")[1:]
    }


def test_overall_and_sample_accuracies_each_have_their_own_majority_baseline():
    targets = [0] * 7 + [1] * 13
    report = build_report(targets, targets, is_sampled=np.arange(20) < 10)
    for output in ("\n".join(report.format_lines()), report.render_html()):
        assert re.findall(r"(?i)majority baseline\D+([\d.]+)%", output) == ["65.0", "70.0"]


def test_classes_are_ranked_by_f1_then_support_with_zero_support_last():
    report = build_report([1, 2, 2, 3], [0, 0, 0, 3])
    assert [scores["class"] for scores in report.rank_classes_by_f1()] == list("cbda")


def test_every_error_is_listed_under_its_class_by_descending_confidence():
    report = build_report([0] * 1200 + [1] * 3, [1] * 1199 + [2] + [1, 0, 1])
    assert parse_error_groups(parse_sections(report)["All errors, by class"]) == {
        ("a", "Predicted as b"): list(range(1198, -1, -1)),
        ("a", "Predicted as c"): [1199],
        ("b", "Predicted as a"): [1201],
    }


def test_multilabel_error_is_listed_under_each_wrong_class():
    targets, predicted = np.array([[[1, 1, 0, 0], [1, 0, 0, 0]], [[1, 0, 1, 0], [1, 0, 0, 0]]], bool)
    report = build_report(targets, predicted, result_type=MultilabelEvaluationResult)
    html = parse_sections(report)["All errors, by class"]
    assert parse_error_groups(html) == {
        ("b", "Labelled, but not predicted"): [0],
        ("c", "Predicted, but not labelled"): [0],
    }
    assert "labelled <b>a|b</b>, predicted <b>a|c</b>" in html


def test_unknown_label_is_listed_apart_from_the_classes():
    report = build_report([0, 1, 1, 3], [0, 1, 0, 1], unknown_labels={"d": [3]})
    assert [scores["class"] for scores in report.rank_classes_by_f1()] == ["b", "a"]
    assert report.result.find_confused_pairs(excluded_labels={"d"}) == [("b", "a", 1)]
    sections = parse_sections(report)
    assert find_row_numbers(sections["Most confident errors"]) == [2]
    assert find_row_numbers(sections["All errors, by class"]) == [2]
    assert parse_error_groups(sections["Labels that the model does not know"]) == {("d", "Predicted as b"): [3]}


def test_missed_and_falsely_rejected_out_of_scope_rows_are_listed():
    report = build_report([0, 1], [0, 1])
    result = replace(
        report.result,
        row_indices=np.array([0, 2]),
        in_scope_rejected=np.array([False, True]),
        out_of_scope_rejected=np.array([True, False]),
        out_of_scope_unsure=np.array([True, False]),
    )
    report = replace(report, result=result, texts=["text"] * 4, row_numbers=[10, 11, 12, 13])
    assert find_row_numbers(parse_sections(report)["Out-of-scope errors"]) == [13, 12]


def test_excerpts_shrink_as_the_errors_grow(monkeypatch):
    monkeypatch.setattr("vpt_pipeline.evaluation.reports.MAX_TOTAL_EXCERPT_CHARACTERS", 1000)
    for error_count, expected_length in ((2, 300), (10, 100), (100, 60)):
        report = replace(build_report([0] * error_count, [1] * error_count), texts=["字" * 1000] * error_count)
        assert set(map(len, re.findall("字+…", report.render_html()))) == {expected_length}
