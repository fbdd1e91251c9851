import re
from pathlib import Path

import pandas as pd
import pytest

from vpt_pipeline import FewShotClassifier
from vpt_pipeline.data.corpus import DEMO_PATH

ROWS = [(f"第{index}条很长很长的意见", "甲乙"[index % 2] + "方") for index in range(6)]


def write_rows_under_header(filename, header, separator=","):
    Path(filename).write_text("\n".join([header, *map(separator.join, ROWS)]), "utf-8")


def get_tensor_filename(model_directory):
    """Return the name of the model's tensor file, which contains a hash of its contents."""
    (path,) = Path(model_directory).glob("*.safetensors")
    return path.name


@pytest.mark.slow
def test_model_is_independent_of_the_table_format(run_cli, fitted_model_directory, demo_table):
    padded_table = demo_table.rename(columns={"text": "内容", "label": "类别"})[["类别", "内容"]].map(" {} ".format)
    padded_table.to_excel("workbook.xlsx", index=False, startrow=2)
    padded_table.to_csv("utf16.txt", index=False, sep="\t", encoding="utf-16", lineterminator="\r\n")
    for path in (Path("workbook.xlsx"), Path("utf16.txt")):
        run_cli("fit", path, "--out", path.stem)
        assert get_tensor_filename(path.stem) == get_tensor_filename(fitted_model_directory)


def test_zero_shot_model_has_no_estimate_and_accepts_an_added_class(run_cli):
    Path("classes.txt").write_text("体育\n财经\n", "utf-8")
    run_cli("fit", "--classes", "classes.txt", "--class", "美食", "--out", "model")
    assert FewShotClassifier.load("model").model_.report.estimate is None
    run_cli("add-class", "model", "军事", "--out", "model")
    assert set(FewShotClassifier.load("model").classes_) == {"体育", "财经", "美食", "军事"}


@pytest.mark.slow
def test_unlabelled_texts_change_the_probabilities(run_cli, demo_table):
    demo_table[:24].to_csv("train.csv", index=False)
    demo_table[["text"]].to_csv("unlabelled.csv", index=False)
    run_cli("fit", "train.csv", "--out", "supervised")
    run_cli("fit", "train.csv", "--out", "self_trained", "--unlabelled", "unlabelled.csv")
    supervised_probabilities = FewShotClassifier.load("supervised").predict_proba(demo_table.text)
    self_trained_probabilities = FewShotClassifier.load("self_trained").predict_proba(demo_table.text)
    assert abs(supervised_probabilities - self_trained_probabilities).max() > 0.05


def test_blank_label_is_rejected_with_its_row_number(run_cli):
    Path("train.csv").write_text("text,label\n主队,体育\n央行,\n股市,财经\n", "utf-8")
    assert re.search(r"train\.csv.*\b3\b.*--other", run_cli("fit", "train.csv", "--out", "model", expect_failure=True))


def test_conflicting_labels_are_logged_with_their_row_numbers(run_cli, caplog):
    Path("train.csv").write_text("text,label\n主队,体育\n央行,财经\n主队,财经\n", "utf-8")
    run_cli("fit", "train.csv", "--out", "model")
    assert re.search(r"\b2\b.*体育.*\b4\b.*财经", caplog.text)


@pytest.mark.parametrize(
    ("arguments", "error_pattern"),
    [
        (["--out", "model"], "--class .*--classes"),
        ([DEMO_PATH, "--out", "model", "--set", "multiview.rige=1"], "multiview.rige.*multiview.ridge"),
        ([DEMO_PATH, "--out", "model", "--text-column", "正文"], "正文"),
        ([DEMO_PATH, "--out", "model", "--set", "k=2"], r"\bk\b.*vpt fit"),
        ([DEMO_PATH, "--out", "."], "--force"),
        ([DEMO_PATH, "--out", "model", "--encoding", "utf-9"], "utf-9.*gb18030"),
        ([DEMO_PATH, "--out", "model", "--sheet", "数据"], "demo.csv.*数据|数据.*demo.csv"),
        (["--class", "01", "--class", "02", "--out", "model"], "01, 02"),
    ],
)
def test_fit_rejects_invalid_arguments(assert_command_fails_cleanly, arguments, error_pattern):
    assert_command_fails_cleanly(["fit", *arguments], error_pattern)


@pytest.mark.slow
def test_numeric_header_is_not_a_training_example(run_cli):
    write_rows_under_header("train.csv", "0,1")
    output = run_cli("fit", "train.csv", "--out", "model", "--method", "tfidf")
    assert re.search(r"(?m)^\D*2 \D+ 6 ", output)  # the class count and the example count


@pytest.mark.parametrize(
    ("filename", "separator", "header", "error_pattern"),
    [
        ("a.csv", ",", "客户反馈的具体内容（必填）,问题所属的类别（单选）", "客户反馈的具体内容.*--text-column"),
        ("a.tsv", "\t", 'text\tlabel\n"引号开头\t甲方\n引号结尾"\t乙方', r"a\.tsv.* 2 .*xlsx"),
    ],
    ids=["header or data", "quote spans rows"],
)
def test_ambiguous_leading_rows_are_rejected(run_cli, filename, separator, header, error_pattern):
    write_rows_under_header(filename, header, separator)
    output = run_cli("fit", filename, "--out", "model", "--method", "tfidf", expect_failure=True)
    assert re.search(error_pattern, output)


def test_constant_column_with_a_text_header_is_reported_as_ambiguous(run_cli):
    table = pd.DataFrame([("退款", *row) for row in ROWS], columns=["问题", "详细描述", "类别"])
    table.to_csv("train.csv", index=False)
    output = run_cli("fit", "train.csv", "--out", "model", expect_failure=True)
    assert re.search("问题, 详细描述.*--text-column", output)


@pytest.mark.slow
def test_label_column_is_stored_and_reused_by_evaluate(run_cli):
    pd.DataFrame([(*row, "甲方") for row in ROWS], columns=["text", "gold", "label"]).to_csv("train.csv", index=False)
    assert "'gold'" in run_cli("fit", "train.csv", "--out", "model", "--method", "tfidf", "--label-column", "gold")
    assert re.search(r"(?m)^Accuracy\D*100\.0%", run_cli("evaluate", "model", "train.csv"))


def test_totals_row_is_excluded_from_training_and_prediction(run_cli, demo_table):
    pd.concat([demo_table, pd.DataFrame({"text": ["180"], "label": ["合计"]})]).to_csv("train.csv", index=False)
    assert re.search(r"\b182\b", run_cli("fit", "train.csv", "--out", "model"))
    assert set(FewShotClassifier.load("model").classes_) == set(demo_table.label)
    run_cli("predict", "model", "train.csv", "--out", "out.csv")
    predictions = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert predictions.iloc[-1, :3].tolist() == ["180", "合计", ""]
