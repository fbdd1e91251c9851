"""The candidate heads of a single-label task, and their selection by cross-validated log-loss."""

from dataclasses import dataclass, replace

import numpy as np

from vpt_pipeline.config.settings import MultiviewSettings
from vpt_pipeline.methods import ridge
from vpt_pipeline.methods.class_prior import MIN_UNLABELLED_COUNT, ClassPrior
from vpt_pipeline.methods.constants import CONSTANTS
from vpt_pipeline.methods.logits import compute_log_losses, fit_temperature
from vpt_pipeline.methods.multiview.discriminant import Discriminant, LinearScorer, get_logit_scale

MAX_FOLD_COUNT = 8
MAX_COMPARED_SCORES = 5_000_000  # examples times classes; beyond it, candidates are compared on a subsample


@dataclass(frozen=True)
class EmbeddedData:
    """The training data of a single-label task, with every text as one vector of concatenated views."""

    embeddings: np.ndarray  # [examples, dimension]
    targets: np.ndarray  # [examples]
    unlabelled: np.ndarray  # [texts, dimension]
    name_embeddings: np.ndarray  # [classes, dimension]; zero for a class without an informative name
    is_catch_all: np.ndarray  # [classes]
    prior: ClassPrior


@dataclass(frozen=True)
class Candidate:
    """A head fitted on all the examples, with the scores by which it is compared with other heads."""

    scorer: LinearScorer
    out_of_fold_scores: np.ndarray  # [examples, classes]; in-sample for an example that is in no fold
    is_self_trained: bool = False
    dual_coefficients: np.ndarray | None = None  # [examples, classes], if the head has a kernel term


def select_head(data: EmbeddedData, folds: list[np.ndarray], settings: MultiviewSettings) -> Candidate:
    """Fit the discriminant with and without self-training and a kernel, as `settings` allow, and return the best."""
    candidates = _fit_discriminants(data, folds, settings)
    can_use_kernel = data.prior.counts.all() and len(data.targets) <= ridge.MAX_KERNEL_ROWS
    if settings.kernel is not False and can_use_kernel:
        kernel_candidate = _add_kernel(candidates[0], data, folds, settings)
        candidates = [kernel_candidate] if settings.kernel else [*candidates, kernel_candidate]
    if len(candidates) == 1 or not folds:
        return candidates[0]
    return _select_by_log_loss(candidates, data, folds)


def make_stratified_folds(targets: np.ndarray) -> list[np.ndarray]:
    """Return the example indices of each fold. The only example of a class is in no fold."""
    counts = np.bincount(targets)
    indices = np.flatnonzero(counts[targets] > 1)
    indices = indices[np.argsort(targets[indices], kind="stable")]
    fold_count = min(MAX_FOLD_COUNT, int(counts.max())) if len(indices) else 0
    return [indices[start::fold_count] for start in range(fold_count)]


def _select_by_log_loss(candidates: list[Candidate], data: EmbeddedData, folds: list[np.ndarray]) -> Candidate:
    """Return the first candidate, unless another's out-of-fold log-loss is lower by more than one standard error."""
    counts = data.prior.counts
    stride = 1 + len(data.targets) * len(counts) // MAX_COMPARED_SCORES
    indices = np.concatenate(folds)[::stride]
    targets = data.targets[indices]
    log_prior = data.prior.compute_leave_one_out_logits(targets)
    sample_weights = data.prior.probabilities[targets] / counts[targets]  # a class's total weight is its prior

    def compute_losses(candidate: Candidate) -> np.ndarray:
        scores = candidate.out_of_fold_scores[indices]
        return compute_log_losses(fit_temperature(scores, targets, log_prior) * scores + log_prior, targets)

    default_losses, *alternative_losses = map(compute_losses, candidates)
    upper_bounds = [0.0]  # each candidate's weighted loss relative to the default's, plus one standard error
    for losses in alternative_losses:
        differences = losses - default_losses
        deviations = sample_weights * (differences - np.average(differences, weights=sample_weights))
        upper_bounds.append(float(sample_weights @ differences + np.linalg.norm(deviations)))
    return candidates[int(np.argmin(upper_bounds))]


def _fit_discriminants(data: EmbeddedData, folds: list[np.ndarray], settings: MultiviewSettings) -> list[Candidate]:
    """Return the self-trained discriminant and then the supervised one, as far as `data` and `settings` allow each."""
    name_norm = CONSTANTS.name_norm * settings.name_weight
    prior_means = name_norm * data.name_embeddings
    offsets = name_norm * CONSTANTS.catch_all_cosine * data.is_catch_all.astype(np.float32)
    log_prior = np.log(data.prior.probabilities)

    def create_discriminant(excluded_indices: np.ndarray) -> Discriminant:
        embeddings = np.delete(data.embeddings, excluded_indices, axis=0)
        targets = np.delete(data.targets, excluded_indices)
        # With one labelled class, its deviation from its name cannot be separated from the shift of all classes.
        if len(np.unique(targets)) < 2:
            embeddings, targets = embeddings[:0], targets[:0]
        return Discriminant(embeddings, targets, prior_means, offsets, settings.ridge)

    def fit_scorer(discriminant: Discriminant, is_self_trained: bool) -> LinearScorer:
        if is_self_trained:
            return discriminant.fit_with_self_training(data.unlabelled, log_prior, settings.unlabelled_weight)
        return discriminant.fit()

    self_training_options = [False]
    if settings.self_training is not False and len(data.unlabelled) >= MIN_UNLABELLED_COUNT:
        self_training_options = [True] if settings.self_training else [True, False]

    full_discriminant = create_discriminant(data.targets[:0])
    candidates = []
    for is_self_trained in self_training_options:
        scorer = fit_scorer(full_discriminant, is_self_trained)
        candidates.append(Candidate(scorer, scorer.score(data.embeddings), is_self_trained))
    for fold in folds:
        fold_discriminant = create_discriminant(fold)
        for candidate in candidates:
            scorer = fit_scorer(fold_discriminant, candidate.is_self_trained)
            candidate.out_of_fold_scores[fold] = scorer.score(data.embeddings[fold])
    return candidates


def _add_kernel(
    linear: Candidate, data: EmbeddedData, folds: list[np.ndarray], settings: MultiviewSettings
) -> Candidate:
    """Return the average of `linear` and a kernel ridge regression in which every class has the same total weight."""
    class_count = len(data.name_embeddings)
    name_weights = settings.name_weight * data.name_embeddings.T
    one_hot = (data.targets[:, None] == np.arange(class_count)).astype(np.float32)
    sample_weights = 1 / data.prior.counts[data.targets]
    sample_weights /= sample_weights.mean()
    result = ridge.fit_kernel_ridge(data.embeddings, name_weights, one_hot, sample_weights, folds)

    scale = get_logit_scale(class_count) * CONSTANTS.name_norm  # converts regression outputs to logits
    weights = (linear.scorer.weights + scale * name_weights) / 2
    bias = (linear.scorer.bias + scale * result.bias) / 2
    return replace(
        linear,
        scorer=LinearScorer(weights, bias),
        out_of_fold_scores=(linear.out_of_fold_scores + scale * result.out_of_fold_scores) / 2,
        dual_coefficients=scale * result.dual_coefficients / 2,
    )
