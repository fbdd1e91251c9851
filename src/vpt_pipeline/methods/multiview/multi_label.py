"""The head of a multi-label task: one ridge regression per label, on 0/1 targets."""

from dataclasses import replace

import numpy as np

from vpt_pipeline.config.settings import MultiviewSettings
from vpt_pipeline.methods import ridge
from vpt_pipeline.methods.base import FitResult, LabelledFeatures, OutOfFoldScores
from vpt_pipeline.methods.constants import CONSTANTS
from vpt_pipeline.methods.multiview.views import MultiviewHead

# Out-of-fold scores have a closed form, so many small folds are cheap.
MIN_FOLD_COUNT = 100
MAX_FOLD_SIZE = 20


def fit_multi_label(
    zero_shot_head: MultiviewHead, train: LabelledFeatures, name_terms: np.ndarray | None, settings: MultiviewSettings
) -> FitResult:
    """Fit corrections to the scores that the class names give, by kernel or linear ridge regression.

    The weights of `zero_shot_head` are the class names' embeddings, and `name_terms` [classes, hashed terms] are the
    names' term features. Terms are regressors too, because a label often depends on a single word, which an embedding
    dilutes. They are kept out of the kernel, so that the support vectors that the model stores stay small.
    """
    embeddings = zero_shot_head.embed_for_scoring(train.features)
    name_weights = settings.name_weight * zero_shot_head.weights
    if name_terms is None:
        terms = np.zeros((len(train), 0), np.float32)
        name_term_weights = name_weights[:0]
    else:
        terms = train.features["terms"]
        name_term_weights = settings.name_weight * name_terms.T
    name_term_scores = terms @ name_term_weights
    targets = train.targets - name_term_scores
    scaled_terms = CONSTANTS.term_scale * terms
    sample_weights = np.ones(len(train))
    fold_count = min(len(train), max(MIN_FOLD_COUNT, len(train) // MAX_FOLD_SIZE))
    folds = [np.arange(start, len(train), fold_count) for start in range(fold_count)] if len(train) > 1 else []

    uses_kernel = settings.kernel is not False and len(train) <= ridge.MAX_KERNEL_ROWS
    if uses_kernel:
        result = ridge.fit_kernel_ridge(embeddings, name_weights, targets, sample_weights, folds, scaled_terms)
        head = replace(
            zero_shot_head,
            weights=name_weights,
            bias=result.bias,
            support_vectors=embeddings,
            dual_coefficients=result.dual_coefficients,
        )
        term_corrections = result.linear_coefficients
        out_of_fold_scores = result.out_of_fold_scores
    else:
        name_scores = embeddings @ name_weights
        residuals = targets - name_scores
        solver = ridge.RidgeSolver(np.hstack([embeddings, scaled_terms]), sample_weights, settings.ridge)
        coefficients, bias = solver.solve(residuals)
        corrections, term_corrections = np.split(coefficients, [embeddings.shape[1]])
        head = replace(zero_shot_head, weights=name_weights + corrections, bias=bias)
        out_of_fold_scores = name_scores + solver.predict_out_of_fold(residuals, folds)

    if name_terms is not None:
        head = replace(head, term_weights=name_term_weights + CONSTANTS.term_scale * term_corrections)
    out_of_fold = OutOfFoldScores(out_of_fold_scores + name_term_scores, f"{fold_count}-fold cross-validation")
    return FitResult(
        head, out_of_fold=out_of_fold, selected_settings={"multiview.kernel": uses_kernel}, has_kernel=uses_kernel
    )
