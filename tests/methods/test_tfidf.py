import numpy as np
import pytest
from scipy import sparse

from vpt_pipeline import FewShotClassifier
from vpt_pipeline.methods.tfidf import CENTROID_LOGIT_SCALE, MAX_RIDGE_CLASSES, fit_centroids


@pytest.mark.slow
def test_many_classes_round_trip_in_model_of_linear_size(tmp_path):
    class_count = MAX_RIDGE_CLASSES + 1
    rng = np.random.default_rng(0)
    alphabets = 0x3400 + np.arange(4 * class_count).reshape(class_count, 4)  # no two classes share a character
    texts = ["".join(map(chr, rng.permutation(alphabet))) for _ in range(3) for alphabet in alphabets]
    labels = [f"C{index:04}" for index in range(class_count)]
    FewShotClassifier("tfidf").fit(texts[class_count:], labels * 2).add_class("美食").save(tmp_path / "model")

    classifier = FewShotClassifier.load(tmp_path / "model")
    assert classifier.predict([*texts[:class_count], "美食"]).tolist() == [*labels, "美食"]
    tensors = classifier.model_.head.base_head.to_tensors()
    assert sum(array.size for array in tensors.values()) < 10 * len(tensors["terms"])


def test_centroid_scores_match_dense_formula():
    counts = np.array([[1, 1, 0], [1, 0, 0], [0, 1, 1]], np.float32)
    one_hot = np.array([[1, 0], [1, 0], [0, 1]], np.float32)
    sample_weights = np.array([0.75, 0.75, 1.5])
    head = fit_centroids(sparse.csr_array(counts), sparse.csc_array(one_hot), sample_weights, ridge=1.0)

    design = counts * (1 + np.log(4 / (1 + counts.sum(axis=0))))
    design /= np.linalg.norm(design, axis=1, keepdims=True)
    centroids = one_hot.T @ design / np.sqrt(sample_weights @ design**2 + 1)
    expected = CENTROID_LOGIT_SCALE * design @ centroids.T / np.linalg.norm(centroids, axis=1)
    assert head.score({"counts": sparse.csr_array(counts)}) == pytest.approx(expected, rel=1e-5)
