"""The student of `vpt distil`: TF-IDF terms and static word vectors, regressed on a teacher's logits.

It runs no encoder when it predicts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vpt_pipeline.config.settings import Settings, StudentSettings
from vpt_pipeline.data.examples import Classes
from vpt_pipeline.encoders.features import Features, l2_normalize
from vpt_pipeline.encoders.ngrams import NgramFeaturizer
from vpt_pipeline.encoders.word_vectors import WordVectors
from vpt_pipeline.errors import VptError
from vpt_pipeline.methods.base import FitResult, Method, TrainingData
from vpt_pipeline.methods.ridge import compute_rbf_kernel
from vpt_pipeline.methods.terms import (
    LOGIT_SCALE,
    TermHead,
    compute_idf,
    compute_term_frequencies,
    compute_tfidf,
    select_vocabulary,
)

KERNEL_WEIGHT = 2.0  # relative to the TF-IDF features, which have weight 1
MIN_EIGENVALUE = 1e-3  # floor on the landmark kernel's eigenvalues, before it is inverted
CANNOT_FIT_MESSAGE = (
    "A student model is trained only by distillation. Refit or change its teacher, then run `vpt distil` again."
)


@dataclass(frozen=True, eq=False)
class StudentHead(TermHead):
    """A `TermHead` plus an RBF kernel on the text's mean word vector, which captures synonyms and word interactions."""

    word_hashes: np.ndarray  # sorted hashes of the terms that have word vectors
    word_vectors: np.ndarray  # [words, dimension]
    center: np.ndarray  # [dimension]: the mean over the training texts
    landmarks: np.ndarray  # [landmarks, dimension]: the embeddings of a sample of the training texts
    landmark_weights: np.ndarray  # [landmarks, classes]
    # Sorted hashes of the known words and stems that contain a letter. Format 2 has none, and scores every text.
    lexical_terms: np.ndarray | None = None

    def score(self, features: Features) -> np.ndarray:
        return self.score_and_embed(features)[0]

    def embed_features(self, features: Features) -> np.ndarray:
        mean_vectors = _average_word_vectors(features["counts"], self.word_hashes, self.word_vectors)
        return l2_normalize(mean_vectors - self.center)

    def score_and_embed(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """Return logits and embeddings. Both are zero for a text with no known word, which supports no class."""
        embeddings = self.embed_features(features)
        kernel_scores = compute_rbf_kernel(embeddings, self.landmarks) @ self.landmark_weights
        scores = super().score(features) + LOGIT_SCALE * kernel_scores
        if self.lexical_terms is not None:
            is_unknown = ~_has_any_term(features["counts"], self.lexical_terms)
            scores[is_unknown] = 0
            embeddings[is_unknown] = 0
        return scores, embeddings


class StudentTrainer:
    """Fits student heads to a teacher's logits, which carry more information than its labels.

    `counts` [texts, hashes] and `logits` [texts, classes] must be in random order. The features are computed once,
    and shared by all calls of `fit_head`.
    """

    def __init__(self, counts: Any, logits: np.ndarray, words: WordVectors, settings: StudentSettings) -> None:
        self.counts = counts
        self.targets = (logits / LOGIT_SCALE).astype(np.float32)
        self.ridge = settings.ridge
        self.word_hashes = words.hashes
        self.word_vectors = _reduce_word_vectors(counts, words, settings.width)

        mean_vectors = _average_word_vectors(counts, self.word_hashes, self.word_vectors)
        self.center = mean_vectors.mean(axis=0)
        embeddings = l2_normalize(mean_vectors - self.center)
        landmark_count = min(settings.anchors, 3 * len(embeddings) // 4)
        self.landmarks = embeddings[-landmark_count:]  # from the end, because the first texts may be held out

        # Nyström approximation: the inner products of `kernel_features` approximate the weighted kernel.
        landmark_kernel = compute_rbf_kernel(self.landmarks, self.landmarks).astype(np.float64)
        eigenvalues, eigenvectors = np.linalg.eigh(landmark_kernel)
        whitening = (eigenvectors * np.sqrt(KERNEL_WEIGHT / eigenvalues.clip(MIN_EIGENVALUE))).astype(np.float32)
        similarities = compute_rbf_kernel(embeddings, self.landmarks)
        # Conjugate gradients converge in fewer iterations on decorrelated features.
        self.kernel_projection = whitening @ _compute_principal_axes(similarities @ whitening)
        self.kernel_features = similarities @ self.kernel_projection

    def fit_head(self, start_index: int = 0) -> StudentHead:
        """Return the ridge regression fit to the teacher's logits, on the texts from `start_index` on."""
        # Prediction imports this module, and does not need the slow import of scipy.sparse.linalg.
        from vpt_pipeline.methods.sparse_ridge import solve_primal_ridge

        counts, targets = self.counts[start_index:], self.targets[start_index:]
        terms, idf = select_vocabulary(counts, targets.shape[1])
        blocks = compute_tfidf(counts, terms, idf), self.kernel_features[start_index:]
        (term_weights, kernel_weights), bias = solve_primal_ridge(blocks, targets, np.ones(len(targets)), self.ridge)
        return StudentHead(
            terms=terms,
            idf=idf,
            weights=term_weights,
            bias=bias,
            word_hashes=self.word_hashes,
            word_vectors=self.word_vectors,
            center=self.center,
            landmarks=self.landmarks,
            landmark_weights=self.kernel_projection @ kernel_weights,
        )


class StudentMethod(Method[NgramFeaturizer]):
    """Restores stored students. `StudentTrainer` creates them, so `fit` always raises."""

    description = "A small model on terms and static word vectors, distilled from another model's logits."
    setting_sections = ("student",)
    featurizer_class = NgramFeaturizer
    head_class = StudentHead

    def fit(self, featurizer: NgramFeaturizer, data: TrainingData, settings: Settings) -> FitResult:
        raise VptError(CANNOT_FIT_MESSAGE)

    def validate_inputs(
        self, featurizer: NgramFeaturizer, classes: Classes, texts: Sequence[str], settings: Settings
    ) -> None:
        raise VptError(CANNOT_FIT_MESSAGE)


def _average_word_vectors(counts: Any, word_hashes: np.ndarray, word_vectors: np.ndarray) -> np.ndarray:
    """Return the L2-normalized mean of each text's word vectors, weighted by term frequency: [texts, dimension]."""
    return l2_normalize(compute_term_frequencies(counts, word_hashes) @ word_vectors)


def _has_any_term(counts: Any, terms: np.ndarray) -> np.ndarray:
    """Return, for each row of `counts`, whether it has one of the sorted `terms`."""
    return np.diff(compute_term_frequencies(counts, terms).indptr) > 0


def _reduce_word_vectors(counts: Any, words: WordVectors, dimension: int) -> np.ndarray:
    """Return the word vectors weighted by the square root of their IDF, on the texts' top principal components."""
    frequencies = compute_term_frequencies(counts, words.hashes)
    document_counts = np.bincount(frequencies.indices, minlength=len(words.hashes))
    idf = compute_idf(document_counts, counts.shape[0])
    vectors = words.vectors * np.sqrt(idf[:, None])
    axes = _compute_principal_axes(_average_word_vectors(counts, words.hashes, vectors))
    return vectors @ axes[:, :dimension]


def _compute_principal_axes(vectors: np.ndarray) -> np.ndarray:
    """Return the principal axes of `vectors` [count, dimension] as columns, in order of decreasing variance."""
    centered = vectors - vectors.mean(axis=0)
    _, eigenvectors = np.linalg.eigh((centered.T @ centered).astype(np.float64))
    return eigenvectors[:, ::-1].astype(np.float32)


METHOD = StudentMethod()
