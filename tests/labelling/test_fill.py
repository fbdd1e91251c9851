"""`vpt fill`, from the command line, with tiny models."""

import re
from pathlib import Path
from zipfile import ZipFile

import openpyxl
import pandas as pd
import pytest
from openpyxl.worksheet.datavalidation import DataValidation
from synthetic_data import CLASS_NAMES, make_multilabel_rows, make_single_label_rows, write_labelled_csv

from vpt_pipeline import FewShotClassifier
from vpt_pipeline.tables import TableFile
from vpt_pipeline.tables.label_column import read_fillable_table
from vpt_pipeline.tables.xlsx.label_cells import PREDICTION_COLOR

TEXTS, LABELS = make_single_label_rows(CLASS_NAMES, 15)
LABELLED_COUNT = 12
UNLABELLED_COUNT = len(TEXTS) - LABELLED_COUNT
PARTIAL_LABELS = [*LABELS[:LABELLED_COUNT], *[""] * UNLABELLED_COUNT]
FIRST_ROW_NUMBER = 3
PREDICTED_ROW_NUMBERS = list(range(FIRST_ROW_NUMBER + LABELLED_COUNT, FIRST_ROW_NUMBER + len(TEXTS)))


def build_workbook(labels=LABELS, label_header="类别"):
    """Return a workbook with a title row, formulas, formatting and a second sheet. The labels are in column D."""
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet.append(["工单汇总表"])
    sheet.append(["编号", "渠道", "内容", label_header, "字数"])
    for row_number, (text, label) in enumerate(zip(TEXTS, labels, strict=True), FIRST_ROW_NUMBER):
        label_cell = None if row_number in PREDICTED_ROW_NUMBERS else label
        sheet.append([row_number, "电话", text, label_cell, f"=LEN(C{row_number})"])
    sheet["D20"].font = openpyxl.styles.Font(bold=True)
    sheet["C3"].hyperlink = "https://example.com"
    workbook.create_sheet("说明").append(["请勿外传"])
    return workbook


def get_highlighted_row_numbers(sheet):
    return [cell.row for cell in sheet["D"] if cell.fill.fgColor.rgb == PREDICTION_COLOR]


def get_training_counts(output):
    """Return the numbers in the summary's first line about classes: classes, typed rows and any reviewed rows."""
    line = next(line for line in output.splitlines() if re.search(r"\d classes", line))
    return [int(number) for number in re.findall(r"\d+", line)]


@pytest.fixture(scope="module")
def filled_workbook(run_cli, tmp_path_factory):
    """Return the workbook that `vpt fill` writes for `build_workbook()`, and the command's output."""
    directory = tmp_path_factory.mktemp("filled_workbook")
    build_workbook().save(directory / "in.xlsx")
    output = run_cli("fill", directory / "in.xlsx", "--out", directory / "out.xlsx")
    return openpyxl.load_workbook(directory / "out.xlsx"), output


def test_fill_reports_sample_size_and_majority_baseline(filled_workbook):
    _, output = filled_workbook
    assert re.search(rf"\b{LABELLED_COUNT} rows.*33\.3%", output)


def test_fill_writes_highlighted_predictions_with_confidences(filled_workbook):
    sheet = filled_workbook[0].active
    assert [cell.value for cell in sheet[2]][3:] == ["类别", "字数", "confidence", "checked", "filled_as"]
    assert [cell.value for cell in sheet["D"]][2:] == LABELS
    assert get_highlighted_row_numbers(sheet) == PREDICTED_ROW_NUMBERS
    assert [cell.row for cell in sheet["F"][2:] if cell.value is not None] == PREDICTED_ROW_NUMBERS


def test_fill_preserves_sheets_formulas_and_formatting(filled_workbook):
    workbook, _ = filled_workbook
    sheet = workbook.active
    assert workbook.sheetnames == ["Sheet", "说明"]
    assert (sheet["E9"].value, sheet["D20"].font.b, sheet["A1"].value) == ("=LEN(C9)", True, "工单汇总表")


def test_fill_adds_dropdowns_for_labels_and_checks(filled_workbook):
    validations = filled_workbook[0].active.data_validations.dataValidation
    dropdowns = {str(validation.sqref): validation.formula1 for validation in validations}
    assert dropdowns == {"D3:D1048576": '"体育,美食,财经"', "G3:G1048576": '"✓"'}


@pytest.mark.slow
@pytest.mark.parametrize("input_name", ["in.xlsx", "out.xlsx"])
def test_refill_trains_on_corrected_and_checked_rows_only(run_cli, input_name):
    build_workbook().save("in.xlsx")
    run_cli("fill", "in.xlsx", "--out", "out.xlsx")
    workbook = openpyxl.load_workbook("out.xlsx")
    workbook.active["D30"] = "军事"
    workbook.active["G31"] = "y"
    workbook.active["G32"] = "no"
    workbook.save("out.xlsx")

    for _ in range(2):
        output = run_cli("fill", input_name, "--out", "out.xlsx")
        assert get_training_counts(output) == [4, LABELLED_COUNT, 2]
        assert any("'checked'" in line and re.search(r"\bno\b", line) for line in output.splitlines())
        assert re.search(rf"%.*\b{LABELLED_COUNT} rows", output)  # the accuracy estimate's sample
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert (sheet["D30"].value, sheet["F30"].value, sheet.max_column) == ("军事", None, 8)
    assert get_highlighted_row_numbers(sheet) == [number for number in PREDICTED_ROW_NUMBERS if number not in (30, 31)]
    assert len(sheet.data_validations.dataValidation) == 2
    assert re.search(r"\b31 rows", run_cli("fit", "out.xlsx", "--out", "model"))  # the ignored predictions
    assert sum(FewShotClassifier.load("model").model_.report.rows.values()) == LABELLED_COUNT + 2


@pytest.mark.slow
def test_fill_resumes_from_edited_output_until_input_gains_a_row(run_cli):
    write_labelled_csv("in.csv", TEXTS, PARTIAL_LABELS)
    run_cli("fill", "in.csv", "--out", "out.csv")
    frame = pd.read_csv("out.csv")
    frame.loc[[0, 20], "label"] = "军事"
    frame.assign(备注="待查")[::-1].to_csv("out.csv", index=False)
    for _ in range(2):
        assert get_training_counts(run_cli("fill", "in.csv", "--out", "out.csv")) == [4, LABELLED_COUNT, 1]
    write_labelled_csv("in.csv", [*TEXTS, "新的一行"], [*PARTIAL_LABELS, ""])
    assert "in.csv, row 47" in run_cli("fill", "in.csv", "--out", "out.csv", expect_failure=True)
    assert pd.read_csv("out.csv").iloc[-1][["label", "备注"]].tolist() == ["军事", "待查"]


def test_fill_does_not_overwrite_unfilled_input(run_cli):
    build_workbook().save("in.xlsx")
    content = Path("in.xlsx").read_bytes()
    for options in ([], ["--force"]):
        assert "in.xlsx" in run_cli("fill", "in.xlsx", "--out", "in.xlsx", *options, expect_failure=True)
    assert Path("in.xlsx").read_bytes() == content


def test_filled_workbook_without_provenance_columns_is_rejected_as_input_and_output(run_cli, training_sets):
    build_workbook().save("in.xlsx")
    run_cli("fill", "in.xlsx", "--out", "out.xlsx")
    workbook = openpyxl.load_workbook("out.xlsx")
    workbook.active.delete_cols(6, 3)
    workbook.save("edited.xlsx")
    assert "filled_as" in run_cli("fill", "edited.xlsx", "--out", "again.xlsx", expect_failure=True)
    assert "--force" in run_cli("fill", "in.xlsx", "--out", "edited.xlsx", expect_failure=True)


def test_fill_rejects_merged_label_cells(run_cli):
    workbook = build_workbook()
    workbook.active.merge_cells("D14:D16")
    workbook.save("in.xlsx")
    assert "D14:D16" in run_cli("fill", "in.xlsx", "--out", "out.xlsx", expect_failure=True)


@pytest.fixture
def filled_frame(run_cli, training_sets):
    write_labelled_csv("in.csv", TEXTS, PARTIAL_LABELS)
    run_cli("fill", "in.csv", "--out", "out.csv")
    return pd.read_csv("out.csv")


def test_provenance_columns_are_found_after_case_and_separator_changes(run_cli, filled_frame):
    filled_frame.rename(columns=lambda name: name.replace("_", " ").title()).to_csv("edited.csv", index=False)
    assert get_training_counts(run_cli("fill", "edited.csv", "--out", "again.csv")) == [3, LABELLED_COUNT]


def test_csv_without_filled_as_is_rejected_unless_every_row_is_checked(run_cli, filled_frame):
    frame = filled_frame.drop(columns="filled_as")
    frame.loc[40:, "label"] = None
    for unchecked_frame in (frame, frame.assign(checked="no"), frame.drop(columns="checked")):
        unchecked_frame.to_csv("edited.csv", index=False)
        assert "filled_as" in run_cli("fill", "edited.csv", "--out", "again.csv", expect_failure=True)
    frame.assign(checked="y").to_csv("edited.csv", index=False)
    assert get_training_counts(run_cli("fill", "edited.csv", "--out", "again.csv")) == [3, 40]


@pytest.mark.slow
def test_fill_preserves_numeric_labels_and_existing_dropdown(run_cli):
    workbook = build_workbook([CLASS_NAMES.index(label) for label in LABELS], label_header="去向")
    workbook.active.add_data_validation(DataValidation("list", '"0,1,2"', sqref="D3:D99"))
    workbook.save("in.xlsx")
    # A numeric column is not detected as the label column.
    assert "--label-column" in run_cli("fill", "in.xlsx", "--out", "out.xlsx", expect_failure=True)
    run_cli("fill", "in.xlsx", "--out", "out.xlsx", "--label-column", "去向")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [sheet[f"D{row_number}"].value for row_number in (39, 40, 41)] == [0, 1, 2]
    assert [validation.formula1 for validation in sheet.data_validations.dataValidation] == ['"0,1,2"', '"✓"']


def test_zero_shot_fill_writes_formula_like_class_names_as_strings(run_cli):
    pd.DataFrame({"渠道": "电话", "内容": [*TEXTS, "N/A"]}).to_csv("in.csv", index=False)
    assert "--class" in run_cli("fill", "in.csv", "--out", "out.xlsx", expect_failure=True)
    for input_name in ("in.csv", "out.xlsx"):
        run_cli("fill", input_name, "--out", "out.xlsx", "--class", "=体育", "--class", "财经,股市")
    workbook = openpyxl.load_workbook("out.xlsx")
    *filled_cells, placeholder_cell = workbook.active["C"][1:]
    assert {(cell.value, cell.data_type) for cell in filled_cells} <= {("=体育", "s"), ("财经,股市", "s")}
    assert placeholder_cell.value is None
    assert [(sheet.title, sheet.sheet_state) for sheet in workbook][1:] == [("vpt_classes", "hidden")]
    assert [cell.value for cell in workbook["vpt_classes"]["A"]] == ["=体育", "财经,股市"]


def test_multilabel_fill_predicts_label_sets_and_copies_labels_to_duplicates(run_cli):
    texts, label_sets = make_multilabel_rows(10)
    labels = ["|".join(sorted(label_set)) for label_set in label_sets]
    write_labelled_csv("in.csv", [*texts, texts[0] + "　"], ["美食", *labels[1:42], *[""] * 19])
    run_cli("fill", "in.csv", "--out", "out.parquet", "--multi-label")
    frame = pd.read_parquet("out.parquet")
    assert (frame.label[42:60] == labels[42:]).mean() > 0.7
    assert (frame.label[60], frame.confidence[60]) == ("美食", 1)


def test_fill_extends_autofilter_and_renames_conflicting_column(run_cli, training_sets):
    workbook = build_workbook()
    workbook.active.auto_filter.ref = "A2:E47"
    workbook.active["B2"] = "Checked"
    workbook.save("in.xlsx")
    run_cli("fill", "in.xlsx", "--out", "out.xlsx")
    with ZipFile("out.xlsx") as archive:
        assert b"$A$2:$H$47" in archive.read("xl/workbook.xml")
    assert openpyxl.load_workbook("out.xlsx").active["B2"].value == "old_Checked"


def test_fill_rejects_rows_sorted_without_filled_as(run_cli, filled_frame):
    filled_frame.assign(filled_as=filled_frame.filled_as[::-1].tolist()).to_csv("sorted.csv", index=False)
    assert "filled_as" in run_cli("fill", "sorted.csv", "--out", "again.csv", expect_failure=True)


def detect_label_column(header, labelled_count):
    labels = [*LABELS[:labelled_count], *[""] * (len(TEXTS) - labelled_count)]
    pd.DataFrame({"text": TEXTS, header: labels}).to_csv("in.csv", index=False)
    return read_fillable_table(TableFile(Path("in.csv")), None, None, False).label_column


@pytest.mark.parametrize(
    ("header", "labelled_count", "expected"), [("Tags", 0, "Tags"), ("去向", 12, "去向"), ("渠道", 45, "label")]
)
def test_label_column_is_detected_by_header_or_blank_cells(header, labelled_count, expected):
    assert detect_label_column(header, labelled_count) == expected


def test_nearly_complete_column_with_unknown_header_is_ambiguous(expect_error):
    with expect_error("渠道", "--label-column"):
        detect_label_column("渠道", 44)
