import numpy as np
import pytest

from vpt_pipeline.methods.class_prior import estimate_class_prior

CLASS_COUNT = 5
SKEWED_FREQUENCIES = np.array([0.7, 0.1, 0.1, 0.05, 0.05])
UNIFORM_FREQUENCIES = np.full(CLASS_COUNT, 0.2)


def make_embeddings(targets, rng):
    return np.eye(CLASS_COUNT, 60)[targets] + 0.3 * rng.normal(size=(len(targets), 60))


def estimate_prior(targets, unlabelled_frequencies=None, mode="auto", seed=0):
    """Estimate from `targets` alone or, given their class frequencies, with 600 unlabelled embeddings too."""
    if unlabelled_frequencies is None:
        return estimate_class_prior(mode, targets, CLASS_COUNT, None, None)
    rng = np.random.default_rng(seed)
    unlabelled = make_embeddings(rng.choice(CLASS_COUNT, 600, p=unlabelled_frequencies), rng)
    return estimate_class_prior(mode, targets, CLASS_COUNT, make_embeddings(targets, rng), unlabelled)


def sample_targets(seed, frequencies=SKEWED_FREQUENCIES):
    return np.random.default_rng([seed, 1]).choice(CLASS_COUNT, 40, p=frequencies)


@pytest.mark.parametrize("unlabelled_frequencies", [SKEWED_FREQUENCIES, None], ids=["with texts", "labels only"])
def test_random_sample_recovers_class_frequencies(unlabelled_frequencies):
    priors = [estimate_prior(sample_targets(seed), unlabelled_frequencies, seed=seed) for seed in range(40)]
    assert np.mean([prior.probabilities for prior in priors], axis=0) == pytest.approx(SKEWED_FREQUENCIES, abs=0.1)


def test_sampling_noise_is_shrunk_toward_uniform():
    samples = [sample_targets(seed, frequencies=None) for seed in range(40)]
    prior_std = np.mean([estimate_prior(targets).probabilities.std() for targets in samples])
    frequency_std = np.mean([(np.bincount(targets) / len(targets)).std() for targets in samples])
    assert prior_std < frequency_std / 3


def test_skewed_labels_with_balanced_unlabelled_texts_give_uniform_prior():
    prior = estimate_prior(sample_targets(0), UNIFORM_FREQUENCIES)
    assert (prior.basis, prior.label_weight) == ("distribution", 0)


def test_missing_classes_with_balanced_unlabelled_texts_give_uniform_prior():
    targets = np.repeat([0, 1], [12, 8])
    assert [estimate_prior(targets, UNIFORM_FREQUENCIES, seed=seed).label_weight for seed in range(20)] == [0] * 20


def test_two_sample_test_accepts_sorted_random_sample():
    priors = [estimate_prior(np.sort(sample_targets(seed)), SKEWED_FREQUENCIES, seed=seed) for seed in range(9)]
    assert np.mean([prior.label_weight for prior in priors]) > 0.7


@pytest.mark.parametrize(
    ("targets", "expected_basis"),
    [
        (np.sort(sample_targets(0)), "order"),
        (np.zeros(9, int), "one class"),
        (np.random.default_rng(0).permutation(np.repeat(range(5), [25, 3, 3, 3, 3])), "ties"),
        (np.arange(20) % 5, "balanced"),
        (np.zeros(0, int), "balanced"),
    ],
)
def test_non_random_labels_give_uniform_prior(targets, expected_basis):
    prior = estimate_prior(targets)
    assert prior.basis == expected_basis
    assert prior.probabilities == pytest.approx(UNIFORM_FREQUENCIES)


def test_labels_mode_skips_randomness_tests():
    assert estimate_prior(np.sort(sample_targets(0)), mode="labels").probabilities[0] > 0.55


def test_uniform_mode_ignores_label_frequencies():
    prior = estimate_prior(sample_targets(0), SKEWED_FREQUENCIES, mode="uniform")
    assert prior.probabilities == pytest.approx(UNIFORM_FREQUENCIES)


def test_leave_one_out_prior_excludes_own_label():
    prior = estimate_prior(np.array([0] * 9 + [1]), mode="labels")
    (leave_one_out,) = np.exp(prior.compute_leave_one_out_logits(np.array([1])))
    assert leave_one_out[1] == pytest.approx(leave_one_out[2])
    assert prior.probabilities[1] > prior.probabilities[2] > 0
