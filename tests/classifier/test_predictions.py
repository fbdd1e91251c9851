import numpy as np

from vpt_pipeline.classifier.predictions import Predictions
from vpt_pipeline.config.resolution import resolve_settings


def test_selective_accuracy_counts_an_accepted_out_of_scope_row_as_an_error():
    probabilities = np.array([[0.9, 0.1], [0.1, 0.9], [0.9, 0.1], [0.9, 0.1], [0.5, 0.5]])
    task = resolve_settings({"task.other": "none"}).task
    predictions = Predictions.from_probabilities(["a", "b"], task, probabilities, None)
    summary = predictions.evaluate_against(["a", "b", "a", "none", "none"]).summarize()
    assert (summary["accuracy"], summary["sure_share"], summary["sure_accuracy"]) == (1, 4 / 5, 3 / 4)
