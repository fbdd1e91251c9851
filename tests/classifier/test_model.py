import numpy as np
import pytest
from synthetic_data import CLASS_NAMES, make_single_label_rows

from vpt_pipeline import FewShotClassifier
from vpt_pipeline.classifier.model import KnownLabels


def test_known_labels_override_the_prediction_unless_they_conflict():
    known_labels = KnownLabels.from_rows(np.array([7, -3, 5, 5, 7]), np.array([2, 1, 1, 2, 2]), np.array([8, -3]))
    probabilities, is_in_scope, is_out_of_scope = known_labels.apply(
        np.array([5, 7, 9, -3, 8]), np.tile([0.8, 0.15, 0.05], (5, 1))
    )
    assert is_in_scope.tolist() == [False, True, False, False, False]
    assert is_out_of_scope.tolist() == [False, False, False, False, True]
    assert probabilities.argmax(axis=1).tolist() == [0, 2, 0, 0, 0]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_known_labels_give_a_text_exactly_its_label_set():
    targets = np.array([[0, 1, 1], [1, 0, 0], [1, 1, 0]], bool)
    known_labels = KnownLabels.from_rows(np.array([4, 6, 6]), targets, np.zeros(0, int))
    probabilities, *_ = known_labels.apply(np.array([4, 6]), np.tile([0.1, 0.1, 0.9], (2, 1)))
    assert (probabilities > 0.5).tolist() == [[False, True, True], [False, False, True]]


def test_training_texts_keep_their_labels_and_are_in_scope_after_loading(make_classifier, tmp_path):
    texts, labels = make_single_label_rows(CLASS_NAMES, 8)
    (sports_text,), _ = make_single_label_rows(["体育"], 1, seed=5)
    outliers = ["qwerty zx qwerty", sports_text]
    make_classifier().fit([*texts, *outliers], [*labels, "财经", "美食"]).save(tmp_path)
    table = FewShotClassifier.load(tmp_path).predict_table([*outliers, "zx qwerty zx"])
    assert table.prediction[:2].tolist() == ["财经", "美食"]
    assert table.out_of_scope.tolist() == [False, False, True]
    assert not table.unsure[:2].any()


def test_known_labels_include_out_of_scope_texts_and_distinguish_punctuation(make_classifier):
    texts, labels = make_single_label_rows(CLASS_NAMES, 8)
    (out_of_scope_text, relabelled_text), _ = make_single_label_rows(["体育"], 2, seed=5)
    classifier = make_classifier(other="无").fit([*texts, out_of_scope_text, relabelled_text], [*labels, "无", "美食"])
    table = classifier.predict_table([out_of_scope_text, relabelled_text, f"{relabelled_text}?"])
    assert table.out_of_scope[0]
    assert table.prediction[1:].tolist() == ["美食", "体育"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["multiview", "vpt", "tfidf", "pet"])
def test_predictions_are_invariant_to_character_width_script_and_invisible_characters(
    make_classifier, make_examples, method
):
    classifier = make_classifier(method).fit(*make_examples([3, 3]))
    expected = classifier.predict_proba(['suv"体育"头球,资金'])
    for variant in ("ｓｕｖ“体育”头球，资金", 'suv"體育"頭球,資\u200b金'):
        np.testing.assert_array_equal(classifier.predict_proba([variant]), expected)


@pytest.fixture(scope="module")
def long_texts(make_examples):
    """Two texts that differ only after their first 1,900 characters."""
    texts, _ = make_examples([1, 1])
    return ["的" * 1900 + text * 8 for text in texts]


def test_the_end_of_a_long_text_affects_its_prediction(make_classifier, make_examples, long_texts):
    probabilities = make_classifier().fit(*make_examples([6, 6])).predict_proba(long_texts)
    assert probabilities[0, 0] > probabilities[1, 0]


def test_a_saved_model_truncates_at_its_max_characters(make_classifier, make_examples, long_texts, tmp_path):
    make_classifier(overrides={"text.max_characters": 1900}).fit(*make_examples([6, 6])).save(tmp_path)
    classifier = FewShotClassifier.load(tmp_path)
    assert np.array_equal(*classifier.predict_proba(long_texts))
    assert classifier.model_.featurizer.count_truncated_texts(long_texts) == 2


def test_the_sentence_encoder_encodes_text_beyond_its_context_length(make_classifier):
    classifier = make_classifier().fit(["aaa bab", "baa ab", "zzz yzy", "yzz zy"], list("甲甲乙乙"))
    first, second = classifier.predict_proba(["mnm " * 400 + suffix * 400 for suffix in ("aba ", "zyz ")])
    assert first[1] > second[1] + 0.05  # 甲 sorts second
