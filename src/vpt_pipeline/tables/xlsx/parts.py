"""Low-level access to a workbook's parts, which are the XML files in its zip archive."""

import posixpath
import re
import string
from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from typing import Any
from zipfile import ZipFile

from lxml import etree

from vpt_pipeline.tables.cells import value_to_string
from vpt_pipeline.tables.sheet_layout import parse_column
from vpt_pipeline.tables.xlsx.number_formats import BUILT_IN_FORMATS

CONTENT_TYPES_PART = "[Content_Types].xml"
CLEAR_CELL = object()  # a sentinel value that clears its cell, whereas None leaves the cell unchanged

# Characters that XML cannot represent, which Excel escapes as _x001B_, and the "_" of a literal such sequence.
_ESCAPED_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_parse_column_cached = cache(parse_column)

Element = Any  # an lxml element; lxml has no type annotations


def parse_part(archive: ZipFile, part: str) -> Element:
    """Return the root element of `part`."""
    return etree.fromstring(archive.read(part))


def find_workbook_part(archive: ZipFile) -> str:
    return next(iter(find_related_parts(archive, "", "officeDocument").values()))


def find_sheet_part(archive: ZipFile, sheet_name: str) -> str:
    workbook_part = find_workbook_part(archive)
    sheets = parse_part(archive, workbook_part).iter("{*}sheet")
    sheet = next(sheet for sheet in sheets if sheet.get("name") == sheet_name)
    relationship_id = next(value for name, value in sheet.attrib.items() if name.endswith("}id"))
    return find_related_parts(archive, workbook_part, "worksheet")[relationship_id]


def get_relationships_part(part: str) -> str:
    """Return the name of the .rels part that lists the relationships of `part`."""
    directory, name = posixpath.split(part)
    return posixpath.join(directory, "_rels", f"{name}.rels")


def find_related_parts(archive: ZipFile, part: str, relationship_type: str) -> dict[str, str]:
    """Return the targets of the relationships of `part` that have `relationship_type`, by relationship ID."""
    relationships_part = get_relationships_part(part)
    if relationships_part not in archive.namelist():
        return {}
    directory = posixpath.join("/", posixpath.dirname(part))
    return {
        relationship.get("Id"): posixpath.normpath(posixpath.join(directory, relationship.get("Target"))).lstrip("/")
        for relationship in parse_part(archive, relationships_part)
        if relationship.get("Type", "").endswith(f"/{relationship_type}")
    }


def get_local_name(element: Element) -> str:
    """Return the element's tag without its namespace."""
    return element.tag.rpartition("}")[2]


def append_child(parent: Element, local_name: str) -> Element:
    """Append a new element in the namespace of `parent`, and return it."""
    return etree.SubElement(parent, parent.tag.removesuffix(get_local_name(parent)) + local_name)


def release_element(element: Element) -> None:
    """Free `element` and its preceding siblings, so that `iterparse` runs in constant memory."""
    element.clear()
    while element.getprevious() is not None:
        del element.getparent()[0]


def measure_text_bytes(element: Element) -> int:
    """Return the UTF-8 size of the text inside `element`."""
    return len(etree.tostring(element, method="text", encoding="utf-8", with_tail=False))


def iter_cells(row: Element) -> Iterator[tuple[int, Element]]:
    """Yield each cell's column index and element. A cell with no `r` attribute follows the previous cell."""
    index = -1
    for cell in row.iterchildren("{*}c"):
        letters = cell.get("r", "").rstrip(string.digits)
        index = _parse_column_cached(letters.upper()) if letters else index + 1
        yield index, cell


def has_formula(cell: Element) -> bool:
    return cell.find("{*}f") is not None


def set_cell_value(cell: Element, value: Any) -> None:
    """Store `value` in the empty `cell`, as a boolean, a number or an inline string."""
    if isinstance(value, int | float | Decimal):
        cell.set("t", "b" if isinstance(value, bool) else "n")
        append_child(cell, "v").text = str(int(value) if isinstance(value, bool) else value)
    else:
        cell.set("t", "inlineStr")  # never evaluated as a formula
        text_element = append_child(append_child(cell, "is"), "t")
        text_element.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
        text_element.text = escape_xml_string(value_to_string(value))


def escape_xml_string(text: str) -> str:
    """Escape the characters that XML cannot represent, in Excel's _xHHHH_ notation."""
    return _ESCAPED_CHARACTER_PATTERN.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def get_number_formats(stylesheet: Element) -> dict[str, str]:
    """Return the format codes by numFmtId: those of BUILT_IN_FORMATS, and the workbook's custom ones."""
    elements = stylesheet.iterfind("{*}numFmts/{*}numFmt")
    return BUILT_IN_FORMATS | {element.get("numFmtId"): element.get("formatCode") for element in elements}


def get_style_format_codes(stylesheet: Element) -> list[str]:
    """Return each cell style's format code, or "" for a built-in format that BUILT_IN_FORMATS does not list."""
    format_codes = get_number_formats(stylesheet)
    return [format_codes.get(style.get("numFmtId", "0"), "") for style in stylesheet.iterfind("{*}cellXfs/{*}xf")]
