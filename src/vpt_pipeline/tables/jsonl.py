"""Reader and writer for JSON Lines. The reader also accepts one JSON array of the same objects."""

import json
import math
import re
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.tables.cells import (
    MAX_HEAD_ROWS,
    ColumnBatches,
    FormattedNumber,
    RawRow,
    TableSource,
    iter_batch_rows,
    value_to_string,
)
from vpt_pipeline.tables.limits import MAX_JSON_DEPTH
from vpt_pipeline.tables.text_files import read_lines


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dictionary. Raise ValueError for a duplicate key, which `json` would silently drop."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("an object has a duplicate key")
    return fields


_DECODER = json.JSONDecoder(parse_float=FormattedNumber, object_pairs_hook=_build_object, strict=False)
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=value_to_string)
_UNICODE_NEWLINE_PATTERN = re.compile("[\x85\u2028\u2029]")  # valid in JSON, but many readers split lines at them


def open_jsonl(path: Path, encoding: str, *, reject_new_keys: bool) -> TableSource:
    """Return a source whose columns are the keys of the first MAX_HEAD_ROWS objects.

    A key that first occurs later is an error if `reject_new_keys`, and is otherwise ignored.
    """
    with closing(_iter_objects(path, encoding)) as objects:
        column_names = list(dict.fromkeys(key for _, fields in islice(objects, MAX_HEAD_ROWS) for key in fields))

    def iter_rows() -> Generator[RawRow]:
        known_keys = set(column_names)
        for row_number, fields in _iter_objects(path, encoding):
            if reject_new_keys and not fields.keys() <= known_keys:
                new_keys = format_list(sorted(fields.keys() - known_keys))
                raise VptError(
                    f"{path}, row {row_number}: the first {MAX_HEAD_ROWS:,} rows have no key {new_keys}. "
                    "Add it to the first row, with the value null if necessary."
                )
            yield RawRow(row_number, [fields.get(name) for name in column_names])

    return TableSource(iter_rows, column_names=column_names)


def write_jsonl(stream: TextIO, column_names: Sequence[str], batches: ColumnBatches) -> None:
    """Write one object per row to `stream`, with a flush after each batch."""
    for columns in batches:
        rows = iter_batch_rows([columns])
        stream.writelines(_format_line(dict(zip(column_names, row, strict=True))) for row in rows)
        stream.flush()


def _iter_objects(path: Path, encoding: str) -> Generator[tuple[int, dict[str, Any]]]:
    """Yield each row's number and object. A bare string becomes an object with the key `text`."""
    for row_number, value in _iter_values(path, encoding):
        if not isinstance(value, dict | str):
            raise VptError(f'{path}, row {row_number} is not a JSON object. Write each row as {{"text": ...}}.')
        yield row_number, value if isinstance(value, dict) else {"text": value}


def _iter_values(path: Path, encoding: str) -> Generator[tuple[int, Any]]:
    """Yield each line's number and value or, if the file is one array, each element's 1-based position and value."""
    lines = read_lines(path, encoding, max_length=None)  # an entire array may be on one line
    is_first_value = True
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if is_first_value and line.lstrip().startswith("["):
            yield from enumerate(_parse_json(path, line_number, line + "".join(lines)), 1)
            return
        is_first_value = False
        yield line_number, _parse_json(path, line_number, line.strip())


def _parse_json(path: Path, line_number: int, text: str) -> Any:
    """Parse `text`, which starts at `line_number` of `path`. Raise VptError if it is invalid or nested too deeply."""
    try:
        value = _DECODER.decode(text)
        if text.count("[") + text.count("{") > MAX_JSON_DEPTH and _measure_depth(value) > MAX_JSON_DEPTH:
            raise RecursionError
        if "\\ud" in text or "\\uD" in text:
            # An unpaired surrogate is valid JSON, but cannot be encoded as UTF-8.
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise VptError(
            f"{path}, line {line_number}: the nesting of arrays and objects exceeds the limit of {MAX_JSON_DEPTH} "
            "levels. Flatten or remove that value."
        ) from None
    except ValueError as error:
        error_line = line_number + getattr(error, "lineno", 1) - 1
        raise VptError(
            f"{path}, line {error_line} is not valid JSON ({getattr(error, 'msg', error)}). "
            "Check that the file is complete and has one object per line, or one array of objects."
        ) from error
    return value


def _measure_depth(value: Any) -> int:
    """Return the nesting depth of `value`, by breadth-first traversal."""
    depth = 0
    level = [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return depth


def _format_line(fields: dict[str, Any]) -> str:
    if FormattedNumber in map(type, fields.values()):
        members = (f"{_ENCODER.encode(key)}: {_encode_value(value)}" for key, value in fields.items())
        line = "{" + ", ".join(members) + "}"
    else:
        line = _ENCODER.encode(_replace_non_finite(fields))
    return _UNICODE_NEWLINE_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", line) + "\n"


def _encode_value(value: Any) -> str:
    """Return `value` as JSON. A FormattedNumber keeps its source text, because 1.1 and 1.10 are different labels."""
    if isinstance(value, FormattedNumber) and math.isfinite(value):
        return value.text
    return _ENCODER.encode(_replace_non_finite(value))


def _replace_non_finite(value: Any) -> Any:
    """Recursively replace NaN and infinity, which JSON cannot represent, with None."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
