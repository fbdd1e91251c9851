"""The position of new columns in a worksheet."""

from pathlib import Path

import openpyxl
import pytest
import xlsxwriter
from table_helpers import (
    RELATIONSHIPS_NAMESPACE,
    TEXTS,
    add_prediction_columns,
    create_workbook,
    read_parts,
    replace_in_part,
    write_parts,
)

from vpt_pipeline.errors import VptError
from vpt_pipeline.tables import open_table
from vpt_pipeline.tables.placement import plan_new_columns
from vpt_pipeline.tables.writing import check_new_columns


def add_other_content(sheet, reference):
    """Add the Excel table Lookup if `reference` is a range, or a note if it is one cell."""
    if ":" in reference:
        columns = [{"header": "代码"}, {"header": "含义"}]
        sheet.add_table(reference, {"name": "Lookup", "columns": columns, "data": [["a", "甲"], ["b", "乙"]]})
    else:
        sheet.write(reference, "请勿外传")


@pytest.mark.parametrize("structure", ["range", "filter", "table"])
@pytest.mark.parametrize(("reference", "other_tables"), [("F2", {}), ("F1:G3", {"Lookup": "F1:G3"})])
def test_new_columns_directly_follow_the_data(structure, reference, other_tables):
    workbook, sheet = create_workbook(structure)
    add_other_content(sheet, reference)
    workbook.close()
    output_sheet = add_prediction_columns()
    assert [cell.value for cell in output_sheet[1][:5]] == ["text", "label", "prediction", "confidence", None]
    assert output_sheet.auto_filter.ref == ("A1:D4" if structure == "filter" else None)
    data_tables = {"T": "A1:D4"} if structure == "table" else {}
    assert dict(output_sheet.tables.items()) == data_tables | other_tables


@pytest.mark.parametrize(
    ("structure", "reference"),
    [("range", "D2"), ("range", "E2"), ("filter", "D9"), ("table", "C2"), ("range", "C1:D3"), ("filter", "D1:E3")],
)
def test_occupied_cells_are_reported_before_any_batch_is_computed(structure, reference):
    workbook, sheet = create_workbook(structure)
    add_other_content(sheet, reference)
    workbook.close()
    with pytest.raises(VptError, match=rf"{reference}\)? occupies"):
        add_prediction_columns(pytest.fail("A batch was computed.") for _ in range(1))


def test_occupied_cells_prevent_only_a_workbook_output():
    workbook, sheet = create_workbook()
    add_other_content(sheet, "D2")
    workbook.close()
    table = open_table(Path("in.xlsx"), labelled=False)
    check_new_columns(table, Path("out.csv"), ["group"])
    with pytest.raises(VptError, match="D2 occupies"):
        check_new_columns(table, Path("out.xlsx"), ["group"])


@pytest.mark.parametrize("reference", ["A1:Z4", "G1:H3"], ids=["wider", "unrelated"])
def test_wider_or_unrelated_filter_is_unchanged(reference):
    workbook, sheet = create_workbook()
    sheet.autofilter(reference)
    workbook.close()
    output_sheet = add_prediction_columns()
    assert (output_sheet.auto_filter.ref, output_sheet["C1"].value) == (reference, "prediction")


def test_label_column_outside_the_data_is_rejected():
    workbook, sheet = create_workbook(label_header="判定")
    sheet.write_column("H1", ["类别", "体育", "财经"])
    workbook.close()
    with pytest.raises(VptError, match="'类别' is outside the data"):
        plan_new_columns(open_table(Path("in.xlsx"), labelled=True), ["confidence"])


def test_renaming_a_pivot_table_field_is_rejected():
    create_workbook("table", label_header="Confidence")[0].close()
    relationship = f'<Relationship Id="rId9" Type="{RELATIONSHIPS_NAMESPACE}/pivotCacheDefinition" Target="cache.xml"/>'
    replace_in_part("in.xlsx", "xl/_rels/workbook.xml.rels", "</Relationships>", f"{relationship}</Relationships>")
    cache = '<pivotCacheDefinition><cacheSource><worksheetSource name="T"/></cacheSource></pivotCacheDefinition>'
    write_parts("in.xlsx", read_parts("in.xlsx") | {"xl/cache.xml": cache})
    with pytest.raises(VptError, match=r"'Confidence' of T .* pivot table"):
        add_prediction_columns()


@pytest.mark.slow
def test_new_columns_follow_merged_data_cells_but_not_a_merged_title(run_cli, fitted_model_directory):
    with xlsxwriter.Workbook("in.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.merge_range("A1:Z1", "一月汇总")
        for row_number, text in enumerate(["内容", *TEXTS[:3]], 2):
            sheet.merge_range(f"A{row_number}:C{row_number}", text)
    run_cli("predict", fitted_model_directory, "in.xlsx", "--out", "out.xlsx")
    assert openpyxl.load_workbook("out.xlsx").active["D2"].value == "prediction"
