"""Encoding detection and decoding errors."""

import pytest
from table_helpers import LARGE_CSV, SMALL_CSV, format_rows, read_texts

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.errors import VptError
from vpt_pipeline.tables import TableFile


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gb18030", "utf-16"])
@pytest.mark.parametrize("texts", [["体育"], ["好😊", "★★！！"], ["plain"] * 20_000 + ["学习", "体育"]])
def test_encoding_is_detected(write_file, encoding, texts):
    assert read_texts(write_file("\n".join(["text", *texts]), encoding=encoding)) == texts


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("25°C ±2", "utf-8"),
        ("iPhone 15 Pro Max 发布", "utf-8"),
        ("iPhone 15 Pro Max 发布", "gb18030"),
        ("央行宣布調降利率，銀行股上漲", "big5"),
        ("Un café à emporter, s’il vous plaît", "cp1252"),
    ],
)
def test_encoding_is_detected_from_one_short_text(write_file, text, encoding):
    assert read_texts(write_file(f"text\n{text}\n", encoding=encoding)) == [text]


@pytest.mark.parametrize("encoding", ["gbk", "big5"])
def test_encoding_is_detected_from_chinese_labels_of_english_texts(write_file, encoding):
    labels = ["好評", "差評", "其他"] * 20
    lines = (f"Order {index} was great and came quickly,{label}\n" for index, label in enumerate(labels))
    assert read_labelled_table(write_file("text,label\n" + "".join(lines), encoding=encoding)).labels == labels


def test_incorrect_encoding_option_is_rejected(write_file):
    with pytest.raises(VptError, match="not utf-16 text"):
        read_labelled_table(TableFile(write_file(SMALL_CSV), encoding="utf-16"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param((LARGE_CSV + format_rows() * 500).encode() + b"\xff,x\n", "line 4002: .*UTF-8", id="invalid-byte"),
        pytest.param(LARGE_CSV.encode("utf-16")[:-1], "line 2001: .*UTF-8", id="truncated"),
        pytest.param(b"PK\x03\x04\x00\xff\xff", "suffix", id="binary"),
    ],
)
def test_undecodable_bytes_are_rejected(write_file, content, message):
    with pytest.raises(VptError, match=rf"table\.csv.*{message}"):
        read_texts(write_file(content))
