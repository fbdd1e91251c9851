"""Reading workbooks: formats, cell values and sheet selection."""

import datetime as dt
import json
from pathlib import Path

import pandas as pd
import pytest
import xlsxwriter
from table_helpers import LABELS, TEXTS, write_ods

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.errors import VptError
from vpt_pipeline.tables import open_table

ROWS = [["text", "label"], *zip(TEXTS, LABELS, strict=True)]
LEGEND = [["类别", "说明"], ["体育", "各类比赛和运动员的新闻"], ["财经", "股票基金和宏观经济新闻"]]


def read_csv(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def count_training_rows():
    return sum(json.loads(Path("model/model.json").read_text("utf-8"))["facts"]["rows"].values())


def test_cells_are_read_as_displayed(write_workbook):
    date = dt.date(2024, 1, 2)
    rows = [["标注"], [], ["文本", "标签", "日期"], ["甲", 1.0, date], ["乙", 7], [], ["丙", 1.1], ["丁", "NA"]]
    path = write_workbook(rows, formats={"B5": "000", "B7": "0.00"})
    table_rows = list(open_table(path, labelled=True).iter_rows())
    assert [(row.number, row.label) for row in table_rows] == [(4, "1"), (5, "007"), (7, "1.10"), (8, "NA")]
    assert [row.cells for row in table_rows[:2]] == [["甲", 1, date], ["乙", "007", None]]


def test_number_format_literals_are_part_of_the_value(write_workbook):
    rows = [["内容", "单号", "房间"], ["主队夺冠", 12, 12]]
    path = write_workbook(rows, formats={"B2": r"\N\O\.0000", "C2": '000"号"'})
    (row,) = open_table(path, labelled=False).iter_rows()
    assert row.cells == ["主队夺冠", "NO.0012", "012号"]


def test_empty_and_notes_sheets_are_skipped(write_workbook):
    assert read_labelled_table(write_workbook([], [["请填写下一页"]], ROWS)).texts == TEXTS


@pytest.mark.parametrize("second_sheet", [ROWS, ROWS[1:]], ids=["header", "headerless"])
def test_two_data_sheets_are_rejected(write_workbook, second_sheet):
    with pytest.raises(VptError, match=r"表1 \(5 rows\), 表2 .*--sheet"):
        read_labelled_table(write_workbook(ROWS, second_sheet))


@pytest.mark.slow
def test_predict_reports_hidden_sheets(run_cli, fitted_model_directory):
    with xlsxwriter.Workbook("in.xlsx") as workbook:
        workbook.add_worksheet().write_column("A1", ["内容", "主队夺冠"])
        workbook.add_worksheet("旧数据").hide()
    assert "旧数据 (hidden)" in run_cli("predict", fitted_model_directory, "in.xlsx", "--out", "out.csv")


@pytest.mark.slow
def test_predict_reads_ods_and_warns_that_only_values_are_kept(run_cli, fitted_model_directory, caplog):
    write_ods("in.ods", [(1, 0, text) for text in ["text", *TEXTS]])
    run_cli("predict", fitted_model_directory, "in.ods", "--out", "out.xlsx")
    assert "out.xlsx will contain only the sheet's values" in caplog.text
    assert pd.read_excel("out.xlsx", engine="openpyxl").text.tolist() == TEXTS


@pytest.mark.slow
def test_predict_reads_xls(run_cli, fitted_model_directory):
    run_cli("predict", fitted_model_directory, Path(__file__).with_name("two-texts.xls"), "--out", "out.csv")
    assert read_csv("out.csv").text.tolist() == ["主队绝杀夺冠", "央行宣布降准"]


@pytest.mark.slow
def test_predict_skips_a_title_above_a_single_column(run_cli, fitted_model_directory, write_workbook):
    path = write_workbook([["一月客户评论汇总"], ["评论内容"], [TEXTS[0]]])
    run_cli("predict", fitted_model_directory, path, "--out", "out.csv")
    assert read_csv("out.csv")["评论内容"].tolist() == [TEXTS[0]]


@pytest.mark.slow
def test_predict_skips_a_legend_sheet(run_cli, fitted_model_directory, demo_table, write_workbook):
    path = write_workbook(数据=[["客户反馈"], *([text] for text in demo_table.text)], 说明=LEGEND)
    run_cli("predict", fitted_model_directory, path, "--out", "out.csv")
    assert len(read_csv("out.csv")) == 180


@pytest.mark.slow
def test_fit_reads_examples_and_classes_from_separate_sheets(run_cli, demo_table, write_workbook):
    numbered_legend = [[number, *row] for number, row in zip(["序号", 1, 2], LEGEND, strict=True)]
    path = write_workbook(说明=numbered_legend, 数据=[["客户反馈", "人工判定"], *demo_table.values.tolist()])
    assert "sheet 数据" in run_cli("fit", path, "--out", "model", "--classes", path)
    assert count_training_rows() == 180


@pytest.mark.slow
def test_fit_skips_sheets_of_class_counts_and_dropdown_choices(run_cli, demo_table, write_workbook):
    path = write_workbook(
        统计=[["类别", "条数"], *demo_table.label.value_counts().items()],
        数据=[["text", "label"], *demo_table.values.tolist()],
        选项=[[name] for name in set(demo_table.label)],
    )
    run_cli("fit", path, "--out", "model")
    assert count_training_rows() == 180


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [120, 2])
def test_fit_requires_a_sheet_if_rows_continue_on_a_second_one(run_cli, demo_table, write_workbook, row_count):
    rows = demo_table.values.tolist()
    path = write_workbook(表=[["text", "label", "备注"], *rows[:60]], 续=rows[60 : 60 + row_count])
    assert f"续 ({row_count} rows)" in run_cli("fit", path, "--out", "model", expect_failure=True)
    assert "表, 续" in run_cli("fit", path, "--out", "model", "--sheet", "3", expect_failure=True)
    run_cli("fit", path, "--out", "model", "--sheet", "表")
    assert count_training_rows() == 60


@pytest.mark.slow
def test_sheet_option_also_applies_to_unlabelled_texts(run_cli, demo_table, write_workbook):
    rows = [["text", "label"], *demo_table[["text", "label"]].to_numpy().tolist()]
    path = write_workbook(一月=rows[:61], 二月=rows)
    output = run_cli("fit", path, "--sheet", "一月", "--unlabelled", path, "--out", "model")
    assert output.count("一月") == 2  # one note for the labelled rows, and one for the unlabelled texts
