import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.stats import norm

from vpt_pipeline.classifier.calibration import compute_label_set_probability, fit_multilabel_calibrator, select_labels
from vpt_pipeline.methods.logits import LOG_SCALE_PRIOR_STD, fit_temperature, softmax


def simulate_multilabel_scores(row_count, seed):
    """Return scores and targets. The noise level varies by row, so errors are correlated across labels."""
    rng = np.random.default_rng(seed)
    targets = rng.random((row_count, 20)) < 0.06
    targets[np.arange(row_count), rng.integers(20, size=row_count)] = True
    return 0.8 * targets + rng.choice([0.08, 0.3], (row_count, 1)) * rng.normal(size=targets.shape), targets


@pytest.fixture(scope="module")
def calibrator():
    return fit_multilabel_calibrator(*simulate_multilabel_scores(1000, seed=0))


def test_multilabel_confidence_matches_the_exact_match_ratio(calibrator):
    scores, targets = simulate_multilabel_scores(5000, seed=1)
    probabilities = calibrator.compute_probabilities(scores)
    is_correct = (select_labels(probabilities, calibrator.threshold.item()) == targets).all(axis=1)
    assert is_correct.mean() > 0.45
    assert calibrator.compute_confidence(probabilities).mean() == pytest.approx(is_correct.mean(), abs=0.05)


def test_multilabel_probabilities_sum_to_the_label_count(calibrator):
    scores, targets = simulate_multilabel_scores(5000, seed=1)
    assert calibrator.compute_probabilities(scores).sum() == pytest.approx(targets.sum(), rel=0.05)


def test_confidence_exponent_matches_scipy_within_half_a_grid_step(calibrator):
    scores, targets = simulate_multilabel_scores(1000, seed=0)
    probabilities = calibrator.compute_probabilities(scores)
    label_mask = select_labels(probabilities, calibrator.threshold.item())
    is_correct = (label_mask == targets).all(axis=1)
    label_set_probabilities = compute_label_set_probability(probabilities, label_mask).clip(1e-6, 0.995)

    def compute_negative_log_posterior(log_exponent):
        confidence = label_set_probabilities ** np.exp(log_exponent)
        log_likelihood = np.log(confidence[is_correct]).sum() + np.log1p(-confidence[~is_correct]).sum()
        return -log_likelihood - norm.logpdf(log_exponent, scale=LOG_SCALE_PRIOR_STD)

    expected = minimize_scalar(compute_negative_log_posterior, bounds=(-2, 2)).x
    assert abs(expected) > 0.05  # so the default exponent of 1 would fail
    assert np.log(calibrator.confidence_exponent.item()) == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("distortion", [0.3, 3.0])
def test_temperature_scaling_matches_confidence_to_accuracy_on_30_classes(distortion):
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(3000, 30))
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    scale = fit_temperature(distortion * logits[:500], targets[:500])
    confidence = softmax(scale * distortion * logits[500:]).max(axis=1).mean()
    assert confidence == pytest.approx((logits.argmax(axis=1) == targets)[500:].mean(), abs=0.04)
