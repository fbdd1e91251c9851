"""A test helper that fits a method directly, without calibration or a `Model`."""

from types import SimpleNamespace

import numpy as np

from vpt_pipeline.methods import get_method
from vpt_pipeline.methods.base import LabelledFeatures, TrainingData


def fit_method(settings, classes, *splits):
    """Fit `settings.method`. `splits` are the optional training and validation sets, as (texts, class indices)."""
    method = get_method(settings.method)
    featurizer = method.featurizer_class(settings)
    split_features = [LabelledFeatures(featurizer(list(texts)), np.asarray(targets)) for texts, targets in splits]
    data = TrainingData(classes, *split_features)
    fit_result = method.fit(featurizer, data, settings)
    return SimpleNamespace(
        featurizer=featurizer,
        data=data,
        head=fit_result.head,
        history=fit_result.history,
        score=lambda texts: fit_result.head.score(featurizer(list(texts))),
    )
