"""The search of `--preset best`: greedy selection of a method's settings by cross-validated log-loss."""

import logging
import math
import time
from itertools import batched

import numpy as np

from vpt_pipeline.classifier.calibration import fit_multilabel_calibrator
from vpt_pipeline.classifier.fit_report import TrialResult, TrialStatus
from vpt_pipeline.config.resolution import override_settings
from vpt_pipeline.data.class_names import has_semantic_name
from vpt_pipeline.data.examples import Classes, Examples
from vpt_pipeline.data.labels import encode_targets
from vpt_pipeline.data.near_duplicates import find_representative_indices
from vpt_pipeline.encoders.checkpoint import ModelUnavailableError
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.methods import get_method
from vpt_pipeline.methods.base import LabelledFeatures, TrainingData
from vpt_pipeline.methods.logits import compute_log_losses, fit_temperature
from vpt_pipeline.progress import create_progress_bar

logger = logging.getLogger(__name__)

MAX_SCORED_ROWS = 2000  # per trial; a larger training set is subsampled
ENCODING_BATCH_SIZE = 64  # texts between checks of the deadline


def select_featurizer(
    featurizer: Featurizer, classes: Classes, examples: Examples, extra_texts: list[str], start_time: float
) -> tuple[Featurizer, list[TrialResult]]:
    """Run the method's trials in order, and return the best featurizer and each trial's result.

    A trial is accepted only once it has encoded all `examples` and `extra_texts`, so that the final fit stays within
    the time limit. The search ends `multiview.search_seconds` after the monotonic `start_time`, or at an interrupt.
    """
    method = get_method(featurizer.settings.method)
    trials = list(method.generate_trials(featurizer, examples)) if examples else []
    if not trials:
        return featurizer, []
    deadline = start_time + featurizer.settings.multiview.search_seconds
    representative_indices = find_representative_indices(examples)
    stride = math.ceil(len(representative_indices) / MAX_SCORED_ROWS)
    scored_examples = examples.take(representative_indices[::stride])

    best_losses = _compute_losses(featurizer, classes, scored_examples)
    results: list[TrialResult] = []
    with create_progress_bar(
        len(trials), "Searching settings (Ctrl-C keeps the best so far)", "trials"
    ) as progress_bar:
        for trial in trials:
            status: TrialStatus = "rejected"
            try:
                settings = override_settings(featurizer.settings, {trial.setting: trial.value})
                candidate = method.featurizer_class(method.resolve_settings(settings, examples.texts))
                _encode_until(candidate, scored_examples.texts, deadline)
                losses = _compute_losses(candidate, classes, scored_examples)
                if _is_improvement(losses - best_losses):
                    _encode_until(candidate, examples.texts + extra_texts, deadline)
                    featurizer, best_losses = candidate, losses
                    status = "accepted"
            except ModelUnavailableError as error:
                logger.warning("%s", error)
                status = "unavailable"
            except TimeoutError:
                status = "timed out"
            except KeyboardInterrupt:
                status = "interrupted"
            results.append(TrialResult(setting=trial.setting, value=trial.value, status=status))
            if status in ("timed out", "interrupted"):
                break
            progress_bar.update()
    return featurizer, results


def _is_improvement(loss_differences: np.ndarray) -> bool:
    """Return whether the mean of the paired differences is negative by more than one standard error."""
    if len(loss_differences) < 2:
        return False
    standard_error = loss_differences.std(ddof=1) / np.sqrt(len(loss_differences))
    return bool(loss_differences.mean() + standard_error < 0)


def _encode_until(featurizer: Featurizer, texts: list[str], deadline: float) -> None:
    """Encode `texts` into the cache, or raise `TimeoutError` once the monotonic `deadline` has passed."""
    for batch in batched(sorted(texts, key=len), ENCODING_BATCH_SIZE, strict=False):
        if time.monotonic() > deadline:
            raise TimeoutError
        featurizer(batch)


def _compute_losses(featurizer: Featurizer, classes: Classes, examples: Examples) -> np.ndarray:
    """Return the calibrated out-of-fold log-loss of each example that can be held out.

    If most examples are the only one of their class, return the losses of a zero-shot head instead.
    """
    settings = featurizer.settings
    method = get_method(settings.method)
    features = featurizer(examples.texts)
    targets = encode_targets(examples.labels, classes, settings.task)
    data = TrainingData(classes, LabelledFeatures(features, targets))
    out_of_fold = method.fit(featurizer, data, settings).out_of_fold
    assert out_of_fold
    if settings.task.multi_label:
        probabilities = fit_multilabel_calibrator(out_of_fold.scores, targets).compute_probabilities(out_of_fold.scores)
        return -np.log(np.where(targets, probabilities, 1 - probabilities).clip(min=1e-4)).sum(axis=1)

    is_held_out = np.bincount(targets)[targets] > 1
    if 2 * is_held_out.sum() >= len(targets):
        scores, targets = out_of_fold.scores[is_held_out], targets[is_held_out]
    elif any(has_semantic_name(classes)):
        mean_features = {name: array.mean(axis=0, keepdims=True) for name, array in features.items()}
        zero_shot_head = method.fit(featurizer, TrainingData(classes, unlabelled=mean_features), settings).head
        scores = zero_shot_head.score(features)
    else:
        return np.zeros(len(targets))
    return compute_log_losses(fit_temperature(scores, targets) * scores, targets)
