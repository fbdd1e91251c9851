"""Sample rows and helpers for the table tests.

The workbook helpers edit XML parts directly, to build structures that no writing library produces.
"""

from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import xlsxwriter
from lxml import etree

from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.tables import open_table, write_with_added_columns

TEXTS = ["女排苦战五局逆转对手", "央行宣布降准半个百分点", "男篮客场遭遇三连败", "多家银行下调存款利率"]
LABELS = ["体育", "财经", "体育", "财经"]

SHEET_PART = "xl/worksheets/sheet1.xml"
MAIN_NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
RELATIONSHIPS_NAMESPACE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def format_rows(template="{text},{label}\n"):
    """Return the concatenation of `template` formatted with each sample's `text`, `label` and `index`."""
    samples = enumerate(zip(TEXTS, LABELS, strict=True))
    return "".join(template.format(text=text, label=label, index=index) for index, (text, label) in samples)


SMALL_CSV = "text,label\n" + format_rows()
LARGE_CSV = "text,label\n" + format_rows() * 500  # 2,001 lines, so an appended row is beyond the head


def read_texts(file, **options):
    """Return the texts of `file`, read as a table to predict."""
    return [row.text for row in open_table(file, labelled=False, **options).iter_rows()]


def create_workbook(structure="range", label_header="label"):
    """Return the unclosed workbook in.xlsx and its sheet, whose A1:B4 is a "range", a "filter" or a "table" named T."""
    workbook = xlsxwriter.Workbook("in.xlsx")
    sheet = workbook.add_worksheet("数据")
    sheet.write_column("A1", ["text", *TEXTS[:3]])
    sheet.write_column("B1", [label_header, *LABELS[:3]])
    if structure == "filter":
        sheet.autofilter("A1:B4")
    elif structure == "table":
        sheet.add_table("A1:B4", {"name": "T", "columns": [{"header": "text"}, {"header": label_header}]})
    return workbook, sheet


def add_prediction_columns(batches=None):
    """Copy the result of `create_workbook` to out.xlsx with two columns added, and return its sheet."""
    table = open_table(Path("in.xlsx"), labelled=False)
    batches = batches or ((batch, [["x"] * len(batch.texts)] * 2) for batch in table.iter_batches(10))
    write_with_added_columns(Output(Path("out.xlsx"), "predict"), table, 3, ["prediction", "confidence"], batches)
    return openpyxl.load_workbook("out.xlsx")["数据"]


def read_dropdowns(path):
    """Return the choices of each dropdown on the first sheet, by its range."""
    workbook = openpyxl.load_workbook(path)
    dropdowns = {}
    for validation in find_elements(path, SHEET_PART, "dataValidation"):
        reference = validation.get("sqref") or validation.findtext("{*}sqref")
        assert reference not in dropdowns
        formula = "".join(validation.find("{*}formula1").itertext())
        sheet_name, _, list_range = formula.partition("!")
        if list_range:
            dropdowns[reference] = [cell.value for (cell,) in workbook[sheet_name][list_range]]
        else:
            dropdowns[reference] = formula.strip('"').split(",")
    return dropdowns


def write_ods(path, rows):
    """Write a single-sheet OpenDocument workbook. Each row is (repeat count, leading empty cells, text)."""
    row_elements = ""
    for repeat_count, empty_cell_count, text in rows:
        cells = "<table:table-cell/>" * empty_cell_count
        if text:
            cells += f'<table:table-cell office:value-type="string"><text:p>{text}</text:p></table:table-cell>'
        row_elements += f'<table:table-row table:number-rows-repeated="{repeat_count}">{cells}</table:table-row>'
    prefixes = ("office", "table", "text")
    namespaces = " ".join(f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{prefix}:1.0"' for prefix in prefixes)
    sheet = f'<office:spreadsheet><table:table table:name="表">{row_elements}</table:table></office:spreadsheet>'
    content = f"<office:document-content {namespaces}><office:body>{sheet}</office:body></office:document-content>"
    mime_type = "application/vnd.oasis.opendocument.spreadsheet"
    write_parts(path, {"mimetype": mime_type, "META-INF/manifest.xml": "<manifest/>", "content.xml": content})


def read_parts(path):
    """Return the text of each member of a workbook's archive, by name. Line endings are preserved."""
    with ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def write_parts(path, parts):
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def replace_in_part(path, part, old_text, new_text):
    parts = read_parts(path)
    assert old_text in parts[part]
    write_parts(path, parts | {part: parts[part].replace(old_text, new_text)})


def find_elements(path, part, tag):
    return list(etree.fromstring(read_parts(path)[part].encode()).iter(f"{{*}}{tag}"))
