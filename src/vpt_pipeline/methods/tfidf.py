"""The `tfidf` method: ridge regression on jieba words and character n-grams, with no pretrained model.

It is the lower bound for the other methods. Above `MAX_RIDGE_CLASSES` classes it uses nearest centroids instead.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer

from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.language import extract_terms
from vpt_pipeline.encoders.features import Features
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.methods.base import FitResult, Method, TrainingData
from vpt_pipeline.methods.head import Head
from vpt_pipeline.methods.sparse_ridge import solve_dual_ridge, solve_primal_ridge
from vpt_pipeline.methods.terms import TermHead, compute_idf, compute_tfidf, embed_term_counts, select_vocabulary
from vpt_pipeline.progress import create_progress_bar
from vpt_pipeline.storage.artifact import Tensors
from vpt_pipeline.storage.names import get_stored_key

HASH_BUCKET_COUNT = 2**22  # must not change: stored heads identify terms by these hashes
# Ridge regression takes time proportional to examples times classes, and its dense weights limit the vocabulary.
MAX_RIDGE_CLASSES = 500
# A dual solve is cubic in the examples, but shared by all classes. Conjugate gradients iterate for each class.
MIN_DUAL_CLASSES = 200
MAX_DUAL_ROWS = 4000
CENTROID_LOGIT_SCALE = 40.0  # converts cosine similarities to logits; temperature scaling then adjusts it


class TermFeaturizer(Featurizer):
    """Produces the feature `counts`: a sparse matrix of hashed character n-grams and words."""

    def extract_features(self, texts: list[str]) -> Features:
        def analyze_text(text: str) -> list[str]:
            progress_bar.update()
            text = text.lower()
            # The leading space keeps a word distinct from the n-gram of the same characters.
            words = [f" {word}" for word in extract_terms(text)]
            return _extract_character_ngrams(text, self.settings.tfidf.longest_ngram) + words

        vectorizer = HashingVectorizer(
            analyzer=analyze_text, n_features=HASH_BUCKET_COUNT, alternate_sign=False, norm=None, dtype=np.float32
        )
        with create_progress_bar(len(texts), "Counting terms", "texts") as progress_bar:
            return {"counts": vectorizer.transform(texts)}


@dataclass(frozen=True, eq=False)
class CentroidHead(Head):
    """A nearest-centroid classifier on TF-IDF vectors.

    A class has weights only for the terms in its own examples, so the size is linear in the training text.
    """

    terms: np.ndarray  # sorted hashes
    idf: np.ndarray  # [terms]
    # The [classes, terms] matrix of L2-normalized centroids, in CSR format.
    centroid_data: np.ndarray
    centroid_indices: np.ndarray
    centroid_indptr: np.ndarray

    @property
    def class_count(self) -> int:
        return len(self.centroid_indptr) - 1

    def score(self, features: Features) -> np.ndarray:
        tfidf = compute_tfidf(features["counts"], self.terms, self.idf)
        return CENTROID_LOGIT_SCALE * (tfidf @ self._weights).toarray()

    def embed_features(self, features: Features) -> np.ndarray:
        return embed_term_counts(features["counts"], self.terms, self.idf)

    @cached_property
    def _weights(self) -> Any:
        """The centroids as the columns of a sparse matrix [terms, classes]."""
        arrays = self.centroid_data, self.centroid_indices, self.centroid_indptr
        return sparse.csr_array(arrays, (self.class_count, len(self.terms))).T.tocsr()


class TfidfMethod(Method[TermFeaturizer]):
    description = "Ridge regression on TF-IDF of words and character n-grams, with no pretrained model."
    setting_sections = ("tfidf",)
    featurizer_class = TermFeaturizer
    head_class = TermHead

    def fit(self, featurizer: TermFeaturizer, data: TrainingData, settings: Settings) -> FitResult:
        class_count, ridge = len(data.classes), settings.tfidf.ridge
        # Each class's name and description form one extra example, which is its only one in zero-shot use.
        class_features = featurizer([f"{name} {description}" for name, description in data.classes.items()])
        blocks = [features["counts"] for features in (class_features, data.train.features) if features]
        counts = sparse.vstack(blocks, format="csr")
        targets = np.concatenate([np.arange(class_count), data.train.targets])

        one_hot = sparse.csc_array((np.ones(len(targets), np.float32), (np.arange(len(targets)), targets)))
        sample_weights = len(targets) / class_count / np.bincount(targets)[targets]  # equal total weight per class
        if class_count > MAX_RIDGE_CLASSES:
            return FitResult(fit_centroids(counts, one_hot, sample_weights, ridge))

        terms, idf = select_vocabulary(counts, class_count)
        design = compute_tfidf(counts, terms, idf)
        if class_count >= MIN_DUAL_CLASSES and len(targets) <= MAX_DUAL_ROWS:
            weights, bias = solve_dual_ridge(design, one_hot, sample_weights, ridge)
        else:
            (weights,), bias = solve_primal_ridge([design], one_hot, sample_weights, ridge)
        return FitResult(TermHead(terms, idf, weights, bias))

    def restore_head(self, tensors: Tensors, featurizer: TermFeaturizer, settings: Settings) -> Head:
        if get_stored_key(CentroidHead, "centroid_data") in tensors:
            return CentroidHead.restore(tensors, featurizer, settings)
        return super().restore_head(tensors, featurizer, settings)


def fit_centroids(counts: Any, one_hot: Any, sample_weights: np.ndarray, ridge: float) -> CentroidHead:
    """Fit a centroid head from sparse term `counts` [examples, hashes] and sparse `one_hot` [examples, classes].

    Each term is divided by the square root of its diagonal entry in the ridge Gram matrix, to discount common terms.
    """
    terms, document_counts = np.unique(counts.indices, return_counts=True)
    idf = compute_idf(document_counts, counts.shape[0])
    design = compute_tfidf(counts, terms, idf)
    term_scales = ((design * design).T @ sample_weights + ridge) ** -0.5
    centroids = one_hot.T @ design @ sparse.diags_array(term_scales)
    norms = np.sqrt((centroids * centroids).sum(axis=1))
    centroids = sparse.csr_array(sparse.diags_array(1 / norms.clip(1e-12)) @ centroids, dtype=np.float32)
    return CentroidHead(terms, idf, centroids.data, centroids.indices, centroids.indptr)


def _extract_character_ngrams(text: str, max_length: int) -> list[str]:
    """Return the n-grams of 1 to `max_length` characters, ignoring whitespace."""
    text = "".join(text.split())
    lengths = range(1, max_length + 1)
    return [text[start : start + length] for length in lengths for start in range(len(text) - length + 1)]


METHOD = TfidfMethod()
