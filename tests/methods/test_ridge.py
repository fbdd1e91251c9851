from unittest.mock import Mock

import numpy as np
import pytest
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

from vpt_pipeline.encoders.features import l2_normalize
from vpt_pipeline.methods import sparse_ridge
from vpt_pipeline.methods.constants import CONSTANTS
from vpt_pipeline.methods.ridge import RidgeSolver, compute_rbf_kernel, fit_kernel_ridge
from vpt_pipeline.methods.sparse_ridge import solve_dual_ridge, solve_primal_ridge

PENALTY = 1.5


@pytest.fixture(params=[50, 6], ids=["dual", "primal"])
def linear_problem(request):
    """A design matrix, targets and sample weights for 20 examples."""
    rng = np.random.default_rng(0)
    design = rng.normal(size=(20, request.param)).astype(np.float32)
    targets = rng.normal(size=(20, 3)).astype(np.float32)
    return design, targets, rng.uniform(0.3, 2, 20)


@pytest.fixture
def kernel_problem():
    """Unit embeddings, prior weights and targets for 30 examples."""
    rng = np.random.default_rng(0)
    embeddings = l2_normalize(rng.normal(size=(30, 12))).astype(np.float32)
    targets = rng.normal(size=(30, 3)).astype(np.float32)
    return embeddings, rng.normal(size=(12, 3)).astype(np.float32), targets


def predict_with_reference_kernel_ridge(embeddings, prior_weights, targets, queries):
    # A large constant in the kernel acts as an unpenalized intercept.
    gram = compute_rbf_kernel(embeddings, embeddings).astype(float) + 1e4
    query_kernel = compute_rbf_kernel(queries, embeddings).astype(float) + 1e4
    residuals = (targets - embeddings @ prior_weights).astype(float)
    reference = KernelRidge(CONSTANTS.kernel_ridge, kernel="precomputed").fit(gram, residuals)
    return queries @ prior_weights + reference.predict(query_kernel)


def test_solver_matches_scikit_learn(linear_problem):
    design, targets, sample_weights = linear_problem
    coefficients, bias = RidgeSolver(design.copy(), sample_weights, PENALTY).solve(targets)
    expected = Ridge(PENALTY).fit(design, targets, sample_weights).predict(design)
    np.testing.assert_allclose(design @ coefficients + bias, expected, atol=1e-4)


def test_out_of_fold_predictions_match_refitting(linear_problem):
    design, targets, sample_weights = linear_problem
    folds = np.split(np.arange(20), 5)
    predictions = RidgeSolver(design.copy(), sample_weights, PENALTY).predict_out_of_fold(targets, folds)
    for fold in folds:
        train = np.setdiff1d(np.arange(20), fold)
        reference = Ridge(PENALTY).fit(design[train], targets[train], sample_weights[train])
        np.testing.assert_allclose(predictions[fold], reference.predict(design[fold]), atol=1e-3)


def test_kernel_ridge_matches_scikit_learn(kernel_problem):
    embeddings, prior_weights, targets = kernel_problem
    queries = l2_normalize(np.random.default_rng(1).normal(size=(5, 12))).astype(np.float32)
    result = fit_kernel_ridge(embeddings, prior_weights, targets, np.ones(30), folds=[])
    scores = queries @ prior_weights + compute_rbf_kernel(queries, embeddings) @ result.dual_coefficients + result.bias
    expected = predict_with_reference_kernel_ridge(embeddings, prior_weights, targets, queries)
    np.testing.assert_allclose(scores, expected, atol=0.01)


def test_kernel_out_of_fold_scores_match_refitting(kernel_problem):
    embeddings, prior_weights, targets = kernel_problem
    result = fit_kernel_ridge(embeddings, prior_weights, targets, np.ones(30), np.split(np.arange(30), 10))
    expected = predict_with_reference_kernel_ridge(embeddings[3:], prior_weights, targets[3:], embeddings[:3])
    np.testing.assert_allclose(result.out_of_fold_scores[:3], expected, atol=0.01)


def test_sparse_dual_solver_matches_scikit_learn():
    design = sparse.random_array((60, 200), density=0.1, rng=0, dtype=np.float32).tocsr()
    one_hot = np.eye(20, dtype=np.float32)[np.arange(60) % 20]
    sample_weights = np.linspace(0.5, 2, 60)
    weights, bias = solve_dual_ridge(design, sparse.csc_array(one_hot), sample_weights, 0.7)
    reference = Ridge(0.7).fit(design.toarray(), one_hot, sample_weights)
    np.testing.assert_allclose(weights, reference.coef_.T, atol=1e-4)
    np.testing.assert_allclose(bias, reference.intercept_, atol=1e-4)


def test_sparse_primal_solver_batches_classes_and_matches_scikit_learn(monkeypatch):
    design = sparse.random_array((300, 200), density=0.05, rng=0, dtype=np.float32).tocsr()
    targets = np.eye(100, dtype=np.float32)[np.arange(300) % 100]
    sample_weights = np.random.default_rng(0).uniform(0.5, 2, 300)
    conjugate_gradients = Mock(wraps=sparse_ridge.cg)
    monkeypatch.setattr(sparse_ridge, "cg", conjugate_gradients)
    (weights,), bias = solve_primal_ridge([design], targets, sample_weights, 1.0)
    expected = Ridge(1.0).fit(design.toarray(), targets.astype(float), sample_weights).predict(design.toarray())
    np.testing.assert_allclose(design @ weights + bias, expected, atol=2e-3)
    assert conjugate_gradients.call_count == 2
