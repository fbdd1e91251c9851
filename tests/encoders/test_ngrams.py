import re
from collections import Counter
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.encoders.ngrams import NgramFeaturizer, hash_terms

FEATURIZER = NgramFeaturizer(resolve_settings())


def count_reference_terms(text):
    tokens = re.findall(r"[a-z0-9é]+|\S", text.lower())
    stems = [("stem", token[:4]) for token in tokens if len(token) >= 4]
    return Counter([*tokens, *pairwise(tokens), *stems])


def compute_gram_matrix(term_counts):
    """Return the pairwise dot products, which do not depend on how the terms are keyed."""
    return [
        [sum(count * second.get(term, 0) for term, count in first.items()) for second in term_counts]
        for first in term_counts
    ]


@given(st.lists(st.text("abA1é 主队😀,\n", max_size=14), min_size=1, max_size=5))
def test_counts_match_a_regex_tokenizer(texts):
    matrix = FEATURIZER(texts)["counts"]
    rows = [matrix[[index]] for index in range(len(texts))]
    actual = [dict(zip(row.indices, row.data, strict=True)) for row in rows]
    expected = [count_reference_terms(text) for text in texts]
    assert compute_gram_matrix(actual) == compute_gram_matrix(expected)


def test_hashes_equal_those_in_stored_models():
    unigrams, bigrams, stems = hash_terms(["cards 卡"])
    assert unigrams.hashes.tolist() == [4097316503658534063, 1006123466411902390]
    assert bigrams.hashes.tolist() == [2080318167520399106]
    assert stems.hashes.tolist() == [3373108520559935288]
