"""Active learning queries: unlabelled texts that are both uncertain and representative of other uncertain texts."""

import heapq
from collections.abc import Iterable

import numpy as np

from vpt_pipeline.classifier.model import Model, iter_prediction_batches
from vpt_pipeline.data.normalization import get_duplicate_key, is_wordless
from vpt_pipeline.data.splits import sample_by_hash
from vpt_pipeline.encoders.features import l2_normalize
from vpt_pipeline.errors import VptError

MAX_POOL_SIZE = 5000  # a larger pool is subsampled, which keeps the queries representative
MAX_SUGGESTIONS = 1000


def suggest_queries[T](model: Model, rows: Iterable[tuple[T, str]], count: int) -> list[T]:
    """Return the identifiers of up to `count` rows to label next, in descending order of priority.

    `rows` are (identifier, text) pairs. Duplicates, training texts and texts without letters are skipped.
    """
    if not 1 <= count <= MAX_SUGGESTIONS:
        raise VptError(f"count must be between 1 and {MAX_SUGGESTIONS:,}, got {count:,}.")
    pool: dict[str, tuple[T, str]] = {}  # by duplicate key
    for batch in iter_prediction_batches(rows):
        training_flags = model.is_training_text(text for _, text in batch)
        for (identifier, text), is_training_text in zip(batch, training_flags, strict=True):
            if not (is_training_text or is_wordless(text)):
                pool.setdefault(get_duplicate_key(text), (identifier, text))
        if len(pool) > 2 * MAX_POOL_SIZE:
            pool = _subsample_pool(pool)
    pool = _subsample_pool(pool)
    if not pool:
        return []

    identifiers, texts = zip(*pool.values(), strict=True)
    features = model.featurizer(texts)
    embeddings = model.head.base_head.embed_features(features)
    centered_embeddings = l2_normalize(embeddings - embeddings.mean(axis=0)).astype(np.float32)
    uncertainty = model.predict(texts, features).uncertainty
    similarity = np.maximum(centered_embeddings @ centered_embeddings.T, 0)
    return [identifiers[index] for index in select_queries(uncertainty, similarity, count)]


def select_queries(
    uncertainty: np.ndarray, similarity: np.ndarray, query_count: int, coverage: np.ndarray | float = 0.0
) -> list[int]:
    """Return `query_count` indices by greedy facility location, weighted by `uncertainty`.

    `similarity` is [rows, rows], and `coverage` is each row's similarity to the nearest row that is already labelled.
    """
    uncertainty = uncertainty.astype(np.float32)

    def compute_gain(index: int) -> float:
        return float(uncertainty[index] * (np.maximum(similarity[index] - coverage, 0) @ uncertainty))

    # Lazy greedy selection: gains never increase, so a gain is recomputed only at the top of the heap.
    heap = sorted((-compute_gain(index), index) for index in range(len(uncertainty)))
    selected_indices: list[int] = []
    while heap and len(selected_indices) < query_count:
        _, index = heapq.heappop(heap)
        if heap and (entry := (-compute_gain(index), index)) > heap[0]:
            heapq.heappush(heap, entry)
        else:
            selected_indices.append(index)
            coverage = np.maximum(coverage, similarity[index])
    return selected_indices


def _subsample_pool[T](pool: dict[str, T]) -> dict[str, T]:
    return {key: pool[key] for key in sample_by_hash(pool, MAX_POOL_SIZE)}
