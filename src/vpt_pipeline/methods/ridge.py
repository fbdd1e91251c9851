"""Linear and kernel ridge regression on dense arrays, with out-of-fold predictions in closed form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vpt_pipeline.methods.constants import CONSTANTS

MAX_KERNEL_ROWS = 4000  # fitting time is cubic in the examples, and the model stores a vector for each
KERNEL_JITTER = 1e-4  # keeps the kernel matrix positive definite when two examples have the same vector


class RidgeSolver:
    """Weighted ridge regression with an unpenalized intercept, in the primal or the dual form, whichever is smaller.

    `design` [examples, features] is centered and scaled in place, to avoid a copy.
    """

    def __init__(self, design: np.ndarray, sample_weights: np.ndarray, ridge: float) -> None:
        self.ridge = ridge
        self.normalized_weights = (sample_weights / sample_weights.sum()).astype(np.float32)
        self.sqrt_weights = np.sqrt(sample_weights).astype(np.float32)[:, None]
        self.feature_means = self.normalized_weights @ design
        design -= self.feature_means
        design *= self.sqrt_weights
        self.design = design
        self.is_dual = design.shape[0] <= design.shape[1]
        gram = (design @ design.T if self.is_dual else design.T @ design).astype(np.float64)
        gram[np.diag_indices_from(gram)] += ridge
        self.inverse_gram = np.linalg.inv(gram).astype(np.float32)

    def solve(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients [features, classes] and the intercept [classes] for `targets` [examples, classes]."""
        target_means = self.normalized_weights @ targets
        centered_targets = (targets - target_means) * self.sqrt_weights
        if self.is_dual:
            coefficients = self.design.T @ (self.inverse_gram @ centered_targets)
        else:
            coefficients = self.inverse_gram @ (self.design.T @ centered_targets)
        return coefficients, target_means - self.feature_means @ coefficients

    def predict_out_of_fold(self, targets: np.ndarray, folds: Sequence[np.ndarray]) -> np.ndarray:
        """Return predictions [examples, classes], each fold's from a fit without it, and in-sample for other examples.

        With H the hat matrix, a fold's out-of-fold residuals are inv((I - H)[fold, fold]) times its residuals.
        """
        coefficients, _ = self.solve(targets)
        centered_targets = (targets - self.normalized_weights @ targets) * self.sqrt_weights
        residuals = centered_targets - self.design @ coefficients
        predictions = targets - residuals / self.sqrt_weights
        for fold in folds:
            if self.is_dual:
                block = self.ridge * self.inverse_gram[np.ix_(fold, fold)]
            else:
                block = np.eye(len(fold)) - self.design[fold] @ self.inverse_gram @ self.design[fold].T
            fold_weights = self.normalized_weights[fold]
            block = block - np.sqrt(np.outer(fold_weights, fold_weights))  # the intercept's part of H
            predictions[fold] = targets[fold] - np.linalg.solve(block, residuals[fold]) / self.sqrt_weights[fold]
        return predictions


@dataclass(frozen=True)
class KernelRidgeResult:
    dual_coefficients: np.ndarray  # [examples, classes]: weights on the kernel between a text and each example
    linear_coefficients: np.ndarray  # [linear features, classes]
    bias: np.ndarray  # [classes]
    out_of_fold_scores: np.ndarray  # [examples, classes]


def compute_rbf_kernel(embeddings: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return exp(-distance**2 / 2) between unit vectors, as a matrix [embeddings, references]."""
    return np.exp(embeddings @ references.T - 1)


def fit_kernel_ridge(
    embeddings: np.ndarray,
    prior_weights: np.ndarray,
    targets: np.ndarray,
    sample_weights: np.ndarray,
    folds: Sequence[np.ndarray],
    linear_features: np.ndarray | None = None,
) -> KernelRidgeResult:
    """Fit kernel ridge regression to the residuals `targets - embeddings @ prior_weights`, [examples, classes].

    The kernel separates similar classes, such as intents, that are not linearly separable in an encoder's space.
    `linear_features` [examples, features] are further regressors, outside the kernel.
    """
    gram = compute_rbf_kernel(embeddings, embeddings).astype(np.float64) + KERNEL_JITTER * np.eye(len(embeddings))
    # The inner products of its rows equal the kernel, so linear ridge regression on them is kernel ridge regression.
    cholesky_factor = np.linalg.cholesky(gram)
    blocks = [cholesky_factor] if linear_features is None else [cholesky_factor, linear_features]
    solver = RidgeSolver(np.hstack(blocks, dtype=np.float32), sample_weights, CONSTANTS.kernel_ridge)

    prior_scores = embeddings @ prior_weights
    residuals = targets - prior_scores
    coefficients, bias = solver.solve(residuals)
    factor_coefficients, linear_coefficients = np.split(coefficients, [len(embeddings)])
    dual_coefficients = np.linalg.solve(cholesky_factor.T, factor_coefficients).astype(np.float32)
    out_of_fold_scores = prior_scores + solver.predict_out_of_fold(residuals, folds)
    return KernelRidgeResult(dual_coefficients, linear_coefficients, bias, out_of_fold_scores)
