"""The number formats that change which label a workbook's number represents: 000, "NO."0000, 000"号" and 0.00."""

import re
from decimal import Decimal
from typing import Any

from vpt_pipeline.tables.cells import FormattedNumber, cell_to_text, value_to_string

GENERAL_FORMAT = "General"
TEXT_FORMAT = "@"
BUILT_IN_FORMATS = {"0": GENERAL_FORMAT, "1": "0", "2": "0.00", "49": TEXT_FORMAT}  # format codes by numFmtId

_LITERAL_REGEX = r"""(?:"[^"]*"|\\.)*"""
_PADDED_FORMAT_PATTERN = re.compile(
    rf"(?P<prefix>{_LITERAL_REGEX})(?P<digits>0+)(?P<suffix>(?<=00){_LITERAL_REGEX})?|0\.(?P<decimals>0+)"
)
_DECIMAL_PATTERN = re.compile(r"-?\d+\.(\d{1,15})")


def parse_padded_format(format_code: str) -> re.Match[str] | None:
    """Return the parts of a format that pads a number with zeros or literals, or None for any other format."""
    return None if format_code == "0" else _PADDED_FORMAT_PATTERN.fullmatch(format_code)


def apply_padded_format(number: float, padded_format: re.Match[str]) -> Any:
    """Return `number` as the format displays it, or unchanged if the format would round it."""
    if padded_format["decimals"]:
        formatted = FormattedNumber(f"{number:.{len(padded_format['decimals'])}f}")
        return formatted if formatted == number else number
    if not number.is_integer():
        return number
    prefix, suffix = (re.sub(r'"|\\(.)', r"\1", padded_format[group] or "") for group in ("prefix", "suffix"))
    return prefix + str(int(number)).zfill(len(padded_format["digits"])) + suffix


def is_excel_number(value: Any) -> bool:
    """Return whether Excel can store `value` as a number: it is finite, and its integer part has at most 15 digits."""
    return isinstance(value, int | float | Decimal) and abs(float(value)) < 1e15


def has_significant_formatting(value: Any) -> bool:
    """Return whether `value` is a number such as 1.10, which would be a different label as a plain float."""
    return isinstance(value, FormattedNumber | Decimal) and cell_to_text(value) != cell_to_text(float(value))


def get_label_format(value: Any) -> str | None:
    """Return the format code with which `value` is read back as the same label, or None if it must be a string."""
    if isinstance(value, bool) or not is_excel_number(value):
        return None
    if isinstance(value, FormattedNumber | Decimal) and (match := _DECIMAL_PATTERN.fullmatch(value_to_string(value))):
        decimal_count = len(match[1])
        return "0." + "0" * decimal_count if f"{float(value):.{decimal_count}f}" == match[0] else None
    return None if has_significant_formatting(value) else GENERAL_FORMAT
