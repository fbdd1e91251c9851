"""Parsing and writing of JSON Lines."""

import datetime as dt

import pytest
from table_helpers import read_texts

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.errors import VptError
from vpt_pipeline.tables import open_table, write_table


def test_numeric_labels_keep_significant_trailing_zeros(write_file):
    lines = "".join(f'{{"text": "好", "label": {value}}}\n' for value in ["1.10", "1.1", "2.0", "null", '"007"'])
    assert read_labelled_table(write_file(lines, "a.jsonl")).labels == ["1.10", "1.1", "2", "", "007"]


def test_missing_and_null_texts_are_blank_rows(write_file):
    path = write_file('{"text": "甲\u2028乙"}\n{}\n{"text": null}\n', "a.jsonl")
    assert read_texts(path) == ["甲\u2028乙", "", ""]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param('{"text": "甲"}\n{"text": "乙', "line 2 is not valid JSON", id="truncated"),
        pytest.param('{"text": "\\ud83d"}', "line 1 is not valid JSON", id="unpaired-surrogate"),
        pytest.param('{"text": "甲", "text": "乙"}', "line 1 .*duplicate key", id="duplicate-key"),
        pytest.param('{"text": ["甲", "乙"]}', "row 1: text holds a list", id="list-text"),
        pytest.param('{"text": "甲"}\n' * 1000 + '{"text": "乙", "id": 1}', "row 1001: .*no key id", id="late-key"),
    ],
)
def test_malformed_row_error_names_the_file_and_location(write_file, content, message):
    with pytest.raises(VptError, match=rf"a\.jsonl, {message}"):
        read_texts(write_file(content, "a.jsonl"))


@pytest.mark.parametrize("depth", [100, 1100, 200_000])
def test_nesting_above_the_depth_limit_is_rejected(write_file, depth):
    nested_value = "[" * depth + "]" * depth
    with pytest.raises(VptError, match=r"line 2: .* 100 levels"):
        read_texts(write_file('{"text": "甲"}\n{"text": "乙", "meta": ' + nested_value + "}", "a.jsonl"))


def test_nesting_at_the_depth_limit_round_trips(write_file, tmp_path):
    line = '{"text": "' + "[" * 200 + '", "meta": ' + "[" * 99 + "]" * 99 + "}\n"
    table = open_table(write_file(line, "a.jsonl"), labelled=False)
    write_table(tmp_path / "b.jsonl", table.columns, (row.cells for row in table.iter_rows()))
    assert (tmp_path / "b.jsonl").read_text() == line


def test_output_is_strict_json_with_one_line_per_row(tmp_path):
    write_table(tmp_path / "a.jsonl", ["a", "b", "c"], [["甲\u2028", float("nan"), dt.date(2024, 1, 2)]])
    assert (tmp_path / "a.jsonl").read_text("utf-8") == '{"a": "甲\\u2028", "b": null, "c": "2024-01-02"}\n'
