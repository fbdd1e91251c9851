"""The number formats and dropdowns of label cells."""

import datetime as dt
from pathlib import Path

import openpyxl
import pytest
from table_helpers import (
    MAIN_NAMESPACE,
    RELATIONSHIPS_NAMESPACE,
    SHEET_PART,
    create_workbook,
    find_elements,
    read_dropdowns,
    read_parts,
    replace_in_part,
    write_parts,
)

from vpt_pipeline.tables import open_table
from vpt_pipeline.tables.placement import plan_new_columns
from vpt_pipeline.tables.sheet_layout import NewColumns
from vpt_pipeline.tables.xlsx.editing import extend_workbook
from vpt_pipeline.tables.xlsx.label_cells import LabelCellFormatter

# A cell's value, its number format, and the label that it represents.
LABEL_CELLS = [
    (1.1, "0.00", "1.10"),
    (1.1, "0.000", "1.100"),
    (2, "0.00", "2"),
    (1.1, "General", "1.1"),
    (7, "General", "7"),
    (7, "000", "007"),
    (7, '"NO."0000', "NO.0007"),
    ("1.10", "@", "1.10"),
    (True, "General", "true"),
    (dt.date(2024, 1, 2), "yyyy-mm-dd", "2024-01-02"),
]


def add_dropdowns(source_name, target_name, added_names, dropdowns):
    new_columns = plan_new_columns(open_table(Path(source_name), labelled=False), added_names)
    formatter = LabelCellFormatter("数据", label_index=min(dropdowns), highlights={}, dropdowns=dropdowns, first_row=2)
    extend_workbook(Path(source_name), Path(target_name), new_columns, iter([]), formatter)


@pytest.mark.parametrize("is_column_format", [False, True])
@pytest.mark.parametrize("target_format", ["General", "0.00", "000", '"NO."0000', "@", "yyyy-mm-dd", "mm-dd-yy"])
def test_label_round_trips_through_a_cell_with_any_number_format(target_format, is_column_format):
    source_path = Path("in.xlsx")
    target_path = Path("out.xlsx")
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet.append(["text", "label"])
    for value, format_code, _ in LABEL_CELLS:
        sheet.append(["已标注", value])
        sheet.cell(sheet.max_row, 2).number_format = format_code
    blank_rows = range(len(LABEL_CELLS) + 2, 2 * len(LABEL_CELLS) + 2)
    for row_number in blank_rows:
        sheet.cell(row_number, 1, "未标注")
        format_owner = sheet.column_dimensions["B"] if is_column_format else sheet.cell(row_number, 2)
        format_owner.number_format = target_format
    workbook.save(source_path)

    source_rows = open_table(source_path, labelled=True).iter_rows()
    rows = [(row_number, {1: row.cells[1]}) for row_number, row in zip(blank_rows, source_rows, strict=False)]
    new_columns = NewColumns("Sheet", header_row=1, first_index=2, headers=[], renamed_headers={})
    highlights = dict.fromkeys(blank_rows, True)
    formatter = LabelCellFormatter("Sheet", label_index=1, highlights=highlights, dropdowns={}, first_row=2)
    extend_workbook(source_path, target_path, new_columns, iter(rows), formatter)

    labels = [row.label for row in open_table(target_path, labelled=True).iter_rows()]
    assert labels == [label for _, _, label in LABEL_CELLS] * 2
    first_written_cell = openpyxl.load_workbook(target_path).active.cell(blank_rows[0], 2)
    assert (first_written_cell.value, first_written_cell.number_format) == (1.1, "0.00")


def test_strict_workbook_gets_no_transitional_namespace():
    create_workbook()[0].close()
    strict_main = "http://purl.oclc.org/ooxml/spreadsheetml/main"
    strict_relationships = "http://purl.oclc.org/ooxml/officeDocument/relationships"
    parts = {
        name: content.replace(MAIN_NAMESPACE, strict_main).replace(RELATIONSHIPS_NAMESPACE, strict_relationships)
        for name, content in read_parts("in.xlsx").items()
    }
    write_parts("in.xlsx", parts)
    add_dropdowns("in.xlsx", "out.xlsx", ["checked"], {1: ["体育,足球", "财经"]})
    content = "".join(read_parts("out.xlsx").values())
    assert "体育,足球" in content
    assert MAIN_NAMESPACE not in content
    assert RELATIONSHIPS_NAMESPACE not in content


@pytest.mark.parametrize("structure", ["range", "table"])
def test_dropdowns_of_other_label_columns_are_preserved(structure):
    topics = ["体育,足球", "财经"]
    moods = ["好,很好", "中", "差"]
    create_workbook(structure)[0].close()
    add_dropdowns("in.xlsx", "1.xlsx", ["checked"], {1: topics, 2: ["✓"]})
    add_dropdowns("1.xlsx", "2.xlsx", ["mood", "mood_checked"], {3: moods, 4: ["✓"]})
    add_dropdowns("2.xlsx", "3.xlsx", [], {1: [*topics, "军事"], 2: ["✓"]})
    expected = {"B": [*topics, "军事"], "C": ["✓"], "D": moods, "E": ["✓"]}
    assert read_dropdowns("3.xlsx") == {f"{letter}2:{letter}1048576": choices for letter, choices in expected.items()}
    assert open_table(Path("3.xlsx"), labelled=False).columns == ["text", "label", "checked", "mood", "mood_checked"]


@pytest.mark.filterwarnings("ignore:Unknown extension")
def test_dropdowns_that_excel_merged_into_an_extension_are_replaced_per_column():
    create_workbook()[0].close()
    extension = (
        '<extLst><ext uri="validations" xmlns:x14="urn:x14" xmlns:xm="urn:xm"><x14:dataValidations count="1">'
        '<x14:dataValidation type="list" errorTitle="vpt"><x14:formula1><xm:f>"甲,乙"</xm:f></x14:formula1>'
        "<xm:sqref>B2:C1048576</xm:sqref></x14:dataValidation></x14:dataValidations></ext></extLst>"
    )
    replace_in_part("in.xlsx", SHEET_PART, "</worksheet>", f"{extension}</worksheet>")
    add_dropdowns("in.xlsx", "1.xlsx", [], {1: ["丙"]})
    assert read_dropdowns("1.xlsx") == {"B2:B1048576": ["丙"], "C2:C1048576": ["甲", "乙"]}
    add_dropdowns("1.xlsx", "2.xlsx", [], {2: ["丁"]})
    assert find_elements("2.xlsx", SHEET_PART, "extLst") == []
