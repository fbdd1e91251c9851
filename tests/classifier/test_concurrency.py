"""Sharing a fitted estimator between threads and processes, for every method."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from vpt_pipeline.encoders.pretrained import release_shared_models
from vpt_pipeline.methods import METHODS

pytestmark = pytest.mark.slow

FINE_TUNED_METHODS = ("pet", "p_tuning", "lm_bff", "efl")
SHORT_TRAINING_SETTINGS = {f"{method}.epochs": 1 for method in FINE_TUNED_METHODS} | {"lm_bff.templates": 1}


@pytest.fixture(scope="module")
def examples(demo_table):
    table = demo_table[demo_table.label.isin(["体育", "财经"])].groupby("label").head(4)
    return table.text.tolist(), table.label.tolist()


@pytest.fixture(scope="module", params=METHODS)
def classifier(request, make_classifier, examples):
    return make_classifier(request.param, SHORT_TRAINING_SETTINGS).fit(*examples)


def test_pickle_excludes_the_pretrained_weights(classifier, tiny_checkpoints, demo_table):
    texts = demo_table.text[-9:]
    expected = classifier.predict_proba(texts)
    pickled = pickle.dumps(classifier)
    np.testing.assert_array_equal(pickle.loads(pickled).predict_proba(texts), expected)
    assert b"torch" not in pickled
    if classifier.method not in FINE_TUNED_METHODS:  # those store their fine-tuned weights
        assert len(pickled) < Path(tiny_checkpoints["cloze"], "model.safetensors").stat().st_size / 3


def test_head_is_immutable_before_and_after_pickling(classifier):
    for head in (classifier.model_.head, pickle.loads(pickle.dumps(classifier)).model_.head):
        arrays = [*head.base_head.to_tensors().values(), head.centroids.vectors]
        assert not any(array.flags.writeable for array in arrays)
        with pytest.raises(FrozenInstanceError):
            head.scale = 2


# One method for each type of head. joblib restarts a worker that grows by 300 MB after its first task, so the first
# method must import torch.
@pytest.mark.parametrize("method", ["pet", "vpt", "multiview"])
def test_grid_search_gives_the_same_scores_in_two_processes(method, make_classifier, examples):
    texts, labels = examples
    classifier = make_classifier(method, SHORT_TRAINING_SETTINGS)
    grid = {"settings": [classifier.settings | {"seed": seed} for seed in (0, 1)]}
    parallel_search = GridSearchCV(clone(classifier), grid, cv=2, n_jobs=2, error_score="raise").fit(texts, labels)
    serial_search = GridSearchCV(clone(classifier), grid, cv=2, refit=False).fit(texts, labels)
    expected_scores = serial_search.cv_results_["mean_test_score"].tolist()
    assert parallel_search.cv_results_["mean_test_score"].tolist() == expected_scores
    assert set(parallel_search.predict(texts)) <= set(labels)


def test_threads_predict_consistently_during_a_concurrent_fit(classifier, examples, demo_table, tmp_path, monkeypatch):
    batches = [demo_table.text[start : start + 5].tolist() for start in range(0, 80, 5)]
    expected = [classifier.predict_proba(batch) for batch in batches]
    unloaded_classifier = pickle.loads(pickle.dumps(classifier))
    release_shared_models()
    monkeypatch.setenv("VPT_CACHE_DIR", str(tmp_path))
    with ThreadPoolExecutor(5) as executor:
        fit_future = executor.submit(clone(classifier).fit, *examples)
        np.testing.assert_allclose(list(executor.map(unloaded_classifier.predict_proba, batches)), expected, atol=1e-5)
    np.testing.assert_allclose(fit_future.result().predict_proba(batches[0]), expected[0], atol=1e-4)
