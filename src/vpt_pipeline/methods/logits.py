"""Operations on logits: softmax, log-loss, temperature scaling and logit adjustment."""

from collections.abc import Callable

import numpy as np

from vpt_pipeline.methods.constants import CONSTANTS

# The Gaussian prior on a log scale factor. With few held-out examples it keeps the factor near 1.
LOG_SCALE_PRIOR_STD = 0.5
LOGIT_SAMPLE_SIZE = 500_000  # enough to fit one parameter; larger inputs are subsampled


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return float64 probabilities over the last axis."""
    probabilities = np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=np.float64)
    np.exp(probabilities, out=probabilities)
    probabilities /= probabilities.sum(axis=-1, keepdims=True)
    return probabilities


def compute_log_losses(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each example's log-loss. Label noise bounds it, so that a mislabelled example cannot dominate a sum."""
    target_probabilities = softmax(logits)[np.arange(len(targets)), targets]
    noise = CONSTANTS.label_noise
    return -np.log((1 - noise) * target_probabilities + noise / logits.shape[1])


def find_top_two(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's highest and second-highest value of `scores` [rows, classes]."""
    partitioned = np.partition(scores, -2, axis=1)
    return partitioned[:, -1], partitioned[:, -2]


def minimize_on_grid(
    compute_loss: Callable[[float], float], grid: np.ndarray, prior_std: float, prior_mean: float = 0.0
) -> float:
    """Return the value in `grid` that minimizes a negative log-likelihood plus a Gaussian prior's penalty.

    A grid search does not require a convex loss, and avoids the slow import of scipy.optimize.
    """
    return min(grid, key=lambda value: compute_loss(value) + ((value - prior_mean) / prior_std) ** 2 / 2)


def fit_temperature(logits: np.ndarray, targets: np.ndarray, log_prior: np.ndarray | float = 0.0) -> float:
    """Return the inverse temperature: the factor on held-out `logits` that minimizes their log-loss.

    `log_prior` is added to the scaled logits.
    """
    if not len(targets):
        return 1.0
    sample = _get_sample_slice(logits)
    log_prior = np.broadcast_to(log_prior, logits.shape)[sample]
    logits, targets = logits[sample], targets[sample]

    def compute_loss(log_scale: float) -> float:
        return float(compute_log_losses(np.exp(log_scale) * logits + log_prior, targets).sum())

    coarse_log_scale = minimize_on_grid(compute_loss, np.linspace(-4, 4, 21), LOG_SCALE_PRIOR_STD)
    fine_grid = coarse_log_scale + np.linspace(-0.35, 0.35, 15)
    return float(np.exp(minimize_on_grid(compute_loss, fine_grid, LOG_SCALE_PRIOR_STD)))


def fit_logit_adjustment(logits: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return per-class logit offsets that cancel the advantage of classes with higher training `counts`.

    The offsets are -tau * log(counts), centered. In theory tau is 1; it is fitted to the class-balanced log-loss of
    the held-out `logits`.
    """
    log_counts = np.log(counts) - np.log(counts).mean()
    sample = _get_sample_slice(logits)
    logits, targets = logits[sample], targets[sample]
    class_sizes = np.bincount(targets)[targets]
    sample_weights = class_sizes.min(initial=len(targets)) / class_sizes

    def compute_loss(tau: float) -> float:
        log_probabilities = _compute_log_softmax(logits - tau * log_counts)
        return -sample_weights @ log_probabilities[np.arange(len(targets)), targets]

    return -minimize_on_grid(compute_loss, np.linspace(0, 6, 61), prior_std=1.0, prior_mean=1.0) * log_counts


def _compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _get_sample_slice(logits: np.ndarray) -> slice:
    """Return a slice of evenly spaced rows that holds fewer than twice `LOGIT_SAMPLE_SIZE` logits."""
    return slice(None, None, max(1, logits.size // LOGIT_SAMPLE_SIZE))
