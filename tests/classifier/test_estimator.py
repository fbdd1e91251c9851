"""The public methods of `FewShotClassifier`, and its input validation."""

import doctest

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.classifier import estimator


def test_docstring_example_gives_its_documented_output():
    results = doctest.testmod(estimator)
    assert results.attempted > 0
    assert results.failed == 0


def test_clone_of_a_fitted_classifier_is_unfitted(make_classifier, make_examples):
    texts, labels = make_examples([6, 6, 6])
    with pytest.raises(NotFittedError):
        clone(make_classifier().fit(texts, labels)).predict(texts)


@pytest.mark.parametrize(("container", "scoring"), [(list, None), (pd.Series, "roc_auc_ovr")])
def test_cross_val_score_accepts_the_classifier(make_classifier, make_examples, container, scoring):
    texts, labels = make_examples([6, 6, 6])
    assert cross_val_score(make_classifier(), container(texts), labels, cv=3, scoring=scoring).mean() > 0.9


@pytest.mark.parametrize("labels", [("2", "10", "01"), (2, 10, 1), ("NA", "007", "None"), ("体育", 3, "财经")], ids=str)
def test_labels_keep_their_types_in_every_prediction_method(make_classifier, make_examples, labels, tmp_path):
    make_classifier().fit(*make_examples([6, 6, 6], labels)).save(tmp_path)
    loaded = FewShotClassifier.load(tmp_path)
    texts, expected = make_examples([3, 3, 3], labels, seed=1)
    assert loaded.predict(texts).tolist() == expected
    assert loaded.classes_[loaded.predict_proba(texts).argmax(axis=1)].tolist() == expected
    assert repr(loaded.predict_table([*texts, ""]).prediction.tolist()) == repr([*expected, None])


def test_predict_returns_none_for_blank_texts(make_classifier, make_examples):
    texts, labels = make_examples([3, 3], (1, 2))
    assert make_classifier().fit(texts, labels).predict(["", texts[0], None]).tolist() == [None, 1, None]


def test_score_matches_booleans_to_integer_labels(make_classifier, make_examples):
    texts, labels = make_examples([4, 4], (0, 1))
    assert make_classifier().fit(texts, labels).score(texts, list(map(bool, labels))) == 1


@pytest.mark.parametrize("label_values", [(0.5, 1.5), (1, "a")], ids=str)
def test_score_accepts_float_and_mixed_labels(make_classifier, make_examples, label_values):
    texts, labels = make_examples([4, 4], label_values)
    classifier = make_classifier().fit(texts, labels)
    assert classifier.score([*texts, "", texts[0]], [*labels, labels[0], labels[-1]]) == 0.8


def test_explain_ranks_the_discriminative_word_first(make_classifier):
    texts = ["今天足球比赛", "昨天足球比赛", "今天股票大涨", "昨天股票大跌"]
    classifier = make_classifier("tfidf").fit(texts, ["甲", "甲", "乙", "乙"])
    words, blank_text_words = classifier.explain(["我们今天聊聊股票", ""])
    assert (words[0], blank_text_words) == ("股票", [])


def test_suggest_skips_blank_training_and_duplicate_texts_and_ranks_a_new_topic_first(make_classifier, make_examples):
    texts, labels = make_examples([8, 8])
    new_texts, _ = make_examples([10, 10, 10], seed=1)
    pool = ["", texts[0], *new_texts, *new_texts]
    classifier = make_classifier().fit(texts, labels)
    assert sorted(classifier.suggest(pool, 100)) == list(range(2, 32))
    assert classifier.suggest(pool, 1)[0] >= 22  # the third class, which has no examples


@pytest.mark.parametrize(("parameter", "value"), [("preset", "fast"), ("encoder", "owner/model"), ("instruction", "x")])
def test_multiview_parameters_are_rejected_for_other_methods(make_classifier, make_examples, parameter, value):
    with pytest.raises(VptError, match=f"(?i){parameter}.*multiview.*tfidf"):
        make_classifier("tfidf", **{parameter: value}).fit(*make_examples([2, 2, 2]))


@pytest.mark.parametrize(
    ("texts", "labels", "expected_pattern"),
    [
        pytest.param("一句话", ["甲"], r"list.*\bstr\b", id="string for texts"),
        pytest.param(["a", "b"], ["甲"], "2 texts.*1 label", id="unequal lengths"),
        pytest.param(["a", "b"], ["甲", "甲"], "(two|2) classes.*甲", id="one class"),
        pytest.param(["a", "b", "c"], ["甲", None, "乙"], r"(?s)\b1\b.*--other", id="blank label"),
        pytest.param(np.array([["a", "b"]]), ["甲"], r"\(1, 2\)", id="two columns"),
        pytest.param([["a"], ["b"]], ["甲", "乙"], r"\b0\b.*list", id="nested texts"),
        pytest.param(list(map(str, range(2001))), range(2001), "2,001.*2,000|2,000.*2,001", id="too many classes"),
    ],
)
def test_fit_rejects_invalid_input_before_loading_an_encoder(texts, labels, expected_pattern):
    with pytest.raises(VptError, match=expected_pattern):
        FewShotClassifier(settings={"multiview.sentence_encoder": "/no/such/model"}).fit(texts, labels)
