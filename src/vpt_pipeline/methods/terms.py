"""TF-IDF weighting of hashed term counts, and the linear head on it.

Throughout, `counts` is a CSR matrix [texts, hashes] whose column index is a term's hash, and `terms` is a sorted
array of hashes: the vocabulary.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from vpt_pipeline.encoders.features import Features, l2_normalize
from vpt_pipeline.methods.head import Head

MAX_WEIGHT_COUNT = 20_000_000  # limit on terms times classes; the rarest terms are dropped first
EMBEDDING_DIMENSION = 512
HASHED_FEATURE_DIMENSION = 2048  # must not change: stored multi-label heads have a weight for each column
LOGIT_SCALE = 12.0  # converts regression outputs to logits


@dataclass(frozen=True, eq=False)
class TermHead(Head):
    """A linear classifier on TF-IDF vectors."""

    terms: np.ndarray  # sorted hashes
    idf: np.ndarray  # [terms]
    weights: np.ndarray  # [terms, classes]
    bias: np.ndarray  # [classes]

    @property
    def class_count(self) -> int:
        return len(self.bias)

    def score(self, features: Features) -> np.ndarray:
        tfidf = compute_tfidf(features["counts"], self.terms, self.idf)
        return LOGIT_SCALE * (tfidf @ self.weights + self.bias)

    def embed_features(self, features: Features) -> np.ndarray:
        return embed_term_counts(features["counts"], self.terms, self.idf)


def select_vocabulary(counts: Any, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the most frequent terms that fit in `MAX_WEIGHT_COUNT`, and their inverse document frequencies."""
    terms, document_counts = np.unique(counts.indices, return_counts=True)
    by_frequency = np.argsort(-document_counts, kind="stable")
    indices = np.sort(by_frequency[: MAX_WEIGHT_COUNT // class_count])
    return terms[indices], compute_idf(document_counts[indices], counts.shape[0])


def compute_idf(document_counts: np.ndarray, text_count: int) -> np.ndarray:
    """Return each term's smoothed inverse document frequency, from the number of texts that contain it."""
    return (1 + np.log((1 + text_count) / (1 + document_counts))).astype(np.float32)


def compute_term_frequencies(counts: Any, terms: np.ndarray) -> Any:
    """Return the sublinear term frequencies 1 + log(count) as a sparse matrix [texts, terms]."""
    columns = np.searchsorted(terms, counts.indices)
    is_known = terms.take(columns, mode="clip") == counts.indices
    row_offsets = np.concatenate([[0], np.cumsum(is_known)])[counts.indptr]
    frequencies = 1 + np.log(counts.data[is_known])
    return sparse.csr_array((frequencies, columns[is_known], row_offsets), (counts.shape[0], len(terms)))


def compute_tfidf(counts: Any, terms: np.ndarray, idf: np.ndarray) -> Any:
    """Return L2-normalized TF-IDF vectors as a sparse matrix [texts, terms]."""
    tfidf = compute_term_frequencies(counts, terms)
    tfidf.data *= idf[tfidf.indices]
    row_indices = np.repeat(np.arange(tfidf.shape[0]), np.diff(tfidf.indptr))
    norms = np.sqrt(np.bincount(row_indices, tfidf.data**2), dtype=np.float32, casting="unsafe")
    tfidf.data /= norms[row_indices]
    return tfidf


def embed_term_counts(counts: Any, terms: np.ndarray, idf: np.ndarray) -> np.ndarray:
    """Return dense unit vectors [texts, EMBEDDING_DIMENSION] that approximate the TF-IDF vectors' cosines."""
    return _apply_feature_hashing(compute_tfidf(counts, terms, idf), terms, EMBEDDING_DIMENSION)


def project_term_counts(counts: Any) -> np.ndarray:
    """Return the term frequencies as dense unit vectors [texts, HASHED_FEATURE_DIMENSION], with no IDF weighting."""
    terms = np.unique(counts.indices)
    return _apply_feature_hashing(compute_term_frequencies(counts, terms), terms, HASHED_FEATURE_DIMENSION)


def _apply_feature_hashing(values: Any, terms: np.ndarray, dimension: int) -> np.ndarray:
    """Reduce sparse `values` [texts, terms] to unit vectors [texts, dimension]. A hash gives a column and a sign."""
    signs = np.where(terms // dimension % 2, 1, -1).astype(np.float32)
    projection = sparse.csr_array((signs, (np.arange(len(terms)), terms % dimension)), (len(terms), dimension))
    return l2_normalize((values @ projection).toarray())
