"""Detection of duplicate and near-duplicate texts, and of boilerplate such as greetings and signatures."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from operator import eq
from typing import Self

from vpt_pipeline.data.examples import Examples
from vpt_pipeline.data.normalization import get_duplicate_key

# Sizes are UTF-8 bytes of letters, so that a word has a similar size in Chinese and in English.
MIN_BOILERPLATE_SIZE = 12
MIN_INLINE_BOILERPLATE_SIZE = 24  # on the same line as the body, a shorter sentence may be a frequent request
MIN_BODY_SIZE = 10  # a smaller difference between two texts is an edit, or a value in a template
MIN_QUOTE_SIZE = 24  # a shorter text, such as a keyword, also occurs inside independent texts
LONG_QUOTE_SIZE = 60  # a shorter text must also make up half of the text that quotes it

MAX_BOILERPLATE_SENTENCES = 40  # at each end of a text
MIN_SHARED_FRACTION = 0.75  # of the longer text, covered by the common prefix and suffix
QUOTE_INDEX_LENGTH = 6  # leading characters by which a text is looked up inside another
MAX_QUOTE_OFFSET = 20  # characters before a quoted text

_SENTENCE = re.compile(r".+?(?:[\n。！？：]|[.!?:](?=\s)|\Z)\s*", re.DOTALL)


def find_distinct_indices(examples: Examples) -> list[int]:
    """Return the index of the first example for each combination of duplicate key and label."""
    first_indices: dict[tuple[str, str], int] = {}
    for index, (text, label) in enumerate(examples.iterate_pairs()):
        first_indices.setdefault((get_duplicate_key(text), label), index)
    return list(first_indices.values())


def find_representative_indices(examples: Examples) -> list[int]:
    """Return the index of one example from each group of near-duplicates, in ascending order."""
    return sorted(set(group_near_duplicates(examples)))


def group_near_duplicates(examples: Examples) -> list[int]:
    """Return, for each example, the index of its group's representative.

    Near-duplicates have the same label and, apart from boilerplate, differ in one short span or quote one another.
    """
    labels = examples.labels
    keys = _strip_boilerplate_from_keys([get_duplicate_key(text) for text in examples.texts], labels)
    groups = _group_quotes(keys, labels)
    # Texts that differ in one span share a prefix or a suffix, so they are adjacent in one of two sort orders.
    for direction in (1, -1):
        representatives: dict[int, int] = {}
        current = None
        for label, _, index in sorted((labels[index], keys[index][::direction], index) for index in set(groups)):
            if current is None or labels[current] != label or not _is_small_edit(keys[current], keys[index]):
                current = index
            representatives[index] = current
        groups = [representatives[index] for index in groups]
    return groups


@dataclass(frozen=True)
class Boilerplate:
    """The sentences that recur at the start or end of a table's texts, as duplicate keys with their text counts."""

    prefix_counts: Counter[str]
    suffix_counts: Counter[str]  # each key is reversed

    @classmethod
    def fit(cls, texts: Sequence[str]) -> Self:
        """Find the boilerplate in `texts`."""
        sentence_keys = [[get_duplicate_key(sentence) for sentence in _SENTENCE.findall(text)] for text in texts]
        return cls(_count_prefixes(sentence_keys), _count_prefixes([_reverse_keys(keys) for keys in sentence_keys]))

    def strip(self, text: str) -> str:
        """Return `text` without its greeting and signature. If nothing would remain, keep the less frequent one."""
        sentences = _SENTENCE.findall(text)
        keys = [get_duplicate_key(sentence) for sentence in sentences]
        is_line_end = ["\n" in sentence for sentence in sentences[:-1]]
        start, prefix_count = _match_prefix(keys, is_line_end, self.prefix_counts)
        suffix_length, suffix_count = _match_prefix(_reverse_keys(keys), is_line_end[::-1], self.suffix_counts)
        end = len(sentences) - suffix_length
        if start >= end:
            if prefix_count > suffix_count:
                end = len(sentences)
            else:
                start = 0
        return "".join(sentences[start:end]) if end - start < len(sentences) else text


def _group_quotes(keys: list[str], labels: list[str]) -> list[int]:
    """Map each index to that of a shorter text that it quotes in full, as a forwarded message does, or to itself."""
    groups = list(range(len(keys)))
    indices_by_start: dict[tuple[str, str], int] = {}  # (label, leading characters) -> index
    for index in sorted(groups, key=lambda index: len(keys[index])):
        key, label = keys[index], labels[index]
        for offset in range(min(len(key) - QUOTE_INDEX_LENGTH + 1, MAX_QUOTE_OFFSET)):
            source_index = indices_by_start.get((label, key[offset : offset + QUOTE_INDEX_LENGTH]))
            if source_index is not None and _is_quoted(keys[source_index], key):
                groups[index] = source_index
                break
        else:
            if _count_letter_bytes(key) >= MIN_QUOTE_SIZE:
                indices_by_start.setdefault((label, key[:QUOTE_INDEX_LENGTH]), index)
    return groups


def _is_quoted(inner: str, outer: str) -> bool:
    return inner in outer and (2 * len(inner) >= len(outer) or _count_letter_bytes(inner) >= LONG_QUOTE_SIZE)


def _is_small_edit(first: str, second: str) -> bool:
    return sum(_measure_common_affixes(first, second)) >= MIN_SHARED_FRACTION * max(len(first), len(second))


def _reverse_keys(keys: list[str]) -> list[str]:
    """Reverse the list and each key in it, so that suffixes can be processed as prefixes."""
    return [key[::-1] for key in reversed(keys)]


def _iterate_prefixes(keys: list[str]) -> Iterator[str]:
    """Yield the first 1, 2, ... of a text's sentence `keys`, joined, stopping before the whole text."""
    return accumulate(keys[:-1][:MAX_BOILERPLATE_SENTENCES])


def _count_prefixes(sentence_keys: list[list[str]]) -> Counter[str]:
    """Count the texts that start with each boilerplate prefix of whole sentences."""
    lengths = _measure_boilerplate_prefixes(["".join(keys) for keys in sentence_keys], [""] * len(sentence_keys))
    return Counter(
        prefix
        for keys, length in zip(sentence_keys, lengths, strict=True)
        for prefix in _iterate_prefixes(keys)
        if len(prefix) <= length
    )


def _match_prefix(keys: list[str], is_line_end: list[bool], prefix_counts: Counter[str]) -> tuple[int, int]:
    """Return the number of sentences in the text's longest prefix in `prefix_counts`, and its count; or (0, 0)."""
    longest_match = (0, 0)
    for index, prefix in enumerate(_iterate_prefixes(keys)):
        min_size = MIN_BOILERPLATE_SIZE if is_line_end[index] else MIN_INLINE_BOILERPLATE_SIZE
        if prefix in prefix_counts and _count_letter_bytes(prefix) >= min_size:
            longest_match = (index + 1, prefix_counts[prefix])
    return longest_match


def _strip_boilerplate_from_keys(keys: list[str], labels: list[str]) -> list[str]:
    """Remove each key's greeting and signature, unless nothing else remains."""
    prefix_lengths = _measure_boilerplate_prefixes(keys, labels)
    suffix_lengths = _measure_boilerplate_prefixes([key[::-1] for key in keys], labels)
    return [
        key[prefix_length : len(key) - suffix_length] or key
        for key, prefix_length, suffix_length in zip(keys, prefix_lengths, suffix_lengths, strict=True)
    ]


def _measure_boilerplate_prefixes(keys: list[str], labels: list[str]) -> list[int]:
    """Return the length of each key's longest prefix that three independent texts share, or 0 if it is too short."""
    order = sorted(range(len(keys)), key=keys.__getitem__)
    adjacent_pairs = list(pairwise(order))
    common_lengths = [_measure_common_prefix(keys[first], keys[second]) for first, second in adjacent_pairs]
    # Each boundary separates two independent texts, so two consecutive boundaries span three.
    boundaries = [
        index
        for index, (first, second) in enumerate(adjacent_pairs)
        if common_lengths[index] >= MIN_BOILERPLATE_SIZE // 4  # a shorter prefix is too small even at 4 bytes a letter
        and _has_distinct_bodies(keys[first], keys[second], is_same_label=labels[first] == labels[second])
    ]
    lengths = [0] * len(keys)
    for start, end in pairwise(boundaries):
        lengths[order[start]] = min(common_lengths[start : end + 1])

    # Propagate each prefix to all the keys that have it, which are adjacent in sort order.
    for (first, second), common_length in zip(adjacent_pairs, common_lengths, strict=True):
        lengths[second] = max(lengths[second], min(lengths[first], common_length))
    for (first, second), common_length in zip(reversed(adjacent_pairs), reversed(common_lengths), strict=True):
        lengths[first] = max(lengths[first], min(lengths[second], common_length))
    return [
        length if _count_letter_bytes(key[:length]) >= MIN_BOILERPLATE_SIZE else 0
        for key, length in zip(keys, lengths, strict=True)
    ]


def _has_distinct_bodies(first: str, second: str, *, is_same_label: bool) -> bool:
    """Return whether both texts have their own content between their common prefix and suffix."""
    prefix_length, suffix_length = _measure_common_affixes(first, second)
    body_size = min(_count_letter_bytes(key[prefix_length : len(key) - suffix_length]) for key in (first, second))
    return body_size >= (MIN_BODY_SIZE if is_same_label else 1)


def _measure_common_affixes(first: str, second: str) -> tuple[int, int]:
    """Return the lengths of the common prefix and of the common suffix, which do not overlap."""
    prefix_length = _measure_common_prefix(first, second)
    return prefix_length, _measure_common_prefix(first[prefix_length:][::-1], second[prefix_length:][::-1])


def _measure_common_prefix(first: str, second: str) -> int:
    return sum(takewhile(bool, map(eq, first, second, strict=False)))


def _count_letter_bytes(text: str) -> int:
    return len("".join(filter(str.isalpha, text)).encode())
