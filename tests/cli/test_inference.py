import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vpt_pipeline import FewShotClassifier
from vpt_pipeline.data.corpus import DEMO_PATH

HEAVY_MODULES = [
    *("torch", "transformers", "sklearn", "pandas", "pyarrow"),
    *("matplotlib", "mlflow", "kedro", "dask", "fastapi"),
]
# Runs the CLI as on the light install: a None entry in sys.modules makes the import fail.
LIGHT_CLI = [
    sys.executable,
    "-c",
    f"import sys; sys.modules.update(dict.fromkeys({HEAVY_MODULES})); from vpt_pipeline.cli import cli; cli()",
]


def read_csv_as_strings(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


@pytest.fixture
def predict_csv(run_cli, fitted_model_directory):
    """Return a function that runs `vpt predict` from in.csv to out.csv, and returns what the command prints."""
    return lambda *options: run_cli("predict", fitted_model_directory, "in.csv", "--out", "out.csv", *options)


@pytest.mark.slow
def test_predict_preserves_cells_order_and_blank_rows_across_batches(predict_csv, fitted_model_directory, demo_table):
    texts = ["" if index % 7 == 0 else demo_table.text[index % 180] for index in range(2100)]
    input_table = pd.DataFrame({"id": [f"{index:05}" for index in range(2100)], "内容": texts, "note": "NA"})
    input_table.to_csv("in.csv", index=False, encoding="gb18030")
    assert "2,100" in predict_csv()

    table = read_csv_as_strings("out.csv")
    assert table.iloc[:, :3].equals(input_table)
    assert list(table)[3:8] == ["prediction", "confidence", "unsure", "second", "second_confidence"]
    is_blank = table["内容"] == ""
    assert set(table.unsure[is_blank]) == {"true"}
    assert set(table.prediction[is_blank]) == {""}
    expected = FewShotClassifier.load(fitted_model_directory).predict(table["内容"][~is_blank])
    assert table.prediction[~is_blank].tolist() == expected.tolist()


def test_predict_preserves_the_permissions_of_an_existing_output(run_cli, fitted_model_directory):
    Path("out.csv").touch(0o600)
    run_cli("predict", fitted_model_directory, DEMO_PATH, "--out", "out.csv")
    assert Path("out.csv").stat().st_mode & 0o777 == 0o600


def test_predict_reports_a_detected_encoding(predict_csv):
    Path("in.csv").write_text("text\n央行宣布調降利率，銀行股上漲\n", "big5")
    assert "Big5" in predict_csv()


def test_predict_uses_an_explicit_encoding(predict_csv):
    Path("in.csv").write_text("text\nΚαλημέρα\n", "cp1253")
    predict_csv("--encoding", "cp1253")
    assert read_csv_as_strings("out.csv").text.tolist() == ["Καλημέρα"]


def test_predict_renames_an_existing_prediction_column(predict_csv, fitted_model_directory, demo_table):
    demo_table[:6].assign(prediction="旧", old_prediction="更旧").to_csv("in.csv", index=False)
    predict_csv()
    table = read_csv_as_strings("out.csv")
    expected = FewShotClassifier.load(fitted_model_directory).predict(demo_table.text[:6])
    assert table.prediction.tolist() == expected.tolist()
    assert set(table.old_prediction) == {"更旧"}
    assert set(table.old_prediction_2) == {"旧"}


def test_predict_prints_the_same_rows_for_text_options_stdin_and_a_table(run_cli, student_directory):
    texts = ["主队绝杀", "", "=央行\t降准"]
    output = run_cli("predict", student_directory, *(f"--text={text}" for text in texts))
    table = pd.read_csv(io.StringIO(output), sep="\t", keep_default_na=False)
    assert table.text.tolist() == ["主队绝杀", "", "'=央行 降准"]
    assert table.prediction.tolist() == ["体育", "", "财经"]

    assert run_cli("predict", student_directory, stdin_content="\ufeff" + "\r\n".join(texts)) == output
    encoded_lines = "\n".join([*texts, ""]).encode("gb18030")
    assert run_cli("predict", student_directory, "-", "--encoding=gb18030", stdin_content=encoded_lines) == output
    pd.DataFrame({"text": texts}).to_csv("in.csv", index=False)
    assert run_cli("predict", student_directory, "in.csv").startswith(output)


@pytest.mark.slow
def test_predict_streams_stdin_line_by_line_on_the_light_install(student_directory):
    command = [*LIGHT_CLI, "predict", student_directory, "--format", "jsonl"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes, encoding="utf-8", bufsize=1) as process:
        for text, expected_label in (("主队绝杀", "体育"), ("红烧肉", "美食")):
            print(text, file=process.stdin)
            assert json.loads(process.stdout.readline())["prediction"] == expected_label
        process.stdout.close()  # a closed pipe, as after `| head`, must not print an error
        print("央行", file=process.stdin)
        assert process.stderr.read() == ""


@pytest.mark.slow
def test_redirected_predictions_are_utf8_in_a_gbk_locale(student_directory):
    command = [*LIGHT_CLI, "predict", student_directory, "--format=jsonl", "--text=主队绝杀😀"]
    row = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "gbk"}).decode("utf-8"))
    assert (row["text"], row["prediction"]) == ("主队绝杀😀", "体育")


@pytest.mark.parametrize("texts", [["主队绝杀", None], [None], []])
def test_predict_preserves_parquet_column_types(run_cli, student_directory, texts):
    schema = pa.schema({"id": pa.int8(), "at": pa.timestamp("ns", "UTC"), "text": pa.large_string()})
    input_table = pa.table({"id": range(len(texts)), "at": [1] * len(texts), "text": texts}, schema)
    pq.write_table(input_table, "in.parquet")
    run_cli("predict", student_directory, "in.parquet", "--out", "out.parquet")
    output_table = pq.read_table("out.parquet")
    assert output_table.select(schema.names).equals(input_table)
    assert output_table.schema.types[3:6] == [pa.string(), pa.float64(), pa.bool_()]


@pytest.mark.parametrize(
    ("arguments", "error_pattern"),
    [
        ([DEMO_PATH, "--text=甲"], "Error: TABLE.*--text"),
        (["."], "directory.*--out"),
        ([DEMO_PATH, "--workers=2"], "--workers.*directory"),
        (["--text=甲", "--out=out.csv", "--format=csv"], "--format.*--out"),
        (["--text-column=2"], "--text-column.*TABLE"),
        ([], "UTF-8.*--encoding"),
    ],
)
def test_predict_rejects_inconsistent_input_options(run_cli, student_directory, arguments, error_pattern):
    stdin_content = "主队".encode("gb18030")
    output = run_cli("predict", student_directory, *arguments, stdin_content=stdin_content, expect_failure=True)
    assert re.search(error_pattern, output)


@pytest.mark.parametrize(
    ("assignment", "error_pattern"),
    [("unsure=0.9", "'unsure'"), ("sheet=2", "sheet.*--help"), ("seed=1", r"(?i)(?=.*seed).*(\bfit\b|refit)")],
    ids=["unknown setting", "input setting", "training setting"],
)
def test_predict_error_matches_the_kind_of_rejected_setting(run_cli, student_directory, assignment, error_pattern):
    output = run_cli("predict", student_directory, "--text=甲", "--set", assignment, expect_failure=True)
    assert re.search(error_pattern, output)


@pytest.mark.parametrize(
    ("command", "options", "error_pattern"),
    [
        ("predict", ["--out", "in.csv"], "in.csv.*in.csv"),
        ("predict", ["--out", "out.doc"], "out.doc.*xlsx"),
        ("predict", ["--out", "out.csv", "--set", "alpha=2"], "(?=.*alpha).*compute"),
        ("evaluate", [], r"in.csv.*\bx\b.*体育"),
        ("evaluate", ["--out", "in.csv"], r"\.html"),
    ],
)
def test_invalid_arguments_are_rejected(
    assert_command_fails_cleanly, fitted_model_directory, command, options, error_pattern
):
    assert_command_fails_cleanly([command, fitted_model_directory, "in.csv", *options], error_pattern)


def test_predict_rejects_a_directory_without_a_model(assert_command_fails_cleanly):
    assert_command_fails_cleanly(["predict", ".", "in.csv", "--out", "out.csv"], "model.json")


@pytest.mark.slow
def test_evaluation_report_is_self_contained_and_escapes_html(run_cli, fitted_model_directory, demo_table):
    markup_row = pd.DataFrame({"text": ["<script>alert(1)</script>"], "label": ["<b>新</b>"]})
    pd.concat([demo_table[:19], markup_row]).to_csv("test.csv", index=False)
    output = run_cli("evaluate", fitted_model_directory, "test.csv")
    # The confidence level, the row count, the count of training texts among the rows, and the unknown label.
    for pattern in ("95%", r"\b20 ", r"\b19 ", "<b>新</b>"):
        assert re.search(pattern, output)
    html = Path("report.html").read_text("utf-8")
    assert "&lt;script&gt;" in html
    assert not any(markup in html for markup in ("<script", "<b>新", "http://", "https://"))
    assert html.count("data:image/png") == 2


@pytest.fixture(scope="module")
def tfidf_model_directory(run_cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tfidf") / "news-model"
    run_cli("fit", DEMO_PATH, "--method", "tfidf", "--out", directory)
    return directory


@pytest.mark.slow
def test_evaluate_reports_an_unknown_label_and_excludes_it_from_macro_f1(run_cli, tfidf_model_directory, demo_table):
    pd.concat([demo_table, pd.DataFrame({"text": ["主队夺冠"], "label": ["体肓"]})]).to_csv("test.csv", index=False)
    output = run_cli("evaluate", tfidf_model_directory, "test.csv")
    assert re.search(r"体肓.*\b182\b", output)
    assert re.search(r"F1\D*99\.7%", output)


@pytest.mark.slow
def test_evaluation_report_names_its_inputs_and_counts_the_errors(run_cli, tfidf_model_directory, demo_table):
    demo_table.assign(label=demo_table.label.shift(fill_value="体育")).to_csv("test.csv", index=False)
    run_cli("evaluate", tfidf_model_directory, "test.csv")
    html = Path("report.html").read_text("utf-8")
    assert re.search(r"news-model.*tfidf.*test\.csv", html)
    assert re.search(r"179 of 180 rows", html)


def test_suggest_writes_or_prints_the_requested_rows(run_cli, fitted_model_directory, demo_table):
    pool = pd.DataFrame({"text": demo_table.text[:30] + "了"})
    pool.to_csv("pool.csv", index=False)
    run_cli("suggest", fitted_model_directory, "pool.csv", "--count", 5, "--out", "selected.csv")
    selected = read_csv_as_strings("selected.csv")
    assert len(selected) == 5
    assert selected.text.tolist() == [pool.text[int(row_number) - 2] for row_number in selected.source_row]
    output = run_cli("suggest", fitted_model_directory, "pool.csv", "--count", 5)
    assert re.findall(r"(?m)^row (\d+):", output) == selected.source_row.tolist()


@pytest.mark.slow
def test_explanation_words_come_from_the_text(predict_csv, demo_table):
    pd.DataFrame({"text": demo_table.text[:5] + "了"}).to_csv("in.csv", index=False)
    predict_csv("--explain")
    table = read_csv_as_strings("out.csv")
    assert table.explanation.str.len().sum() > 0
    assert all(word in row.text for row in table.itertuples() for word in row.explanation.split(" | "))


@pytest.mark.slow
def test_suggest_excludes_training_texts_that_were_formula_escaped(run_cli, fitted_model_directory, demo_table):
    pd.DataFrame({"text": ["@某人 你好", "=股市"]}).to_csv("pool.csv", index=False)
    run_cli("suggest", fitted_model_directory, "pool.csv", "--out", "selected.csv")
    new_examples = read_csv_as_strings("selected.csv")[["text"]].assign(label="体育")
    pd.concat([demo_table, new_examples]).to_csv("train.csv", index=False)
    run_cli("fit", "train.csv", "--out", "model")
    assert "pool.csv" in run_cli("suggest", "model", "pool.csv", expect_failure=True)
