import numpy as np
import pytest
from synthetic_data import CLASS_NAMES

from vpt_pipeline import FewShotClassifier, VptError


def test_added_class_is_predicted_and_preserves_the_fitted_classes_odds(make_classifier, make_examples, tmp_path):
    texts, labels = make_examples([6, 6])
    classifier = make_classifier("tfidf").fit(texts, labels)
    expected = classifier.predict_proba(texts)
    classifier.add_class("汽车").save(tmp_path)
    loaded = FewShotClassifier.load(tmp_path)
    assert loaded.predict(["汽车", *texts]).tolist() == ["汽车", *labels]
    probabilities = loaded.predict_proba(texts)[:, [0, 2]]
    np.testing.assert_allclose(probabilities / probabilities.sum(axis=1, keepdims=True), expected, atol=1e-6)


@pytest.mark.parametrize(("name", "expected_pattern"), [("汽车", "'汽车'"), ("07", "'07'.*description")])
def test_add_class_rejects_an_existing_class_or_an_undescribed_code(
    make_classifier, make_examples, name, expected_pattern
):
    classifier = make_classifier("tfidf").fit(*make_examples([6, 6])).add_class("汽车")
    with pytest.raises(VptError, match=expected_pattern):
        classifier.add_class(name)


@pytest.mark.parametrize("method", ["multiview", "vpt", "tfidf"])
def test_examples_of_a_single_class_do_not_change_zero_shot_predictions(make_classifier, make_examples, method):
    texts, _ = make_examples([10, 10, 10], seed=1)
    expected = make_classifier(method, classes=CLASS_NAMES).fit([], []).predict(texts).tolist()
    assert make_classifier(method, classes=CLASS_NAMES).fit(*make_examples([8])).predict(texts).tolist() == expected


def test_a_class_without_examples_can_be_predicted_beside_classes_with_many(make_classifier, demo_table):
    train = demo_table[demo_table.label != "汽车"]
    classifier = make_classifier("tfidf", classes=["汽车"]).fit(train.text, train.label)
    assert classifier.predict(["汽车"]).tolist() == ["汽车"]
