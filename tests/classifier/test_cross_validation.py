"""The accuracy estimate and the diagnostics from held-out examples."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from synthetic_data import CLASS_NAMES, make_multilabel_rows, make_single_label_rows, write_labelled_csv

from vpt_pipeline.classifier.cross_validation import cross_validate, score_out_of_fold
from vpt_pipeline.classifier.fit_report import DistillationReport, FitReport, LabelIssue
from vpt_pipeline.classifier.persistence import load_model
from vpt_pipeline.classifier.table_inference import evaluate_table
from vpt_pipeline.classifier.training import fit_model
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.config.settings import ColumnSettings
from vpt_pipeline.data.examples import Examples
from vpt_pipeline.evaluation.metrics import compute_wilson_interval
from vpt_pipeline.labelling.fill import fill_table
from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.tables import TableFile
from vpt_pipeline.tables.provenance import LabelSource

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

TEXTS, LABELS = make_single_label_rows(CLASS_NAMES, 25)
NOISY_LABELS = [LABELS[index + 1] if index % 4 == 0 else LABELS[index] for index in range(40)]


def fill_csv(settings):
    """Fill in.csv into out.csv, and return the model."""
    return fill_table(TableFile(Path("in.csv")), Output(Path("out.csv"), "fill"), settings, {}).model


def extract_numbers_after_fold_count(estimate):
    return [int(number) for number in re.findall(r"\d+", estimate.method)[1:]]


@pytest.mark.slow
@pytest.mark.parametrize(("blank_count", "self_trains"), [(5, False), (35, True)])
def test_fill_and_fit_give_the_same_estimate_for_the_same_rows(run_cli, tiny_settings, blank_count, self_trains):
    write_labelled_csv("in.csv", TEXTS[: 40 + blank_count], [*NOISY_LABELS, *[""] * blank_count])
    write_labelled_csv("blank.csv", TEXTS[40:], "")
    estimate = fill_csv(resolve_settings(tiny_settings, {"method": "multiview"})).report.estimate
    run_cli("fit", "out.csv", "--out", "model", *(["--unlabelled", "blank.csv"] if self_trains else []))
    assert load_model(Path("model")).report.estimate == estimate
    assert extract_numbers_after_fold_count(estimate) == ([blank_count] if self_trains else [])
    assert 0.5 < estimate.accuracy < 0.9


@pytest.mark.slow
def test_fit_and_evaluate_exclude_corrected_rows_from_confidence_intervals(run_cli, make_settings):
    write_labelled_csv("in.csv", TEXTS, [*LABELS[:15], *[""] * 60])
    fill_csv(make_settings(method="multiview"))
    table = pd.read_csv("out.csv", dtype=str)
    table.loc[15:44, "checked"] = "y"
    table.to_csv("out.csv", index=False)
    run_cli("fit", "out.csv", "--out", "model")
    model = load_model(Path("model"))
    assert (model.report.distinct_rows, model.report.estimate.rows) == (45, 15)
    assert model.report.estimate.accuracy_interval[1] == 1

    columns = ColumnSettings(text=None, label=None, classes=None)
    report = evaluate_table(model, "model", TableFile(Path("out.csv")), columns)
    assert (report.summarize()["rows"], report.summarize()["accuracy_interval"]) == (45, None)
    assert len(re.findall(r"\b95%", report.render_html())) == 1  # the interval of the 15 typed rows


def test_a_singleton_class_counts_as_an_error_unless_it_is_declared(make_settings):
    texts, labels = make_single_label_rows(CLASS_NAMES[:2], 6)
    examples = Examples([*texts, TEXTS[2]], [*labels, "美食"])
    settings = make_settings(method="multiview")
    undeclared_estimate = fit_model(settings, examples, {}).report.estimate
    declared_estimate = fit_model(settings, examples, {"美食": ""}).report.estimate
    assert (undeclared_estimate.rows, declared_estimate.rows) == (13, 12)
    assert undeclared_estimate.accuracy == pytest.approx(declared_estimate.accuracy * 12 / 13)
    assert declared_estimate.accuracy > 0.8
    assert extract_numbers_after_fold_count(declared_estimate) == [1]  # the omitted class


def test_cross_validate_scores_random_rows_and_holds_out_their_near_duplicates():
    sources = [LabelSource.RANDOM] * 12 + [LabelSource.TYPED] * 9 + [LabelSource.CHOSEN] * 10
    examples = Examples([*TEXTS[:30], TEXTS[0] + "吗"], [*LABELS[:30], LABELS[0]], label_sources=sources)
    scored_texts = []

    def fit_and_predict(train, texts):
        assert not any(train_text.startswith(text) for text in texts for train_text in train.texts)
        scored_texts.extend(texts)
        return ["体育"] * len(texts)

    estimate = cross_validate(fit_and_predict, examples, (), resolve_settings().task, "")
    assert sorted(scored_texts) == sorted(TEXTS[:12])
    assert (estimate.accuracy, estimate.is_random_sample) == (4 / 12, True)
    assert estimate.accuracy_interval == pytest.approx(compute_wilson_interval(4 * 31 / 43, 12 * 31 / 43))


def score_predictions(labels, predictions, overrides):
    """Score `predictions` as those of the first rows. The remaining `labels` have no prediction."""
    examples = Examples(TEXTS[: len(labels)], labels)
    task = resolve_settings(overrides).task
    return score_out_of_fold(examples, dict(enumerate(predictions)), range(len(labels)), (), task, "folds")


def test_majority_baseline_uses_only_the_scored_rows():
    labels = ["x/a", "x/a", "x/a", "x/b", "y/c", *["y/c", "x/b"] * 4]
    estimate = score_predictions(labels, ["x/a", "x/b", "", "x/b", "x/a"], {"task.levels": True})
    assert (estimate.accuracy, estimate.majority_accuracy, estimate.parent_accuracy) == (2 / 5, 3 / 5, 3 / 5)


def test_multilabel_estimate_scores_label_sets_and_treats_an_empty_prediction_as_no_label():
    estimate = score_predictions(["a|b", "a|b", "a", "b"], ["a|b", "a", "", "a|c"], {"task.multi_label": True})
    assert (estimate.accuracy, estimate.majority_accuracy, estimate.micro_f1) == (1 / 4, 2 / 4, 2 * 3 / (6 + 5))


@pytest.mark.parametrize(
    ("stored_fields", "expected_baseline"),
    [({"majority_accuracy": 0.75}, ["75.0%"]), ({}, [])],
    ids=["current", "earlier release"],
)
def test_reports_print_the_majority_baseline_if_it_is_stored(stored_fields, expected_baseline):
    estimate = {"method": "folds", "rows": 40, "accuracy": 0.5, "accuracy_interval": [0.3, 0.7]} | stored_fields
    student_report = DistillationReport(texts=100, held_out=10, agreement=0.9, teacher=estimate)
    for report in (FitReport(rows={}, estimate=estimate), student_report):
        (line,) = (line for line in report.format_lines() if "50.0%" in line)
        assert re.findall(r"\d+\.\d%", line) == ["50.0%", "30.0%", "70.0%", *expected_baseline]


def test_duplicate_rows_do_not_inflate_the_estimate_on_random_labels(make_classifier, demo_table):
    labels = np.random.default_rng(0).choice(["01", "02", "03"], len(demo_table)).tolist()
    texts = [*demo_table.text, *demo_table.text, *(demo_table.text + "。")]
    estimate = make_classifier().fit(texts, labels * 3).model_.report.estimate
    assert estimate.rows == len(demo_table)
    assert estimate.accuracy_interval[0] < 0.36


@pytest.mark.slow
@pytest.mark.parametrize("method", ["multiview", "tfidf"])
@pytest.mark.parametrize("template", ["{}？", "{}啊", "转{}", "{}_新浪新闻_新浪网", "转：{}（图）"])
def test_near_duplicates_do_not_inflate_the_estimate(make_classifier, demo_table, method, template):
    texts = demo_table.text[:40].tolist()
    labels = np.random.default_rng(0).choice(["01", "02"], 40).tolist()
    estimate = make_classifier(method).fit([*texts, *map(template.format, texts)], labels * 2).model_.report.estimate
    assert estimate.rows == 40
    assert estimate.accuracy < 0.75


@pytest.mark.slow
def test_shared_boilerplate_does_not_make_rows_near_duplicates(make_classifier, demo_table):
    texts = "您好，感谢您使用我们的在线客服系统，请在下面填写您的问题，我们会尽快处理。" * 2 + demo_table.text
    assert make_classifier("tfidf").fit(texts, demo_table.label).model_.report.estimate.rows == len(demo_table)


def test_calibration_uses_the_linear_head_if_near_duplicates_exceed_the_kernel_limit(make_classifier, monkeypatch):
    texts, labels = make_multilabel_rows(5)
    examples = texts + [f"{text}啊" for text in texts], labels * 2
    expected = make_classifier(overrides={"multiview.kernel": False}).fit(*examples).predict_proba(texts)
    monkeypatch.setattr("vpt_pipeline.methods.ridge.MAX_KERNEL_ROWS", 40)
    np.testing.assert_allclose(make_classifier().fit(*examples).predict_proba(texts), expected)


@pytest.mark.parametrize("class_counts", [[1, 1, 1], [30, 1, 1]], ids=str)
def test_there_is_no_estimate_if_most_classes_have_one_example(make_classifier, make_examples, class_counts):
    classifier = make_classifier().fit(*make_examples(class_counts))
    assert classifier.model_.report.estimate is None
    (explanation,) = classifier.model_.report.describe_estimate()
    assert explanation in classifier.summary()


def test_a_mislabelled_row_is_reported_as_a_label_issue(make_classifier, make_examples):
    texts, labels = make_examples([12, 12, 12])
    labels[4] = "美食"
    classifier = make_classifier().fit(texts, labels)
    assert LabelIssue(row=4, label="美食", prediction="体育") in classifier.model_.report.suspects
    assert re.search(r"\b4\b.*美食.*体育", classifier.summary())
