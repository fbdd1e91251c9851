"""Repeated fitting of a model on one table, for `vpt fill` and `vpt label`."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from vpt_pipeline.classifier.cross_validation import cross_validate, describe_self_training
from vpt_pipeline.classifier.fit_report import AccuracyEstimate
from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.predictions import Predictions
from vpt_pipeline.classifier.training import fit_model
from vpt_pipeline.config.resolution import override_settings
from vpt_pipeline.config.settings import MODEL_SETTING_SUFFIXES, Settings, TaskSettings
from vpt_pipeline.data.class_names import has_semantic_name
from vpt_pipeline.data.examples import Classes, Examples
from vpt_pipeline.data.labels import flatten_labels
from vpt_pipeline.data.language import compute_chinese_fraction
from vpt_pipeline.data.normalization import is_placeholder
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.errors import BilingualError, VptError
from vpt_pipeline.methods import get_method
from vpt_pipeline.methods.class_prior import MIN_UNLABELLED_COUNT
from vpt_pipeline.tables.label_column import FillableTable

MAX_SELF_TRAINING_TEXTS = 1500  # a fit then takes about half a second
DEFAULT_FALSE_REJECTION_RATE = 0.02  # lower than for `vpt fit`, because a rejected text gets no class here
DEFAULT_OTHER_LABELS = {"chinese": "以上都不是", "other": "none of these"}  # `task.other`, by the texts' language
_LANGUAGE_SAMPLE_SIZE = 200


@dataclass(frozen=True)
class TrainingSet:
    """A snapshot of a table's human labels, classes and unlabelled texts."""

    examples: Examples
    classes: Classes
    declared_classes: Set[str]  # named explicitly, not only by a row's label
    unlabelled_texts: Sequence[str]  # in random order

    def with_examples(self, examples: Examples, task: TaskSettings) -> TrainingSet:
        """Return a copy with a subset of the examples, without undeclared classes that have lost all of theirs."""
        previous_names = set(flatten_labels(self.examples.labels, task))
        removed_names = previous_names - set(flatten_labels(examples.labels, task)) - set(self.declared_classes)
        classes = {name: description for name, description in self.classes.items() if name not in removed_names}
        return replace(self, examples=examples, classes=classes)

    def is_binary(self, task: TaskSettings) -> bool:
        """Return whether there is one class plus out-of-scope examples, which are then fitted as a second class."""
        return len(self.classes) == 1 and task.other in self.examples.labels


def resolve_other_label(settings: Settings, source_table: FillableTable) -> Settings:
    """Return `settings` with `task.other` set, by default to a label that the table uses or that suits its language."""
    if settings.task.other:
        return settings
    entries = source_table.entries
    table_labels = {entry.label for entry in entries}
    other_label = next((label for label in DEFAULT_OTHER_LABELS.values() if label in table_labels), None)
    if other_label is None:
        texts = (entry.text for entry in entries if entry.text and (entry.label or not is_placeholder(entry.text)))
        is_chinese = compute_chinese_fraction("".join(islice(texts, _LANGUAGE_SAMPLE_SIZE))) > 0.5
        other_label = DEFAULT_OTHER_LABELS["chinese" if is_chinese else "other"]
    return override_settings(settings, {"task.other": other_label})


class TableTrainer:
    """Fits models on one table. The encoder settings are resolved once, so that all fits share cached features."""

    def __init__(self, settings: Settings, texts: Sequence[str]) -> None:
        if settings.method != "multiview":
            raise VptError(
                f"This command requires method=multiview, got {settings.method!r}. "
                "It refits repeatedly, and the other methods are too slow for that."
            )
        self.user_settings = settings
        self._texts = texts
        for name, value in get_method(settings.method).get_effective_settings(settings).items():
            if name.endswith(MODEL_SETTING_SUFFIXES):
                Checkpoint.find(value)  # fail early if the model does not exist; it is downloaded later

    @cached_property
    def settings(self) -> Settings:
        """The resolved settings. They are computed lazily, because resolving them downloads the encoder."""
        false_rejection_rate = self.user_settings.task.lost_share
        if false_rejection_rate is None:
            false_rejection_rate = DEFAULT_FALSE_REJECTION_RATE
        overrides = {
            "multiview.search_seconds": 0,
            "multiview.unlabelled_characters": MAX_SELF_TRAINING_TEXTS * self.user_settings.text.max_characters,
            "task.lost_share": false_rejection_rate,
        }
        method = get_method(self.user_settings.method)
        return override_settings(method.resolve_settings(self.user_settings, self._texts), overrides)

    @cached_property
    def featurizer(self) -> Featurizer:
        return get_method(self.user_settings.method).featurizer_class(self.settings)

    def fit(self, training_set: TrainingSet) -> Model:
        """Return a model of `training_set`. Task options that its labels do not use yet are disabled."""
        task = self.settings.task
        labels = training_set.examples.labels
        labelled_names = set(flatten_labels(labels, task))
        # A class whose name is only a code cannot be predicted zero-shot, so it is omitted until it has examples.
        is_semantic = dict(zip(training_set.classes, has_semantic_name(training_set.classes), strict=True))
        classes = {
            name: description
            for name, description in training_set.classes.items()
            if is_semantic[name] or name in labelled_names
        }
        task_overrides: dict[str, object] = {
            "other": task.other if task.other in labels else None,
            "levels": task.levels and any("/" in name for name in classes),
        }
        if training_set.is_binary(task):
            classes[str(task.other)] = ""
            task_overrides = {"other": None, "levels": False, "multi_label": False}
        elif len(classes) < 2:
            raise BilingualError(
                f"Fitting requires two classes, or one class and a row labelled {task.other!r}.",
                "模型需要两个类别，或者一个类别和至少一行“以上都不是”。",
            )
        can_self_train = len(training_set.unlabelled_texts) >= MIN_UNLABELLED_COUNT
        return fit_model(
            override_settings(self.settings, {"task": task_overrides}),
            training_set.examples,
            classes,
            training_set.unlabelled_texts if can_self_train else None,
            declared_classes=training_set.declared_classes,
            refit_for_estimate=False,
        )

    def estimate_accuracy(self, training_set: TrainingSet, model: Model) -> AccuracyEstimate | None:
        """Estimate the accuracy of `model`, which was fitted on `training_set`. `task.other` counts as a label."""
        task = self.settings.task
        has_other_label = bool(model.settings.task.other)
        if not (model.report.unlabelled_rows or has_other_label):
            return model.report.estimate

        def fit_and_predict(fold_examples: Examples, texts: list[str]) -> list[str]:
            fold_model = self.fit(training_set.with_examples(fold_examples, task))
            return get_predicted_labels(fold_model.predict_in_batches(texts)).tolist()

        method_detail = describe_self_training(model.report.unlabelled_rows)
        if has_other_label:
            method_detail += f", with {task.other} as a label"
        return cross_validate(
            fit_and_predict, training_set.examples, training_set.declared_classes, task, method_detail
        )


def get_predicted_labels(predictions: Predictions) -> np.ndarray:
    """Return one normalized label per text. Out-of-scope texts get `task.other`, if the model has that label."""
    labels = predictions.get_labels()
    if predictions.task.other:
        labels[predictions.out_of_scope] = predictions.task.other
    return labels
