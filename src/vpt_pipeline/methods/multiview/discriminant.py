"""Regularized linear discriminant analysis (Friedman, 1989), with each class name as the prior on its class's mean.

A class's example count determines how far its mean moves from its name, but does not raise its score: the scores
approximate log-likelihoods, to which a log class prior is added.
"""

from dataclasses import dataclass

import numpy as np

from vpt_pipeline.methods.constants import CONSTANTS
from vpt_pipeline.methods.logits import find_top_two, softmax
from vpt_pipeline.methods.targets import sum_by_class


@dataclass(frozen=True)
class LinearScorer:
    weights: np.ndarray  # [dimension, classes]
    bias: np.ndarray  # [classes]

    def score(self, embeddings: np.ndarray) -> np.ndarray:
        return embeddings @ self.weights + self.bias


class Discriminant:
    """The per-class sums and the within-class scatter of labelled `embeddings`, from which scorers are fitted.

    `prior_means` are [classes, dimension]. `offsets` [classes] are added to the scores, with a weight that decreases
    with the class's example count.
    """

    def __init__(
        self, embeddings: np.ndarray, targets: np.ndarray, prior_means: np.ndarray, offsets: np.ndarray, ridge: float
    ) -> None:
        self.prior_means = prior_means
        self.offsets = offsets
        self.ridge = ridge
        self.counts = np.bincount(targets, minlength=len(prior_means)).astype(np.float32)
        self.sums = sum_by_class(embeddings, targets, len(prior_means))
        residuals = embeddings - self.sums[targets] / self.counts[targets, None]
        self.is_dual = len(residuals) <= residuals.shape[1]
        self.residuals = residuals if self.is_dual else residuals[:0]
        self.gram = residuals @ residuals.T if self.is_dual else residuals.T @ residuals
        self.gram[np.diag_indices_from(self.gram)] += ridge

    def fit(self) -> LinearScorer:
        """Return the scorer for the labelled examples alone."""
        return self._fit_means(self.sums, self.counts)

    def fit_with_self_training(self, unlabelled: np.ndarray, log_prior: np.ndarray, weight: float) -> LinearScorer:
        """Return the scorer after one EM step on the class means, with at most `weight` on each unlabelled text."""
        # Pseudo-label errors are systematic and do not average out, so the total weight is bounded.
        weight /= 1 + weight * len(unlabelled) / (CONSTANTS.max_pseudo_count * len(self.counts))
        scores = self.fit().score(unlabelled)
        soft_labels = (weight * softmax(scores + log_prior)).astype(np.float32)
        scorer = self._fit_means(self.sums + soft_labels.T @ unlabelled, self.counts + soft_labels.sum(axis=0))
        # Pseudo-labels are not independent evidence, so the scores are rescaled to keep the mean margin from growing.
        margin = _compute_mean_margin(scores)
        new_margin = _compute_mean_margin(scorer.score(unlabelled))
        factor = margin / max(new_margin, margin, 1e-9)
        return LinearScorer(factor * scorer.weights, factor * scorer.bias)

    def _fit_means(self, sums: np.ndarray, counts: np.ndarray) -> LinearScorer:
        """Return the scorer whose class means are `sums / counts`, shrunk toward the prior means."""
        mean_weights = counts / (counts + CONSTANTS.class_mean_prior_count)
        deviations = sums / np.maximum(counts, 1e-6)[:, None] - self.prior_means
        # The deviation that all classes share is the domain shift from names to texts, and does not discriminate.
        shift = mean_weights @ deviations / (mean_weights.sum() + CONSTANTS.common_shift_prior)
        means = self.prior_means + mean_weights[:, None] * (deviations - shift)

        weights, prior_weights = np.split(self._apply_precision(np.concatenate([means, self.prior_means])), 2)
        added_norms = (means * weights).sum(axis=1) - (self.prior_means * prior_weights).sum(axis=1)
        # A shrunken mean understates how similar a class's texts are to its examples, so the usual 1/2 is too small.
        penalties = (0.5 + CONSTANTS.uncertainty_penalty * (1 - mean_weights)) * added_norms
        bias = (1 - mean_weights) * self.offsets - weights @ shift - penalties
        scale = get_logit_scale(len(means))
        return LinearScorer(scale * weights.T, scale * bias)

    def _apply_precision(self, vectors: np.ndarray) -> np.ndarray:
        """Return `vectors` times the inverse of (I + within-class scatter / ridge)."""
        if self.is_dual:
            return vectors - np.linalg.solve(self.gram, self.residuals @ vectors.T).T @ self.residuals
        return self.ridge * np.linalg.solve(self.gram, vectors.T).T


def get_logit_scale(class_count: int) -> float:
    """Return the factor that converts discriminant scores to logits, before temperature scaling."""
    return CONSTANTS.logit_scale * class_count**CONSTANTS.class_count_exponent


def _compute_mean_margin(scores: np.ndarray) -> float:
    """Return the mean difference between a row's two highest scores."""
    highest, second_highest = find_top_two(scores)
    return float(np.mean(highest - second_highest))
