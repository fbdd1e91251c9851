"""Running `vpt fill` on its own output workbook."""

from pathlib import Path

import openpyxl
import pytest
from synthetic_data import CLASS_NAMES, make_single_label_rows
from table_helpers import read_dropdowns

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.tables import open_table

pytestmark = pytest.mark.slow


def test_refilling_numeric_labels_does_not_turn_predictions_into_human_labels(run_cli, write_workbook):
    texts, labels = make_single_label_rows(CLASS_NAMES, 8)
    numeric_labels = [(1.1, 1.2, 2.0)[CLASS_NAMES.index(label)] for label in labels[:12]] + [None] * 12
    formats = {f"B{row_number}": "0.00" for row_number in range(2, 14)}
    input_path = write_workbook([["text", "label"], *zip(texts, numeric_labels, strict=True)], formats=formats)
    output_path = Path("out.xlsx")
    for path in (input_path, output_path):
        run_cli("fill", path, "--out", output_path)
    assert {row.label for row in open_table(output_path, labelled=True).iter_rows()} == {"1.10", "1.20", "2"}
    assert read_labelled_table(output_path).texts == texts[:12]


def test_second_label_column_gets_provenance_columns_left_of_a_note(run_cli, write_workbook):
    texts, labels = make_single_label_rows(CLASS_NAMES, 4)
    rows = [[text, label, label] for text, label in zip(texts[:6], labels, strict=False)]
    rows += [[text] for text in texts[6:]]
    rows[0] += [None] * 7 + ["请勿外传"]
    path = write_workbook([["text", "topic", "intent"], *rows])
    run_cli("fill", path, "--out", "out.xlsx", "--label-column", "topic")
    run_cli("fill", "out.xlsx", "--out", "out.xlsx", "--label-column", "intent")
    names = ["confidence", "checked", "filled_as"]
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [cell.value for cell in sheet[1][3:10]] == [*names, *(f"intent_{name}" for name in names), None]
    assert sheet["K2"].value == "请勿外传"
    assert {reference[0] for reference in read_dropdowns("out.xlsx")} == set("BCEH")
