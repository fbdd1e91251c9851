"""Ridge regression on large sparse matrices, for many classes at once.

scikit-learn's sparse solvers process one class at a time, which is much slower.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from vpt_pipeline.progress import create_progress_bar

CLASS_BATCH_SIZE = 64  # classes per run of conjugate gradients
RELATIVE_TOLERANCE = 1e-3
MAX_ITERATIONS = 50


def solve_primal_ridge(
    blocks: Sequence[Any], targets: Any, sample_weights: np.ndarray, ridge: float
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each block's weights [block columns, classes] and the bias, by preconditioned conjugate gradients.

    The design matrix is the horizontal concatenation of `blocks`. Each block, and `targets` [examples, classes], may
    be sparse or dense. Centering is implicit, so that sparse blocks stay sparse.
    """
    total_weight = float(sample_weights.sum())
    sample_weights = sample_weights.astype(np.float32)
    block_offsets = np.cumsum([block.shape[1] for block in blocks])[:-1]
    feature_means = np.concatenate([block.T @ sample_weights for block in blocks]) / total_weight
    squared_sums = np.concatenate([(block * block).T @ sample_weights for block in blocks])
    gram_diagonal = squared_sums - total_weight * feature_means**2 + ridge
    target_means = sample_weights @ targets / total_weight
    class_count = len(target_means)

    def apply_weighted_transpose(values: np.ndarray) -> np.ndarray:
        return np.concatenate([block.T @ (sample_weights[:, None] * values) for block in blocks])

    def apply_gram_matrix(flat_weights: np.ndarray) -> np.ndarray:
        weights = flat_weights.reshape(len(feature_means), -1)
        pairs = zip(blocks, np.split(weights, block_offsets), strict=True)
        scores = sum(block @ block_weights for block, block_weights in pairs)
        return (apply_weighted_transpose(scores - feature_means @ weights) + ridge * weights).ravel()

    coefficients = np.zeros((len(feature_means), class_count), np.float32)
    with create_progress_bar(class_count, "Fitting ridge regression", "classes") as progress_bar:
        for start in range(0, class_count, CLASS_BATCH_SIZE):
            batch = slice(start, start + CLASS_BATCH_SIZE)
            batch_targets = targets[:, batch]
            if sparse.issparse(batch_targets):
                batch_targets = batch_targets.toarray()
            right_side = apply_weighted_transpose(batch_targets - target_means[batch])
            operator = LinearOperator((right_side.size, right_side.size), apply_gram_matrix, dtype=np.float32)
            preconditioner = sparse.diags_array(np.repeat(1 / gram_diagonal, right_side.shape[1]))
            solution, _ = cg(
                operator, right_side.ravel(), rtol=RELATIVE_TOLERANCE, maxiter=MAX_ITERATIONS, M=preconditioner
            )
            coefficients[:, batch] = solution.reshape(right_side.shape)
            progress_bar.update(right_side.shape[1])
    return np.split(coefficients, block_offsets), target_means - feature_means @ coefficients


def solve_dual_ridge(
    design: Any, targets: Any, sample_weights: np.ndarray, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights [features, classes] and the bias by a direct solve, in time cubic in the example count.

    `design` [examples, features] and `targets` [examples, classes] must be sparse.
    """
    normalized_weights = sample_weights / sample_weights.sum()
    gram = (design @ design.T).astype(np.float64).toarray()
    row_means = gram @ normalized_weights
    gram -= row_means
    gram -= row_means[:, None] - normalized_weights @ row_means
    gram[np.diag_indices_from(gram)] += ridge / sample_weights
    target_means = normalized_weights @ targets
    dual_coefficients = np.linalg.solve(gram, targets.toarray() - target_means).astype(np.float32)
    # The dual coefficients sum to zero, so `design` needs no centering.
    weights = design.T @ dual_coefficients
    feature_means = (normalized_weights @ design).astype(np.float32)
    return weights, target_means.astype(np.float32) - feature_means @ weights
