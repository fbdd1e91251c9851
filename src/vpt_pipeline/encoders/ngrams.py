"""Hashed n-gram counts, vectorized over a batch of texts.

A token is a word of a script that uses spaces, or else one character. The terms are the unigrams, the bigrams, and
the stems: the first `STEM_LENGTH` characters of each word that has that many. Stored models contain these hashes,
so the hash function must never change.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from vpt_pipeline.encoders.features import Features
from vpt_pipeline.encoders.featurizer import Featurizer

HASH_BITS = 62
STEM_LENGTH = 4
_SPACE = ord(" ")  # the only whitespace in a normalized text
_TEXT_SEPARATOR = ord("\n")
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_POSITION_FACTORS = np.cumprod(np.full(64, _HASH_MULTIPLIER))  # powers for the polynomial hash of a word
# By code point: digits, Latin letters, the alphabets before Thai, and the Vietnamese and polytonic Greek letters.
_IS_WORD_CHARACTER = np.zeros(0x2001, bool)
for _first, _last in ((0x30, 0x39), (0x61, 0x7A), (0xC0, 0xDFF), (0x1E00, 0x1FFF)):
    _IS_WORD_CHARACTER[_first : _last + 1] = True


class HashedTerms(NamedTuple):
    """Parallel arrays with one entry per occurrence of a term."""

    text_indices: np.ndarray
    hashes: np.ndarray


class NgramFeaturizer(Featurizer):
    """Returns the sparse matrix of `count_hashed_terms` under the key `counts`."""

    def extract_features(self, texts: list[str]) -> Features:
        return {"counts": count_hashed_terms(texts)}


def count_hashed_terms(texts: Sequence[str]) -> Any:
    """Return the term counts of normalized texts as a CSR matrix [texts, 2**HASH_BITS], with one column per hash."""
    text_indices, hashes = map(np.concatenate, zip(*hash_terms(texts), strict=True))
    counts = np.ones(len(hashes), np.float32)
    return sparse.csr_array((counts, (text_indices, hashes)), (len(texts), 2**HASH_BITS))


def hash_terms(texts: Sequence[str]) -> tuple[HashedTerms, HashedTerms, HashedTerms]:
    """Return the unigrams, the bigrams and the stems of normalized texts."""
    code_points = np.frombuffer("\n".join(texts).lower().encode("utf-32-le"), "<u4")
    is_word_character = _IS_WORD_CHARACTER.take(code_points, mode="clip")
    continues_word = is_word_character & np.concatenate([[False], is_word_character[:-1]])
    character_indices = np.flatnonzero((code_points != _SPACE) & (code_points != _TEXT_SEPARATOR))
    token_starts = np.flatnonzero(~continues_word[character_indices])  # indices into `character_indices`
    text_indices = np.cumsum(code_points == _TEXT_SEPARATOR)[character_indices[token_starts]]

    token_lengths = np.diff(token_starts, append=len(character_indices))
    positions = np.arange(len(character_indices)) - np.repeat(token_starts, token_lengths)
    weighted_characters = code_points[character_indices] * _POSITION_FACTORS[positions % len(_POSITION_FACTORS)]
    prefix_sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(weighted_characters)])
    unigrams = _mix_bits(prefix_sums[token_starts + token_lengths] - prefix_sums[token_starts])

    bigram_indices = np.flatnonzero(text_indices[:-1] == text_indices[1:])
    bigrams = _mix_bits(unigrams[bigram_indices] * _HASH_MULTIPLIER + unigrams[bigram_indices + 1])

    stem_indices = np.flatnonzero(token_lengths >= STEM_LENGTH)
    stem_starts = token_starts[stem_indices]
    # Adding 1 distinguishes a stem from the word with the same letters.
    stems = _mix_bits(prefix_sums[stem_starts + STEM_LENGTH] - prefix_sums[stem_starts] + np.uint64(1))
    return (
        HashedTerms(text_indices, _truncate_hashes(unigrams)),
        HashedTerms(text_indices[bigram_indices], _truncate_hashes(bigrams)),
        HashedTerms(text_indices[stem_indices], _truncate_hashes(stems)),
    )


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply an xorshift-multiply finalizer to uint64 `values`."""
    values = (values ^ (values >> 31)) * _HASH_MULTIPLIER
    return values ^ (values >> 29)


def _truncate_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return the top `HASH_BITS` bits as int64, so that each hash is a valid column index."""
    return (hashes >> (64 - HASH_BITS)).view(np.int64)
