"""Adding columns to a workbook preserves everything else in it."""

import datetime as dt
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pandas as pd
import pytest
import xlsxwriter
from table_helpers import (
    MAIN_NAMESPACE,
    RELATIONSHIPS_NAMESPACE,
    TEXTS,
    add_prediction_columns,
    create_workbook,
    find_elements,
    read_parts,
    write_parts,
)

from vpt_pipeline import FewShotClassifier

LEGEND = [["类别", "说明"], ["体育", "各类比赛和运动员的新闻"], ["财经", "股票基金和宏观经济新闻"]]


def read_csv(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def write_styled_workbook(path):
    """Write a sheet with a title, a hidden row, a filter, formats, formulas, links, a dropdown, a chart and a shape."""
    with xlsxwriter.Workbook(path) as workbook:
        legend_sheet = workbook.add_worksheet("说明")
        for row_index, row in enumerate(LEGEND):
            legend_sheet.write_row(row_index, 0, row)
        sheet = workbook.add_worksheet("数据")
        sheet.write("B1", "一月汇总")
        sheet.write_row("B2", ["内容", "日期", "占比", "编号", "字数", "链接"], workbook.add_format({"bold": True}))
        styles = [workbook.add_format({"num_format": format_code}) for format_code in (31, "0.0%", '"NO."0000')]
        for row_index, text in enumerate(TEXTS, 2):
            sheet.write(row_index, 1, text)
            for column_index, (value, style) in enumerate(zip((46000, 0.125, 12), styles, strict=True), 2):
                sheet.write(row_index, column_index, value, style)
            sheet.write_formula(row_index, 5, f"=LEN(B{row_index + 1})", None, len(text))
            sheet.write_url(row_index, 6, "https://example.com/a", string="原文")
        sheet.set_row(3, options={"hidden": True})
        sheet.set_column("B:B", 60)
        sheet.set_column("H:XFD", None, None, {"hidden": True})
        sheet.autofilter("B2:G6")
        sheet.data_validation("D3:D6", {"validate": "list", "source": "=说明!$A$2:$A$3"})
        sheet.insert_textbox("B9", "备注")
        chart = workbook.add_chart({"type": "bar"})
        chart.add_series({"values": "=数据!$F$3:$F$6"})
        sheet.insert_chart("D9", chart)


@pytest.fixture(scope="module")
def prediction_run(run_cli, fitted_model_directory, tmp_path_factory):
    """The paths, console output and data sheets of one `vpt predict` run on the styled workbook."""
    directory = tmp_path_factory.mktemp("styled")
    input_path = directory / "in.xlsx"
    output_path = directory / "out.xlsx"
    write_styled_workbook(input_path)
    return SimpleNamespace(
        console_output=run_cli("predict", fitted_model_directory, input_path, "--out", output_path),
        input_path=input_path,
        output_path=output_path,
        input_sheet=openpyxl.load_workbook(input_path)["数据"],
        output_sheet=openpyxl.load_workbook(output_path)["数据"],
    )


@pytest.mark.slow
def test_predict_reports_the_sheets_and_hidden_rows(prediction_run):
    for fragment in ("sheet 数据", "Skipped 说明", "1 hidden"):
        assert fragment in prediction_run.console_output


@pytest.mark.slow
def test_only_the_data_sheet_and_workbook_parts_change(prediction_run):
    input_parts = read_parts(prediction_run.input_path)
    output_parts = read_parts(prediction_run.output_path)
    changed_parts = {part for part in input_parts | output_parts if input_parts[part] != output_parts[part]}
    assert changed_parts == {"xl/worksheets/sheet2.xml", "xl/workbook.xml"}  # the latter has the filter's range


@pytest.mark.slow
@pytest.mark.parametrize("data_only", [False, True], ids=["formulas", "cached-results"])
def test_existing_cells_are_unchanged(prediction_run, data_only):
    input_sheet = openpyxl.load_workbook(prediction_run.input_path, data_only=data_only)["数据"]
    output_sheet = openpyxl.load_workbook(prediction_run.output_path, data_only=data_only)["数据"]
    for row in input_sheet.iter_rows():
        for expected in row:
            cell = output_sheet[expected.coordinate]
            assert cell.value == expected.value
            assert (cell.number_format, cell.font.b) == (expected.number_format, expected.font.b)


@pytest.mark.slow
def test_links_widths_hidden_rows_and_dropdowns_are_unchanged(prediction_run):
    sheet = prediction_run.output_sheet
    assert sheet["G3"].hyperlink.target == "https://example.com/a"
    assert sheet.column_dimensions["B"].width == prediction_run.input_sheet.column_dimensions["B"].width
    assert sheet.row_dimensions[4].hidden
    assert sheet.data_validations.dataValidation[0].formula1 == "说明!$A$2:$A$3"


@pytest.mark.slow
def test_new_columns_have_typed_predictions(prediction_run, fitted_model_directory):
    sheet = prediction_run.output_sheet
    predictions = FewShotClassifier.load(fitted_model_directory).predict(TEXTS)
    assert [cell.value for cell in sheet["H"]] == [None, "prediction", *predictions]
    assert (type(sheet["I3"].value), type(sheet["J3"].value)) == (float, bool)


@pytest.mark.slow
def test_new_columns_are_styled_visible_and_filtered(prediction_run):
    sheet = prediction_run.output_sheet
    assert sheet["H2"].font.b
    assert not sheet.column_dimensions["H"].hidden
    assert sheet.auto_filter.ref == "B2:O6"


@pytest.mark.slow
def test_csv_output_has_dates_padded_numbers_and_formula_results(run_cli, fitted_model_directory, prediction_run):
    run_cli("predict", fitted_model_directory, prediction_run.input_path, "--out", "out.csv")
    values = read_csv("out.csv").loc[0, ["日期", "编号", "字数"]].tolist()
    assert values == [str(dt.date(2025, 12, 9)), "NO.0012", str(len(TEXTS[0]))]


@pytest.mark.slow
def test_excel_table_is_extended_and_its_conflicting_column_renamed(run_cli, fitted_model_directory):
    with xlsxwriter.Workbook("in.xlsx") as workbook:
        columns = [{"header": "text"}, {"header": "prediction"}]
        workbook.add_worksheet().add_table("A1:B3", {"columns": columns, "data": [[text, "旧"] for text in TEXTS[:2]]})
    run_cli("predict", fitted_model_directory, "in.xlsx", "--out", "out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    (table,) = sheet.tables.values()
    assert table.column_names == [cell.value for cell in sheet[1]]
    assert table.column_names[:3] == ["text", "old_prediction", "prediction"]
    assert (table.ref, table.autoFilter.ref, sheet["B2"].value) == ("A1:J3", "A1:J3", "旧")


@pytest.mark.slow
def test_class_names_are_written_as_escaped_strings(run_cli, write_workbook):
    class_names = ["=1+1", "<b>&_x0041_\x1b"]
    FewShotClassifier("tfidf").fit(TEXTS[:2], class_names).save("model")
    run_cli("predict", "model", write_workbook([["text"], [TEXTS[0]], [TEXTS[1]]]), "--out", "out.xlsx")
    assert {cell.data_type for cell in openpyxl.load_workbook("out.xlsx").active["B"]} == {"s"}
    run_cli("predict", "model", "out.xlsx", "--out", "out.csv")
    assert read_csv("out.csv").old_prediction.tolist() == ["'=1+1", class_names[1]]


@pytest.fixture
def xlsm_path():
    Path("macros.bin").write_bytes(b"macros")
    with xlsxwriter.Workbook("in.xlsm") as workbook:
        workbook.add_vba_project("macros.bin")
        workbook.add_worksheet().write_column("A1", ["text", *TEXTS[:2]])
    return Path("in.xlsm")


@pytest.mark.slow
def test_xlsm_output_keeps_macros(run_cli, fitted_model_directory, xlsm_path):
    run_cli("predict", fitted_model_directory, xlsm_path, "--out", "out.xlsm")
    assert read_parts("out.xlsm")["xl/vbaProject.bin"] == "macros"


@pytest.mark.slow
def test_xlsx_output_removes_macros_with_a_warning(run_cli, fitted_model_directory, xlsm_path, caplog):
    run_cli("predict", fitted_model_directory, xlsm_path, "--out", "out.xlsx")
    assert "cannot contain macros" in caplog.text
    parts = read_parts("out.xlsx")
    assert "xl/vbaProject.bin" not in parts
    assert "macroEnabled" not in parts["[Content_Types].xml"]
    assert "vbaProject" not in parts["xl/_rels/workbook.xml.rels"]


def test_query_table_gets_an_unbound_field_for_each_new_column():
    create_workbook("table")[0].close()
    fields = '<queryTableField id="1" name="text" tableColumnId="1"/><queryTableField id="4" tableColumnId="2"/>'
    query = f'<queryTableRefresh nextId="7"><queryTableFields count="2">{fields}</queryTableFields></queryTableRefresh>'
    query_table = f'<queryTable xmlns="{MAIN_NAMESPACE}" name="ExternalData_1" connectionId="1">{query}</queryTable>'
    relationship = f'<Relationship Id="rId1" Type="{RELATIONSHIPS_NAMESPACE}/queryTable" Target="../query.xml"/>'
    added_parts = {
        "xl/query.xml": query_table,
        "xl/tables/_rels/table1.xml.rels": f"<Relationships>{relationship}</Relationships>",
    }
    write_parts("in.xlsx", read_parts("in.xlsx") | added_parts)

    add_prediction_columns()

    (refresh,) = find_elements("out.xlsx", "xl/query.xml", "queryTableRefresh")
    assert (dict(refresh.attrib), refresh[0].get("count")) == ({"nextId": "9", "unboundColumnsRight": "2"}, "4")
    assert [dict(field.attrib) for field in refresh[0][2:]] == [
        {"id": "7", "dataBound": "0", "tableColumnId": "3"},
        {"id": "8", "dataBound": "0", "tableColumnId": "4"},
    ]
    columns = find_elements("out.xlsx", "xl/tables/table1.xml", "tableColumn")[2:]
    assert [(column.get("id"), column.get("queryTableFieldId")) for column in columns] == [("3", "7"), ("4", "8")]


def test_structured_references_to_a_renamed_column_are_updated():
    formula_templates = [
        "=COUNTA(T[{}])",
        '=IF(ROWS(t[[#All],[text]:[{}]])<2,"[Confidence]","")',
        '=ROWS(INDIRECT("T[{}]"))&ROWS(OtherT[Confidence])&ROWS([1]!T[Confidence])',
    ]
    workbook, sheet = create_workbook("table", label_header="Confidence")
    summary_sheet = workbook.add_worksheet("汇总")
    summary_sheet.hide()
    summary_sheet.write_column("A1", [template.format("Confidence") for template in formula_templates])
    sheet.write("H2", "=T[[#This Row],[Confidence]]")
    workbook.define_name("Levels", "=T[Confidence]")
    workbook.close()

    output_sheet = add_prediction_columns()

    assert output_sheet.tables["T"].column_names == ["text", "old_Confidence", "prediction", "confidence"]
    expected_formulas = [template.format("old_Confidence") for template in formula_templates]
    assert [cell.value for cell in output_sheet.parent["汇总"]["A"]] == expected_formulas
    assert output_sheet["H2"].value == "=T[[#This Row],[old_Confidence]]"
    assert output_sheet.parent.defined_names["Levels"].value == "T[old_Confidence]"
