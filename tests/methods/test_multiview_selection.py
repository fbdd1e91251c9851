"""The discriminant and head selection, on synthetic embeddings."""

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.encoders.features import l2_normalize
from vpt_pipeline.methods.class_prior import estimate_class_prior
from vpt_pipeline.methods.multiview.selection import EmbeddedData, make_stratified_folds, select_head

DIMENSION = 40
CLASS_CENTERS = np.eye(4, DIMENSION) - np.eye(4, DIMENSION).mean(axis=0)


def make_embeddings(targets, noise_std=0.5, seed=0):
    noise = noise_std * np.random.default_rng(seed).normal(size=(len(targets), DIMENSION))
    return l2_normalize(CLASS_CENTERS[targets] + noise).astype(np.float32)


NAME_EMBEDDINGS = make_embeddings(np.arange(4), 0.25, seed=1)
NO_EMBEDDINGS = NAME_EMBEDDINGS[:0]
NO_TARGETS = np.zeros(0, int)
TEST_TARGETS = np.arange(4000) % 4
TEST_EMBEDDINGS = make_embeddings(TEST_TARGETS, seed=9)


def fit_candidate(embeddings, targets, unlabelled=NO_EMBEDDINGS, name_embeddings=NAME_EMBEDDINGS, **overrides):
    class_count = len(name_embeddings)
    prior = estimate_class_prior("uniform", targets, class_count, None, None)
    data = EmbeddedData(embeddings, targets, unlabelled, name_embeddings, np.zeros(class_count, bool), prior)
    return select_head(data, make_stratified_folds(targets), resolve_settings({"multiview": overrides}).multiview)


def predict_test_set(candidate):
    return candidate.scorer.score(TEST_EMBEDDINGS).argmax(axis=1)


def compute_accuracy(candidate):
    return (predict_test_set(candidate) == TEST_TARGETS).mean()


def compute_mean_margin(candidate, embeddings):
    sorted_scores = np.sort(candidate.scorer.score(embeddings))
    return (sorted_scores[:, -1] - sorted_scores[:, -2]).mean()


def test_class_names_classify_without_examples():
    assert compute_accuracy(fit_candidate(NO_EMBEDDINGS, NO_TARGETS)) > 0.5


def test_class_names_improve_one_shot_accuracy():
    targets = np.arange(4)
    with_names = fit_candidate(make_embeddings(targets), targets)
    without_names = fit_candidate(make_embeddings(targets), targets, name_embeddings=np.zeros_like(NAME_EMBEDDINGS))
    assert compute_accuracy(with_names) > compute_accuracy(without_names) + 0.05


def test_large_sample_matches_linear_discriminant_analysis():
    targets = np.arange(6000) % 4
    embeddings = make_embeddings(targets)
    expected = LinearDiscriminantAnalysis().fit(embeddings, targets).predict(TEST_EMBEDDINGS)
    assert (predict_test_set(fit_candidate(embeddings, targets, kernel=False)) == expected).mean() > 0.98


@pytest.mark.parametrize("example_count", [24, 120], ids=["dual", "primal"])
def test_out_of_fold_scores_match_refitting_with_self_training(example_count):
    targets = np.arange(example_count) % 4
    embeddings = make_embeddings(targets)
    fold = make_stratified_folds(targets)[0]
    options = {"unlabelled": TEST_EMBEDDINGS[:200], "kernel": False, "self_training": True}
    refitted = fit_candidate(np.delete(embeddings, fold, axis=0), np.delete(targets, fold), **options)
    scores = fit_candidate(embeddings, targets, **options).out_of_fold_scores
    np.testing.assert_allclose(scores[fold], refitted.scorer.score(embeddings[fold]), atol=1e-3)


def test_folds_are_stratified_and_omit_singleton_classes():
    targets = np.repeat(range(6), [8, 2, 9, 9, 9, 1])
    counts = np.array([np.bincount(targets[fold], minlength=6) for fold in make_stratified_folds(targets)])
    assert counts.sum(axis=0).tolist() == [8, 2, 9, 9, 9, 0]
    assert counts.max(axis=0).tolist() == [1, 1, 2, 2, 2, 0]


def test_minority_recall_is_stable_under_class_imbalance():
    def compute_minority_recall(majority_count):
        targets = np.repeat(range(4), [3, majority_count, 3, 3])
        candidates = [fit_candidate(make_embeddings(targets, seed=seed), targets) for seed in range(10, 15)]
        return np.mean([predict_test_set(candidate)[TEST_TARGETS == 0] == 0 for candidate in candidates])

    assert compute_minority_recall(100) > compute_minority_recall(3) - 0.1


def test_self_training_raises_accuracy_without_raising_confidence():
    unlabelled = make_embeddings(np.arange(800) % 4, seed=3)
    zero_shot = fit_candidate(NO_EMBEDDINGS, NO_TARGETS, unlabelled, self_training=False)
    self_trained = fit_candidate(NO_EMBEDDINGS, NO_TARGETS, unlabelled)
    assert compute_accuracy(self_trained) > compute_accuracy(zero_shot) + 0.02
    assert compute_mean_margin(self_trained, unlabelled) <= 1.001 * compute_mean_margin(zero_shot, unlabelled)


def test_self_training_preserves_class_proportions():
    targets = np.repeat(range(4), [700, 40, 40, 20])
    unlabelled = make_embeddings(targets, noise_std=0.15, seed=3)
    candidate = fit_candidate(NO_EMBEDDINGS, NO_TARGETS, unlabelled, make_embeddings(np.arange(4), 0.1))
    predictions = candidate.scorer.score(unlabelled).argmax(axis=1)
    assert np.bincount(predictions) == pytest.approx(np.bincount(targets), abs=10)


def test_cross_validation_rejects_self_training_on_shifted_texts():
    targets = np.arange(40) % 4
    noise = np.random.default_rng(0).normal(0, 0.05, (40, DIMENSION))
    # Each text is near one class's name and near another class's examples.
    shifted = l2_normalize(3 * NAME_EMBEDDINGS[targets] + 2 * CLASS_CENTERS[(targets + 1) % 4] + noise)
    unlabelled = np.tile(shifted, (10, 1)).astype(np.float32)
    assert not fit_candidate(make_embeddings(targets), targets, unlabelled).is_self_trained


def test_cross_validation_accepts_self_training_on_in_distribution_texts():
    targets = np.arange(40) % 4
    unlabelled = make_embeddings(np.arange(400) % 4, seed=3)
    assert fit_candidate(make_embeddings(targets), targets, unlabelled).is_self_trained


def test_kernel_is_selected_for_linearly_inseparable_classes():
    # Each class consists of two opposite clusters, as in XOR.
    clusters = np.arange(200) % 4
    cluster_centers = l2_normalize(np.array([CLASS_CENTERS[0], -CLASS_CENTERS[0], CLASS_CENTERS[1], -CLASS_CENTERS[1]]))
    noise = np.random.default_rng(0).normal(0, 0.1, (200, DIMENSION))
    embeddings = l2_normalize(cluster_centers[clusters] + noise).astype(np.float32)
    targets = clusters // 2
    candidate = fit_candidate(embeddings, targets, name_embeddings=np.zeros_like(NAME_EMBEDDINGS[:2]))
    assert candidate.dual_coefficients is not None
    assert (candidate.out_of_fold_scores.argmax(axis=1) == targets).mean() > 0.9


def test_kernel_is_not_selected_with_one_example_per_class():
    targets = np.arange(4)
    assert fit_candidate(make_embeddings(targets), targets).dual_coefficients is None
