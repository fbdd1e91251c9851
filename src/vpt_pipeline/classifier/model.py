"""The fitted model: a featurizer, a calibrated head and a fit report, with the prediction path through them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from typing import Any

import numpy as np

from vpt_pipeline.classifier.calibration import CalibratedHead
from vpt_pipeline.classifier.fit_report import FitReport
from vpt_pipeline.classifier.out_of_scope import lacks_content
from vpt_pipeline.classifier.predictions import Predictions
from vpt_pipeline.config.resolution import override_settings
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.examples import Classes
from vpt_pipeline.data.normalization import get_duplicate_key, normalize_text
from vpt_pipeline.encoders.features import Features
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.methods.head import FrozenArrays
from vpt_pipeline.methods.logits import find_top_two
from vpt_pipeline.methods.targets import get_label_indices
from vpt_pipeline.progress import create_progress_bar
from vpt_pipeline.storage.hashing import compute_fingerprint
from vpt_pipeline.storage.migrations import get_format_1_text_key

PREDICTION_BATCH_SIZE = 1024  # texts; it bounds peak memory
KNOWN_LABEL_WEIGHT = 0.99  # below 1, so that the runners-up keep their order and every log-probability is finite
OUT_OF_SCOPE_INDEX = -1  # the class index of a text that was labelled out of scope


@dataclass(frozen=True, eq=False)
class KnownLabels(FrozenArrays):
    """A lookup table from training texts to their labels, so that a labelled text is predicted with its label.

    It has one entry for each label of each text, sorted by fingerprint.
    """

    fingerprints: np.ndarray
    class_indices: np.ndarray

    @classmethod
    def from_rows(
        cls, fingerprints: np.ndarray, targets: np.ndarray, out_of_scope_fingerprints: np.ndarray
    ) -> KnownLabels:
        """Build the table from the in-scope and out-of-scope rows. A text with conflicting labels is omitted."""
        row_indices, class_indices = get_label_indices(targets)
        entry_fingerprints = np.r_[fingerprints[row_indices], out_of_scope_fingerprints]
        entry_classes = np.r_[class_indices, np.full(len(out_of_scope_fingerprints), OUT_OF_SCOPE_INDEX)]
        pairs = np.column_stack([entry_fingerprints, entry_classes])
        entries, entry_counts = np.unique(pairs, axis=0, return_counts=True)

        # A text's labels agree if each of its entries occurs as often as the text does.
        text_fingerprints, text_counts = np.unique(np.r_[fingerprints, out_of_scope_fingerprints], return_counts=True)
        expected_counts = text_counts[np.searchsorted(text_fingerprints, entries[:, 0])]
        conflicting_fingerprints = entries[entry_counts != expected_counts, 0]
        return cls(*entries[~np.isin(entries[:, 0], conflicting_fingerprints)].T.copy())

    def apply(self, fingerprints: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Mix the known labels into the [texts, classes] `probabilities`.

        Return the new probabilities, whether each text was labelled with a class, and whether it was labelled out of
        scope.
        """
        starts = np.searchsorted(self.fingerprints, fingerprints, "left")
        ends = np.searchsorted(self.fingerprints, fingerprints, "right")
        is_out_of_scope = np.isin(fingerprints, self.fingerprints[self.class_indices == OUT_OF_SCOPE_INDEX])
        is_in_scope = (ends > starts) & ~is_out_of_scope
        probabilities = probabilities * np.where(is_in_scope, 1 - KNOWN_LABEL_WEIGHT, 1)[:, None]
        for index in np.flatnonzero(is_in_scope):
            probabilities[index, self.class_indices[starts[index] : ends[index]]] += KNOWN_LABEL_WEIGHT
        return probabilities, is_in_scope, is_out_of_scope


@dataclass(frozen=True)
class Escalation:
    """A model cascade: a student defers its most uncertain texts to its teacher."""

    teacher: Model
    uncertainty_threshold: float

    def should_escalate(self, student_predictions: Predictions) -> np.ndarray:
        """Return whether the student's uncertainty on each text exceeds the threshold."""
        return student_predictions.uncertainty > self.uncertainty_threshold


@dataclass(frozen=True)
class Model:
    """An immutable fitted classifier. Threads may share one."""

    settings: Settings
    featurizer: Featurizer
    head: CalibratedHead
    report: FitReport
    fitted_classes: Classes
    added_classes: Classes = field(default_factory=dict)  # zero-shot classes, which the base head does not score
    mean_features: Features = field(default_factory=dict)  # one row: the mean of the training examples
    training_fingerprints: np.ndarray = field(default_factory=lambda: compute_fingerprints([]))
    label_values: dict[str, Any] = field(default_factory=dict)  # class name -> label given in Python, if they differ
    indicator_columns: list[str] | None = None  # the class of each column, if `y` was an indicator matrix
    escalation: Escalation | None = None
    known_labels: KnownLabels | None = None  # None for a student, a benchmark trial, and formats 1 and 2

    @property
    def class_names(self) -> list[str]:
        """The fitted classes followed by the added classes, in the order of the probability columns."""
        return [*self.fitted_classes, *self.added_classes]

    @property
    def featurizers(self) -> list[Featurizer]:
        """The model's featurizer, followed by its teacher's if it escalates."""
        return [self.featurizer, *(self.escalation.teacher.featurizers if self.escalation else ())]

    def with_report(self, **fields: Any) -> Model:
        """Return a copy in which those `fields` of the fit report are replaced."""
        return replace(self, report=self.report.model_copy(update=fields))

    def with_false_rejection_rate(self, rate: float) -> Model:
        """Return a copy in which `task.lost_share` is `rate`, for the teacher too."""
        escalation = self.escalation
        if escalation:
            escalation = replace(escalation, teacher=escalation.teacher.with_false_rejection_rate(rate))
        settings = override_settings(self.settings, {"task.lost_share": rate})
        return replace(self, settings=settings, escalation=escalation)

    def predict(self, texts: Sequence[str], features: Features | None = None) -> Predictions:
        """Predict one batch of `texts`. Pass their `features` if they are already computed."""
        if not texts:
            return self._build_predictions(np.zeros((0, len(self.class_names))))
        visible_texts = [self.featurizer.get_visible_text(text) for text in texts]
        features = features or self.featurizer.encode_visible_texts(visible_texts)
        output = self.head.predict(features, self.settings.task.false_rejection_rate)
        probabilities = output.probabilities
        is_blank = np.array([not text.strip() for text in texts])

        if self.featurizer.uses_bfloat16:
            # bfloat16 rounding could change a label near a decision boundary, so those texts are scored in float32.
            indices = np.flatnonzero(self._is_near_decision_boundary(probabilities) & ~is_blank).tolist()
            if indices:
                float32_features = self.featurizer.float32_featurizer([texts[index] for index in indices])
                probabilities[indices] = self.head.predict_proba(float32_features)
        probabilities[is_blank] = 1 / len(self.class_names)

        is_known_in_scope = is_known_out_of_scope = np.zeros(len(texts), bool)
        if self.known_labels:
            fingerprints = compute_fingerprints(texts, get_label_key)
            probabilities, is_known_in_scope, is_known_out_of_scope = self.known_labels.apply(
                fingerprints, probabilities
            )
        is_contentless = self._flag_contentless_texts(visible_texts)
        is_rejected = output.out_of_scope | is_contentless | is_known_out_of_scope
        predictions = replace(
            self._build_predictions(probabilities),
            is_blank=is_blank,
            out_of_scope=is_rejected & ~is_blank & ~is_known_in_scope,
            is_ambiguous=output.is_ambiguous & ~is_known_in_scope,
        )
        if not self.escalation:
            return predictions
        escalated_indices = np.flatnonzero(self.escalation.should_escalate(predictions) & ~is_blank & ~is_contentless)
        teacher_predictions = self.escalation.teacher.predict([texts[index] for index in escalated_indices.tolist()])
        return predictions.replace_rows(escalated_indices, teacher_predictions)

    def predict_in_batches(self, texts: Sequence[str]) -> Predictions:
        """Predict any number of `texts`, `PREDICTION_BATCH_SIZE` at a time, with a progress bar."""
        batch_predictions = [self.predict(batch) for batch in iter_prediction_batches(texts, len(texts))]
        return self.predict([]).concatenate_rows(batch_predictions)

    def is_training_text(self, texts: Iterable[str]) -> np.ndarray:
        """Return whether each text is a duplicate of a training text."""
        key = get_duplicate_key if self.featurizer.normalizes_text else get_format_1_text_key
        return np.isin(compute_fingerprints(texts, key), self.training_fingerprints)

    def _build_predictions(self, probabilities: np.ndarray) -> Predictions:
        calibrator = self.head.multilabel_calibrator
        return Predictions.from_probabilities(self.class_names, self.settings.task, probabilities, calibrator)

    def _is_near_decision_boundary(self, probabilities: np.ndarray) -> np.ndarray:
        """Return whether a change of `compute.recheck` in a log-probability could change each text's labels."""
        factor = np.exp(self.settings.compute.recheck)
        calibrator = self.head.multilabel_calibrator
        threshold = calibrator.threshold.item() if calibrator else np.inf
        highest, second_highest = find_top_two(probabilities)
        is_near_tie = (highest < second_highest * factor) & (second_highest < threshold)
        is_near_threshold = (probabilities < threshold * factor) & (probabilities * factor > threshold)
        return is_near_tie | is_near_threshold.any(axis=1)

    def _flag_contentless_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return whether each text lacks content. Training texts are exempt, because they were given a class."""
        allow_wordless = self.report.wordless
        flags = [lacks_content(text, allow_wordless) for text in texts]
        is_contentless = np.array(flags)
        is_contentless[is_contentless] = ~self.is_training_text(compress(texts, flags))
        return is_contentless


def get_label_key(text: str) -> str:
    """Return the key of `text` in `KnownLabels`. It keeps punctuation, which can determine the label."""
    return normalize_text(text).casefold()


def compute_fingerprints(texts: Iterable[str], key: Callable[[str], str] = get_duplicate_key) -> np.ndarray:
    """Return a 64-bit hash of `key(text)` for each text."""
    return np.frombuffer(b"".join(compute_fingerprint(key(text)) for text in texts), "<i8")


def iter_prediction_batches[T](rows: Iterable[T], total: int | None = None) -> Iterator[list[T]]:
    """Yield `rows` in lists of `PREDICTION_BATCH_SIZE`, and show the progress toward `total` rows."""
    iterator = iter(rows)
    with create_progress_bar(total, "Classifying", "rows") as progress_bar:
        while batch := list(islice(iterator, PREDICTION_BATCH_SIZE)):
            yield batch
            progress_bar.update(len(batch))
