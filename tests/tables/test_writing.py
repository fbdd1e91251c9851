"""Properties that every output format shares, and validation of the output path."""

from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.errors import VptError
from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.tables import check_table_output, open_table, write_table
from vpt_pipeline.tables.cells import FormattedNumber

SUFFIXES = [".csv", ".tsv", ".xlsx", ".jsonl", ".parquet"]
FRAGMENTS = [
    *"体體😊a0 ,;|\"'\t\r\n\u2028\x1b<&=@+-_é",
    "_x0041_",
    "体育",
    "评论",
    "label",
    "1.10",
    "007",
    "true",
    "NA",
]
STRIPPED_TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=6).map("".join).map(str.strip).filter(bool)


def read_cells(path):
    return [row.cells for row in open_table(path, labelled=False).iter_rows()]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(texts=st.lists(st.text("体😊a0 ,;|\"'\t\r\n\u2028\x1b<&=").map("文{}".format), min_size=1, max_size=5))
def test_string_cells_round_trip(tmp_path_factory, suffix, texts):
    path = tmp_path_factory.mktemp("out") / f"a{suffix}"
    rows = [[f"{index:03}", text] for index, text in enumerate(texts)]
    assert write_table(path, ["id", "text"], iter(rows)) == len(rows)
    assert read_cells(path) == rows


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=150)
@given(rows=st.lists(st.tuples(STRIPPED_TEXTS, STRIPPED_TEXTS), min_size=1, max_size=6))
def test_texts_and_labels_round_trip(tmp_path_factory, suffix, rows):
    path = tmp_path_factory.getbasetemp() / f"round-trip{suffix}"
    write_table(path, ["text", "label"], rows)
    examples = read_labelled_table(path)
    assert list(zip(examples.texts, examples.labels, strict=True)) == rows


@pytest.mark.parametrize("suffix", [".xlsx", ".jsonl", ".parquet"])
def test_typed_values_round_trip(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_table(path, ["text", "n", "n", "unsure", "x"], [["甲", 1, np.float32(0.5), np.True_, None]])
    assert open_table(path, labelled=False).columns == ["text", "n", "n_2", "unsure", "x"]
    assert repr(read_cells(path)) == repr([["甲", 1, 0.5, True, None]])


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".xlsx"])
@pytest.mark.parametrize(
    "labels", [[FormattedNumber("1.10"), 1.1, FormattedNumber("2.00")], [Decimal("1.10"), Decimal("1.1"), 2.0]]
)
def test_numeric_labels_round_trip(tmp_path, suffix, labels):
    path = tmp_path / f"a{suffix}"
    write_table(path, ["text", "label"], (["甲", label] for label in labels), label_indices=[1])
    assert read_labelled_table(path).labels == ["1.10", "1.1", "2"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_failed_write_keeps_the_previous_output(tmp_path, suffix):
    def iter_failing_rows():
        yield ["甲"]
        raise KeyError

    path = tmp_path / f"a{suffix}"
    assert write_table(path, ["text"], []) == 0
    previous_content = path.read_bytes()
    with pytest.raises(KeyError):
        write_table(path, ["text"], iter_failing_rows())
    assert path.read_bytes() == previous_content
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("table.csv", r"table\.csv.*table\.csv"),
        ("symlink.csv", r"symlink\.csv.*table\.csv"),
        ("hardlink.csv", r"hardlink\.csv.*table\.csv"),
        (".", r"is a directory.*predictions\.csv"),
        ("a.xls", r"a\.xls.*\.parquet"),
        ("table.csv/a.csv", r"a\.csv.*table\.csv"),
    ],
)
def test_invalid_output_path_is_rejected_despite_force(write_file, tmp_path, name, message):
    source = write_file("text\n")
    (tmp_path / "symlink.csv").symlink_to(source)
    (tmp_path / "hardlink.csv").hardlink_to(source)
    check_table_output(Output(tmp_path / "new" / "out.CSV", "predict"), source)  # a valid path does not raise
    with pytest.raises(VptError, match=message):
        check_table_output(Output(tmp_path / name, "predict", force=True), source)
