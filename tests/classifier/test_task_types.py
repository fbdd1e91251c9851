"""Multi-label, hierarchical and out-of-scope tasks, end to end through Python, the CLI and Kedro."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import f1_score
from synthetic_data import CLASS_NAMES, make_multilabel_rows, make_single_label_rows, write_labelled_csv

from vpt_pipeline import FewShotClassifier, VptError

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

HIERARCHICAL_LABELS = {"体育": "生活/体育", "美食": "生活/美食", "财经": "新闻/财经"}


def to_indicator_matrix(label_sets):
    return np.array([[int(name in label_set) for name in CLASS_NAMES] for label_set in label_sets])


def join_label_sets(label_sets, separator="|"):
    return [separator.join(label_set) for label_set in label_sets]


@pytest.fixture(scope="module")
def multilabel_classifier(make_classifier, tmp_path_factory):
    directory = tmp_path_factory.mktemp("multilabel")
    make_classifier().fit(*make_multilabel_rows(10)).save(directory)
    return FewShotClassifier.load(directory)


def test_multilabel_predict_returns_label_lists(multilabel_classifier):
    texts, labels = make_multilabel_rows(10, seed=1)
    *predicted, blank_text_labels = multilabel_classifier.predict([*texts, ""])
    assert blank_text_labels == []
    assert f1_score(to_indicator_matrix(labels), to_indicator_matrix(predicted), average="micro") > 0.9
    assert multilabel_classifier.predict_table(texts).prediction.str.split("|").tolist() == predicted


def test_multilabel_score_is_the_exact_match_ratio(multilabel_classifier):
    texts, labels = make_multilabel_rows(10, seed=1)
    is_correct = (to_indicator_matrix(labels) == to_indicator_matrix(multilabel_classifier.predict(texts))).all(axis=1)
    assert multilabel_classifier.score(texts, labels) == is_correct.mean()


def test_multilabel_summary_has_the_row_count_and_micro_f1(multilabel_classifier):
    summary = multilabel_classifier.summary()
    assert re.match(r"3\D+60\b", summary)
    assert f"F1 {multilabel_classifier.model_.report.estimate.micro_f1:.1%}" in summary


def test_multilabel_classifier_suggests_queries(multilabel_classifier):
    texts, _ = make_multilabel_rows(10, seed=1)
    assert len(multilabel_classifier.suggest(texts, 3)) == 3


def test_multilabel_classifier_rejects_add_class(multilabel_classifier):
    with pytest.raises(VptError, match="--class"):
        multilabel_classifier.add_class("军事")


@pytest.mark.slow
@pytest.mark.parametrize("uses_kernel", [True, False])
def test_term_features_label_words_outside_the_encoders_vocabulary(make_classifier, uses_kernel):
    labels_by_word = {"사과": "A1", "바다": "B2", "구름": "C3"}

    def make_word_pair_examples(seed):
        word_pairs = np.random.default_rng(seed).choice(list(labels_by_word), (60, 2)).tolist()
        texts = [f"{number} {' '.join(pair)}" for number, pair in enumerate(word_pairs, 100 * seed)]
        return texts, [sorted({labels_by_word[word] for word in pair}) for pair in word_pairs]

    def measure_accuracy(uses_terms):
        classifier = make_classifier(overrides={"multiview.terms": uses_terms, "multiview.kernel": uses_kernel})
        classifier.fit(*make_word_pair_examples(seed=0)).save("model")
        return FewShotClassifier.load("model").score(*make_word_pair_examples(seed=1))

    assert measure_accuracy(uses_terms=True) > 0.9
    assert measure_accuracy(uses_terms=False) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("column_names_from", ["data frame", "classes", None])
def test_indicator_matrix_predictions_keep_the_column_order(make_classifier, column_names_from):
    texts, labels = make_multilabel_rows(10)
    test_texts, test_labels = make_multilabel_rows(5, seed=1)
    matrix = to_indicator_matrix(labels)
    y = pd.DataFrame(matrix, columns=CLASS_NAMES) if column_names_from == "data frame" else matrix
    make_classifier(classes=CLASS_NAMES if column_names_from == "classes" else None).fit(texts, y).save("model")
    classifier = FewShotClassifier.load("model")
    predicted = classifier.predict(test_texts)
    assert classifier.classes_.tolist() == (CLASS_NAMES if column_names_from else [0, 1, 2])
    assert (predicted == to_indicator_matrix(test_labels)).mean() > 0.85
    assert classifier.score(test_texts, predicted) == 1
    assert clone(classifier).fit(texts, matrix).classes_.tolist() == classifier.classes_.tolist()


def test_integer_lists_are_label_sets_and_an_empty_list_is_out_of_scope(make_classifier):
    texts, labels = make_multilabel_rows(10)
    integer_labels = [[CLASS_NAMES.index(name) for name in label_set] for label_set in labels]
    out_of_scope_texts, _ = make_single_label_rows(["其他"], 10)
    (new_out_of_scope_text,), _ = make_single_label_rows(["其他"], 1, seed=1)
    classifier = make_classifier().fit(texts + out_of_scope_texts, integer_labels + [[]] * 10)
    assert classifier.classes_.tolist() == [0, 1, 2]
    assert classifier.score([texts[3], new_out_of_scope_text], [[0, 1], []]) == 1
    assert classifier.score([texts[3]], [[0, 1]]) == 1


@pytest.fixture
def multilabel_csv():
    """A training table whose labels are joined by a Chinese comma."""
    texts, labels = make_multilabel_rows(10)
    write_labelled_csv("train.csv", texts, join_label_sets(labels, "，"))
    return "train.csv"


@pytest.mark.parametrize(
    ("options", "expected_pattern"),
    [([], "--multi-label"), (["--multi-label", "--method=tfidf"], "tfidf.*multiview")],
    ids=["missing flag", "single-label method"],
)
def test_fit_command_rejects_joined_labels_without_multilabel_support(
    run_cli, multilabel_csv, options, expected_pattern
):
    assert re.search(expected_pattern, run_cli("fit", multilabel_csv, "--out", "model", *options, expect_failure=True))


@pytest.mark.slow
def test_cli_fits_exports_and_evaluates_a_multilabel_model(run_cli, multilabel_csv):
    test_texts, test_labels = make_multilabel_rows(5, seed=1)
    pd.DataFrame({"text": test_texts, "label": test_labels}).to_json("test.jsonl", orient="records", lines=True)
    run_cli("fit", multilabel_csv, "--out", "model", "--multi-label")
    run_cli("export", "model", "--out", "export")

    def predict_label_sets(directory):
        run_cli("predict", directory, "test.jsonl", "--out", f"{directory}.csv")
        return pd.read_csv(f"{directory}.csv").prediction.str.split("|").map(set).tolist()

    predicted = predict_label_sets("model")
    assert predict_label_sets("export") == predicted
    output = run_cli("evaluate", "model", "test.jsonl")
    for average in ("micro", "macro"):
        score = f"{f1_score(to_indicator_matrix(test_labels), to_indicator_matrix(predicted), average=average):.1%}"
        assert f"{average}-f1 {score}" in output.lower()
        assert score in Path("report.html").read_text("utf-8")


@pytest.mark.slow
def test_compare_command_scores_a_multilabel_dataset(run_cli, tiny_settings):
    for seed, split in enumerate(("train", "test")):
        texts, labels = make_multilabel_rows(6, seed)
        write_labelled_csv(f"custom/{split}.csv", texts, join_label_sets(labels))
    overrides = tiny_settings | {"task.multi_label": True, "study.workers": 1}
    set_options = [f"--set={key}={value}" for key, value in overrides.items()]
    output = run_cli("compare", "custom", "--out=out", "--method=multiview", "--seeds=1", "--shots=8", *set_options)
    assert re.search(r"\| multiview.* \| \d+\.\d", output)


@pytest.fixture(scope="module")
def hierarchical_fit(run_cli, tmp_path_factory):
    """The model directory and the output of `vpt fit --levels`."""
    directory = tmp_path_factory.mktemp("hierarchical")
    texts, labels = make_single_label_rows(CLASS_NAMES, 6)
    write_labelled_csv(directory / "train.csv", texts, [HIERARCHICAL_LABELS[label] for label in labels])
    output = run_cli("fit", directory / "train.csv", "--out", directory / "model", "--levels")
    return directory / "model", output


def test_fit_command_prints_the_parent_accuracy(hierarchical_fit):
    directory, output = hierarchical_fit
    parent_accuracy = FewShotClassifier.load(directory).model_.report.estimate.parent_accuracy
    assert re.search(rf"(?i)parent\D+{parent_accuracy:.1%}", output)


def test_parent_matches_the_prediction_and_sums_its_childrens_probabilities(hierarchical_fit):
    directory, _ = hierarchical_fit
    classifier = FewShotClassifier.load(directory)
    texts, _ = make_multilabel_rows(3, seed=1)
    table = classifier.predict_table([*texts, ""])
    assert table.iloc[-1][["prediction", "parent", "parent_confidence"]].isna().all()
    for row, probabilities in zip(table[:-1].itertuples(), classifier.predict_proba(texts), strict=True):
        assert row.prediction.startswith(f"{row.parent}/")
        is_child = [name.startswith(row.parent) for name in classifier.classes_]
        assert row.parent_confidence == pytest.approx(probabilities[is_child].sum(), abs=1e-4)


@pytest.mark.slow
def test_evaluate_command_scores_both_levels(run_cli, hierarchical_fit):
    directory, _ = hierarchical_fit
    texts, _ = make_single_label_rows(CLASS_NAMES, 6)
    write_labelled_csv("test.csv", texts[:3], ["生活/美食", "新闻/财经", "新闻/财经"])  # predicted: 体育, 财经, 美食
    output = run_cli("evaluate", directory, "test.csv")
    assert "Accuracy 33.3%" in output
    assert re.search(r"(?i)parent\D+66\.7%", output)


def test_hierarchical_labels_keep_their_original_spacing(make_classifier):
    texts, labels = make_single_label_rows(CLASS_NAMES, 6)
    spaced_labels = [HIERARCHICAL_LABELS[label].replace("/", " / ") for label in labels]
    classifier = make_classifier(classes={"生活／体育": "比赛"}, levels=True).fit(texts, spaced_labels)
    assert len(classifier.classes_) == 3
    assert classifier.predict(texts).tolist() == spaced_labels
    assert classifier.score(texts, spaced_labels) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "metric"),
    [("multi_label=true", "micro_f1"), ("levels=true", "parent_accuracy"), ("other=其他", "caught_share")],
)
def test_kedro_runs_each_task_type(run_cli, tiny_settings, setting, metric):
    for seed, split in enumerate(("train", "test")):
        if setting.startswith("multi_label"):
            texts, label_sets = make_multilabel_rows(10, seed)
            labels = join_label_sets(label_sets)
        elif setting.startswith("levels"):
            texts, children = make_single_label_rows(CLASS_NAMES, 20, seed)
            labels = [HIERARCHICAL_LABELS[child] for child in children]
        else:
            texts, labels = make_single_label_rows([*CLASS_NAMES, "其他"], 20, seed)
        write_labelled_csv(f"custom/{split}.csv", texts, labels)
    tiny_parameters = ",".join(f"{key}={value}" for key, value in tiny_settings.items())
    run_cli("run", "--params", f"dataset=custom,method=multiview,k=15,task.{setting},{tiny_parameters}")
    (metrics_path,) = Path("data").rglob("metrics.json")
    assert json.loads(metrics_path.read_bytes())[f"test_{metric}"] > 0.8
