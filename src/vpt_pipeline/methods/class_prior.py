"""Class prior estimation: the label frequencies if the labelled examples are a random sample, otherwise uniform."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np

from vpt_pipeline.methods.constants import CONSTANTS
from vpt_pipeline.methods.logits import softmax

MIN_UNLABELLED_COUNT = 20  # fewer unlabelled texts are used neither for the two-sample test nor for self-training
MAX_TEST_SAMPLE_SIZE = 500  # per sample, in the pairwise inner products of the two-sample test
DIRICHLET_CONCENTRATIONS = 2.0 ** np.arange(-1, 9)  # the posterior is averaged over these symmetric priors
SIMULATION_COUNT = 200  # multinomial draws in the Monte Carlo test for tied counts

# The setting or test that determined the prior. These values are stored in models.
PriorBasis = Literal["setting", "balanced", "random", "distribution", "one class", "order", "ties"]


@dataclass(frozen=True)
class ClassPrior:
    """A mixture of the label frequencies and the uniform distribution."""

    counts: np.ndarray  # [classes]
    label_weight: float  # the mixture weight of the label frequencies; 0 gives the uniform distribution
    basis: PriorBasis

    @property
    def probabilities(self) -> np.ndarray:
        return self._compute_mixture(self.counts)

    def compute_leave_one_out_logits(self, targets: np.ndarray) -> np.ndarray:
        """Return the log prior [examples, classes] of each training example, with its own label left out."""
        leave_one_out_counts = self.counts - np.eye(len(self.counts))
        return np.log(self._compute_mixture(leave_one_out_counts)).astype(np.float32)[targets]

    def _compute_mixture(self, counts: np.ndarray) -> np.ndarray:
        counts = counts.clip(min=0)
        frequencies = counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1)
        return self.label_weight * frequencies + (1 - self.label_weight) / len(self.counts)


def estimate_class_prior(
    mode: str, targets: np.ndarray, class_count: int, labelled: np.ndarray | None, unlabelled: np.ndarray | None
) -> ClassPrior:
    """Return the class prior for `mode`, the value of `task.class_prior`.

    `targets` must be in table order, since a runs test reads it. `labelled` and `unlabelled` are embeddings
    [texts, dimension]; with enough of them, a two-sample test replaces the tests on the labels.
    """
    counts = np.bincount(targets, minlength=class_count)
    if mode == "uniform":
        return ClassPrior(counts, 0, "setting")
    if counts.min() == counts.max():
        return ClassPrior(counts, 0, "balanced")

    label_weight = _estimate_label_weight(counts)
    if mode == "labels":
        return ClassPrior(counts, label_weight, "setting")
    if labelled is not None and unlabelled is not None and len(unlabelled) >= MIN_UNLABELLED_COUNT:
        fraction = _match_distributions(labelled, targets, unlabelled, class_count)
        return ClassPrior(counts, fraction * label_weight, "random" if fraction == 1 else "distribution")
    if np.count_nonzero(counts) < 2:
        return ClassPrior(counts, 0, "one class")
    if _is_grouped_by_class(targets, counts):
        return ClassPrior(counts, 0, "order")
    if _has_too_many_ties(counts):
        return ClassPrior(counts, 0, "ties")
    return ClassPrior(counts, label_weight, "random")


def _estimate_label_weight(counts: np.ndarray) -> float:
    """Return the weight of the frequencies in the posterior mean, under a Dirichlet of unknown concentration."""
    total, class_count = int(counts.sum()), len(counts)
    log_evidence = [
        math.lgamma(class_count * alpha)
        - math.lgamma(total + class_count * alpha)
        + sum(math.lgamma(count + alpha) - math.lgamma(alpha) for count in counts.tolist())
        for alpha in DIRICHLET_CONCENTRATIONS.tolist()
    ]
    label_weights = total / (total + class_count * DIRICHLET_CONCENTRATIONS)
    return float(softmax(np.array(log_evidence)) @ label_weights)


def _match_distributions(labelled: np.ndarray, targets: np.ndarray, unlabelled: np.ndarray, class_count: int) -> float:
    """Return the fraction, from 0 to 1, to which the label frequencies describe the unlabelled texts.

    It is 1 if the two samples pass a test of equal means (Chen and Qin, 2010). Otherwise it is the mixture of the
    label frequencies (1) and equal classes (0) whose mean is nearest to the unlabelled mean. It is 0 if the test fails
    and a class has no examples, because no mixture then represents that class.
    """
    indices = np.random.default_rng(0).permutation(len(targets))[:MAX_TEST_SAMPLE_SIZE]
    labelled, targets = labelled[indices], targets[indices]
    if len(targets) < 2:
        return 0.0
    counts = np.bincount(targets)
    center = unlabelled.mean(axis=0)
    labelled_gram = _compute_gram_matrix(labelled - center)
    unlabelled_gram = _compute_gram_matrix(unlabelled[:MAX_TEST_SAMPLE_SIZE] - center)
    center_variance = unlabelled_gram.diagonal().mean() / len(unlabelled)
    np.fill_diagonal(labelled_gram, 0)
    np.fill_diagonal(unlabelled_gram, 0)

    def estimate_squared_distance(fraction: float) -> float:
        weights = fraction / len(targets) + (1 - fraction) / (np.count_nonzero(counts) * counts[targets])
        return float(weights @ labelled_gram @ weights / (1 - weights @ weights) - center_variance)

    null_std = np.sqrt(2 * np.mean(unlabelled_gram**2)) * (1 / len(targets) + 1 / len(unlabelled))
    if estimate_squared_distance(1) <= NormalDist().inv_cdf(1 - CONSTANTS.two_sample_significance) * null_std:
        return 1.0
    if np.count_nonzero(counts) < class_count:
        return 0.0
    return min(np.linspace(0, 1, 5).tolist(), key=estimate_squared_distance)


def _compute_gram_matrix(vectors: np.ndarray) -> np.ndarray:
    return vectors @ vectors.T


def _is_grouped_by_class(targets: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether adjacent examples share a label more often than in a random order (a runs test)."""
    total = len(targets)
    pair_count = sum(math.perm(count, 2) for count in counts.tolist())
    triple_count = sum(math.perm(count, 3) for count in counts.tolist())
    # The variance of the number of runs, by Barton and David.
    variance = (pair_count * (total * (total - 3) + pair_count) - 2 * total * triple_count) / (total**2 * (total - 1))
    repeat_count = np.count_nonzero(targets[1:] == targets[:-1])
    excess = repeat_count - pair_count / total - 0.5  # with a continuity correction
    return bool(excess > NormalDist().inv_cdf(1 - CONSTANTS.label_significance) * math.sqrt(max(variance, 0)))


def _has_too_many_ties(counts: np.ndarray) -> bool:
    """Return whether more classes have equal counts than in a random sample, as when a user writes three per class."""

    def count_ties(class_counts: np.ndarray) -> int:
        _, multiplicities = np.unique(class_counts[class_counts > 1], return_counts=True)
        return int(multiplicities @ (multiplicities - 1))

    samples = np.random.default_rng(0).multinomial(counts.sum(), counts / counts.sum(), SIMULATION_COUNT)
    observed_ties = count_ties(counts)
    p_value = np.mean([count_ties(sample) >= observed_ties for sample in samples])
    return bool(p_value < CONSTANTS.label_significance)
