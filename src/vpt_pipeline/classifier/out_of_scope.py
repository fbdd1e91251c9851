"""Out-of-scope detection: flagging texts that belong to none of a model's classes.

Three tests apply:

- `OutOfScopeDetector` is fitted on held-out examples, and has a configurable false rejection rate.
- `ClassCentroids` thresholds the cosine similarity to each class. It is the fallback for a model or a class that has
  too few examples for the detector.
- `lacks_content` flags placeholders and texts without letters, whatever their embeddings.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from vpt_pipeline.data.class_names import get_class_prompts, has_semantic_name
from vpt_pipeline.data.examples import Classes
from vpt_pipeline.data.language import GENERIC_WORDS
from vpt_pipeline.data.normalization import is_placeholder, is_wordless
from vpt_pipeline.encoders.features import l2_normalize
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.methods.base import LabelledFeatures
from vpt_pipeline.methods.head import FrozenArrays, Head
from vpt_pipeline.methods.targets import count_class_examples, get_label_indices, sum_by_class

MIN_CENTROID_ROWS = 4  # in classes with at least two examples, to estimate a similarity threshold
THRESHOLD_DEVIATIONS = 1.5  # standard deviations below the training examples' mean similarity

MIN_DETECTOR_ROWS = 8  # held-out examples to fit the detector, and out-of-scope examples to tune its margin weight
MAX_QUANTILE_COUNT = 1001  # stored quantiles of the in-scope decision scores
NORMAL_PRIOR_COUNT = 100  # the empirical quantile has weight n / (n + this); a normal approximation has the rest
# The class count at which the top score and the centroid similarity have equal weight. With few classes the top score
# is only a margin between them, so it has less weight.
EQUAL_WEIGHT_CLASS_COUNT = 64
MARGIN_WEIGHTS = (0.0, 0.5, 1.0, 2.0)  # candidate weights of the margin over the nearest out-of-scope example


@dataclass(frozen=True, eq=False)
class ClassCentroids(FrozenArrays):
    """The mean embedding of each class, and the minimum cosine similarity of an in-scope text to it."""

    vectors: np.ndarray  # [classes, dimension]
    thresholds: np.ndarray  # [classes]; -1 accepts every text

    def compute_margins(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the [texts, classes] similarities minus the thresholds. A negative margin rules out the class."""
        return embeddings @ self.vectors.T - self.thresholds

    def has_examples(self, default_threshold: float) -> np.ndarray:
        """Return whether each class's threshold was estimated from examples, and so is not `default_threshold`."""
        return self.thresholds != np.float32(default_threshold)

    def concatenate(self, other: ClassCentroids) -> ClassCentroids:
        """Return these classes followed by those of `other`."""
        return ClassCentroids(
            np.concatenate([self.vectors, other.vectors]), np.concatenate([self.thresholds, other.thresholds])
        )


def compute_class_centroids(
    featurizer: Featurizer, head: Head, classes: Classes, train: LabelledFeatures
) -> ClassCentroids:
    """Embed the class names and the training examples with `head`, and fit the centroids to them."""
    name_embeddings = head.embed_features(featurizer(get_class_prompts(classes)))
    # Short texts share a direction that is unrelated to their topic, so it is projected out of the names.
    generic_direction = l2_normalize(head.embed_features(featurizer(GENERIC_WORDS)).mean(axis=0))
    name_embeddings = l2_normalize(name_embeddings - np.outer(name_embeddings @ generic_direction, generic_direction))
    name_embeddings = np.array(has_semantic_name(classes), np.float32)[:, None] * name_embeddings
    embeddings = head.embed_features(train.features) if train else name_embeddings[:0]
    return fit_class_centroids(name_embeddings, embeddings, train.targets, head.min_similarity)


def fit_class_centroids(
    name_embeddings: np.ndarray, embeddings: np.ndarray, targets: np.ndarray, default_threshold: float
) -> ClassCentroids:
    """Fit centroids to the examples' `embeddings`, with one threshold from their leave-one-out similarities.

    A class with fewer than two examples adds its row of `name_embeddings` to its centroid, and has `default_threshold`.
    """
    class_count = len(name_embeddings)
    example_counts = count_class_examples(targets, class_count)
    has_examples = example_counts > 1
    has_examples &= example_counts[has_examples].sum() >= MIN_CENTROID_ROWS
    class_sums = sum_by_class(embeddings, targets, class_count)
    centroids = l2_normalize(class_sums + name_embeddings * ~has_examples[:, None])

    thresholds = np.full(class_count, default_threshold, np.float32)
    if has_examples.any():
        row_indices, class_indices = get_label_indices(targets)
        similarities = compute_leave_one_out_similarity(embeddings, targets, centroids)
        similarities = similarities[row_indices[has_examples[class_indices]]]
        thresholds[has_examples] = similarities.mean() - THRESHOLD_DEVIATIONS * similarities.std()
    return ClassCentroids(centroids, thresholds)


def compute_leave_one_out_similarity(embeddings: np.ndarray, targets: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return each example's cosine similarity to the nearest centroid, with the example left out of its own class."""
    row_indices, class_indices = get_label_indices(targets)
    class_sums = sum_by_class(embeddings, targets, len(centroids))
    leave_one_out_centroids = l2_normalize(class_sums[class_indices] - embeddings[row_indices])
    similarities = embeddings @ centroids.T
    similarities[row_indices, class_indices] = np.einsum("ij,ij->i", embeddings[row_indices], leave_one_out_centroids)
    return similarities.max(axis=1)


@dataclass(frozen=True)
class DetectorInputs:
    """The per-text signals that `OutOfScopeDetector` combines."""

    top_score: np.ndarray  # [texts]: the head's highest logit
    centroid_similarity: np.ndarray  # [texts]: the cosine similarity to the nearest class centroid
    embeddings: np.ndarray  # [texts, dimension]

    def to_matrix(self, out_of_scope_embeddings: np.ndarray, leave_one_out: bool = False) -> np.ndarray:
        """Return [texts, 3]: the top score, the centroid similarity, and the margin.

        The margin is the centroid similarity minus the similarity to the nearest out-of-scope example, or 0 if there
        is none. Set `leave_one_out` if the texts are those examples, so that none is its own nearest neighbour.
        """
        margins = np.zeros(len(self.embeddings))
        if len(out_of_scope_embeddings):
            similarities = self.embeddings @ out_of_scope_embeddings.T
            if leave_one_out:
                np.fill_diagonal(similarities, -1)
            margins = self.centroid_similarity - similarities.max(axis=1)
        return np.stack([self.top_score, self.centroid_similarity, margins], axis=1)


@dataclass(frozen=True, eq=False)
class OutOfScopeDetector(FrozenArrays):
    """A linear decision score over `DetectorInputs`, thresholded at a quantile of held-out in-scope examples."""

    weights: np.ndarray  # [3]: one for each column of `DetectorInputs.to_matrix`
    in_scope_quantiles: np.ndarray  # of the held-out examples' decision scores, in ascending order
    out_of_scope_embeddings: np.ndarray  # [out-of-scope examples, dimension]

    def detect(self, inputs: DetectorInputs, false_rejection_rate: float) -> np.ndarray:
        """Return whether each text is out of scope. About `false_rejection_rate` of in-scope texts are flagged."""
        if not false_rejection_rate:
            return np.zeros(len(inputs.embeddings), bool)
        decision_scores = inputs.to_matrix(self.out_of_scope_embeddings) @ self.weights
        return decision_scores < self._compute_threshold(false_rejection_rate)

    def _compute_threshold(self, false_rejection_rate: float) -> float:
        """Return the empirical quantile, shrunk toward a normal approximation to reduce its small-sample noise."""
        scores = self.in_scope_quantiles
        empirical_quantile = np.quantile(scores, false_rejection_rate, method="weibull")
        normal_quantile = scores.mean() + NormalDist().inv_cdf(false_rejection_rate) * scores.std()
        empirical_weight = len(scores) / (len(scores) + NORMAL_PRIOR_COUNT)
        return empirical_weight * empirical_quantile + (1 - empirical_weight) * normal_quantile


def fit_out_of_scope_detector(
    in_scope: DetectorInputs, out_of_scope: DetectorInputs | None, class_count: int
) -> OutOfScopeDetector | None:
    """Fit a detector to held-out `in_scope` examples, or return None if there are fewer than `MIN_DETECTOR_ROWS`."""
    if len(in_scope.embeddings) < MIN_DETECTOR_ROWS:
        return None
    out_of_scope_embeddings = (out_of_scope.embeddings if out_of_scope else in_scope.embeddings[:0]).astype(np.float32)
    in_scope_matrix = in_scope.to_matrix(out_of_scope_embeddings)
    standard_deviations = np.maximum(in_scope_matrix.std(axis=0), 1e-6)
    top_score_weight = (class_count / EQUAL_WEIGHT_CLASS_COUNT) ** 0.5

    def build_weights(margin_weight: float) -> np.ndarray:
        return np.array([top_score_weight, 1, margin_weight]) / standard_deviations

    weights = build_weights(1.0 if out_of_scope else 0.0)
    if out_of_scope and len(out_of_scope_embeddings) >= MIN_DETECTOR_ROWS:
        out_of_scope_matrix = out_of_scope.to_matrix(out_of_scope_embeddings, leave_one_out=True)
        weights = min(
            map(build_weights, MARGIN_WEIGHTS),
            key=lambda candidate: _compute_ranking_error(in_scope_matrix @ candidate, out_of_scope_matrix @ candidate),
        )
    quantile_levels = np.linspace(0, 1, min(len(in_scope_matrix), MAX_QUANTILE_COUNT))
    return OutOfScopeDetector(weights, np.quantile(in_scope_matrix @ weights, quantile_levels), out_of_scope_embeddings)


def _compute_ranking_error(in_scope_scores: np.ndarray, out_of_scope_scores: np.ndarray) -> float:
    """Return the fraction of pairs in which the out-of-scope example scores higher, which is 1 - ROC AUC."""
    return float(np.searchsorted(np.sort(in_scope_scores), out_of_scope_scores).mean() / len(in_scope_scores))


def lacks_content(text: str, allow_wordless: bool) -> bool:
    """Return whether `text` is a placeholder such as N/A or, unless `allow_wordless`, has no letters."""
    return is_placeholder(text) or (not allow_wordless and is_wordless(text))
