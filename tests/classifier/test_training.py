import numpy as np
import pytest
from synthetic_data import CLASS_NAMES, write_labelled_csv

from vpt_pipeline import FewShotClassifier, VptError
from vpt_pipeline.classifier import training
from vpt_pipeline.encoders.base import TextEncoder


def make_noise_examples(count, seed):
    """Return imbalanced examples whose texts are independent of their labels."""
    rng = np.random.default_rng(seed)
    texts = ["".join(rng.choice(list("abcdefghijklmnop"), 20)) for _ in range(count)]
    return texts, rng.choice(CLASS_NAMES, count, p=[0.8, 0.1, 0.1]).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("method", "has_unlabelled"), [("multiview", False), ("multiview", True), ("tfidf", False)])
def test_stored_class_prior_reaches_the_majority_baseline_on_noise(make_classifier, method, has_unlabelled, tmp_path):
    train_texts, train_labels = make_noise_examples(40, seed=3)
    test_texts, test_labels = make_noise_examples(300, seed=1)
    unlabelled_texts = make_noise_examples(200, seed=2)[0] if has_unlabelled else None
    make_classifier(method).fit(train_texts, train_labels, unlabelled_texts).save(tmp_path)
    classifier = FewShotClassifier.load(tmp_path)
    assert classifier.score(test_texts, test_labels) >= test_labels.count("体育") / 300 - 0.03
    assert classifier.model_.report.class_prior.probabilities["体育"] == pytest.approx(0.8, abs=0.15)

    uniform_classifier = make_classifier(method, {"task.class_prior": "uniform"})
    assert uniform_classifier.fit(train_texts, train_labels, unlabelled_texts).score(test_texts, test_labels) < 0.7


def test_fit_command_prints_the_class_prior(run_cli, tmp_path):
    write_labelled_csv(tmp_path / "train.csv", *make_noise_examples(40, seed=3))
    output = run_cli("fit", tmp_path / "train.csv", "--out", tmp_path / "model")
    prior = FewShotClassifier.load(tmp_path / "model").model_.report.class_prior
    assert f"体育 {prior.probabilities['体育']:.0%}" in output


@pytest.mark.parametrize("method", ["multiview", "tfidf"])
@pytest.mark.parametrize("class_counts", [[40, 3], [70, 2, 9]], ids=str)
def test_imbalanced_training_data_gives_high_balanced_accuracy(make_classifier, make_examples, method, class_counts):
    classifier = make_classifier(method).fit(*make_examples(class_counts))
    assert classifier.score(*make_examples([10] * len(class_counts), seed=1)) > 0.85


def test_tfidf_recalls_a_minority_class(make_classifier, demo_table):
    minority_texts = demo_table.text[demo_table.label == "汽车"].tolist()
    majority_texts = demo_table.text[demo_table.label == "科技"].tolist()
    classifier = make_classifier("tfidf").fit(minority_texts[:3] + majority_texts, ["汽车"] * 3 + ["科技"] * 30)
    assert classifier.score(minority_texts[3:], ["汽车"] * 27) > 0.4


def test_predictions_do_not_depend_on_the_row_order(make_classifier, make_examples):
    texts, labels = make_examples([5, 5, 5])
    assert make_classifier().fit(texts, labels).predict(texts).tolist() == labels
    assert make_classifier().fit(texts[::-1], labels[::-1]).predict(texts).tolist() == labels


@pytest.mark.parametrize(("texts_per_class", "is_student"), [(20, False), (50, True)])
def test_fast_preset_distils_a_student_only_from_enough_texts(
    make_classifier, make_examples, tiny_checkpoints, monkeypatch, texts_per_class, is_student
):
    monkeypatch.setattr(training, "RECOMMENDED_STUDENT_TEXTS", 120)
    unlabelled_texts, _ = make_examples([texts_per_class] * 3, seed=1)
    classifier = make_classifier(preset="fast").fit(*make_examples([2, 2, 2]), unlabelled=unlabelled_texts)
    assert list(classifier.model_.featurizer.revisions) == ([] if is_student else [tiny_checkpoints["sentence"]])
    assert classifier.score(*make_examples([10, 10, 10], seed=2)) > 0.7


def test_fit_rejects_a_single_labelled_class_whose_name_is_a_code(make_classifier):
    with pytest.raises(VptError, match=r"\b01\b.*description"):
        make_classifier(classes=["财经", "美食"]).fit(["主队夺冠", "后卫绝杀"], ["01", "01"])


@pytest.mark.slow
def test_fit_rejects_too_many_rows_before_loading_an_encoder():
    texts = [str(number) for number in range(training.MAX_TRAINING_ROWS + 1)]
    labels = ["甲"] + ["乙"] * training.MAX_TRAINING_ROWS
    with pytest.raises(VptError, match=r"100,001.*100,000"):
        FewShotClassifier(settings={"multiview.sentence_encoder": "/no/such/model"}).fit(texts, labels)


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache")
def test_refit_after_labelling_a_suggestion_uses_only_cached_features(make_classifier, demo_table, monkeypatch):
    train = demo_table[demo_table.label.isin(["体育", "财经"])].groupby("label").head(4)
    classifier = make_classifier().fit(train.text, train.label)
    pool = demo_table[demo_table.label == "体育"].text[-5:].tolist()
    (index,) = classifier.suggest(pool, 1)
    monkeypatch.setattr(TextEncoder, "_compute_vectors", lambda *_, **__: pytest.fail("The encoder ran."))
    assert classifier.fit([*train.text, pool[index]], [*train.label, "体育"]).model_.report.distinct_rows == 9
