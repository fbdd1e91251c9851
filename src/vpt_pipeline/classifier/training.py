"""Model training: on all of a user's examples, or with a validation set as in the paper's protocol."""

import logging
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vpt_pipeline.classifier.calibration import CalibratedHead
from vpt_pipeline.classifier.cross_validation import (
    calibrate_on_validation,
    calibrate_with_cross_validation,
    cross_validate,
    describe_self_training,
    fit_with_deduplicated_scores,
)
from vpt_pipeline.classifier.distillation import MissingClassesError, distil, sample_distinct_texts
from vpt_pipeline.classifier.fit_report import RECOMMENDED_STUDENT_TEXTS, FitReport, PriorReport
from vpt_pipeline.classifier.model import KnownLabels, Model, compute_fingerprints, get_label_key
from vpt_pipeline.classifier.model_selection import select_featurizer
from vpt_pipeline.classifier.out_of_scope import compute_class_centroids
from vpt_pipeline.classifier.zero_shot import add_zero_shot_classes
from vpt_pipeline.config.resolution import override_settings
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.class_names import has_semantic_name
from vpt_pipeline.data.examples import Classes, Examples
from vpt_pipeline.data.labels import encode_targets, flatten_labels
from vpt_pipeline.data.loading import build_task_classes
from vpt_pipeline.data.near_duplicates import find_distinct_indices
from vpt_pipeline.data.normalization import is_wordless
from vpt_pipeline.data.splits import sample_by_hash, sample_unlabelled_texts
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.errors import VptError, format_list, wrap_import_errors
from vpt_pipeline.methods import get_method
from vpt_pipeline.methods.base import FitResult, LabelledFeatures, TrainingData
from vpt_pipeline.methods.class_prior import MIN_UNLABELLED_COUNT, ClassPrior
from vpt_pipeline.methods.targets import count_class_examples

logger = logging.getLogger(__name__)

MAX_TRAINING_ROWS = 100_000
MAX_OUT_OF_SCOPE_EXAMPLES = 2000  # the model stores an embedding of each


@dataclass(frozen=True)
class _TrainingPlan:
    """The examples and classes that the method is fitted on, and the classes to add by name afterwards."""

    examples: Examples
    fitted_classes: Classes
    added_classes: Classes


@wrap_import_errors()
def fit_model(
    settings: Settings,
    examples: Examples,
    class_descriptions: Classes,
    unlabelled: Iterable[str] | None = None,
    teacher_settings: Settings | None = None,
    *,
    declared_classes: Collection[str] | None = None,
    refit_for_estimate: bool = True,
) -> Model:
    """Fit a model on all `examples`, and calibrate and evaluate it by cross-validation.

    With `teacher_settings` and enough `unlabelled` texts, fit a teacher and return its distilled student instead.
    `declared_classes` exist even without examples; they default to the keys of `class_descriptions`.
    A self-trained model's accuracy estimate requires a refit for each fold, and is None unless `refit_for_estimate`.
    """
    if teacher_settings and unlabelled is not None:
        unlabelled = sample_distinct_texts(unlabelled, teacher_settings.student.texts)
        if len(unlabelled) >= RECOMMENDED_STUDENT_TEXTS:
            try:
                return distil(fit_model(teacher_settings, examples, class_descriptions), unlabelled)
            except MissingClassesError as error:
                logger.warning("%s Fitting the model without distillation instead.", error)

    start_time = time.monotonic()
    if declared_classes is None:
        declared_classes = class_descriptions
    in_scope_examples, out_of_scope_texts = _split_out_of_scope_examples(examples, settings.task.other)
    plan = _plan_training(in_scope_examples, class_descriptions, settings)
    class_counts = Counter(flatten_labels(plan.examples.labels, settings.task))
    settings = override_settings(settings, {"k": max(class_counts.values(), default=0)})

    unlabelled_texts = _select_unlabelled_texts(unlabelled, plan.examples, settings)
    out_of_scope_sample = sample_by_hash(out_of_scope_texts, MAX_OUT_OF_SCOPE_EXAMPLES)
    all_classes = plan.fitted_classes | plan.added_classes
    featurizer = create_featurizer(settings, all_classes, plan.examples.texts + unlabelled_texts)
    featurizer, trials = select_featurizer(
        featurizer, plan.fitted_classes, plan.examples, unlabelled_texts + out_of_scope_sample, start_time
    )
    shared_data = TrainingData(
        {}, unlabelled=featurizer(unlabelled_texts), out_of_scope=featurizer(out_of_scope_sample)
    )
    out_of_scope_fingerprints = compute_fingerprints(out_of_scope_texts, get_label_key)

    def fit_and_predict(train: Examples, texts: list[str]) -> list[str]:
        fold_plan = _plan_training(train, class_descriptions, settings)
        fold_model = _fit_plan(fold_plan, featurizer, shared_data, out_of_scope_fingerprints, declared_classes)
        return fold_model.predict_in_batches(texts).get_labels().tolist()

    model = _fit_plan(plan, featurizer, shared_data, out_of_scope_fingerprints, declared_classes)
    estimate = model.report.estimate
    if model.report.unlabelled_rows:
        estimate = None
        if refit_for_estimate:
            suffix = describe_self_training(model.report.unlabelled_rows)
            estimate = cross_validate(fit_and_predict, plan.examples, declared_classes, settings.task, suffix)
    return model.with_report(
        text_column=examples.text_column,
        label_column=examples.label_column,
        other_rows=len(out_of_scope_texts),
        unsampled_rows=len(examples) - len(examples.get_sample_indices()),
        trials=trials,
        estimate=estimate,
    )


def fit_with_validation(
    featurizer: Featurizer, data: TrainingData, settings: Settings, train: Examples, validation: Examples
) -> Model:
    """Fit a model on `train`. The `validation` examples are used only for model selection and calibration."""
    fit_result = get_method(settings.method).fit(featurizer, data, settings)
    prior = None
    # Examples are sampled per class, so their counts estimate class frequencies only if the settings say so.
    if settings.task.class_prior == "labels" and not settings.task.multi_label:
        prior = fit_result.class_prior or data.estimate_class_prior(settings)
    model = _build_uncalibrated_model(featurizer, fit_result, data, settings, train, prior)
    if validation:
        return calibrate_on_validation(model, data, validation.labels)
    if not settings.task.multi_label:
        return model
    # A multi-label model cannot predict without a threshold, which requires held-out scores.
    return calibrate_with_cross_validation(
        model, fit_result.out_of_fold, data, np.arange(len(train)), train.drop_provenance(), data.classes
    )


def create_featurizer(settings: Settings, classes: Classes, texts: Sequence[str]) -> Featurizer:
    """Return the method's featurizer with settings resolved for `texts`, or raise if the method cannot fit the task."""
    method = get_method(settings.method)
    if settings.task.multi_label and not method.supports_multi_label:
        raise VptError(f"Method {settings.method} does not support multi-label tasks. Use method multiview.")
    if settings.task.multi_label and not settings.k:
        raise VptError("task.multi_label=true requires labelled training rows, got 0.")
    settings = method.resolve_settings(settings, texts)
    featurizer = method.featurizer_class(settings)
    method.validate_inputs(featurizer, classes, texts, settings)
    return featurizer


def _split_out_of_scope_examples(examples: Examples, out_of_scope_label: str | None) -> tuple[Examples, list[str]]:
    """Deduplicate `examples`, and return the in-scope examples and the out-of-scope texts."""
    indices = find_distinct_indices(examples)
    in_scope_indices = [index for index in indices if examples.labels[index] != out_of_scope_label]
    out_of_scope_texts = [examples.texts[index] for index in indices if examples.labels[index] == out_of_scope_label]
    if out_of_scope_label and examples and not out_of_scope_texts:
        logger.warning(
            "No row has the out-of-scope label %s, so out-of-scope detection uses no examples.", out_of_scope_label
        )
    return examples.take(in_scope_indices), out_of_scope_texts


def _plan_training(examples: Examples, class_descriptions: Classes, settings: Settings) -> _TrainingPlan:
    """Validate the classes, and separate those without examples if the method cannot be fitted on them."""
    classes = build_task_classes(examples.labels, class_descriptions, settings.task)
    if len(examples) > MAX_TRAINING_ROWS:
        raise VptError(f"Got {len(examples):,} training rows; the limit is {MAX_TRAINING_ROWS:,}. Fit on a sample.")
    labelled_classes = set(flatten_labels(examples.labels, settings.task))
    _check_classes_are_identifiable(classes, labelled_classes)

    if get_method(settings.method).handles_class_imbalance or not labelled_classes:
        return _TrainingPlan(examples, classes, {})
    if len(labelled_classes) == 1:
        logger.warning("Only class %s has examples, so method %s runs zero-shot.", *labelled_classes, settings.method)
        return _TrainingPlan(examples.take([]), classes, {})
    # The method would learn never to predict a class that has no examples.
    fitted_classes = {name: description for name, description in classes.items() if name in labelled_classes}
    added_classes = {name: description for name, description in classes.items() if name not in labelled_classes}
    return _TrainingPlan(examples, fitted_classes, added_classes)


def _check_classes_are_identifiable(classes: Classes, labelled_classes: set[str]) -> None:
    """Raise unless each class has a semantic name or description, or examples to contrast with another class's."""
    codes = [name for name, is_semantic in zip(classes, has_semantic_name(classes), strict=True) if not is_semantic]
    if unlabelled_codes := [name for name in codes if name not in labelled_classes]:
        raise VptError(
            f"These classes have no examples, and their names are codes: {format_list(unlabelled_codes)}. "
            "Provide a description or examples for each."
        )
    if codes and len(labelled_classes) == 1:
        raise VptError(
            f"Only class {codes[0]} has examples, and its name is a code. "
            "Provide a description, or label examples of another class."
        )


def _select_unlabelled_texts(unlabelled: Iterable[str] | None, examples: Examples, settings: Settings) -> list[str]:
    """Return a sample of the `unlabelled` texts that are not in `examples`, within the method's character budget."""
    if unlabelled is None:
        return []
    max_characters = get_method(settings.method).get_requirements(settings).max_unlabelled_characters
    if not max_characters:
        raise VptError(
            f"method={settings.method} does not use unlabelled texts with the current settings. "
            "Omit `unlabelled` or --unlabelled."
        )
    texts = sample_unlabelled_texts(unlabelled, examples, max_characters)
    if len(texts) < MIN_UNLABELLED_COUNT:
        logger.warning(
            "Only %d unlabelled texts are new and within the character budget; self-training requires %d.",
            len(texts),
            MIN_UNLABELLED_COUNT,
        )
    return texts


def _fit_plan(
    plan: _TrainingPlan,
    featurizer: Featurizer,
    shared_data: TrainingData,
    out_of_scope_fingerprints: np.ndarray,
    declared_classes: Collection[str],
) -> Model:
    """Fit and calibrate one model. `shared_data` has the unlabelled and out-of-scope features that every fold uses."""
    settings, examples = featurizer.settings, plan.examples
    targets = encode_targets(examples.labels, plan.fitted_classes, settings.task)
    train = LabelledFeatures(featurizer(examples.texts), targets)
    data = replace(shared_data, classes=plan.fitted_classes, train=train)
    fit_result, out_of_fold, representative_indices = fit_with_deduplicated_scores(featurizer, data, examples)
    prior = None
    if not settings.task.multi_label:
        prior = fit_result.class_prior or data.estimate_class_prior(settings)
    model = _build_uncalibrated_model(featurizer, fit_result, data, settings, examples, prior)
    model = calibrate_with_cross_validation(
        model, out_of_fold, data, representative_indices, examples, declared_classes, prior
    )
    if examples or len(out_of_scope_fingerprints):
        fingerprints = compute_fingerprints(examples.texts, get_label_key)
        model = replace(model, known_labels=KnownLabels.from_rows(fingerprints, targets, out_of_scope_fingerprints))
    return add_zero_shot_classes(model, plan.added_classes) if plan.added_classes else model


def _build_uncalibrated_model(
    featurizer: Featurizer,
    fit_result: FitResult,
    data: TrainingData,
    settings: Settings,
    train: Examples,
    prior: ClassPrior | None,
) -> Model:
    """Wrap the method's head in a model, with the class centroids, the class prior and an initial report."""
    class_counts = count_class_examples(data.train.targets, len(data.classes)).tolist()
    selected_settings = fit_result.selected_settings
    if "alpha" in get_method(settings.method).get_effective_settings(settings):
        # A method does not return alpha, because the refit after cross-validation must not fix it.
        selected_settings = {"alpha": settings.get_visual_weight(data.train.examples_per_class)} | selected_settings
    report = FitReport(
        rows=dict(zip(data.classes, class_counts, strict=True)),
        distinct_rows=len(train),
        unlabelled_rows=max(map(len, data.unlabelled.values())) if fit_result.is_self_trained else 0,
        encoders=[Path(name).name for name in featurizer.revisions],
        instruction=settings.instruction,
        has_kernel=fit_result.has_kernel,
        selected_settings=selected_settings,
        rows_cut=featurizer.count_truncated_texts(train.texts),
        cut_at=featurizer.length_setting,
        wordless=sum(map(is_wordless, train.texts)) > len(train) / 10,
        history=fit_result.history,
    )
    mean_features = {
        name: array.mean(axis=0, keepdims=True)
        for name, array in data.train.features.items()
        if isinstance(array, np.ndarray) and array.dtype.kind == "f"
    }
    centroids = compute_class_centroids(featurizer, fit_result.head, data.classes, data.train)
    head = CalibratedHead(fit_result.head, centroids)
    if prior and train:
        probabilities = dict(zip(data.classes, prior.probabilities.tolist(), strict=True))
        report = report.model_copy(update={"class_prior": PriorReport(probabilities=probabilities, basis=prior.basis)})
        head = replace(head, log_prior=np.log(prior.probabilities * len(probabilities)))
    return Model(
        settings,
        featurizer,
        head,
        report,
        data.classes,
        mean_features=mean_features,
        training_fingerprints=compute_fingerprints(train.texts),
    )
