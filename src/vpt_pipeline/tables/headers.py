"""Heuristics that distinguish titles, headers and footers from data rows.

They read a table's head: its first non-blank rows, as text. A byline is a metadata row such as 制表：运营部.
`known_headers` is a set of names in the form that `normalize_header` returns.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence, Set
from functools import lru_cache
from statistics import median
from typing import Literal

from vpt_pipeline.tables.cells import RawRow
from vpt_pipeline.tables.limits import MAX_COLUMNS

ReadPurpose = Literal["fit", "predict", "classes"]  # the file has labelled texts, unlabelled texts or a class list


def _split_words(words: str) -> frozenset[str]:
    return frozenset(words.split())


TEXT_HEADERS = _split_words(
    "text texts content sentence title headline body review comment message query question utterance "
    "文本 内容 正文 标题 句子 评论 问题 文本内容 评论内容 新闻内容 新闻标题 內容 標題"
)
LABEL_HEADERS = _split_words(
    "label labels class category target tag intent sentiment topic labelname classname categoryname "
    "类别 标签 分类 类型 类目 意图 情感 类别名称 标签名称 分类名称 類別 標籤 分類"
)
FALLBACK_LABEL_HEADERS = _split_words(
    "tags classes categories intents topics emotion 情绪 主题 问题类型 问题分类 工单类型"
)
ID_HEADERS = _split_words("id index idx uid uuid unnamed0 编号 序号 编码")
REMARK_HEADERS = _split_words("note notes remark remarks status 备注 備註 说明 状态 处理人 负责人")
DESCRIPTION_HEADERS = _split_words(
    "description desc labeldes labeldesc definition meaning 描述 说明 定义 含义 类别描述 类别说明"
)
# These identify a header row, but do not determine which column has the texts.
WEAK_TEXT_HEADERS = frozenset(
    qualifier + noun
    for qualifier in _split_words("客户 用户 顾客 工单 投诉 问题 商品 反馈 留言 评价 消息 微博 customer user")
    for noun in _split_words("反馈 内容 评论 评价 留言 描述 意见 feedback comment review message")
) | _split_words("feedback comments reviews abstract paragraph sentences 摘要 简介 簡介 概要 原文 文章 段落 留言")

HEADER_SEARCH_ROWS = 10  # the header is among this many non-blank rows
_MAX_FOOTER_CELL_LENGTH = 200

_BYLINE_KEYS = _split_words(
    "制表 制表人 导出人 日期 导出日期 导出时间 制表日期 来源 数据来源 exported generated created source"
)
_CODE_PATTERN = re.compile(r"(?=.*\d)[!-~]+|[\d\s:/.,+-]+", re.ASCII)
_COLUMN_NAME_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,30}( [A-Za-z0-9_.()-]+){0,2}|[\w()（）/ ]{1,8}")
_BYLINE_PATTERN = re.compile(r"[^\W\d][\w ]{0,14}[:：].{0,40}")
_TITLE_PATTERN = re.compile(
    r"(表|[清名]单|汇总|统计|导出|数据|报告|明细|记录)[\d\s年月日_./-]*([(（].*[)）])?$|\b(report|export|exported|summary)\b",
    re.IGNORECASE,
)
_CONVERSATIONAL_PATTERN = re.compile(r"[，。！？!?我你您吗呢]|\b(i|my|you|your|please)\b", re.IGNORECASE)
_TOTAL_PATTERN = re.compile(
    r"(合 *计|总 *计|小 *计|共计|总数|(\S+ )?汇总|合計|總計|(grand |sub)?totals?( rows)?|sum)"
    r"([(（]\w+[)）])?[:： ]*(?P<count>.*)",
    re.IGNORECASE,
)
_COUNT_PATTERN = re.compile(r"共? *[-+¥$]?[\d.,% ]*[条行个项类]?|[-—/]+")


@lru_cache(maxsize=2 * MAX_COLUMNS)
def normalize_header(name: str) -> str:
    """Return `name` in NFKC form and casefolded, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name


def is_code(cell: str) -> bool:
    """Return whether `cell` is a number, a date or an ID, as opposed to natural language."""
    return bool(_CODE_PATTERN.fullmatch(cell))


def drop_blanks(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell]


def get_column_values(rows: Sequence[RawRow], column_index: int) -> list[str]:
    """Return the non-blank cells of one column."""
    return [cells[column_index] for _, cells in rows if column_index < len(cells) and cells[column_index]]


def is_categorical(values: Sequence[str]) -> bool:
    """Return whether more than half of `values` have a duplicate, as labels do."""
    return 2 * sum(count for count in Counter(values).values() if count > 1) > len(values)


def is_footer(cells: Sequence[str]) -> bool:
    """Return whether a row is a byline such as 制表人：张三, or a word such as 合计 (total) with only counts."""
    values = drop_blanks(cells)
    if any(len(value) > _MAX_FOOTER_CELL_LENGTH for value in values):
        return False
    has_byline_key = bool(values) and normalize_header(re.split("[:：]", values[0])[0]) in _BYLINE_KEYS
    if has_byline_key and all(map(_BYLINE_PATTERN.fullmatch, values)):
        return True
    non_counts = [value for value in values if not _COUNT_PATTERN.fullmatch(value)]
    match = _TOTAL_PATTERN.fullmatch(non_counts[0]) if len(non_counts) == 1 else None
    return bool(match and _COUNT_PATTERN.fullmatch(match["count"]))


def count_preamble_rows(head: Sequence[RawRow]) -> int:
    """Return the number of titles and bylines above a multi-column table, or 0 for a single-column one."""
    is_table_row = [not _is_preamble(cells) for _, cells in head]
    if any(is_table_row[:HEADER_SEARCH_ROWS]) and 2 * sum(is_table_row) >= len(is_table_row):
        return is_table_row.index(True)
    return 0


def find_single_column_header(head: Sequence[RawRow], known_headers: Set[str]) -> int | None:
    """Return the index of the first row that is one known header, if the table below mostly has one column."""
    for row_index, (_, cells) in enumerate(head[:HEADER_SEARCH_ROWS]):
        values = drop_blanks(cells)
        if len(values) == 1 and normalize_header(values[0]) in known_headers:
            table_rows = head[row_index:]
            single_cell_count = sum(len(drop_blanks(row.cells)) == 1 for row in table_rows)
            return row_index if 2 * single_cell_count > len(table_rows) else None
    return None


def find_known_header(head: Sequence[RawRow], known_headers: Set[str]) -> int | None:
    """Return the index of the row that has one of `known_headers` and no data row above it, or None.

    A row with several known headers takes precedence over an earlier row with one.
    """
    header_index = None
    for row_index, (_, cells) in enumerate(head[:HEADER_SEARCH_ROWS]):
        values = drop_blanks(cells)
        known_count = len({normalize_header(value) for value in values} & known_headers)
        if known_count > 1 and not _has_data_above(head, row_index):
            return row_index
        if not known_count or header_index is not None:
            continue
        rows_above = [row.cells for row in head[:row_index]]
        if len(values) == 1:
            if row_index == find_single_column_header(head, known_headers) and all(map(_is_title, rows_above)):
                header_index = row_index
        elif all(len(drop_blanks(row)) < len(values) or _is_preamble(row) for row in rows_above):
            header_index = None if _is_data_row(head, row_index, known_headers) else row_index
    return header_index


def detect_unknown_header(head: Sequence[RawRow], row_index: int) -> bool | None:
    """Return whether a row with no known header is the header row, or None if the rows below are inconclusive."""
    cells = head[row_index].cells
    body = head[row_index + 1 :]
    names = drop_blanks(cells)
    if len(names) > 1 and names == [str(index) for index in range(len(names))]:
        return True  # pandas's default column names
    if len(names) < 2 or _has_repeat_below(head, row_index):
        return False
    if not all(map(_is_column_name, names)):
        # A survey question is as long as its answers, but as data its row would have the only unique label.
        value_counts = (Counter(get_column_values(body, index)).values() for index, name in enumerate(cells) if name)
        return None if any(len(counts) > 1 and min(counts) > 1 for counts in value_counts) else False
    if all(len(row.cells) < len(names) for row in body):
        return False  # more likely a data row with an unquoted delimiter

    columns = [
        (name, values) for index, name in enumerate(cells) if name and (values := get_column_values(body, index))
    ]
    if code_column_names := [name for name, values in columns if all(map(is_code, values))]:
        return not any(map(is_code, code_column_names))
    has_long_texts = any(3 * _count_words(name) <= median(map(_count_words, values)) for name, values in columns)
    has_labels = any(is_categorical(values) for _, values in columns)
    if has_long_texts and has_labels:
        return True
    return None if has_long_texts or has_labels else False


def _is_preamble(cells: Sequence[str]) -> bool:
    """Return whether a row above a multi-column table is a title or a byline."""
    values = drop_blanks(cells)
    if len(values) == 1 or normalize_header(values[0]) in _BYLINE_KEYS:
        return True
    return all(map(_BYLINE_PATTERN.fullmatch, values))


def _is_title(cells: Sequence[str]) -> bool:
    """Return whether a row above a single-column table is a title. Every row there has one cell, so wording decides."""
    values = drop_blanks(cells)
    text = values[0]
    if len(values) > 1 or text.startswith("# "):
        return True
    has_title_wording = bool(_TITLE_PATTERN.search(text) or _BYLINE_PATTERN.fullmatch(text))
    return has_title_wording and not _CONVERSATIONAL_PATTERN.search(text)


def _is_column_name(cell: str) -> bool:
    """Return whether `cell` is short and plain enough to be a column name."""
    return bool(_COLUMN_NAME_PATTERN.fullmatch(cell)) and not cell.isdigit()


def _has_repeat_below(head: Sequence[RawRow], row_index: int) -> bool:
    """Return whether a cell of the row occurs again in its column. 评论 can be a class name as well as a header."""
    cells = head[row_index].cells
    rows_below = (row.cells for row in head[row_index + 1 :] if row.cells != cells)
    return any(cell and cell == other for row in rows_below for cell, other in zip(cells, row, strict=False))


def _has_data_above(head: Sequence[RawRow], row_index: int) -> bool:
    return any(len(drop_blanks(head[index].cells)) > 1 and _has_repeat_below(head, index) for index in range(row_index))


def _is_data_row(head: Sequence[RawRow], row_index: int, known_headers: Set[str]) -> bool:
    """Return whether a row with one known header is a text whose label happens to be that word."""
    if _has_repeat_below(head, row_index):
        return True
    # With one example per class no label repeats, but the word is then above other short names and beside a sentence.
    cells = head[row_index].cells
    column_index = next(index for index, cell in enumerate(cells) if normalize_header(cell) in known_headers)
    values = get_column_values(head[row_index + 1 :], column_index)
    if not values or is_categorical(values) or any(map(is_code, values)):
        return False
    return all(map(_is_column_name, values)) and sum(map(_is_column_name, cells)) == 1


def _count_words(cell: str) -> int:
    """Return the number of ASCII words plus the number of other characters, such as Chinese ones."""
    return len(re.findall(r"[!-~]+|\S", cell))
