"""Pool-based active learning: encode a pool of texts, predict their labels, and select the next queries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vpt_pipeline.classifier.model import PREDICTION_BATCH_SIZE, Model
from vpt_pipeline.classifier.predictions import Predictions
from vpt_pipeline.classifier.suggestion import select_queries
from vpt_pipeline.encoders.features import Features
from vpt_pipeline.labelling.clustering import MAX_CLUSTERING_TEXTS, MIN_CLUSTERING_TEXTS, BodyExtractor, PcaProjection
from vpt_pipeline.labelling.trainer import TableTrainer, TrainingSet, get_predicted_labels

MAX_POOL_SIZE = 20_000  # texts whose features stay in memory, at 4 kB each by default
ENCODING_BATCH_SIZE = 128
MAX_PROJECTION_TEXTS = 2000  # the PCA is fitted on this prefix of the pool
MAX_REENCODED_TEXTS = 500  # bounds the latency of a clustering request, which encodes texts without their boilerplate
MAX_QUERY_CANDIDATES = 800
QUERY_BATCH_SIZE = 20  # queries per fit, enough to last until the next fit ends
RANDOM_QUERY_FRACTION = 0.2  # random queries form the sample for the accuracy estimate
MAX_CHURN_TEXTS = 2000  # churn is measured on this prefix of the pool
MIN_CHURN_WINDOW = 20  # churn is measured over the most recent quarter of the labels, and at least this many
CHURN_THRESHOLD = 0.02  # the model has converged if a smaller fraction of its predictions changed


@dataclass(frozen=True)
class PoolPredictions:
    """One fit's model, its predictions for the encoded prefix of the pool, and the queries selected from them."""

    model: Model
    predictions: Predictions
    predicted_labels: np.ndarray  # [encoded texts]
    query_indices: list[int]


@dataclass(frozen=True)
class PredictionChurn:
    """The fraction of the predictions for unlabelled texts that the last `label_count` labels changed."""

    label_count: int
    changed_fraction: float

    @property
    def has_converged(self) -> bool:
        return self.changed_fraction < CHURN_THRESHOLD


class ActiveLearner:
    """Holds the pool's features, and selects queries after each fit. One thread may encode while another fits."""

    def __init__(self, trainer: TableTrainer, texts: Sequence[str]) -> None:
        """Take the pool from the start of `texts`, which must be in random order."""
        self.trainer = trainer
        self.texts = texts[:MAX_POOL_SIZE]
        self.encoded_count = 0
        self._features: Features = {}
        self._projection: PcaProjection | None = None
        self._projection_text_count = 0
        self._embeddings = np.zeros((0, 0), np.float32)  # [projected texts, PCA dimension]

    def encode_next_batch(self) -> None:
        start = self.encoded_count
        texts = self.texts[start : start + ENCODING_BATCH_SIZE]
        for name, array in self.trainer.featurizer(texts).items():
            if name not in self._features:
                self._features[name] = np.empty((len(self.texts), array.shape[1]), np.float32)
            self._features[name][start : start + len(texts)] = array
        self.encoded_count += len(texts)

    def _get_features(self, indices: slice | np.ndarray) -> Features:
        return {name: array[indices] for name, array in self._features.items()}

    def encode_bodies(self, indices: Sequence[int]) -> tuple[list[str], Features]:
        """Return the texts at `indices` without markup or boilerplate, and their features.

        A text with boilerplate is encoded again. The result is truncated after `MAX_REENCODED_TEXTS` such texts.
        """
        bodies: list[str] = []
        stripped_indices: list[int] = []  # into `bodies`
        for index in indices:
            body = self._body_extractor.extract_body(self.texts[index])
            if body != self.trainer.featurizer.get_encoded_text(self.texts[index]):
                stripped_indices.append(len(bodies))
            bodies.append(body)
            if len(stripped_indices) == MAX_REENCODED_TEXTS:
                break
        features = self._get_features(np.array(indices[: len(bodies)]))  # indexing by an array makes a copy
        for name, array in self.trainer.featurizer([bodies[index] for index in stripped_indices]).items():
            features[name][stripped_indices] = array
        return bodies, features

    @cached_property
    def _body_extractor(self) -> BodyExtractor:
        return BodyExtractor(self.trainer.featurizer, self.texts[:MAX_CLUSTERING_TEXTS])

    def fit_and_predict(self, training_set: TrainingSet, excluded_indices: Sequence[int]) -> PoolPredictions:
        """Fit a model, predict the encoded texts, and select queries among those not labelled or excluded.

        The examples' `row_numbers` and `excluded_indices` are indices into `texts`.
        """
        model = self.trainer.fit(training_set)
        text_count = self.encoded_count
        labelled_indices = [index for index in training_set.examples.row_numbers if index < text_count]
        predictions = self._predict_pool(model, text_count)
        unlabelled_indices = np.setdiff1d(np.arange(text_count), [*labelled_indices, *excluded_indices])
        if len(unlabelled_indices) < MIN_CLUSTERING_TEXTS:
            query_indices = unlabelled_indices.tolist()
        else:
            query_indices = _select_informative_texts(
                predictions.uncertainty, self._project_pool(text_count), labelled_indices, unlabelled_indices
            )
        return PoolPredictions(model, predictions, get_predicted_labels(predictions), query_indices)

    def measure_churn(self, training_set: TrainingSet, current: PoolPredictions) -> PredictionChurn | None:
        """Compare `current` with a fit without the most recent labels. Return None if there are too few labels."""
        examples = training_set.examples
        window_size = max(MIN_CHURN_WINDOW, len(examples) // 4)
        if len(examples) < 2 * window_size:
            return None
        text_count = min(len(current.predicted_labels), MAX_CHURN_TEXTS)
        previous_examples = examples.take(range(len(examples) - window_size))
        previous_model = self.trainer.fit(replace(training_set, examples=previous_examples))
        previous_labels = get_predicted_labels(self._predict_pool(previous_model, text_count))
        labelled_indices = [index for index in examples.row_numbers if index < text_count]
        is_changed = np.delete(previous_labels != current.predicted_labels[:text_count], labelled_indices)
        return PredictionChurn(window_size, float(is_changed.sum() / max(len(is_changed), 1)))

    def _predict_pool(self, model: Model, text_count: int) -> Predictions:
        batches = [model.predict(self.texts[batch], self._get_features(batch)) for batch in _iter_slices(0, text_count)]
        return model.predict([]).concatenate_rows(batches)

    def _project_pool(self, text_count: int) -> np.ndarray:
        """Return the PCA embeddings of the first `text_count` texts. The PCA is refitted when its sample doubles."""
        sample_size = min(text_count, MAX_PROJECTION_TEXTS)
        has_doubled = sample_size >= 2 * self._projection_text_count
        has_reached_pool_size = self._projection_text_count < sample_size == len(self.texts)
        if not self._projection or has_doubled or has_reached_pool_size:
            sample_features = self._get_features(slice(sample_size))
            self._projection = PcaProjection.fit(sample_features, self.trainer.settings)
            self._projection_text_count = sample_size
            self._embeddings = self._projection.transform(sample_features)
        new_embeddings = [
            self._projection.transform(self._get_features(batch))
            for batch in _iter_slices(len(self._embeddings), text_count)
        ]
        self._embeddings = np.concatenate([self._embeddings, *new_embeddings])
        return self._embeddings[:text_count]


def should_query_random_row(random_count: int, labelled_count: int) -> bool:
    """Return whether the next query must be random, to keep `RANDOM_QUERY_FRACTION` of the page's labels random."""
    return random_count < RANDOM_QUERY_FRACTION * (labelled_count + 1)


def _select_informative_texts(
    uncertainty: np.ndarray, embeddings: np.ndarray, labelled_indices: Sequence[int], unlabelled_indices: np.ndarray
) -> list[int]:
    """Return the indices of texts that are uncertain, representative, and dissimilar to the labelled texts."""
    rng = np.random.default_rng(len(labelled_indices))
    candidates = rng.permutation(unlabelled_indices)[:MAX_QUERY_CANDIDATES]

    def compute_similarity(indices: np.ndarray) -> np.ndarray:
        return np.maximum(embeddings[indices] @ embeddings[candidates].T, 0) ** 2  # [indices, candidates]

    initial_coverage = compute_similarity(np.array(labelled_indices, int)).max(axis=0, initial=0)
    selected = select_queries(
        uncertainty[candidates], compute_similarity(candidates), QUERY_BATCH_SIZE, initial_coverage
    )
    return candidates[selected].tolist()


def _iter_slices(start: int, stop: int) -> Iterator[slice]:
    for batch_start in range(start, stop, PREDICTION_BATCH_SIZE):
        yield slice(batch_start, min(batch_start + PREDICTION_BATCH_SIZE, stop))
