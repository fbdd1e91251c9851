"""Held-out evaluation during training.

Scores on held-out examples calibrate the head, fit the out-of-scope detector, and give the fit report's accuracy
estimate and diagnostics. The estimate is computed only on examples that are a random sample.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from vpt_pipeline.classifier.calibration import compute_label_set_probability
from vpt_pipeline.classifier.fit_report import MAX_LISTED_CLASSES, AccuracyEstimate, LabelIssue
from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.out_of_scope import DetectorInputs, compute_leave_one_out_similarity
from vpt_pipeline.classifier.predictions import Predictions
from vpt_pipeline.config.resolution import override_settings
from vpt_pipeline.config.settings import TaskSettings
from vpt_pipeline.data.examples import Examples
from vpt_pipeline.data.labels import encode_targets, flatten_labels, get_parent_class, split_label
from vpt_pipeline.data.near_duplicates import find_representative_indices, group_near_duplicates
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.errors import VptError
from vpt_pipeline.evaluation.metrics import (
    EvaluationResult,
    MultilabelEvaluationResult,
    compute_majority_accuracy,
    compute_wilson_interval,
)
from vpt_pipeline.methods import get_method
from vpt_pipeline.methods.base import FitResult, OutOfFoldScores, TrainingData
from vpt_pipeline.methods.class_prior import ClassPrior
from vpt_pipeline.methods.logits import fit_logit_adjustment
from vpt_pipeline.methods.targets import count_class_examples
from vpt_pipeline.storage.hashing import derive_seed
from vpt_pipeline.tables.provenance import MIN_SAMPLE_ROWS, LabelSource

CALIBRATION_FOLD_COUNT = 3  # for a method whose `fit` returns no out-of-fold scores
ESTIMATE_FOLD_COUNT = 5  # for `cross_validate`
MAX_TEST_ROWS = 1000  # `cross_validate` fits no further fold once this many rows are scored
MAX_MULTILABEL_SCORES = 3_000_000  # rows times classes; larger multi-label training sets are subsampled
LABEL_ISSUE_ODDS = 5  # the probability ratio of prediction to label above which a label issue is reported
MAX_LABEL_ISSUES = 100

# Fits a model on the examples, and returns its normalized label for each text.
FitAndPredict = Callable[[Examples, list[str]], Sequence[str]]


def fit_with_deduplicated_scores(
    featurizer: Featurizer, data: TrainingData, examples: Examples
) -> tuple[FitResult, OutOfFoldScores | None, np.ndarray]:
    """Fit the method on all `examples`, and compute its out-of-fold scores without near-duplicates.

    Return the fit, the scores of one representative of each group of near-duplicates (None if the method gives no
    scores), and the representatives' indices. A near-duplicate in the training folds would leak the held-out label,
    which biases the estimate upward and favours heads that memorize.
    """
    settings = featurizer.settings
    method = get_method(settings.method)
    representative_indices = np.array(find_representative_indices(examples), np.int64)
    full_fit = method.fit(featurizer, data, settings)
    if not full_fit.out_of_fold or len(representative_indices) == len(examples):
        return full_fit, full_fit.out_of_fold, representative_indices

    deduplicated_data = replace(data, train=data.train.take(representative_indices))
    deduplicated_fit = method.fit(featurizer, deduplicated_data, settings)
    if deduplicated_fit.selected_settings != full_fit.selected_settings:
        full_fit = method.fit(featurizer, data, override_settings(settings, deduplicated_fit.selected_settings))
    if deduplicated_fit.selected_settings != full_fit.selected_settings:
        # The full training set cannot use that selection, so the scores must follow its selection instead.
        full_settings = override_settings(settings, full_fit.selected_settings)
        deduplicated_fit = method.fit(featurizer, deduplicated_data, full_settings)
    return full_fit, deduplicated_fit.out_of_fold, representative_indices


def calibrate_on_validation(model: Model, data: TrainingData, labels: list[str]) -> Model:
    """Return `model` calibrated and evaluated on `data.validation`, whose normalized labels are `labels`."""
    head = model.head
    scores, embeddings = head.base_head.score_and_embed(data.validation.features)
    model = _fit_detector(model, head.build_detector_inputs(scores, embeddings), data)
    model, predictions = _calibrate_model(model, scores, labels, head.log_prior)
    estimate = AccuracyEstimate(method="validation rows", **predictions.evaluate_against(labels).summarize())
    return model.with_report(estimate=estimate, val_accuracy=estimate.accuracy)


def calibrate_with_cross_validation(
    model: Model,
    out_of_fold: OutOfFoldScores | None,
    data: TrainingData,
    representative_indices: np.ndarray,
    examples: Examples,
    declared_classes: Collection[str],
    prior: ClassPrior | None = None,
) -> Model:
    """Return `model` calibrated and evaluated on out-of-fold scores, if enough examples can be held out.

    `examples` are the rows of `data.train`, and only those at `representative_indices` are used. `out_of_fold` has
    their scores, or is None to compute them here. `declared_classes` exist even without examples.
    """
    if len(representative_indices) < len(data.train):
        data = replace(data, train=data.train.take(representative_indices))
    targets = data.train.targets
    class_counts = count_class_examples(targets, len(data.classes))
    test_indices = _select_test_indices(targets, class_counts, model.settings.task)

    if not len(test_indices):
        return _adjust_for_imbalance(model, np.zeros((0, len(data.classes))), targets[:0], class_counts)
    out_of_fold = out_of_fold or _compute_out_of_fold_scores(model, data, test_indices)
    scores, test_targets = out_of_fold.scores[test_indices], targets[test_indices]
    model = _adjust_for_imbalance(model, scores, test_targets, class_counts)

    embeddings = model.head.base_head.embed_features(data.train.features)
    similarities = compute_leave_one_out_similarity(embeddings, targets, model.head.centroids.vectors)
    in_scope = DetectorInputs(scores.max(axis=1), similarities[test_indices], embeddings[test_indices])
    model = _fit_detector(model, in_scope, data)

    example_indices = representative_indices[test_indices].tolist()
    test_examples = examples.take(example_indices)
    log_prior = prior.compute_leave_one_out_logits(test_targets) if prior else model.head.log_prior
    model, predictions = _calibrate_model(model, scores, test_examples.labels, log_prior, test_examples.row_numbers)
    estimate = score_out_of_fold(
        examples,
        dict(zip(example_indices, predictions.get_labels(), strict=True)),
        representative_indices.tolist(),
        declared_classes,
        model.settings.task,
        out_of_fold.description,
    )
    return model.with_report(estimate=estimate)


def _select_test_indices(targets: np.ndarray, class_counts: np.ndarray, task: TaskSettings) -> np.ndarray:
    """Return the indices of the examples to hold out.

    In a single-label task those are the examples of classes with at least two, provided that half of the classes are.
    """
    if task.multi_label:
        return np.arange(0, len(targets), max(1, targets.size // MAX_MULTILABEL_SCORES))
    if 2 * (class_counts > 1).sum() < len(class_counts):
        return np.zeros(0, np.int64)
    return np.flatnonzero(class_counts[targets] > 1)


def _compute_out_of_fold_scores(model: Model, data: TrainingData, test_indices: np.ndarray) -> OutOfFoldScores:
    """Score the training examples at `test_indices` by stratified cross-validation. The other rows score 0."""
    method = get_method(model.settings.method)
    targets = data.train.targets
    shuffled_indices = np.random.default_rng(model.settings.seed).permutation(test_indices)
    indices_by_class = shuffled_indices[np.argsort(targets[shuffled_indices], kind="stable")]
    folds = (indices_by_class[start::CALIBRATION_FOLD_COUNT] for start in range(CALIBRATION_FOLD_COUNT))
    scores = np.zeros((len(targets), len(data.classes)), np.float32)
    for fold in filter(len, folds):
        train = data.train.take(np.setdiff1d(np.arange(len(targets)), fold))
        head = method.fit(model.featurizer, replace(data, train=train), model.settings).head
        scores[fold] = head.score(data.train.take(fold).features)
    return OutOfFoldScores(scores, f"{CALIBRATION_FOLD_COUNT}-fold cross-validation")


def _adjust_for_imbalance(model: Model, scores: np.ndarray, targets: np.ndarray, class_counts: np.ndarray) -> Model:
    """Return `model` with logit offsets, if its classes are imbalanced and its method does not correct for that."""
    if get_method(model.settings.method).handles_class_imbalance or class_counts.min() == class_counts.max():
        return model
    offsets = fit_logit_adjustment(scores, targets, np.array(list(model.report.rows.values())))
    return replace(model, head=replace(model.head, offsets=offsets))


def _fit_detector(model: Model, in_scope: DetectorInputs, data: TrainingData) -> Model:
    head = model.head.with_detector(in_scope, data.out_of_scope)
    return replace(model, head=head).with_report(other_rows_used=bool(head.detector and data.out_of_scope))


def _calibrate_model(
    model: Model, scores: np.ndarray, labels: list[str], log_prior: np.ndarray, row_numbers: list[int] | None = None
) -> tuple[Model, Predictions]:
    """Calibrate `model` on the base head's held-out `scores`, and add the diagnostics to its report.

    Return the model and the held-out predictions. Label issues are reported only if `row_numbers` are given.
    """
    task = model.settings.task
    head = model.head.with_calibration(scores, encode_targets(labels, model.fitted_classes, task), log_prior)
    probabilities = replace(head, log_prior=log_prior).calibrate_scores(scores)
    predictions = Predictions.from_probabilities(model.class_names, task, probabilities, head.multilabel_calibrator)
    result = predictions.evaluate_against(labels)
    model = replace(model, head=head).with_report(
        recall={entry["class"]: entry["recall"] for entry in result.compute_class_scores() if entry["rows"]},
        confused=result.find_confused_pairs(MAX_LISTED_CLASSES),
        suspects=_find_label_issues(probabilities, result, labels, row_numbers) if row_numbers else [],
    )
    return model, predictions


def _find_label_issues(
    probabilities: np.ndarray, result: EvaluationResult, labels: list[str], row_numbers: list[int]
) -> list[LabelIssue]:
    """Return the rows whose held-out prediction is much more probable than their label, in descending order of odds."""
    if isinstance(result, MultilabelEvaluationResult):
        prediction_probabilities = compute_label_set_probability(probabilities, result.predicted)
        label_probabilities = compute_label_set_probability(probabilities, result.targets)
    else:
        prediction_probabilities = probabilities.max(axis=1)
        label_probabilities = probabilities[np.arange(len(labels)), result.targets]
    odds = prediction_probabilities / np.maximum(label_probabilities, 1e-12)
    return [
        LabelIssue(row=row_numbers[index], label=labels[index], prediction=result.format_label(result.predicted[index]))
        for index in np.argsort(-odds, kind="stable")[:MAX_LABEL_ISSUES]
        if odds[index] > LABEL_ISSUE_ODDS
    ]


def cross_validate(
    fit_and_predict: FitAndPredict,
    examples: Examples,
    declared_classes: Collection[str],
    task: TaskSettings,
    description_suffix: str,
) -> AccuracyEstimate | None:
    """Estimate the accuracy of a whole training procedure, including self-training, by repeating it for each fold.

    Near-duplicates are held out together. `declared_classes` exist even without examples, and `description_suffix` is
    appended to the estimate's `method`. Return None if the random sample is too small, or mostly of singleton classes.
    """
    group_ids = group_near_duplicates(examples)
    sample_indices = list({group_ids[index]: index for index in examples.get_sample_indices()}.values())
    singletons = _find_singletons(examples.labels, set(group_ids), declared_classes, task)
    singleton_count = sum(group_ids[index] in singletons for index in sample_indices)
    if len(sample_indices) < MIN_SAMPLE_ROWS or 2 * singleton_count > len(sample_indices):
        return None

    sample_indices.sort(key=lambda index: (examples.labels[index], derive_seed(examples.texts[index])))  # stratifies
    predicted_labels: dict[int, str] = {}
    for fold in (sample_indices[start::ESTIMATE_FOLD_COUNT] for start in range(ESTIMATE_FOLD_COUNT)):
        test_groups = {group_ids[index] for index in fold}
        train = examples.take([index for index, group_id in enumerate(group_ids) if group_id not in test_groups])
        try:
            predicted_labels |= zip(fold, fit_and_predict(train, examples.take(fold).texts), strict=True)
        except VptError:  # the training folds have too few classes
            return None
        if len(predicted_labels) >= MAX_TEST_ROWS:
            break
    description = f"{ESTIMATE_FOLD_COUNT}-fold cross-validation{description_suffix}"
    return _build_estimate(examples, predicted_labels, task, description)


def describe_self_training(unlabelled_count: int) -> str:
    """Return the `description_suffix` of `cross_validate` for a model that self-trains on that many texts."""
    return f" with self-training on {unlabelled_count:,} unlabelled texts" if unlabelled_count else ""


def score_out_of_fold(
    examples: Examples,
    predicted_labels: dict[int, str],
    representative_indices: Collection[int],
    declared_classes: Collection[str],
    task: TaskSettings,
    description: str,
) -> AccuracyEstimate | None:
    """Estimate the accuracy from existing out-of-fold predictions, which are keyed by example index.

    `representative_indices` has one example of each group of near-duplicates. The only example of a class cannot be
    predicted. It counts as an error unless its class is declared, because singletons estimate the probability of
    classes that the sample lacks (Good-Turing).
    """
    singletons = _find_singletons(examples.labels, representative_indices, declared_classes, task)
    predicted_labels = predicted_labels | dict.fromkeys(singletons, "")
    sample_indices = examples.get_sample_indices()
    omitted_count = len(set(representative_indices).intersection(sample_indices) - predicted_labels.keys())
    if omitted_count and not task.multi_label:
        description += f", excluding {omitted_count:,} single-example class(es)"
    predicted_labels = {index: predicted_labels[index] for index in sample_indices if index in predicted_labels}
    if len(sample_indices) < len(examples) and len(predicted_labels) < MIN_SAMPLE_ROWS:
        return None
    return _build_estimate(examples, predicted_labels, task, description)


def _find_singletons(
    labels: Sequence[str], indices: Collection[int], declared_classes: Collection[str], task: TaskSettings
) -> set[int]:
    """Return the `indices` of the rows that are the only example of an undeclared class."""
    class_counts = Counter(flatten_labels([labels[index] for index in indices], task))
    singleton_classes = {name for name, count in class_counts.items() if count == 1 and name not in declared_classes}
    return {index for index in indices if not singleton_classes.isdisjoint(split_label(labels[index], task))}


def _build_estimate(
    examples: Examples, predicted_labels: dict[int, str], task: TaskSettings, description: str
) -> AccuracyEstimate:
    """Return the accuracy of `predicted_labels`, by example index, with an interval widened for cross-validation."""
    labels = [examples.labels[index] for index in predicted_labels]
    result = _build_evaluation_result(labels, list(predicted_labels.values()), task)
    row_count, correct_count = len(predicted_labels), int(result.is_correct.sum())
    sources = examples.label_sources
    is_random_sample = bool(sources) and all(sources[index] is LabelSource.RANDOM for index in predicted_labels)

    # Scored rows also train the other folds, which up to doubles the variance (Nadeau and Bengio, 2003).
    variance_factor = 1 + row_count / len(examples)
    lower, upper = compute_wilson_interval(correct_count / variance_factor, row_count / variance_factor)
    if not is_random_sample and LabelSource.CHOSEN in sources:
        # Corrections complement the typed labels, so holding out typed labels biases the estimate downward.
        upper = 1.0
    fields = {
        "method": description,
        "rows": row_count,
        "accuracy": result.accuracy,
        "accuracy_interval": (lower, upper),
        "majority_accuracy": compute_majority_accuracy(result.targets),
        "is_random_sample": is_random_sample,
    }
    return AccuracyEstimate.model_validate(fields | result.compute_task_scores())


def _build_evaluation_result(labels: list[str], predicted_labels: list[str], task: TaskSettings) -> EvaluationResult:
    """Encode normalized labels and predictions, with NaN confidences. An empty prediction matches no class."""
    classes = sorted({""}.union(*(split_label(label, task) for label in {*labels, *predicted_labels})))
    targets = encode_targets(labels, classes, task)
    predicted = encode_targets(predicted_labels, classes, task)
    confidence = np.full(len(labels), np.nan)
    unsure = np.zeros(len(labels), bool)
    if task.multi_label:  # the first column is the empty prediction
        return MultilabelEvaluationResult(classes[1:], targets[:, 1:], predicted[:, 1:], confidence, unsure)
    parents = [get_parent_class(name) for name in classes] if task.levels else []
    return EvaluationResult(classes, targets, predicted, confidence, unsure, parents=parents)
