import re

import numpy as np
import pandas as pd
import pytest
from synthetic_data import CLASS_NAMES, make_single_label_rows, write_labelled_csv

from vpt_pipeline.classifier.out_of_scope import DetectorInputs, fit_out_of_scope_detector
from vpt_pipeline.encoders.features import l2_normalize


def simulate_inputs(count, seed, shift=0.0, axis=0):
    """Return detector inputs whose scores are `shift` deviations low, and whose embeddings lie near `axis`."""
    rng = np.random.default_rng(seed)
    embeddings = l2_normalize(np.eye(8)[axis] + 0.2 * rng.normal(size=(count, 8)))
    return DetectorInputs(rng.normal(3 - shift, 1, count), rng.normal(0.6 - shift / 10, 0.1, count), embeddings)


@pytest.mark.parametrize("rate", [0.01, 0.05, 0.2])
def test_detector_meets_the_target_false_rejection_rate(rate):
    detector = fit_out_of_scope_detector(simulate_inputs(2000, seed=0), None, 20)
    assert detector.detect(simulate_inputs(20_000, seed=1), rate).mean() == pytest.approx(rate, rel=0.3)
    assert detector.detect(simulate_inputs(1000, seed=2, shift=4), rate).mean() > 0.95


def test_out_of_scope_examples_let_the_detector_reject_similar_texts():
    in_scope = simulate_inputs(200, seed=0)
    out_of_scope_examples = simulate_inputs(10, seed=4, axis=1)
    similar_texts = simulate_inputs(1000, seed=3, axis=1)
    assert fit_out_of_scope_detector(in_scope, None, 20).detect(similar_texts, 0.05).mean() < 0.1
    assert fit_out_of_scope_detector(in_scope, out_of_scope_examples, 20).detect(similar_texts, 0.05).mean() > 0.6


@pytest.mark.parametrize("method", ["multiview", "tfidf"])
def test_placeholders_are_out_of_scope_unless_they_are_training_texts(make_classifier, method):
    texts, labels = make_single_label_rows(CLASS_NAMES, 6)
    classifier = make_classifier(method, {"task.lost_share": 0}).fit([*texts, "无"], [*labels, "体育"])
    table = classifier.predict_table(["N/A", "同上。", "#REF!", "---", "无", texts[0], ""])
    assert table.out_of_scope.tolist() == [True] * 4 + [False] * 3
    assert table.unsure[:4].all()


def test_blank_wordless_and_off_topic_texts_are_unsure(make_classifier, make_examples):
    classifier = make_classifier().fit(*make_examples([12, 12]))
    off_topic_texts, _ = make_examples([0, 0, 1])
    in_scope_texts, _ = make_examples([10, 10], seed=1)
    table = classifier.predict_table(["", None, "😀\ud83d", *off_topic_texts, *in_scope_texts])
    assert table.unsure[:4].all()
    assert table.unsure[4:].mean() < 0.4
    assert table.prediction[:2].isna().all()


def test_report_shows_that_out_of_scope_examples_are_unused_without_a_detector(make_classifier):
    report = make_classifier(other="其他").fit(*make_single_label_rows([*CLASS_NAMES, "其他"], 1)).model_.report
    assert (report.other_rows, report.other_rows_used) == (1, False)
    assert list(report.format_lines()) != list(report.model_copy(update={"other_rows_used": True}).format_lines())


@pytest.mark.slow
@pytest.mark.usefixtures("temporary_working_directory")
def test_cli_detects_and_scores_out_of_scope_rows_separately_from_the_classes(run_cli):
    write_labelled_csv("train.csv", *make_single_label_rows([*CLASS_NAMES, "其他"], 15))
    write_labelled_csv("test.csv", *make_single_label_rows(["其他", *CLASS_NAMES], 20, seed=1))
    assert re.search(r"(?m)^15 ", run_cli("fit", "train.csv", "--out", "model", "--other", "其他"))

    def measure_rejection_rates(target_rate):
        run_cli("predict", "model", "test.csv", "--out", "out.csv", "--set", f"task.lost_share={target_rate}")
        table = pd.read_csv("out.csv")
        assert set(table.prediction) == set(CLASS_NAMES)
        assert table.unsure[table.out_of_scope].all()
        return table.out_of_scope[table.label == "其他"].mean(), table.out_of_scope[table.label != "其他"].mean()

    recall, low_false_rejection_rate = measure_rejection_rates(0.05)
    _, high_false_rejection_rate = measure_rejection_rates(0.4)
    assert recall > 0.9
    assert low_false_rejection_rate < 0.2 < high_false_rejection_rate
    output = run_cli("evaluate", "model", "test.csv")
    assert re.search(r"\b60 rows\D+33\.3%", output)  # the in-scope rows, and their majority baseline
    assert re.search(rf"{recall:.1%}\D+20\b", output)
