"""Detection of titles, headers and footers."""

import pytest
from table_helpers import LABELS, TEXTS, format_rows, read_texts

from vpt_pipeline.data.loading import read_labelled_table
from vpt_pipeline.errors import VptError


@pytest.mark.parametrize("header", ["摘要", "简介", "原文", "Abstract"])
def test_weak_text_header_is_detected_in_a_single_column_sheet(write_workbook, header):
    assert read_texts(write_workbook([[text] for text in (header, *TEXTS[:2])])) == TEXTS[:2]


@pytest.mark.parametrize(
    "content", ["一月客户评论汇总\n评论内容\n甲\n", "标题行\n\n文本\n甲\n", "# exported\n文本\n甲\n"]
)
def test_title_above_a_single_column_header_is_skipped(write_file, content):
    assert read_texts(write_file(content)) == ["甲"]


@pytest.mark.parametrize(
    "first_text", ["快递太慢了，我要退单", "为什么查不到我的订单", "数据线不好用", "please export my orders"]
)
def test_text_above_a_header_word_is_not_a_title(write_file, first_text):
    texts = [first_text, "评论", "东西不错", "很好吃"]
    assert read_texts(write_file("\n".join(texts), "a.txt")) == texts


@pytest.mark.parametrize("texts", [["甲", "评论", "乙"], ["很好吃", "不错", "", "评论", "太慢", "态度差"]])
def test_header_word_below_texts_is_a_text_in_txt(write_file, texts):
    assert read_texts(write_file("\n".join(texts) + "\n", "a.txt")) == texts


def test_header_word_below_texts_is_ambiguous_in_csv(write_file):
    with pytest.raises(VptError, match=r"table\.csv, row 4 .*--text-column 评论"):
        read_texts(write_file("很好吃\n不错\n\n评论\n太慢\n"))


@pytest.mark.parametrize("first_line", ["这是一篇关于比赛的文章,评论", "这一条还没有标签,", "好,体育"])
def test_first_row_of_a_headerless_table_is_data(write_file, first_line):
    examples = read_labelled_table(write_file(f"{first_line}\n{format_rows()}另一篇关于比赛的文章,评论\n"))
    assert [examples.texts[0], examples.labels[0]] == first_line.split(",")


def test_header_word_is_a_label_in_a_headerless_one_shot_table(write_file):
    assert read_labelled_table(write_file(f"{TEXTS[0]},情感\n{TEXTS[1]},财经\n")).labels == ["情感", "财经"]


def test_ambiguous_header_requires_text_column(write_file):
    path = write_file("说法,操作\n加一个人,添加\n删掉他,删除\n新增一位,添加\n")
    with pytest.raises(VptError, match=r"row 1 .* header or data.*--text-column"):
        read_labelled_table(path)
    assert read_labelled_table(path, text_column="说法").labels == ["添加", "删除", "添加"]


def test_repeated_subtotal_is_not_a_class(write_file):
    content = "text,label\n" + format_rows("{text},{label}\n小计,1\n") + "合计（条）,4\n"
    assert read_labelled_table(write_file(content)).labels == LABELS


def test_footer_word_is_a_text_if_its_label_is_a_class(write_file):
    examples = read_labelled_table(write_file("text,label\nbalance,1\nhello,2\ntotal,1\n"))
    assert examples.texts == ["balance", "hello", "total"]
