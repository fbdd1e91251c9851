"""`FewShotClassifier`: the scikit-learn interface to the library."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from vpt_pipeline.classifier.distillation import distil
from vpt_pipeline.classifier.explanation import explain_predictions
from vpt_pipeline.classifier.input_validation import (
    EMPTY_LABEL_SET,
    ParsedLabels,
    parse_texts_and_labels,
    to_scalars,
    to_strings,
)
from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.persistence import ModelOutput, get_stored_settings, load_model, save_model
from vpt_pipeline.classifier.predictions import BOOLEAN_COLUMNS
from vpt_pipeline.classifier.suggestion import suggest_queries
from vpt_pipeline.classifier.training import fit_model
from vpt_pipeline.classifier.zero_shot import add_class
from vpt_pipeline.config.resolution import (
    add_encoder_overrides,
    flatten_config,
    merge_configs,
    require_multiview,
    resolve_preset,
)
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.examples import Classes, Examples
from vpt_pipeline.data.labels import normalize_labels
from vpt_pipeline.data.loading import validate_examples
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.storage.outputs import Output


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """A text classifier that learns from a few examples per class, or from class names alone.

    Texts may be a list, an array, a series or a data frame of one column. Invalid input raises `VptError`, which is a
    `ValueError`; its message numbers rows from 0. A fitted classifier can be pickled, without its frozen pretrained
    weights, and threads can share one for prediction.

    Parameters
    ----------
    method : str, default="multiview"
        The classification method: "multiview", "vpt", "tfidf", or one of the baselines "soft_prompt", "pet", "lm_bff",
        "efl" and "p_tuning".
    classes : iterable or mapping, default=None
        Class labels, or a mapping from label to description. These classes need no examples. They also name the
        columns of an indicator matrix that is not a data frame.
    preset : {"fast", "best"}, default=None
        "fast" trades accuracy for prediction speed: it distils a student from 2,000 or more unlabelled texts, and
        otherwise uses a small encoder. "best" searches instructions and encoders for up to ten minutes. Only for
        "multiview".
    settings : mapping, default=None
        Overrides of the settings in conf/base/parameters.yml, with nested or dotted keys.
    levels : bool, default=False
        Whether the labels are hierarchical, in the form "parent/child".
    other : str or number, default=None
        The label of out-of-scope examples. They train the out-of-scope detector, and are not a class.
    encoder : str or Path, default=None
        A sentence-transformers model, as a Hugging Face name or a directory. Only for "multiview".
    instruction : str, default=None
        One sentence that tells the encoder what to classify by, such as "Classify the sentiment of the review". Only
        for "multiview".

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, with their original types, in the column order of `predict_proba`. They are sorted, numbers
        before strings; after fitting on an indicator matrix they follow its columns.
    model_ : Model
        The fitted model. `model_.report` has the values that `summary` formats.

    Examples
    --------
    >>> classifier = FewShotClassifier("tfidf").fit(["主队夺冠", "央行降准"], ["体育", "财经"])
    >>> classifier.predict(["央行"]).tolist()
    ['财经']
    """

    _source_directory: Path  # set by `load`

    def __init__(
        self,
        method: str = "multiview",
        classes: Iterable[Any] | Mapping[Any, str] | None = None,
        preset: str | None = None,
        settings: Mapping[str, Any] | None = None,
        levels: bool = False,
        other: Any = None,
        encoder: str | Path | None = None,
        instruction: str | None = None,
    ) -> None:
        self.method = method
        self.classes = classes
        self.preset = preset
        self.settings = settings
        self.levels = levels
        self.other = other
        self.encoder = encoder
        self.instruction = instruction

    def fit(self, X: Any = (), y: Any = (), unlabelled: Any = None) -> Self:
        """Fit the classifier on all examples, and calibrate it by cross-validation.

        Parameters
        ----------
        X : array-like of shape (n_samples,), default=()
            The training texts, at most 100,000. Blank texts are skipped with a warning. With no texts, the classifier
            is zero-shot over `classes`.
        y : array-like of shape (n_samples,) or (n_samples, n_classes), default=()
            One label per text, as a string or a number. For a multi-label task, a list of labels per text or an
            indicator matrix; an empty list or a row of zeros is an out-of-scope example.
        unlabelled : array-like of shape (n_unlabelled,), default=None
            Texts from the same distribution, for self-training, the class prior and `preset="fast"`. A method that
            does not use them raises `VptError`.

        Returns
        -------
        self : FewShotClassifier
            The fitted classifier.
        """
        declared_values, descriptions = self._parse_classes()
        texts, labels = parse_texts_and_labels(X, y, declared_values)
        label_values = dict(zip(to_strings(declared_values, "classes"), declared_values, strict=True)) | labels.values
        out_of_scope_label = self._get_out_of_scope_label(labels, descriptions)
        settings, teacher_settings = self._resolve_settings(labels.is_multi_label, out_of_scope_label)
        if labels.indicator_columns:
            descriptions = dict.fromkeys(labels.indicator_columns, "") | descriptions

        known_classes = (
            {*descriptions, *labels.values} - {out_of_scope_label} if labels.is_multi_label else descriptions
        )
        normalized_labels = normalize_labels(labels.cells, settings.task, known_classes)
        examples = validate_examples(Examples(texts, normalized_labels), "In the training rows, ")
        unlabelled_texts = None if unlabelled is None else to_strings(unlabelled, "unlabelled texts")
        model = fit_model(settings, examples, descriptions, unlabelled_texts, teacher_settings)

        if settings.task.levels:
            normalized_names = normalize_labels(list(label_values), settings.task)
            label_values = dict(zip(normalized_names, label_values.values(), strict=True))
        return self._set_model(replace(model, indicator_columns=labels.indicator_columns), label_values)

    def predict(self, X: Any) -> Any:
        """Predict the label, or the label set, of each text.

        Parameters
        ----------
        X : array-like of shape (n_samples,)
            The texts. An out-of-scope text gets its most probable class; `predict_table` flags it.

        Returns
        -------
        y : ndarray of shape (n_samples,), list of lists, or ndarray of shape (n_samples, n_classes)
            Labels in the form that `fit` received. Lists are in descending order of probability. A blank text gets
            None (the array's dtype is then object), an empty list, or a row of zeros.
        """
        model = self._get_model()
        predictions = model.predict_in_batches(to_strings(X, "texts"))
        if model.indicator_columns:
            return (predictions.label_mask & ~predictions.is_blank[:, None])[:, self._class_order].astype(int)
        if model.settings.task.multi_label:
            values = list(_get_label_values(model).values())
            rankings = zip(predictions.iter_ranked_labels(), predictions.is_blank, strict=True)
            return [[] if is_blank else [values[index] for index in ranking] for ranking, is_blank in rankings]
        labels = self.classes_[np.argsort(self._class_order)[predictions.predicted]]
        if predictions.is_blank.any():
            labels = labels.astype(object)
            labels[predictions.is_blank] = None
        return labels

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict calibrated class probabilities.

        Parameters
        ----------
        X : array-like of shape (n_samples,)
            The texts.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            The columns follow `classes_`. A blank text gets uniform probabilities. In a multi-label task each entry is
            a marginal probability, so a row need not sum to 1.
        """
        return self._get_model().predict_in_batches(to_strings(X, "texts")).probabilities[:, self._class_order]

    def predict_table(self, X: Any) -> pd.DataFrame:
        """Predict the columns that `vpt predict` appends to a table.

        Parameters
        ----------
        X : array-like of shape (n_samples,)
            The texts. The index of a series or a data frame is kept.

        Returns
        -------
        table : DataFrame
            The columns are `prediction`, `confidence`, `unsure`, `second`, `second_confidence`, `third` and
            `third_confidence` (with at least three classes), `out_of_scope` and, with `levels`, `parent` and
            `parent_confidence`. A multi-label prediction is joined by "|". A blank text has missing values.
        """
        model = self._get_model()
        predictions = model.predict_in_batches(to_strings(X, "texts"))
        label_values = {} if predictions.task.multi_label else _get_label_values(model)
        rows = [
            [label_values.get(cell, cell) if isinstance(cell, str) else cell for cell in row]
            for row in predictions.to_rows()
        ]
        index = X.index if isinstance(X, pd.Series | pd.DataFrame) else None
        # With an inferred dtype, one missing value would convert integer labels to floats.
        table = pd.DataFrame(rows, index, predictions.column_names, dtype=object)
        confidence_dtypes = {name: float for name in predictions.column_names if "confidence" in name}
        return table.astype(confidence_dtypes | dict.fromkeys(BOOLEAN_COLUMNS, bool))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on labelled texts.

        Parameters
        ----------
        X : array-like of shape (n_samples,)
            The texts. A blank text counts as an error.
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            The true labels, in any form that `fit` accepts.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each text.

        Returns
        -------
        accuracy : float
            The weighted fraction of correct predictions. A label set must match exactly, and an out-of-scope example
            is correct if it is flagged as out of scope.
        """
        model = self._get_model()
        texts, labels = parse_texts_and_labels(X, y, self.classes_.tolist(), bool(model.indicator_columns))
        if not texts:
            raise VptError("Scoring requires at least one text, got 0.")
        # Labels are matched by value, so that True matches the class 1.
        names_by_value = {value: name for name, value in _get_label_values(model).items()}
        cells = [names_by_value.get(labels.values.get(cell), cell) for cell in labels.cells]
        task = model.settings.task
        if labels.is_multi_label and not task.other:
            task = task.model_copy(update={"other": EMPTY_LABEL_SET})
        normalized_labels = normalize_labels(cells, task, model.class_names)
        predictions = replace(model.predict_in_batches(texts), task=task)
        result = predictions.evaluate_against(normalized_labels)
        is_correct = predictions.out_of_scope.copy()
        is_correct[result.row_indices] = result.is_correct
        return float(np.average(is_correct & ~predictions.is_blank, weights=sample_weight))

    def explain(self, X: Any) -> list[list[str]]:
        """Find the words whose removal most lowers the probability of each text's predicted class.

        Parameters
        ----------
        X : array-like of shape (n_samples,)
            The texts. Each is encoded again without each of up to 12 candidate words.

        Returns
        -------
        words : list of list of str
            Up to three words per text, in descending order of importance.
        """
        return explain_predictions(self._get_model(), to_strings(X, "texts"))

    def suggest(self, X: Any, count: int = 20) -> list[int]:
        """Select the unlabelled texts to label next: those that are uncertain and representative.

        Parameters
        ----------
        X : array-like of shape (n_samples,)
            The unlabelled texts. Duplicates, training texts and texts without letters are skipped, and a fixed sample
            of 5,000 is drawn from a larger pool.
        count : int, default=20
            The maximum number of texts to select, from 1 to 1,000.

        Returns
        -------
        indices : list of int
            Positions in `X`, in descending order of priority.
        """
        return suggest_queries(self._get_model(), enumerate(to_strings(X, "texts")), count)

    def add_class(self, label: Any, description: str = "") -> Self:
        """Add a zero-shot class to this fitted classifier, in place. Students and multi-label models do not allow it.

        Parameters
        ----------
        label : str or number
            The new class's label.
        description : str, default=""
            What the class means. It is required if `label` is a code, such as "07".

        Returns
        -------
        self : FewShotClassifier
            The classifier. The odds between its fitted classes are unchanged.
        """
        (name,) = to_strings([label], "labels")
        (value,) = to_scalars([label], "labels")
        model = add_class(self._get_model(), name, description)
        return self._set_model(model, model.label_values | {model.class_names[-1]: value})

    def distil(self, X: Any, escalate: bool = False, settings: Mapping[str, Any] | None = None) -> Self:
        """Train a small, fast student on this classifier's predictions. This classifier is not modified.

        Parameters
        ----------
        X : array-like of shape (n_samples,)
            Unlabelled texts that cover the classes. At least 100 distinct texts are required, and 2,000 recommended.
        escalate : bool, default=False
            Whether the student keeps this classifier, and defers its most uncertain texts to it.
        settings : mapping, default=None
            Overrides of the `student.*` settings, such as `student.texts`.

        Returns
        -------
        student : FewShotClassifier
            A new fitted classifier.
        """
        return self._from_model(distil(self._get_model(), to_strings(X, "texts"), escalate, settings))

    def summary(self) -> str:
        """Format the fit report, as `vpt fit` prints it.

        Returns
        -------
        summary : str
            The selected settings, the accuracy estimate, the classes with the lowest recall, the most frequent
            confusions and the rows most likely to be mislabelled. For a student, its agreement with its teacher.
        """
        return "\n".join(self._get_model().report.format_lines())

    def save(self, folder: str | PathLike[str], force: bool = False) -> None:
        """Save the classifier as a model directory, which `load` and the `vpt` command read.

        Parameters
        ----------
        folder : str or Path
            The output directory. It may be new or empty, contain an unmodified model from an earlier fit, or be the
            directory that this classifier was loaded from.
        force : bool, default=False
            Whether to write to any other existing directory. Unrelated files in it are kept.
        """
        output = Output(Path(folder).expanduser(), "fit", force, "force=True")
        source_directory = getattr(self, "_source_directory", None)
        save_model(self._get_model(), ModelOutput.for_modified_model(source_directory, output))

    @classmethod
    def load(cls, folder: str | PathLike[str], settings: Mapping[str, Any] | None = None) -> Self:
        """Load a fitted classifier.

        Parameters
        ----------
        folder : str or Path
            A model directory, written by `save` or by the `vpt` command.
        settings : mapping, default=None
            Overrides of the settings that training does not fix: `compute.*`, `text.*`, `task.lost_share` and
            `task.other`.

        Returns
        -------
        classifier : FewShotClassifier
            The fitted classifier. Its parameters are set from the stored settings.
        """
        directory = Path(folder).expanduser()
        classifier = cls._from_model(load_model(directory, settings))
        classifier._source_directory = directory.resolve()
        return classifier

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        tags.classifier_tags.multi_label = True
        return tags

    def _parse_classes(self) -> tuple[list[Any], Classes]:
        """Return the labels in the `classes` parameter, and their descriptions by class name."""
        classes = () if self.classes is None else self.classes
        if not isinstance(classes, Mapping):
            classes = dict.fromkeys(to_scalars(classes, "classes"), "")
        values = to_scalars(list(classes), "classes")
        names = to_strings(values, "classes")
        return values, dict(zip(names, to_strings(classes.values(), "descriptions"), strict=True))

    def _get_out_of_scope_label(self, labels: ParsedLabels, descriptions: Classes) -> str | None:
        """Return the label of out-of-scope examples, after checking an indicator matrix against it and `classes`."""
        label = None if self.other is None else to_strings([self.other], "labels")[0]
        if labels.indicator_columns:
            columns = set(labels.indicator_columns)
            if mismatches := (descriptions.keys() - columns) | ({label} & columns):
                raise VptError(
                    "An indicator matrix must have a column for each of `classes`, and none for `other`. "
                    f"Mismatched: {format_list(mismatches)}."
                )
        if label is None and labels.is_multi_label and EMPTY_LABEL_SET in labels.cells:
            return EMPTY_LABEL_SET
        return label

    def _resolve_settings(
        self, is_multi_label: bool, out_of_scope_label: str | None
    ) -> tuple[Settings, Settings | None]:
        """Return the settings that the parameters specify, and the teacher's settings if the preset has a teacher."""
        if self.encoder:
            require_multiview("encoder", self.method)
        overrides = add_encoder_overrides(self.settings or {}, self.encoder, self.instruction)
        configured_encoder = dict(flatten_config(self.settings or {})).get("multiview.sentence_encoder")
        if configured_encoder not in (None, overrides.get("multiview.sentence_encoder")):
            # A loaded model's settings include the prompt of the encoder that `encoder` replaces.
            overrides |= {"multiview.prompt": None, "multiview.cache_prompt": None}
        task = {"multi_label": is_multi_label, "levels": self.levels, "other": out_of_scope_label}
        task_overrides = {"task": {key: value for key, value in task.items() if value}}
        return resolve_preset({"method": self.method}, self.preset, merge_configs(overrides, task_overrides))

    @classmethod
    def _from_model(cls, model: Model) -> Self:
        """Return a fitted classifier whose parameters are recovered from `model`, so that a clone can be refitted."""
        label_values = _get_label_values(model)
        if model.indicator_columns:
            classes = {label_values[name]: model.fitted_classes[name] for name in model.indicator_columns}
        else:
            classes = {
                label_values[name]: description
                for name, description in (model.fitted_classes | model.added_classes).items()
                if description or not model.report.rows.get(name)
            }
        settings = get_stored_settings(model)
        method = settings.pop("method")
        levels = settings["task"].pop("levels")
        other = settings["task"].pop("other")
        classifier = cls(method, classes or None, settings=settings, levels=levels, other=other)
        return classifier._set_model(model, label_values)

    def _get_model(self) -> Model:
        """Return `model_`, or raise scikit-learn's `NotFittedError`."""
        check_is_fitted(self)
        return self.model_

    def _set_model(self, model: Model, label_values: dict[str, Any]) -> Self:
        """Set the fitted attributes. `label_values` maps class names to the original labels, where those differ."""
        names = model.class_names
        values = [label_values.get(name, name) for name in names]
        differing_values = {name: value for name, value in zip(names, values, strict=True) if name != value}
        self.model_ = replace(model, label_values=differing_values)
        if model.indicator_columns:
            self._class_order = [names.index(name) for name in model.indicator_columns]
        else:
            # scikit-learn's metrics assume that the columns of `predict_proba` are in sorted order.
            sort_keys = [(isinstance(value, str), value) for value in values]
            self._class_order = sorted(range(len(values)), key=sort_keys.__getitem__)
        has_mixed_types = len({isinstance(value, str) for value in values}) > 1
        self.classes_ = np.array(values, dtype=object if has_mixed_types else None)[self._class_order]
        return self


def _get_label_values(model: Model) -> dict[str, Any]:
    """Return the original label of every class, by name, in the model's class order."""
    return {name: model.label_values.get(name, name) for name in model.class_names}
