"""Text normalization, duplicate keys and HTML stripping. Stored models depend on these functions' exact output."""

import re
import unicodedata
from functools import cache, lru_cache
from html import unescape
from html.entities import html5
from html.parser import HTMLParser

import opencc

MAX_HTML_CHARACTERS = 500_000  # parsed per text; style sheets and inline images can precede the first word
MAX_PLACEHOLDER_LENGTH = 19

# Chinese BERT has no token for curly quotes or long dashes, and invisible characters split its words.
_CHARACTER_REPLACEMENTS = str.maketrans(
    dict.fromkeys("“”„‟「」『』", '"')
    | dict.fromkeys("‘’‚‛", "'")
    | dict.fromkeys("‐‒–—―−", "-")
    | dict.fromkeys("\0\u00ad\u200b\u200e\u200f\u202a\u202c\u2060\ufeff")
)
_PLACEHOLDERS = {
    *["na", "null", "none", "nil", "nan", "tbd", "todo", "ditto", "sameasabove", "seeabove", "asabove", "nocomment"],
    *["#na", "#ref", "#value", "#name", "#div0", "notapplicable"],
    *["同上", "如上", "见上", "同前", "无", "暂无", "略", "空", "待定", "未知", "不详", "无内容", "不适用"],
}
_FOUR_HAN_CHARACTERS = re.compile("[\u4e00-\u9fff]{4}")  # longer than any Chinese placeholder
_SIGNIFICANT_PUNCTUATION = "#%&*@"  # Unicode classifies these as punctuation, but C# differs from C

_HIDDEN_TAGS = {"script", "style", "template", "title", "xml"}
_BLOCK_TAGS = {
    *["address", "article", "aside", "blockquote", "body", "br", "caption", "center", "dd", "details", "div", "dl"],
    *["dt", "figcaption", "figure", "footer", "form", "h1", "h2", "h3", "h4", "h5", "h6", "head", "header", "hr"],
    *["html", "li", "main", "nav", "ol", "option", "p", "pre", "section", "summary", "table", "td", "th", "tr", "ul"],
}
_INLINE_TAGS = {
    *["a", "abbr", "b", "big", "button", "cite", "code", "del", "em", "font", "i", "img", "ins", "label", "mark"],
    *["meta", "s", "small", "span", "strike", "strong", "sub", "sup", "u"],
}
_TAG_NAME = "|".join(sorted(_HIDDEN_TAGS | _BLOCK_TAGS | _INLINE_TAGS))
# A bare start tag does not indicate HTML, because it also occurs in List<Table> and in a question about <div>.
_HTML_INDICATOR = re.compile(
    rf"""<(?:
        /(?:{_TAG_NAME})\s*>
      | (?:{_TAG_NAME})\s+[a-z-]+=(?:["']|[^\s<>]+>)
      | [bh]r\s*/?>
      | !doctype\s+html
    )|\A\s*<(?:html|body|div|p)>""",
    re.IGNORECASE | re.VERBOSE,
)
_CHARACTER_REFERENCE = re.compile(r"&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|(?P<name>[A-Za-z][A-Za-z0-9]{1,31}));")
_OVERLONG_REFERENCE = re.compile(r"&#[0-9]{20,};?")  # the parser raises ValueError above 4,300 digits


def normalize_text(text: str) -> str:
    """Return `text` as every method receives it: NFKC, ASCII quotes and dashes, single spaces, Simplified Chinese."""
    text = " ".join(unicodedata.normalize("NFKC", text).translate(_CHARACTER_REPLACEMENTS).split())
    return text if text.isascii() else _load_script_converter().convert(text)


def get_duplicate_key(text: str) -> str:
    """Return a key that is equal for texts that differ only in normalization, case, whitespace or punctuation."""
    return strip_punctuation(normalize_text(text))


def strip_punctuation(normalized_text: str) -> str:
    """Return the duplicate key of a normalized text. A text of only punctuation is its own key."""
    text = normalized_text.casefold()
    return "".join(filter(_is_significant_character, text)) or text


@lru_cache(maxsize=8192)
def get_class_key(name: str) -> str:
    """Return a key that is equal for class names that differ only in case, width, spaces or Chinese script."""
    key = normalize_text(name).casefold()
    return key if is_wordless(key) else key.replace(" ", "")


def strip_template_slots(template: str) -> str:
    """Return a cloze template without its [MASK] and {text} slots."""
    return template.replace("[MASK]", "").replace("{text}", "")


def is_placeholder(text: str) -> bool:
    """Return whether `text` stands for a missing value, as "N/A", "同上" and a spreadsheet's "#REF!" do."""
    if len(text) > MAX_PLACEHOLDER_LENGTH or _FOUR_HAN_CHARACTERS.search(text):
        return False  # avoids the cost of normalizing most texts
    return get_duplicate_key(text) in _PLACEHOLDERS


def is_wordless(text: str) -> bool:
    """Return whether `text` has no letters, and so consists only of digits, punctuation or emoji."""
    return not any(map(str.isalpha, text))


def strip_markup(text: str) -> str:
    """Return the visible text, with a line for each block element, if `text` is HTML, and otherwise `text`.

    Character references such as &amp; are decoded even without tags, if they end in a semicolon.
    """
    if "<" in text and _HTML_INDICATOR.search(text, 0, MAX_HTML_CHARACTERS):
        parser = _VisibleTextParser()
        parser.feed(_OVERLONG_REFERENCE.sub("\ufffd", text[:MAX_HTML_CHARACTERS]))
        parser.close()
        lines = (" ".join(line.split()) for line in "".join(parser.fragments).split("\n"))
        return "\n".join(filter(None, lines))
    return _CHARACTER_REFERENCE.sub(_decode_reference, text[:MAX_HTML_CHARACTERS]) if "&" in text else text


@cache
def _is_significant_character(character: str) -> bool:
    """Return whether a duplicate key keeps `character`. It drops separators and most punctuation."""
    return unicodedata.category(character)[0] not in "PZ" or character in _SIGNIFICANT_PUNCTUATION


@cache
def _load_script_converter() -> opencc.OpenCC:
    """Return the converter from Traditional to Simplified Chinese."""
    return opencc.OpenCC("t2s")


def _decode_reference(match: re.Match[str]) -> str:
    # unescape would also decode a prefix of an unknown name, such as &not in &notes;.
    return match[0] if match["name"] and f"{match['name']};" not in html5 else unescape(match[0])


class _VisibleTextParser(HTMLParser):
    """Collects the text outside hidden elements, with a newline at each boundary of a block element."""

    def __init__(self) -> None:
        super().__init__()
        self.fragments: list[str] = []
        self._hidden_depth = 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _HIDDEN_TAGS:
            self._hidden_depth += 1
        if tag in _BLOCK_TAGS:
            self.fragments.append("\n")

    def handle_endtag(self, tag: str) -> None:
        if tag in _HIDDEN_TAGS and self._hidden_depth:
            self._hidden_depth -= 1
        if tag in _BLOCK_TAGS:
            self.fragments.append("\n")

    def handle_data(self, data: str) -> None:
        if not self._hidden_depth:
            self.fragments.append(data.replace("\n", " "))
