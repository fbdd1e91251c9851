"""Calibration: from a head's scores to probabilities, for single-label and multi-label tasks."""

from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from vpt_pipeline.classifier.out_of_scope import (
    ClassCentroids,
    DetectorInputs,
    OutOfScopeDetector,
    fit_out_of_scope_detector,
)
from vpt_pipeline.encoders.features import Features
from vpt_pipeline.methods.head import FrozenArrays, Head
from vpt_pipeline.methods.logits import LOG_SCALE_PRIOR_STD, fit_temperature, minimize_on_grid, softmax

# Candidate fractions of a text's top score to subtract from all its scores. If most texts have one label, a high top
# score is evidence against further labels.
TOP_SCORE_WEIGHTS = (0.0, 0.3, 0.6)
DECISION_THRESHOLDS = np.linspace(0.5, 0.15, 15)  # candidates; a tie selects the highest
LOGISTIC_PRIOR_MEAN = np.array([12.0, -4.5])  # a slope and an intercept that are typical for ridge regression scores
LOGISTIC_PRIOR_PRECISION = 0.3
NEWTON_STEPS = 25
MAX_CALIBRATION_SCORES = 1_000_000  # rows times classes; enough to estimate the calibrator's five parameters

ADDED_CLASS_PENALTY = 20.0  # subtracted from an added class's logit, per unit of centroid margin to a fitted class
MIN_ADDED_CLASS_GAP = 0.1  # in centroid margin over every fitted class; a smaller gap makes a prediction ambiguous


@dataclass(frozen=True, eq=False)
class MultilabelCalibrator(FrozenArrays):
    """Platt scaling and a decision threshold. Each field is an array of shape [1].

    All labels share the parameters, because few-shot data cannot determine them for each label.
    """

    top_score_weight: np.ndarray  # one of `TOP_SCORE_WEIGHTS`
    slope: np.ndarray
    intercept: np.ndarray
    threshold: np.ndarray  # the minimum probability of a predicted label
    confidence_exponent: np.ndarray  # corrects the product of the labels' probabilities for correlated errors

    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Return the [texts, classes] marginal probabilities. A row need not sum to 1."""
        return _compute_sigmoid(self.slope * _subtract_top_score(scores, self.top_score_weight) + self.intercept)

    def compute_confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the probability that each text's predicted label set is exactly correct."""
        label_mask = select_labels(probabilities, self.threshold.item())
        return compute_label_set_probability(probabilities, label_mask) ** self.confidence_exponent


def compute_label_set_probability(probabilities: np.ndarray, label_mask: np.ndarray) -> np.ndarray:
    """Return the probability of each row of the [texts, classes] `label_mask`, assuming independent labels."""
    return np.where(label_mask, probabilities, 1 - probabilities).prod(axis=1)


def select_labels(probabilities: np.ndarray, threshold: float) -> np.ndarray:
    """Return a [texts, classes] mask of each text's most probable label and any others that reach `threshold`."""
    label_mask = probabilities >= threshold
    label_mask[np.arange(len(label_mask)), probabilities.argmax(axis=1)] = True
    return label_mask


def fit_multilabel_calibrator(scores: np.ndarray, targets: np.ndarray) -> MultilabelCalibrator:
    """Return the calibrator with the highest micro-F1 on held-out `scores` and boolean `targets`, [rows, classes]."""
    stride = max(1, scores.size // MAX_CALIBRATION_SCORES)
    scores, targets = scores[::stride].astype(np.float64), targets[::stride]
    coefficients = {
        weight: _fit_logistic_regression(_subtract_top_score(scores, weight).ravel(), targets.ravel())
        for weight in TOP_SCORE_WEIGHTS
    }
    candidates = [
        MultilabelCalibrator(*np.array([weight, *coefficients[weight], threshold, 1])[:, None])
        for threshold, weight in product(DECISION_THRESHOLDS, TOP_SCORE_WEIGHTS)
    ]

    def compute_micro_f1(candidate: MultilabelCalibrator) -> float:
        label_mask = select_labels(candidate.compute_probabilities(scores), candidate.threshold.item())
        return 2 * (label_mask & targets).sum() / max(label_mask.sum() + targets.sum(), 1)

    calibrator = max(candidates, key=compute_micro_f1)
    probabilities = calibrator.compute_probabilities(scores)
    is_correct = (select_labels(probabilities, calibrator.threshold.item()) == targets).all(axis=1)
    exponent = _fit_confidence_exponent(calibrator.compute_confidence(probabilities), is_correct)
    return replace(calibrator, confidence_exponent=np.array([exponent]))


def _fit_confidence_exponent(label_set_probabilities: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the exponent on `label_set_probabilities` that minimizes the log-loss, under a log-normal prior."""
    clipped_probabilities = label_set_probabilities.clip(1e-6, 0.995)

    def compute_loss(log_exponent: float) -> float:
        confidence = clipped_probabilities ** np.exp(log_exponent)
        return -np.log(np.where(is_correct, confidence, 1 - confidence)).sum()

    return np.exp(minimize_on_grid(compute_loss, np.linspace(-2, 2, 81), LOG_SCALE_PRIOR_STD))


def _subtract_top_score(scores: np.ndarray, weight: float | np.ndarray) -> np.ndarray:
    return scores - weight * scores.max(axis=1, keepdims=True)


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def _fit_logistic_regression(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the maximum a posteriori slope and intercept, by Newton's method with a bounded step length."""
    design_matrix = np.stack([scores, np.ones_like(scores)], axis=1)
    coefficients = LOGISTIC_PRIOR_MEAN.copy()
    for _ in range(NEWTON_STEPS):
        probabilities = _compute_sigmoid(design_matrix @ coefficients)
        prior_gradient = LOGISTIC_PRIOR_PRECISION * (coefficients - LOGISTIC_PRIOR_MEAN)
        gradient = design_matrix.T @ (probabilities - targets) + prior_gradient
        variances = probabilities * (1 - probabilities)
        hessian = (design_matrix.T * variances) @ design_matrix + LOGISTIC_PRIOR_PRECISION * np.eye(2)
        step = np.linalg.solve(hessian, gradient)
        coefficients -= step / max(1, np.linalg.norm(step) / 2)
    slope, intercept = coefficients
    return np.array([max(slope, 0.1), intercept])  # a positive slope keeps probabilities monotonic in the scores


@dataclass(frozen=True)
class HeadOutput:
    """The output of `CalibratedHead.predict` for a batch of texts."""

    probabilities: np.ndarray  # [texts, classes]
    out_of_scope: np.ndarray  # [texts]
    is_ambiguous: np.ndarray  # [texts]: an added class is predicted, by less than `MIN_ADDED_CLASS_GAP`


@dataclass(frozen=True, eq=False)
class CalibratedHead(FrozenArrays):
    """A method's head with its calibration, class prior, out-of-scope detection and zero-shot classes.

    The output columns are the fitted classes, followed by the classes that were added by name.
    """

    base_head: Head
    centroids: ClassCentroids
    scale: float = 1.0  # the inverse temperature of the base head's logits
    offsets: np.ndarray = field(default_factory=lambda: np.zeros(1))  # the logit adjustment for class imbalance
    zero_shot_head: Head | None = None  # scores all classes, and determines the added classes' probabilities
    added_class_count: int = 0
    detector: OutOfScopeDetector | None = None  # None if too few examples were held out; `centroids` then decide
    multilabel_calibrator: MultilabelCalibrator | None = None  # None for a single-label task
    log_prior: np.ndarray = field(default_factory=lambda: np.zeros(1))  # of the fitted classes, added after scaling

    @property
    def fitted_class_count(self) -> int:
        return len(self.centroids.thresholds) - self.added_class_count

    def predict_proba(self, features: Features) -> np.ndarray:
        """Return the [texts, classes] probabilities."""
        return self._compute_probabilities(features, self.base_head.score(features))

    def predict(self, features: Features, false_rejection_rate: float) -> HeadOutput:
        """Return probabilities and flags. `false_rejection_rate` sets the out-of-scope detector's threshold."""
        scores, embeddings = self.base_head.score_and_embed(features)
        probabilities = self._compute_probabilities(features, scores)
        predicted = probabilities.argmax(axis=1)

        margins = self.centroids.compute_margins(embeddings)
        margin_gaps = margins[np.arange(len(predicted)), predicted] - margins[:, : self.fitted_class_count].max(axis=1)
        is_ambiguous = (predicted >= self.fitted_class_count) & (margin_gaps < MIN_ADDED_CLASS_GAP)

        out_of_scope = margins.max(axis=1) < 0
        if self.detector:
            # The detector is fitted on held-out examples, so it does not apply to a class that has none.
            has_examples = self.centroids.has_examples(self.base_head.min_similarity)[predicted]
            is_detected = self.detector.detect(self.build_detector_inputs(scores, embeddings), false_rejection_rate)
            out_of_scope = np.where(has_examples, is_detected, out_of_scope)
        return HeadOutput(probabilities, out_of_scope, is_ambiguous)

    def build_detector_inputs(self, scores: np.ndarray, embeddings: np.ndarray) -> DetectorInputs:
        """Return the detector's inputs, from the base head's outputs for texts that it was not trained on."""
        similarities = embeddings @ self.centroids.vectors[: self.fitted_class_count].T
        return DetectorInputs(scores.max(axis=1), similarities.max(axis=1), embeddings)

    def with_detector(self, in_scope: DetectorInputs, out_of_scope_features: Features) -> CalibratedHead:
        """Return a copy with a detector fitted to held-out `in_scope` examples and to any out-of-scope examples."""
        out_of_scope = None
        if out_of_scope_features:
            out_of_scope = self.build_detector_inputs(*self.base_head.score_and_embed(out_of_scope_features))
        return replace(self, detector=fit_out_of_scope_detector(in_scope, out_of_scope, self.fitted_class_count))

    def with_calibration(
        self, scores: np.ndarray, targets: np.ndarray, log_prior: np.ndarray | float = 0.0
    ) -> CalibratedHead:
        """Return a copy that is calibrated on the base head's held-out `scores`.

        `targets` are class indices, for temperature scaling, or [rows, classes] booleans, for a multi-label task.
        """
        if targets.ndim > 1:
            return replace(self, multilabel_calibrator=fit_multilabel_calibrator(scores, targets))
        return replace(self, scale=fit_temperature(scores + self.offsets, targets, log_prior))

    def calibrate_scores(self, scores: np.ndarray) -> np.ndarray:
        """Convert the base head's `scores` to probabilities of the fitted classes."""
        if self.multilabel_calibrator:
            return self.multilabel_calibrator.compute_probabilities(scores)
        return softmax(self.scale * (scores + self.offsets) + self.log_prior)

    def _compute_probabilities(self, features: Features, scores: np.ndarray) -> np.ndarray:
        """Return the probabilities of all classes. The fitted classes share what the added classes leave."""
        fitted_probabilities = self.calibrate_scores(scores)
        if self.zero_shot_head is None:
            return fitted_probabilities

        fitted_count = self.fitted_class_count
        has_threshold = self.centroids.thresholds[:fitted_count] > -1
        margins = self.centroids.compute_margins(self.base_head.embed_features(features))
        max_fitted_margins = (margins[:, :fitted_count] * has_threshold).max(axis=1, keepdims=True)
        zero_shot_logits = self.zero_shot_head.score(features)
        zero_shot_logits[:, fitted_count:] -= ADDED_CLASS_PENALTY * max_fitted_margins.clip(min=0)
        added_probabilities = softmax(zero_shot_logits)[:, fitted_count:]
        remaining_mass = 1 - added_probabilities.sum(axis=1, keepdims=True)
        return np.hstack([fitted_probabilities * remaining_mass, added_probabilities])
