import numpy as np
import pytest

from vpt_pipeline.methods.logits import fit_logit_adjustment, minimize_on_grid


def test_grid_minimum_equals_gaussian_posterior_mode():
    # A unit-variance likelihood at 3, and a prior at 1 with four times its precision.
    mode = minimize_on_grid(lambda value: (value - 3) ** 2 / 2, np.linspace(0, 4, 41), prior_std=0.5, prior_mean=1.0)
    assert mode == pytest.approx((3 + 4 * 1) / 5)


def test_logit_adjustment_cancels_known_imbalance_bias():
    rng = np.random.default_rng(0)
    counts = np.array([2, 10, 50])
    logits = 2 * rng.normal(size=(3000, 3))
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    bias = 2 * (np.log(counts) - np.log(counts).mean())
    assert fit_logit_adjustment(logits + bias, targets, counts) == pytest.approx(-bias, abs=0.2)
