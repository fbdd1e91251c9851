from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vpt_pipeline.data.examples import Corpus, Examples
from vpt_pipeline.data.splits import sample_shots, sample_stratified, sample_unlabelled_texts, split_corpus

CLASSES = {"甲类": "", "乙类": ""}
POOL = Examples.from_pairs(
    (f"{name}{index}", name) for name, size in (("甲类", 300), ("乙类", 100)) for index in range(size)
)


@pytest.mark.slow
@given(st.lists(st.tuples(st.text("abc", min_size=1, max_size=3), st.sampled_from(list(CLASSES)))))
def test_splits_partition_the_distinct_texts(pairs):
    pool = Examples.from_pairs([*pairs, ("x", "甲类"), ("y", "甲类")])
    splits = split_corpus(Corpus(CLASSES, pool))
    texts = splits.train.texts + splits.validation.texts + splits.test.texts
    assert sorted(texts) == sorted(set(pool.texts))


def test_default_split_is_stratified_8_1_1():
    splits = split_corpus(Corpus(CLASSES, POOL))
    assert Counter(splits.train.labels) == {"甲类": 240, "乙类": 80}
    assert Counter(splits.validation.labels) == Counter(splits.test.labels) == {"甲类": 30, "乙类": 10}


def test_published_test_set_is_kept_and_excluded_from_other_splits():
    test = POOL.take([0, 1, 399])
    splits = split_corpus(Corpus(CLASSES, POOL, test=test, unlabelled=[POOL.texts[0], "新"], split_ratios=(3, 1, 0)))
    assert splits.test == test
    assert not set(test.texts) & {*splits.train.texts, *splits.validation.texts}
    assert splits.unlabelled == ["新"]


def test_shots_are_determined_by_the_seed():
    shots, same_seed_shots, other_seed_shots = (sample_shots(POOL, CLASSES, 4, seed, "training") for seed in (1, 1, 2))
    assert shots == same_seed_shots != other_seed_shots
    assert Counter(shots.labels) == {"甲类": 4, "乙类": 4}


def test_class_smaller_than_k_is_used_whole_with_a_warning(caplog):
    assert Counter(sample_shots(POOL, CLASSES, 150, 0, "training").labels) == {"甲类": 150, "乙类": 100}
    assert "乙类 (100)" in caplog.text


def test_stratified_sample_is_deterministic_and_keeps_class_proportions():
    sample = sample_stratified(POOL, 41)
    assert sample == sample_stratified(POOL, 41) != POOL.take(range(41))
    assert Counter(sample.labels) == {"甲类": 31, "乙类": 10}


def test_unlabelled_sample_excludes_shots_and_respects_max_characters():
    shots = POOL.take(range(200))
    texts = sample_unlabelled_texts(POOL.texts, shots, 100)
    assert 95 <= len("".join(texts)) <= 100
    assert not set(texts) & set(shots.texts)
