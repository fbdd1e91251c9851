"""Analysis of class names: codes with no meaning, identifiers, catch-all classes, and joined labels."""

import re
from collections import Counter
from collections.abc import Collection

from vpt_pipeline.data.examples import Classes
from vpt_pipeline.data.normalization import normalize_text

MIN_ACRONYM_COUNT = 6  # of one length, before they count as codes; a few, such as HR, IT and PR, are words
MAX_ACRONYM_LENGTH = 4
MIN_COMPOUND_LENGTH = 6  # a shorter mixed-case name is one word: WiFi, macOS, MySQL

_CLASS_NOUN = r"(?:label|class|category|cat|group|type|topic|intent|类别|类型|分类|标签|类|组)"
_ORDINAL = r"(?:\d+|(?-i:[A-Z])|[一二三四五六七八九十]+|[甲乙丙丁戊])"
_NUMBERED_CLASS = re.compile(rf"{_CLASS_NOUN}[ _-]?{_ORDINAL}|第?{_ORDINAL}[类组]|([A-Z])\1+", re.IGNORECASE)
_CATCH_ALL = re.compile(
    r"(?:其他|其它|其余|别的)(?:类|类别|类型|问题|内容|话题|意图)?|(?:以上)?[都均皆](?:不是|不属于)|无关|不相关|杂项"
    r"|(?:others?|misc|miscellaneous)(?:topics?|issues?|intents?)?|noneof(?:these|theabove)|(?:every|some)thingelse"
    r"|irrelevant|unrelated|offtopic|outofscope|oos"
)
_LABEL_SEPARATOR = re.compile(r"\s*[,;|、+/\n]\s*")
_PLURAL_CLASS_NOUN = re.compile(rf"{_CLASS_NOUN}S", re.IGNORECASE)  # CATS also parses as category S
_VERSIONED_NAME = re.compile(r"(?P<stem>[A-Za-z]{3,}[a-z])(?P<version>\d+)")
_WORD_BOUNDARY = re.compile(
    r"""(?<=[A-Za-z][a-z])(?=[A-Z])          # PlayMusic, but not iPhone
      | (?<=[A-Z]{2})(?=[A-Z][a-z]{2})       # PDFExport, but not URLs
      | (?<=[A-Za-z]{3}[a-z])(?=\d)          # Windows10, but not MP3
      | (?<=[a-z]{2})[-.](?=[a-z]{3})        # book-flight, but not e-mail or Node.js
      | (?<=[a-z]{3})-(?=[a-z]{2})           # add-to-playlist
    """,
    re.VERBOSE,
)
_UPPERCASE_WORD = re.compile(r"\b(?=[A-Z]*[AEIOUY])[A-Z]{4,}\b")


def get_class_prompts(classes: Classes) -> list[str]:
    """Return the text that represents each class to an encoder.

    This is the name, split into words. If the name may be a code and has a description, it is the description.
    """
    codes = _find_codes(classes)
    opaque_codes = codes - _find_code_like_words(codes)
    words = _convert_to_words(classes.keys() - opaque_codes)
    return [
        normalize_text(description if description and name in codes else words.get(name, name))
        for name, description in classes.items()
    ]


def has_semantic_name(classes: Classes) -> list[bool]:
    """Return, for each class, whether its prompt has a meaning, as opposed to being a code with no description."""
    codes = _find_codes(classes)
    opaque_codes = codes - _find_code_like_words(codes)
    return [name not in opaque_codes or bool(description) for name, description in classes.items()]


def split_identifier(name: str) -> str:
    """Return `name`, normalized, with a space between the words of camel, snake, kebab or dotted case."""
    name = normalize_text(name)
    parts = name.replace("_", " ").split()
    if " " not in name:
        parts = [_WORD_BOUNDARY.sub(" ", part) if len(part) >= MIN_COMPOUND_LENGTH else part for part in parts]
    return " ".join(parts) or name


def is_catch_all(name: str) -> bool:
    """Return whether the class name means "none of the other classes"."""
    return bool(_CATCH_ALL.fullmatch(re.sub(r"[\W_]+", "", normalize_text(name).casefold())))


def find_joined_labels(labels: Collection[str]) -> list[str]:
    """Return the labels, such as 体育,游戏, whose every part also occurs alone or in another joined label.

    A label such as 中医学/中药学, whose parts occur nowhere else, is a single class.
    """
    parts_by_label = {
        label: set(filter(None, _LABEL_SEPARATOR.split(normalize_text(label.replace("\n", "|"))))) for label in labels
    }
    candidates = {label: parts for label, parts in parts_by_label.items() if len(parts) > 1}
    standalone_parts = {part for parts in parts_by_label.values() if len(parts) == 1 for part in parts}
    # Labels with a slash are not counted, because the parts of parent/child paths recur too.
    part_counts = Counter(part for label, parts in candidates.items() if "/" not in label for part in parts)
    return [
        label
        for label, parts in candidates.items()
        if all(part in standalone_parts or ("/" not in label and part_counts[part] > 1) for part in parts)
    ]


def _find_codes(names: Collection[str]) -> set[str]:
    """Return the names that have no meaning for an encoder, such as 01, LABEL_0 and 类别一, but not 车 or 5G手机.

    A name such as CAT-A01 or AB is ambiguous by itself. It counts as a code if most of the names follow a pattern.
    """
    normalized_names = {name: normalize_text(name) for name in names}
    distinct_names = set(normalized_names.values())
    shape_counts = Counter(map(_get_word_shape, normalized_names.values()))
    are_pronounceable = all(  # as FOOD and TECH are
        len(name) > 2 and re.search("[AEIOUY]", name) for name in distinct_names if name.isupper()
    )

    def is_patterned(name: str) -> bool:
        if not name or " " in name:
            return False
        if _has_adjacent_name(name, distinct_names):
            return True
        if not name.isascii():
            return False
        same_shape_count = shape_counts[_get_word_shape(name)]
        if any(map(str.isdigit, name)) and same_shape_count > 1:
            return True
        is_acronym = name.isupper() and len(name) <= MAX_ACRONYM_LENGTH and not are_pronounceable
        return is_acronym and same_shape_count >= MIN_ACRONYM_COUNT

    codes = {name for name, normalized in normalized_names.items() if _is_unambiguous_code(normalized)}
    patterned_names = {name for name, normalized in normalized_names.items() if is_patterned(normalized)}
    if 2 * len(patterned_names) > len(names):
        codes |= patterned_names
    return codes


def _find_code_like_words(codes: Collection[str]) -> set[str]:
    """Return those `codes` that also read as words: CATS, or Windows10 beside Windows11 or Android12.

    A number is a serial number, not a version, if its stem is also numbered 0, 1 or with a leading zero, or recurs
    with three digits or more.
    """
    normalized_names = {code: normalize_text(code) for code in codes}
    matches = {code: match for code, name in normalized_names.items() if (match := _VERSIONED_NAME.fullmatch(name))}
    stem_counts = Counter(match["stem"] for match in matches.values())
    serial_stems = {
        stem
        for stem, version in (match.groups() for match in matches.values())
        if version[0] == "0" or version == "1" or (len(version) > 2 and stem_counts[stem] > 1)
    }
    versioned_names = {
        code
        for code, match in matches.items()
        if match["stem"] not in serial_stems and not _is_unambiguous_code(match[0])
    }
    plurals = {code for code, name in normalized_names.items() if name.isupper() and _PLURAL_CLASS_NOUN.fullmatch(name)}
    return versioned_names | plurals


def _convert_to_words(names: Collection[str]) -> dict[str, str]:
    """Map each name to its words. If all names are upper case, words that are not acronyms become lower case."""
    words = {name: split_identifier(name) for name in names}
    uppercase_names = [name for name, text in words.items() if _UPPERCASE_WORD.search(text)]
    if len(uppercase_names) > 1 and all(text == text.upper() for text in words.values()):
        return words | {name: words[name].lower() for name in uppercase_names}
    return words


def _is_unambiguous_code(name: str) -> bool:
    """Return whether `name` is a code regardless of the other names, as 01, B3 and LABEL_0 are."""
    letters = "".join(filter(str.isalpha, name))
    return (len(letters) < 2 and letters.isascii()) or bool(_NUMBERED_CLASS.fullmatch(name))


def _has_adjacent_name(name: str, names: set[str]) -> bool:
    """Return whether `names` has `name` with the next or previous final ASCII character, such as AB for AA."""
    return name[-1].isascii() and any(name[:-1] + chr(ord(name[-1]) + step) in names for step in (-1, 1))


def _get_word_shape(name: str) -> str:
    """Replace each letter by A or a, and each number by 9. CAT-A01 and DOG-B7 both give AAA-A9."""
    return re.sub("[A-Z]", "A", re.sub("[a-z]", "a", re.sub(r"\d+", "9", name)))
