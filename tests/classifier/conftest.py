import numpy as np
import pytest
from synthetic_data import CLASS_CHARACTERS, CLASS_NAMES

from vpt_pipeline import FewShotClassifier


@pytest.fixture(scope="session")
def make_classifier(tiny_settings):
    """A factory of unfitted classifiers on tiny models. `overrides` are settings; keywords go to the constructor."""

    def make(method="multiview", overrides=(), **parameters):
        return FewShotClassifier(method, settings=tiny_settings | dict(overrides), **parameters)

    return make


@pytest.fixture(scope="session")
def make_examples():
    """A factory of separable (texts, labels), grouped by class, with `class_counts[i]` examples of `labels[i]`."""

    def make(class_counts, labels=tuple(CLASS_NAMES), seed=0):
        rng = np.random.default_rng(seed)
        class_indices = np.repeat(np.arange(len(class_counts)), class_counts)
        texts = ["".join(rng.choice(list(CLASS_CHARACTERS[CLASS_NAMES[index]]), 12)) for index in class_indices]
        return texts, [labels[index] for index in class_indices]

    return make


@pytest.fixture
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
