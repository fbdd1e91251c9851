"""The `Features` type, and array operations on it."""

import numpy as np

Features = dict[str, np.ndarray]  # each array has one row per text; the features of no texts are {}


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` scaled to unit length along the last axis. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def select_feature_rows(features: Features, indices: np.ndarray) -> Features:
    """Index each array of `features` with `indices`, which may also be a boolean mask."""
    return {name: array[indices] for name, array in features.items()}


def concatenate_features(*batches: Features) -> Features:
    """Concatenate the rows of `batches`, skipping those that are empty."""
    non_empty = [batch for batch in batches if batch]
    if not non_empty:
        return {}
    return {name: np.concatenate([batch[name] for batch in non_empty]) for name in non_empty[0]}
