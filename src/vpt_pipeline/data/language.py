"""Language-dependent processing: word segmentation, detection of Chinese, and topic-neutral background texts."""

import logging
import re
import unicodedata
import warnings
from contextlib import suppress
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import Any

from vpt_pipeline.config.paths import get_cache_directory
from vpt_pipeline.data.normalization import normalize_text

MIN_CHINESE_FRACTION = 0.2  # of the words; below this, texts are treated as another language
MAX_HAN_PER_KANA = 5  # in a Japanese text; a Chinese text may contain a few kana
_HAN_PER_LETTER = 0.4  # a word is about two Chinese characters, or five other letters

_IDEOGRAPHS = "\u3400-\u9fff"
_HAN = f"{_IDEOGRAPHS}々"  # with the Japanese iteration mark
_HIRAGANA = "ぁ-ゖ"
_KATAKANA = "ァ-ヺー"
_IDEOGRAPH = re.compile(f"[{_IDEOGRAPHS}]")
_HAN_CHARACTER = re.compile(f"[{_HAN}]")
_KANA_CHARACTER = re.compile(f"[{_HIRAGANA}{_KATAKANA}]")
_SCRIPT_RUN = re.compile(f"(?P<han>[{_HAN}]+)|[^{_HAN}]+")
_OKURIGANA = f"(?![をがはにのでともへや])[{_HIRAGANA}]"  # any hiragana but a particle
_NOUN_ENDING = "[いきぎちびみりえけめれ]"
# Japanese changes script at most word boundaries.
_JAPANESE_WORD = re.compile(
    rf"""(?:[{_HAN}](?:{_NOUN_ENDING}|し)(?=[{_HAN}]))*                # 問い in 問い合わせ
        (?: [{_HAN}]{{2,}}(?:{_NOUN_ENDING}(?!{_OKURIGANA}))?       # 返金, 支払い
          | [{_HAN}](?:{_OKURIGANA})* )                             # 届かない
      | [{_KATAKANA}]+
      | (?<!\w)[{_HIRAGANA}]{{3,}}
      | [^{_HAN}{_HIRAGANA}{_KATAKANA}]+
    """,
    re.VERBOSE,
)

# Model-written sentences on unrelated topics. Their mean embedding estimates the component that all texts share.
CHINESE_BACKGROUND_SENTENCES = [
    "今天下午的会议改到三点，请大家准时参加",
    "多地迎来降温，部分路段出现拥堵",
    "这家店的东西还可以，就是等的时间有点长",
    "新款产品下月上市，价格尚未公布",
    "请问这个要怎么办理，需要带哪些材料？",
    "本文分析了该方法的特点，并给出了改进建议",
    "主队在最后时刻扳平比分",
    "公司发布半年报，收入与去年基本持平",
    "孩子今年上初中，家长应该注意什么",
    "两国代表就合作问题交换了意见",
    "她主演的新剧昨晚开播，引起观众讨论",
    "用了一个星期就坏了，联系了几次都没人管",
    "周末去了趟郊外，风景很好，下次还想再来",
    "警方提醒市民保管好个人物品",
    "更新之后增加了几个功能，界面也变了",
    "为什么越来越多的年轻人选择回老家生活？",
]

ENGLISH_BACKGROUND_SENTENCES = [
    "The meeting has been moved to three this afternoon.",
    "Cold weather slowed traffic in several cities.",
    "The food was fine, but we had to wait a long time.",
    "The new model goes on sale next month.",
    "How do I apply, and which documents do I need?",
    "We analyse the method and suggest some improvements.",
    "The home side drew level in the last minute.",
    "The company said that revenue was flat this year.",
    "Officials from both countries met on Tuesday.",
    "Her new series opened last night to mixed reviews.",
    "It broke after a week and nobody answers my calls.",
    "We had a lovely weekend and would go again.",
]

# Their mean embedding estimates the component that any short text shares with a class name.
GENERIC_WORDS = ["东西", "你好", "其他", "什么", "qwer", "thing"]


def compute_chinese_fraction(text: str) -> float:
    """Estimate the fraction of the words in `text` that are Chinese, from its character counts."""
    han_count = len(_IDEOGRAPH.findall(text))
    if not han_count:
        return 0.0
    other_letter_count = sum(map(str.isalpha, text)) - han_count
    return han_count / (han_count + _HAN_PER_LETTER * other_letter_count)


def get_background_sentences(chinese_fraction: float) -> list[str]:
    """Return the Chinese or the English background sentences, for texts with this fraction of Chinese words."""
    return CHINESE_BACKGROUND_SENTENCES if chinese_fraction > MIN_CHINESE_FRACTION else ENGLISH_BACKGROUND_SENTENCES


def segment_text(text: str) -> list[str]:
    """Return jieba's segments, whose concatenation is `text`."""
    return _load_segmenter().lcut(text)


def extract_terms(text: str) -> list[str]:
    """Return the segments that contain a letter or a digit. Stored `tfidf` models depend on this exact output."""
    return [segment for segment in segment_text(text) if any(map(str.isalnum, segment))]


def split_words(text: str) -> list[str]:
    """Return the words of a text in any script, for display: NFKC-normalized, with their case and script unchanged."""
    text = unicodedata.normalize("NFKC", text)
    runs = ["".join(run) for is_word, run in groupby(text, _is_word_character) if is_word]
    is_japanese = len(_HAN_CHARACTER.findall(text)) < MAX_HAN_PER_KANA * len(_KANA_CHARACTER.findall(text))
    if is_japanese:
        return [word for run in runs for word in _JAPANESE_WORD.findall(run)]
    words = []
    for run in runs:
        for match in _SCRIPT_RUN.finditer(run):
            words += _split_chinese(match[0]) if match["han"] else [match[0]]
    return words


def get_common_nouns(count: int) -> list[str]:
    """Return the `count` most frequent nouns of at least two characters in jieba's dictionary."""
    with _load_segmenter().get_dict_file() as file:
        # Each line has a word, its frequency and its part of speech.
        entries = [line.decode().split() for line in file if line.rstrip().endswith(b" n")]
    entries.sort(key=lambda entry: -int(entry[1]))
    return [word for word, _, _ in entries if len(word) > 1][:count]


def _split_chinese(text: str) -> list[str]:
    """Split `text` where jieba splits its Simplified form, which is the form in jieba's dictionary."""
    offsets = accumulate(map(len, segment_text(normalize_text(text))), initial=0)
    return [text[start:end] for start, end in pairwise(offsets)]


@cache
def _is_word_character(character: str) -> bool:
    """Return whether `character` is a letter, a digit or a combining mark, such as a Devanagari vowel sign."""
    return unicodedata.category(character)[0] in "LMN"


@cache
def _load_segmenter() -> Any:
    with warnings.catch_warnings(action="ignore"):
        import jieba

    jieba.setLogLevel(logging.CRITICAL)  # if its cache is not writable, jieba continues but logs a traceback
    segmenter = jieba.Tokenizer()
    # By default jieba unmarshals its dictionary from the shared temporary directory, which other users can write.
    with suppress(OSError):
        get_cache_directory().mkdir(parents=True, exist_ok=True)
    segmenter.tmp_dir = str(get_cache_directory())
    return segmenter
