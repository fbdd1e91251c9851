"""scikit-learn's estimator checks.

For an estimator whose input is strings, scikit-learn yields only the cloning check, because the others generate
numeric matrices. An adapter therefore converts each row of such a matrix to a text.
"""

import numpy as np
import pytest
from scipy.sparse import issparse
from sklearn.utils.estimator_checks import estimator_checks_generator

from vpt_pipeline import FewShotClassifier

BINS_PER_FEATURE = 100
FIRST_CODE_POINT = 0xAC00  # Hangul syllables, which text normalization does not merge

# These would skip themselves: the classifier has no array API support and no `decision_function`.
INAPPLICABLE_CHECKS = {"check_array_api_input", "check_classifiers_multilabel_output_format_decision_function"}


def convert_to_texts(X):
    """Return a text for each row of `X`, with one character for each quantized feature. A sparse `X` is unchanged."""
    if issparse(X):
        return X
    bins = np.clip(np.round(3 * np.asarray(X, float)) + BINS_PER_FEATURE // 2, 0, BINS_PER_FEATURE - 1).astype(int)
    code_points = FIRST_CODE_POINT + bins + BINS_PER_FEATURE * np.arange(bins.shape[1])
    return ["".join(map(chr, row)) for row in code_points]


class NumericInputAdapter(FewShotClassifier):
    def fit(self, X, y):
        return super().fit(convert_to_texts(X), y)

    def predict(self, X):
        return super().predict(convert_to_texts(X))

    def predict_proba(self, X):
        return super().predict_proba(convert_to_texts(X))

    def score(self, X, y, sample_weight=None):
        return super().score(convert_to_texts(X), y, sample_weight)

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        tags.input_tags.one_d_array = False
        tags.input_tags.string = False
        tags.no_validation = True  # the classifier never receives the numeric matrix, so it cannot validate it
        return tags


CHECKS = [
    pytest.param(check, id=check.func.__name__)
    for _, check in estimator_checks_generator(NumericInputAdapter())
    if check.func.__name__ not in INAPPLICABLE_CHECKS
]


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_estimator_passes_sklearn_check(check, tiny_settings):
    check(NumericInputAdapter("multiview" if "multilabel" in check.func.__name__ else "tfidf", settings=tiny_settings))
