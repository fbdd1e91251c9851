"""Reading and writing of Parquet."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from table_helpers import read_texts

from vpt_pipeline.tables import open_table, write_table, writing


def test_cells_keep_their_native_types(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"id": [2**60, None], "text": ["甲", None], "label": [1.0, None]}), path)
    assert list(open_table(path, labelled=True).iter_rows()) == [(1, [2**60, "甲", 1.0], "甲", "1")]
    assert read_texts(path) == ["甲", ""]


@pytest.mark.slow
def test_batch_size_is_reduced_for_long_texts(tmp_path):
    path = tmp_path / "a.parquet"
    texts = pa.DictionaryArray.from_arrays([0] * 100, ["a" * 10**6])
    pq.write_table(pa.table({"text": texts}), path, store_schema=False)
    batch_sizes = [len(batch.texts) for batch in open_table(path, labelled=False).iter_batches(8192)]
    assert batch_sizes == [33, 33, 33, 1]


@pytest.mark.parametrize("batch_size", [1, 100])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([None, 1], [None, 1]),
        ([1, 2.5], [1.0, 2.5]),
        ([1, "a", None], ["1", "a", None]),
        ([2.5, True], ["2.5", "true"]),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        ([2**70], [str(2**70)]),
        ([[], ["a"]], [[], ["a"]]),
        ([{}], ["{}"]),
    ],
)
def test_writer_infers_a_common_column_type(tmp_path, monkeypatch, batch_size, values, expected):
    monkeypatch.setattr(writing, "WRITE_BATCH_SIZE", batch_size)
    write_table(tmp_path / "a.parquet", ["x"], ([value] for value in values))
    assert repr(pq.read_table(tmp_path / "a.parquet")["x"].to_pylist()) == repr(expected)
