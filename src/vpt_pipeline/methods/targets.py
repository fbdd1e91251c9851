"""Per-class aggregates of targets, which are class indices [examples] or multi-label booleans [examples, classes]."""

import numpy as np


def get_label_indices(targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row index and the class index of every label."""
    if targets.ndim == 1:
        return np.arange(len(targets)), targets
    row_indices, class_indices = np.nonzero(targets)
    return row_indices, class_indices


def sum_by_class(vectors: np.ndarray, targets: np.ndarray, class_count: int) -> np.ndarray:
    """Return the sum of each class's `vectors`: [examples, dimension] -> [classes, dimension]."""
    row_indices, class_indices = get_label_indices(targets)
    sums = np.zeros((class_count, vectors.shape[1]), np.float32)
    for class_index in np.unique(class_indices):
        sums[class_index] = vectors[row_indices[class_indices == class_index]].sum(axis=0)
    return sums


def count_class_examples(targets: np.ndarray, class_count: int = 0) -> np.ndarray:
    """Return the number of examples of each class, as an array of at least `class_count` entries."""
    _, class_indices = get_label_indices(targets)
    return np.bincount(class_indices, minlength=class_count)
